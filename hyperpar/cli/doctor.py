"""`hyperpar doctor`."""

from dataclasses import asdict

import click

from hyperpar.cli.output import json_option, print_json, print_line, print_table
from hyperpar.platform.diagnosis import diagnose


@click.command()
@json_option
def doctor(as_json: bool) -> None:
    """Show the backends, their devices, the launcher and any broken plugins."""
    found = diagnose()
    if as_json:
        print_json(asdict(found))
        return
    print_line(f"hyperpar {found.hyperpar} on Python {found.python}")
    print_line(f"launcher: {found.launcher}")
    print_line()
    rows = (
        [name, backend.version or "", backend.problem or ", ".join(backend.devices)]
        for name, backend in found.backends.items()
    )
    print_table(["backend", "version", "devices"], rows)
    for plugin, reason in found.broken_plugins.items():
        print_line(f"broken plugin {plugin}: {reason}")
