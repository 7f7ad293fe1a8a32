"""`hyperpar estimate`."""

from typing import Any

import click

from hyperpar import planner
from hyperpar.cli import chart, planning
from hyperpar.cli.output import BadInput, byte_size, json_option, print_json, print_line, print_table
from hyperpar.planner.calibration import predict
from hyperpar.planner.run import run_problems
from hyperpar.planner.settings import complete_run
from hyperpar.planner.tables import Row, grouped, read_table


@click.command()
@click.argument("path", metavar="CONFIG", required=False)
@click.option("--runs", metavar="FILE.csv", help="Estimate each row of a table, instead of a CONFIG.")
@planning.config_options
@planning.run_options
@json_option
def estimate(path: str | None, runs: str | None, hardware_files: list[str], as_json: bool, **options: Any) -> None:
    """Estimate the memory and time of one way to train a model. Options override the file."""
    catalog = planner.Catalog(*hardware_files)
    if runs is not None and path is None and not any(value not in (None, {}) for value in options.values()):
        _estimate_table(runs, catalog, as_json)
        return
    if runs is not None or path is None or options["hardware"] is None:
        raise click.UsageError("give a CONFIG and --hardware, or --runs alone")
    config, device, chart_path = (
        planning.configured(path, options),
        catalog.hardware(options.pop("hardware")),
        options.pop("chart"),
    )
    settings, given = dict(config.settings), planning.stated(options)
    if "devices" in given:
        settings.pop("dp", None)
    elif given.keys() & {"dp"}:
        settings.pop("devices", None)
    if "recompute" in given:
        settings.pop("recompute_layers", None)
    run, defaulted = complete_run(config.model, {"runtime": device.runtime} | settings | given)
    defaulted = {**config.defaulted, **defaulted, **({} if "runtime" in settings | given else {"runtime": run.runtime})}
    if not catalog.is_fitted(device, run.runtime):
        defaulted["efficiency constants"] = f"generic, as none are fitted for {run.runtime} on {device.name}"
    result = planner.estimate(config.model, run, device, catalog=catalog)
    if chart_path:
        chart.draw(result, chart_path)
    if as_json:
        print_json(planning.estimate_json(result) | {"defaulted": defaulted, "notes": config.notes})
        return
    sizes = ", ".join(f"{name} {getattr(run, name)}" for name in ("dp", "tp", "pp", "cp", "ep"))
    print_line(f"{run.devices} x {device.name}: {sizes}; {run.global_batch} sequences of {run.seq_len}")
    print_line()
    planning.print_estimate(result)
    planning.print_caveats(result.uncosted, defaulted, config.notes)


def _estimate_table(path: str, catalog: planner.Catalog, as_json: bool) -> None:
    table = read_table(path, catalog)
    rows = [row for row in table if isinstance(row, Row)]
    if not rows:
        raise BadInput(str(table[0][1]) if table and not isinstance(table[0], Row) else f"{path} has no rows")
    found = predict(grouped(rows, catalog), lambda group: catalog.constants(group.hardware, group.runtime))
    figures, results = zip(found.step_seconds, found.peak_bytes, found.needed_bytes, found.flops, strict=True), []
    for row in table:
        result: dict[str, Any] = dict.fromkeys(("step_seconds", "peak_bytes", "fits"))
        if not isinstance(row, Row):
            results.append({"id": row[0], **result, "error": str(row[1])})
            continue
        seconds, peak, needed, flops = map(float, next(figures))
        result = {"step_seconds": seconds, "peak_bytes": round(peak), "fits": needed <= row.hardware.capacity_bytes}
        result["mfu"] = flops / seconds / (row.run.devices * row.hardware.tflops * 1e12)
        uncosted = [module.name for module in row.model.modules if module.uncosted]
        caveats = {"defaulted": row.defaulted, "uncosted": uncosted, "faults": run_problems(row.model, row.run)}
        results.append({"id": row.id, **result, **caveats})
    good = [result for result in results if "error" not in result]
    if as_json:
        print_json({"runs": results})
    else:
        cells = (
            [run["id"], f"{run['step_seconds']:.4g}", byte_size(run["peak_bytes"]), "yes" if run["fits"] else "no"]
            for run in good
        )
        print_table(["id", "seconds", "peak", "fits"], cells, right=["seconds", "peak"])
        planning.print_row_caveats(rows)
    if len(good) < len(results):
        errors = [result["error"] for result in results if "error" in result]
        raise BadInput(f"{len(errors)} of {len(results)} rows could not be estimated; the first: {errors[0]}")
