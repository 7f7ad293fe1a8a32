"""The cost model's errors on published runs. Also refits the built-in constants."""

import csv
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import click
import numpy as np
from matplotlib.figure import Figure

from hyperpar import HyperparError, planner
from hyperpar.planner import calibration
from hyperpar.planner.hardware import Constants
from hyperpar.planner.prediction import grouped, predict
from hyperpar.planner.tables import Row, read_table

CATALOG = planner.Catalog()
FITTED = Path(planner.__file__).with_name("data") / "fitted.toml"
FOR_FITTING = (
    "korthikanti_2022_a100",
    "megatron_2021_a100",
    "megatron_readme_h100",
    "simumax_b200",
    "nanotron_ultrascale_h100",
    "mosaic_mpt_fsdp",
    "torchtitan_h100",
    "maxtext_tpu",
    "mindspeed_llm_throughput_a2",
)
FOR_MEMORY_ONLY = ("mindspeed_llm_ci_ascend",)
MAX_FOLDS = 5


@dataclass(frozen=True)
class Sample:
    table: str
    row: Row

    @property
    def key(self) -> tuple[str, str]:
        return self.row.run.runtime, self.row.hardware.family

    @property
    def size(self) -> tuple[int, int]:
        """Rows of one width, or one depth of it, are left out of a fit together."""
        main = self.row.model.main
        return main.layers[0].hidden_size, main.before[0].weights[0].outputs * (self.table == "simumax_b200")

    @property
    def is_timed(self) -> bool:
        """nanotron's earlier pipelined runs had a bug."""
        cells = self.row.cells.values
        has_bug = self.row.run.pp > 1 and cells.get("after_pp_fix") == "0"
        return cells.get("status") == "ok" and not has_bug and self.table not in FOR_MEMORY_ONLY


def read(data: Path) -> list[Sample]:
    samples = []
    for table in (*FOR_FITTING, *FOR_MEMORY_ONLY):
        for row in read_table(data / "measured" / f"{table}.csv", CATALOG):
            if not isinstance(row, Row):
                raise click.ClickException(str(row[1]))
            samples.append(Sample(table, row))
    return samples


def fit(samples: list[Sample]) -> dict[str, float]:
    for sample in samples:
        for column in ("step_s", "tokens_per_s_per_dev", "mfu_pct") if not sample.is_timed else ():
            sample.row.cells.values.pop(column, None)  # type: ignore[attr-defined]
    rows = [sample.row for sample in samples if sample.table in FOR_FITTING]
    return calibration.calibrate(rows, CATALOG, unfitted(samples[0].key[0]))


@cache
def unfitted(runtime: str) -> Constants:
    return CATALOG.constants(
        planner.Hardware(name="", tflops=1, memory_gib=1, memory_gb_per_s=1, link_gb_per_s=1, network_gb_per_s=1),
        runtime,
    )


def predictions(samples: list[Sample], held_out: bool) -> Any:
    """Rows of step seconds, peak bytes and needed bytes."""
    result = np.zeros((3, len(samples)))
    for key in dict.fromkeys(sample.key for sample in samples):
        own = [at for at, sample in enumerate(samples) if sample.key == key]
        sizes = sorted({samples[at].size for at in own})
        for fold in range(min(MAX_FOLDS, len(sizes)) if held_out else 1):
            tested = [at for at in own if not held_out or sizes.index(samples[at].size) % MAX_FOLDS == fold]
            constants = CATALOG.constants(samples[own[0]].row.hardware, key[0])
            if held_out:
                rest = [samples[at] for at in own if at not in set(tested)]
                constants = calibration.with_values(unfitted(key[0]), fit(rest) if rest else {})
            groups = grouped([samples[at].row for at in tested], CATALOG)
            found = predict(groups, lambda group, constants=constants: constants)
            result[:, tested] = found.step_seconds, found.peak_bytes, found.needed_bytes
    return result


