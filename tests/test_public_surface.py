"""Programs written against a release keep working: the public names and signatures change only on purpose.

After adding to them, run this file as a script to rewrite the snapshot. Removing or reordering anything is a break.
"""

import enum
import inspect
from importlib import import_module
from pathlib import Path

import click

from hyperpar.cli import main

SNAPSHOT = Path(__file__).with_name("fixtures") / "public_surface.txt"
MODULES = (
    "",
    ".checkpoint.naming",
    ".checkpoint.rules",
    ".formats.api",
    ".hooks",
    ".launchers",
    ".planner",
    ".platform",
    ".restart",
    ".runs",
    ".state",
    ".storage",
    ".testing",
)


def signature(function):
    """Without annotations, which Python versions print differently."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return ""

    def shown(parameter):
        is_plain = (
            isinstance(parameter.default, int | float | str | tuple | None) or parameter.default is parameter.empty
        )
        return parameter.replace(annotation=parameter.empty, default=parameter.default if is_plain else ...)

    return str(inspect.Signature(list(map(shown, parameters))))


def surface():
    for module in map(import_module, (f"hyperpar{name}" for name in MODULES)):
        for name in sorted(module.__all__):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            is_own = (inspect.isclass(value) or inspect.isfunction(value)) and value.__module__.startswith("hyperpar")
            yield path + (signature(value) if is_own and not isinstance(value, enum.EnumMeta) else "")
            for attribute, member in sorted(vars(value).items()) if is_own and inspect.isclass(value) else ():
                member = getattr(member, "__func__", member)
                if not attribute.startswith("_") and (inspect.isfunction(member) or isinstance(member, property)):
                    yield f"{path}.{attribute}{signature(member) if callable(member) else ''}"
    context = click.Context(main)
    for name in main.list_commands(context):
        words = [
            word for option in main.get_command(context, name).params for word in (*option.opts, *option.secondary_opts)
        ]
        yield " ".join(["hyperpar", name, *words])


def test_the_surface_is_as_recorded():
    assert list(surface()) == SNAPSHOT.read_text().splitlines()


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(surface()) + "\n")
