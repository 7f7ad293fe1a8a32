"""Describes the public names and the command flags of whichever hyperpar is on the path.

Run as a script, it prints the description as JSON. That is how `tests/fixtures/release_1/surface.json` was made from
the release, so this file uses only what the release has.
"""

import dataclasses
import dis
import enum
import inspect
import json
import sys
import tempfile
import typing
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path

import click
import numpy as np

import hyperpar as hp

MODULES = (
    "hyperpar",
    "hyperpar.checkpoint.naming",
    "hyperpar.checkpoint.rules",
    "hyperpar.dtypes",
    "hyperpar.errors",
    "hyperpar.formats.api",
    "hyperpar.groups",
    "hyperpar.layout",
    "hyperpar.planner",
    "hyperpar.platform",
    "hyperpar.restart",
    "hyperpar.testing",
)
MODEL_CONFIG = Path(__file__).parents[1] / "fixtures" / "release_1" / "inputs" / "config.json"
# Programs use these through syntax, such as `with`, so they are public although they start with an underscore.
SPECIAL_METHODS = ("__call__", "__contains__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__")


def public_names(module):
    """The module's `__all__`, or else the names that it defines itself."""
    if hasattr(module, "__all__"):
        return sorted(module.__all__)
    names = []
    for name, value in vars(module).items():
        is_defined_here = getattr(value, "__module__", None) == module.__name__
        if not name.startswith("_") and (is_defined_here or name.isupper()):
            names.append(name)
    if module.__name__ == "hyperpar.dtypes":
        names.append("Array")  # This alias belongs to NumPy, but plugins annotate with it.
    return sorted(names)


def is_defined_by_hyperpar(value):
    return str(getattr(value, "__module__", "")).startswith("hyperpar")


def classes_handed_out():
    """The classes whose instances a program receives, although the release exports no name for them."""
    from hyperpar import planner
    from hyperpar.formats.api import Storage

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        state = {"weight": np.zeros(2)}
        pending = hp.save_async(folder / "saved", state)
        pending.result()
        reports = []
        hp.load(folder / "saved", state, on_report=reports.append)
        conversion = hp.convert(folder / "saved", folder / "converted")
        with hp.Checkpointer(folder / "run") as checkpoints:
            resumed = checkpoints.resume(state)
    job = hp.replan("numpy", MODEL_CONFIG, hardware="H100-80GB", global_batch=1, seq_len=16)
    recognises = typing.get_type_hints(planner.Parser)["recognises"]
    recognises_arguments, _ = typing.get_args(recognises)
    return {
        "Conversion": type(conversion),
        "Job": type(job),
        "LoadReport": type(reports[0]),
        "PendingSave": type(pending),
        "RangeReader": typing.get_type_hints(Storage.open)["return"],
        "Resumed": type(resumed),
        "Section": recognises_arguments[0],
        "Stage": type(job.plan.stages[0]),
    }


def show(value):
    """Text that is the same for equal defaults, in any process and any version of Python."""
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, Mapping):
        return repr(dict(value))
    if isinstance(value, set | frozenset):
        return f"set({sorted(value)})"
    if isinstance(value, int | float | str | bytes | tuple | list | None) or value is Ellipsis:
        return repr(value)
    if callable(value):
        return "<callable>"
    return f"<{type(value).__name__}>"


def describe_parameters(function):
    """Each parameter as `[name, kind]`, followed by its default if it has one."""
    made_defaults = {}
    if dataclasses.is_dataclass(function):
        for field in dataclasses.fields(function):
            if field.default_factory is not dataclasses.MISSING:
                made_defaults[field.name] = field.default_factory()
    described = []
    for name, parameter in inspect.signature(function).parameters.items():
        entry = [name, parameter.kind.name.lower()]
        if parameter.default is not parameter.empty:
            entry.append(show(made_defaults.get(name, parameter.default)))
        described.append(entry)
    return described


def describe_member(member):
    if isinstance(member, staticmethod):
        return {"kind": "class method", "parameters": describe_parameters(member.__func__)}
    if isinstance(member, classmethod):
        return {"kind": "class method", "parameters": describe_parameters(member.__func__)[1:]}
    if inspect.isfunction(member):
        return {"kind": "method", "parameters": describe_parameters(member)[1:]}
    if isinstance(member, property):
        return {"kind": "attribute", "settable": member.fset is not None}
    if hasattr(member, "__get__"):
        return {"kind": "attribute"}
    return {"kind": "attribute", "default": show(member)}


