"""`hyperpar calibrate`."""

from typing import Any

import click
import numpy as np

from hyperpar.cli.output import BadInput, counted, print_line
from hyperpar.cli.planning import hardware_file_option, print_row_caveats
from hyperpar.planner import Catalog, calibration
from hyperpar.planner.hardware import Constants
from hyperpar.planner.tables import Row, grouped, read_table

_MAX_ERROR = 1.0


@click.command()
@click.argument("table", metavar="RUNS.csv")
@hardware_file_option
def calibrate(table: str, hardware_files: list[str]) -> None:
    """Fit the efficiency constants to measured runs, and print them as a file for --hardware-file."""
    catalog, by_kind = Catalog(*hardware_files), dict[tuple[str, str], list[Row]]()
    for row in read_table(table, catalog):
        if not isinstance(row, Row):
            raise row[1]
        by_kind.setdefault((row.run.runtime, row.hardware.name), []).append(row)
    every = [row for rows in by_kind.values() for row in rows]
    print_row_caveats(every, err=True)
    if 0 < max((row.measured("mfu_pct") or 0 for row in every), default=0) <= 1:
        raise BadInput(f"{table}: every mfu_pct is 1 or less, expected percentages; write 42 for 0.42")
    tables = []
    for (runtime, name), rows in by_kind.items():
        start = catalog.constants(rows[0].hardware, runtime)
        fitted, measured = calibration.calibrate(rows, catalog, start), calibration.measured_seconds(rows, catalog)
        tables += [calibration.fitted_toml(runtime, name, fitted)] if fitted or np.isfinite(measured).any() else []
        if timed := int(np.isfinite(measured).sum()):
            before, after = (
                _error(rows, catalog, own, measured) for own in (start, calibration.with_values(start, fitted))
            )
            summary = f"{runtime} on {name}, {counted(timed, 'run')}: mean error {before:.1%} before, {after:.1%} after"
            if after > _MAX_ERROR:
                raise BadInput(f"{summary}, so no constants explain them; check the units and the defaulted columns")
            print_line(summary, err=True)
    if not tables:
        raise BadInput(f"{table} has no measurements; fill in step_s or peak_alloc_gib")
    click.echo("\n".join(tables), nl=False)


def _error(rows: list[Row], catalog: Catalog, constants: Constants, measured: Any) -> float:
    predicted = calibration.predict(grouped(rows, catalog), lambda group: constants).step_seconds
    return float(np.nanmean(np.abs(predicted / measured - 1)))
