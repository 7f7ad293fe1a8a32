"""Measures hyperpar, each framework's own checkpoints and the floor in turn, and prints the ratios."""

import json
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import click
from matplotlib.figure import Figure
from workloads import TITLES, WORKLOADS

from hyperpar.testing import run_ranks

PEERS = {"torch": "DCP", "jax": "Orbax", "mindspore": "MindSpore"}
RANKS = {"torch": 2, "jax": 1, "mindspore": 1}
OPERATIONS = ("save", "load", "reshard", "cold load", "stall")


class Result(NamedTuple):
    framework: str
    workload: str
    operation: str
    seconds: float
    over_floor: float
    speedup: float | None
    extra_bytes: int
    peer_extra_bytes: int | None

    def row(self) -> str:
        speedup = "" if self.speedup is None else f"{self.speedup:.1f}x {PEERS[self.framework]}"
        memory = [max(0, size) >> 20 for size in (self.extra_bytes, self.peer_extra_bytes) if size is not None]
        cells = (self.framework, self.operation, f"{self.seconds:.3f}", f"{self.over_floor:.2f}", speedup)
        return f"| {' | '.join(cells)} | {' / '.join(map(str, memory))} |"


def measure(framework: str, workload: str, directory: Path | None, rounds: int, peers: bool) -> list[Result]:
    with tempfile.TemporaryDirectory(dir=directory) as scratch:
        job = [sys.executable, Path(__file__).with_name(f"job_{framework}.py"), workload, scratch, str(rounds)]
        names = ["floor", "hyperpar", *(["peer"] if peers else [])]
        output = run_ranks([*job, *names], RANKS[framework], timeout=3600, env={"JAX_PLATFORMS": "cpu"})[0]
    rows: dict[tuple[str, str], list[Any]] = {}
    for row in (json.loads(line) for line in output.splitlines() if line.startswith('{"round"')):
        rows.setdefault((row["contender"], row["operation"]), []).append(row)
    results = []
    for operation in OPERATIONS:
        own, floor, peer = (rows.get((name, operation)) for name in ("hyperpar", "floor", "peer"))
        if own and floor:
            seconds = median(row["seconds"] for row in own[1:])
            ratios = _ratio(own, floor), _ratio(peer, own) if peer else None
            results.append(Result(framework, workload, operation, seconds, *ratios, _peak(own), peer and _peak(peer)))
    return results


def _ratio(these: list[Any], those: list[Any]) -> float:
    """Of the same round, so that a slow spell of the machine affects both."""
    return float(median(this["seconds"] / that["seconds"] for this, that in zip(these[1:], those[1:], strict=True)))


def _peak(rows: list[Any]) -> int:
    return int(max(row["extra_bytes"] for row in rows))


def draw(results: list[Result], path: Path) -> None:
    workloads = list(dict.fromkeys(result.workload for result in results))
    figure = Figure((4 * len(workloads), 4.2), layout="constrained")
    for axes, workload in zip(figure.subplots(1, len(workloads), squeeze=False)[0], workloads, strict=True):
        shown = [result for result in results if result.workload == workload and result.speedup]
        labels = [f"{PEERS[result.framework]} {result.operation}" for result in shown]
        colours = [f"C{list(PEERS).index(result.framework)}" for result in shown]
        axes.bar_label(axes.barh(labels, [result.speedup for result in shown], color=colours), fmt="%.1fx", padding=2)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=TITLES[workload], xlabel="hyperpar is this many times faster")
        axes.margins(x=0.2)
        axes.invert_yaxis()
    figure.savefig(path, dpi=90)


@click.command(help=__doc__)
@click.option("--framework", "frameworks", type=click.Choice(list(PEERS)), multiple=True, default=list(PEERS))
@click.option("--workload", "workloads", type=click.Choice(list(WORKLOADS)), multiple=True, default=list(WORKLOADS))
@click.option("--rounds", type=click.IntRange(1), default=5, show_default=True)
@click.option("--peers/--no-peers", default=True)
@click.option("--directory", type=click.Path(exists=True, path_type=Path), help="On the disk to measure.")
@click.option("--chart", type=click.Path(path_type=Path), help="A PNG file to draw.")
def main(
    frameworks: list[str], workloads: list[str], rounds: int, peers: bool, directory: Path | None, chart: Path | None
) -> None:
    results = []
    for workload in workloads:
        click.echo(f"\n### {TITLES[workload].capitalize().replace('gb', 'GB')}\n")
        click.echo("| framework | operation | seconds | time / floor's | faster than | extra MiB, own / peer's |")
        click.echo("|---|---|---|---|---|---|")
        for framework in frameworks:
            for result in measure(framework, workload, directory, rounds, peers):
                results.append(result)
                click.echo(result.row())
    if chart:
        draw(results, chart)


if __name__ == "__main__":
    main()
