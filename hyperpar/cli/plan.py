"""`hyperpar plan`."""

import shlex
from contextlib import suppress
from typing import Any

import click

from hyperpar import planner
from hyperpar.cli import chart, planning
from hyperpar.cli.output import ANSWER_IS_NO, json_option, print_json, print_line, print_table
from hyperpar.errors import InvalidValueError
from hyperpar.planner.candidates import KINDS

_FROM_FILE = ("dtype", "flash_attention", "runtime", "tp_overlap")
_COLUMNS = ("dp", "tp", "pp", "vpp", "cp", "ep", "zero", "micro_batch")


@click.command()
@click.argument("path", metavar="CONFIG")
@planning.config_options
@planning.run_options
@click.option("--kinds", default=",".join(KINDS), show_default=True, help="What may be used.")
@click.option("--top", type=planning.COUNT, default=10, show_default=True, help="How many plans to list.")
@click.option("--emit", type=click.Choice(["megatron", "mindspeed", "groups"]), help="Print only the best plan, so.")
@json_option
def plan(path: str, hardware_files: list[str], kinds: str, top: int, emit: Any, as_json: bool, **options: Any) -> None:
    """Rank the ways to train a model on some devices. An option such as --tp holds that size fixed."""
    config, catalog, chart_path = (
        planning.configured(path, options),
        planner.Catalog(*hardware_files),
        options.pop("chart"),
    )
    given, known = planning.stated(options), {"seq_len": config.model.main.seq_len, **config.settings}
    job: dict[str, Any] = {
        key: given.pop(key, None) or known.get(key) for key in ("hardware", "devices", "global_batch", "seq_len")
    }
    if missing := [f"--{key.replace('_', '-')}" for key, value in job.items() if value is None]:
        raise click.UsageError(f"{path} does not say; pass {', '.join(missing)}")
    fixed = {key: config.settings[key] for key in _FROM_FILE if key in config.settings} | given
    found = planner.plan(config.model, **job, kinds=kinds.split(","), fixed=fixed, top=top, catalog=catalog)
    defaulted = dict(config.defaulted)
    if found.best:
        best = found.best[0]
        defaulted |= {key: getattr(best.run, key) for key in _FROM_FILE if key not in fixed}
        if chart_path:
            chart.draw(best, chart_path)
    if as_json:
        plans = [planning.estimate_json(result) | {"flags": _flags(result)} for result in found.best]
        summary = {"evaluated": found.evaluated, "fitting": found.fitting, "plans": plans}
        print_json(summary | {"why_none": found.why_none, "defaulted": defaulted, "notes": config.notes})
    elif found.why_none:
        print_line(found.why_none)
    elif emit:
        click.echo(_groups(best) if emit == "groups" else shlex.join(planner.launch_flags(best, emit)))
        _print_partitions(best, err=True)
        planning.print_caveats(best.uncosted, defaulted, config.notes, err=True)
    else:
        _print_plans(found)
        planning.print_caveats(best.uncosted, defaulted, config.notes)
    if not found.best:
        raise SystemExit(ANSWER_IS_NO)


def _flags(result: planner.Estimate) -> list[str]:
    return planner.launch_flags(result, "mindspeed" if result.run.runtime == "mindspeed" else "megatron")


def _groups(result: planner.Estimate) -> str:
    config = result.run.group_config()
    return f"hp.ProcessGroupConfig.flat({', '.join(f'{name}={size}' for name, size in config.mesh_axes().items())})"


def _print_plans(found: planner.Plans) -> None:
    rows = (
        [
            *(getattr(result.run, name) for name in _COLUMNS),
            f"{result.run.recompute_layers} layers" if result.run.recompute_layers else result.run.recompute,
            f"{result.step_seconds:.3g}",
            f"{result.mfu:.1%}",
            f"{result.peak_bytes / 2**30:.1f}",
        ]
        for result in found.best
    )
    headers = [*_COLUMNS, "recompute", "seconds", "MFU", "peak GiB"]
    print_line(f"{found.fitting:,} of {found.evaluated:,} plans fit; the best of each set of sizes:")
    print_table(headers, rows, right=headers)
    print_line()
    best = found.best[0]
    planning.print_estimate(best)
    print_line()
    print_line(f"flags: {shlex.join(_flags(best))}")
    with suppress(InvalidValueError):  # experts that spread over tp or cp make no tree
        print_line(f"groups: {_groups(best)}")
    _print_partitions(best)


def _print_partitions(best: planner.Estimate, *, err: bool = False) -> None:
    for name, partition in best.partitions.items() if len(best.partitions) > 1 and best.run.pp > 1 else ():
        layers = list(partition[0]) if len(partition) == 1 else list(map(list, partition))
        print_line(f"{name}.pipeline_num_layers: {layers}", err=err)