def attributes_set_by(constructor):
    if not inspect.isfunction(constructor):
        return []
    instructions = dis.get_instructions(inspect.unwrap(constructor))
    return [instruction.argval for instruction in instructions if instruction.opname == "STORE_ATTR"]


def describe_members(cls):
    """The public members, inherited ones included, so that moving one to a base class changes nothing."""
    package = cls.__module__.partition(".")[0]
    members = {}
    for owner in reversed(cls.__mro__):
        if owner.__module__.partition(".")[0] != package:
            continue
        for name in [*inspect.get_annotations(owner), *attributes_set_by(vars(owner).get("__init__"))]:
            members.setdefault(name, {"kind": "attribute"})
        for name, member in vars(owner).items():
            if not name.startswith("_") or name in SPECIAL_METHODS:
                members[name] = describe_member(member)
    # A field's default is the constructor's business, even if it is a function.
    for name in getattr(cls, "__dataclass_fields__", ()):
        members[name] = {"kind": "attribute"}
    return {name: members[name] for name in sorted(members) if not name.startswith("_") or name in SPECIAL_METHODS}


def describe_class(cls, *, is_constructed=True):
    if issubclass(cls, enum.Enum):
        return {"kind": "enum", "values": {member.name: show(member.value) for member in cls}}
    described = {
        "kind": "class",
        "abstract": sorted(getattr(cls, "__abstractmethods__", ())),
        "fields": [name for name in getattr(cls, "__match_args__", ()) if not name.startswith("_")],
        "is_tuple": issubclass(cls, tuple),
        "is_dataclass": dataclasses.is_dataclass(cls),
        "bases": [base.__name__ for base in cls.__mro__[1:-1]],
        "members": describe_members(cls),
    }
    has_builtin_constructor = issubclass(cls, BaseException) and not inspect.isfunction(cls.__init__)
    if is_constructed and not has_builtin_constructor:
        described["parameters"] = describe_parameters(cls)
    return described


def describe(value):
    if inspect.isclass(value) and is_defined_by_hyperpar(value):
        return describe_class(value)
    if inspect.isfunction(inspect.unwrap(value)):
        return {"kind": "function", "parameters": describe_parameters(value)}
    if isinstance(value, int | str):
        return {"kind": "constant", "value": show(value)}
    return {"kind": "object"}


def describe_names():
    names = {}
    for module in map(import_module, MODULES):
        for name in public_names(module):
            names[f"{module.__name__}.{name}"] = describe(getattr(module, name))
    for name, cls in classes_handed_out().items():
        names[name] = describe_class(cls, is_constructed=False)

    # A base counts only if a program can name it, as in `except ValueError` or `isinstance(rule, Rule)`.
    nameable = {path.rpartition(".")[2] for path in names} | set(dir(import_module("builtins")))
    for described in names.values():
        if "bases" in described:
            described["bases"] = [base for base in described["bases"] if base in nameable]
    return names


def describe_command_parameter(parameter):
    # Versions of click spell an absent default differently.
    is_flag = getattr(parameter, "is_flag", False)
    default = parameter.default if isinstance(parameter.default, int | float | str) else None
    return {
        "values": 0 if is_flag else parameter.nargs,
        "required": parameter.required,
        "multiple": parameter.multiple,
        "default": default is True if is_flag else default,
        "choices": list(getattr(parameter.type, "choices", ())),
        "variable": parameter.envvar,
    }


def describe_command(command):
    arguments = []
    options = {}
    for parameter in command.params:
        if isinstance(parameter, click.Argument):
            arguments.append(describe_command_parameter(parameter))
            continue
        for flag in [*parameter.opts, *parameter.secondary_opts]:
            options[flag] = describe_command_parameter(parameter)
    return {"arguments": arguments, "options": options}


def describe_commands():
    from hyperpar.cli import main
    from hyperpar.testing.__main__ import main as conformance

    commands = {"hyperpar": describe_command(main), "python -m hyperpar.testing": describe_command(conformance)}
    context = click.Context(main)
    for name in main.list_commands(context):
        commands[f"hyperpar {name}"] = describe_command(main.get_command(context, name))
    return commands


if __name__ == "__main__":
    json.dump({"names": describe_names(), "commands": describe_commands()}, sys.stdout, indent=1)
    print()
