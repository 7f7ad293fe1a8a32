"""`hyperpar describe`."""

from typing import Any

import click

from hyperpar.cli.output import json_option, print_json, print_line, print_table
from hyperpar.cli.planning import config_options, configured, print_caveats


@click.command()
@click.argument("path", metavar="CONFIG")
@config_options
@json_option
def describe(path: str, as_json: bool, **options: Any) -> None:
    """Show the modules, layers and parameters in a model config."""
    config = configured(path, options)
    modules = [
        {"name": module.name, "layers": len(module.layers), "parameters": module.parameters}
        | {key: getattr(module, key) for key in ("model_id", "role", "frozen", "seq_len", "partition")}
        for module in config.model.modules
    ]
    uncosted = {module.name: module.uncosted for module in config.model.modules if module.uncosted}
    if as_json:
        summary = {"format": config.format, "parameters": config.model.parameters, "modules": modules}
        caveats = {"uncosted": uncosted, "defaulted": config.defaulted, "notes": config.notes}
        print_json(summary | caveats | {"run": config.settings})
        return
    print_line(f"{path}: {config.format}, {'at least ' * bool(uncosted)}{config.model.parameters:,} parameters")
    rows = (
        [
            module.name,
            len(module.layers),
            "unknown" if module.parameters is None else f"{module.parameters:,}",
            "frozen" * module.frozen,
            " / ".join(",".join(map(str, chunk)) for chunk in module.partition or ()),
        ]
        for module in config.model.modules
    )
    print_table(["module", "layers", "parameters", "", "partition"], rows, right=["layers", "parameters"])
    if config.settings:
        print_line("run: " + ", ".join(f"{key}={value}" for key, value in config.settings.items()))
    print_caveats(uncosted, config.defaulted, config.notes)