def scores(samples: list[Sample], measured: Any, predicted: Any) -> Iterator[tuple[str, int, float]]:
    seconds, peak, needed = predicted
    tables, timed = np.array([sample.table for sample in samples]), np.array([sample.is_timed for sample in samples])
    error = np.abs(seconds / measured - 1)
    nanotron = tables == "nanotron_ultrascale_h100"
    ran = np.array([sample.row.cells.values.get("status") == "ok" for sample in samples])
    fits = needed <= [sample.row.hardware.capacity_bytes for sample in samples]
    yield "nanotron: fits or not, right", nanotron.sum(), np.mean((fits == ran)[nanotron])
    yield "nanotron: step time, median", (nanotron & timed).sum(), np.median(error[nanotron & timed])
    contests: dict[Any, list[int]] = {}
    for at in np.flatnonzero(nanotron & timed):
        row = samples[at].row
        contests.setdefault((row.model, row.run.devices, row.run.global_batch), []).append(at)
    regrets = [
        measured[rows][seconds[rows].argmin()] / measured[rows].min() - 1 for rows in contests.values() if len(rows) > 2
    ]
    yield "nanotron: chosen plan within 15% of the measured best", len(regrets), np.mean(np.array(regrets) <= 0.15)
    yield "nanotron: how much slower it is, median", len(regrets), np.median(regrets)
    yield "nanotron: the same, mean", len(regrets), np.mean(regrets)
    is_16_bit = np.array([sample.row.run.dtype != "fp8" for sample in samples])
    for title, chosen in {
        "MPT bf16": (tables == "mosaic_mpt_fsdp") & is_16_bit,
        "B200": tables == "simumax_b200",
        "Korthikanti et al.": tables == "korthikanti_2022_a100",
        "Megatron 2021": tables == "megatron_2021_a100",
        "Megatron on H100": tables == "megatron_readme_h100",
        "torchtitan": tables == "torchtitan_h100",
        "Ascend A2": tables == "mindspeed_llm_throughput_a2",
    }.items():
        yield f"{title}: step time, mean", chosen.sum(), error[chosen].mean()
    chosen = tables == "maxtext_tpu"
    yield "TPU: MFU, mean", chosen.sum(), np.abs(measured / seconds - 1)[chosen].mean()
    peaks = np.array([(sample.row.measured("peak_alloc_gib") or np.nan) * 2**30 for sample in samples])
    for title, table in (("B200", "simumax_b200"), ("Ascend", "mindspeed_llm_ci_ascend")):
        chosen = (tables == table) & np.isfinite(peaks) & ["vocab" not in sample.row.defaulted for sample in samples]
        yield f"{title}: peak memory, mean", chosen.sum(), np.abs(peak / peaks - 1)[chosen].mean()


def report_ranks(samples: list[Sample]) -> None:
    errors = []
    for row in (
        sample.row for sample in samples if sample.table in FOR_MEMORY_ONLY and "vocab" not in sample.row.defaulted
    ):
        (group,) = grouped([row], CATALOG)
        peaks = group.pipeline.costs(
            group.runs, row.hardware, CATALOG.constants(row.hardware, row.run.runtime)
        ).peak_bytes[0]
        for rank, mebibytes in (pair.split(":") for pair in row.cells.text("rank_peak_alloc_mib", default="").split()):
            errors.append(abs(peaks[int(rank) * row.run.pp // row.run.devices] / 2**20 / float(mebibytes) - 1))
    click.echo(
        f"\nAscend memory of each of {len(errors)} ranks: "
        f"mean error {np.mean(errors):.1%}, median {np.median(errors):.1%}"
    )


def report_configs(data: Path) -> None:
    with open(data / "configs/hf/params.csv") as file:
        counts = {row["file"]: int(row["total_params"]) for row in csv.DictReader(file)}
    exact = sum(
        planner.read_config(data / "configs/hf" / name).model.parameters == count for name, count in counts.items()
    )
    click.echo(f"Parameter counts: {exact} of {len(counts)} exact")
    paths, refused = sorted(data.glob("configs/mindspeed_mm/*.json")), []
    for path in paths:
        try:
            planner.read_config(path)
        except HyperparError as error:
            refused.append(f"{path.name} ({'a stub' if 'is a stub' in str(error) else error})")
    click.echo(f"MindSpeed-MM configs: {len(paths) - len(refused)} of {len(paths)} parse; not {', '.join(refused)}")


def draw(samples: list[Sample], measured: Any, seconds: Any, path: Path) -> None:
    figure = Figure((6.4, 5.6), layout="constrained")
    axes = figure.subplots()
    for table in sorted(FOR_FITTING, key=lambda table: -sum(sample.table == table for sample in samples)):
        chosen = [sample.table == table and sample.is_timed and "step_s" in sample.row.cells for sample in samples]
        if any(chosen):
            axes.loglog(measured[chosen], seconds[chosen], ".", label=table.replace("_", " "), alpha=0.7)
    axes.axline((1, 1), (10, 10), color="black", linewidth=0.7)
    axes.set(xlabel="measured seconds for a step", ylabel="predicted, with the model's size left out of the fit")
    axes.legend()
    figure.savefig(path, dpi=100)


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--refit", is_flag=True, help="Rewrite the built-in constants, and stop.")
@click.option("--held-out/--no-held-out", default=True, help="Also refit without each model size, to predict it.")
@click.option("--chart", type=click.Path(path_type=Path), help="A PNG file to draw.")
def main(data: Path, refit: bool, held_out: bool, chart: Path | None) -> None:
    samples = read(data)
    if refit:
        keys = dict.fromkeys(sample.key for sample in samples)
        tables = [
            calibration.fitted_toml(*key, fit([sample for sample in samples if sample.key == key])) for key in keys
        ]
        FITTED.write_text("\n".join(["# Written by benchmarks/accuracy.py --refit.\n", *tables]))
        return
    measured = calibration.measured_seconds([sample.row for sample in samples], CATALOG)
    columns = [predictions(samples, False), *([predictions(samples, True)] if held_out else [])]
    click.echo("| measure | rows | fitted on all | size left out |\n|---|---|---|---|")
    for found in zip(*(scores(samples, measured, column) for column in columns), strict=True):
        click.echo(f"| {found[0][0]} | {found[0][1]} | {' | '.join(f'{value:.1%}' for _, _, value in found)} |")
    report_ranks(samples)
    report_configs(data)
    if chart:
        draw(samples, measured, columns[-1][0], chart)


if __name__ == "__main__":
    main()
