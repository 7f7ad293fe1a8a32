"""Trains one transformer in PyTorch, then JAX, then MindSpore, and plots its loss against an unbroken PyTorch run."""

import importlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click
import numpy as np
from matplotlib.figure import Figure
from task import Batches

import hyperpar as hp

FRAMEWORKS = {"torch": "PyTorch", "jax": "JAX", "mindspore": "MindSpore"}
TOLERANCE = 1e-5  # a float32 loss near 2 is rounded to 2.4e-7, and training compounds that


def train(framework: str, directory: Path, until: int, ignore: tuple[str, ...] = ()) -> list[float]:
    """Continues the run in `directory`, whichever framework saved it, and returns every loss since its start."""
    hp.init(framework)
    program = importlib.import_module(f"in_{framework}")
    model, optimizer = program.build()
    state = {"model": model, "optimizer": optimizer, "data": Batches(), "losses": []}
    with hp.Checkpointer(directory, rules=program.RULES) as checkpoints:
        resumed = checkpoints.resume(state, ignore=ignore)
        state = resumed.state
        for _ in range(resumed.step or 0, until):
            loss = program.train_step(state["model"], state["optimizer"], *next(state["data"]))
            state["losses"].append(float(loss))
        checkpoints.save(until, state)
    return state["losses"]


def plot(path: Path, unbroken: np.ndarray, carried: np.ndarray, reset: np.ndarray) -> None:
    figure = Figure(figsize=(8, 5), layout="constrained")
    losses, gaps = figure.subplots(2, sharex=True, height_ratios=(3, 2))
    steps, leg = np.arange(1, len(unbroken) + 1), len(unbroken) // len(FRAMEWORKS)
    losses.plot(steps, unbroken, color="0.75", linewidth=4, label="unbroken, in PyTorch")
    for curve, color, label in (reset, "C1", "carried without Adam's state"), (carried, "C0", "carried with it"):
        losses.plot(steps, curve, color=color, linewidth=1, label=label)
        gaps.plot(steps, abs(curve - unbroken), color=color, linewidth=1)
    for index, title in enumerate(FRAMEWORKS.values()):
        losses.text((index + 0.5) * leg, 1.02, title, ha="center", transform=losses.get_xaxis_transform())
    for axes in losses, gaps:
        for boundary in range(leg, len(unbroken), leg):
            axes.axvline(boundary + 0.5, color="0.4", linestyle=":", linewidth=1)
    losses.set(ylabel="loss", xlim=(0, len(unbroken)))
    losses.legend(frameon=False)
    gaps.set_yscale("symlog", linthresh=1e-7, linscale=0.5)
    gaps.set(xlabel="step", ylabel="distance from unbroken", ylim=(0, 1), yticks=[0, 1e-6, 1e-4, 1e-2, 1])
    figure.savefig(path, dpi=100)


@click.command(help=__doc__)
@click.argument("out", type=click.Path(file_okay=False, path_type=Path))
@click.option("--steps", default=40, show_default=True, type=click.IntRange(2), help="Steps in each framework.")
def main(out: Path, steps: int) -> None:
    if out.exists() and any(out.iterdir()):
        raise click.UsageError(f"{out} is not empty; name a new folder")
    os.environ.update(JAX_PLATFORMS="cpu", CUDA_VISIBLE_DEVICES="")
    for index, (framework, title) in enumerate(FRAMEWORKS.items()):
        until = (index + 1) * steps
        # Each framework has a process of its own, so nothing but the checkpoint reaches the next.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            if index == 0:
                unbroken = process.submit(train, framework, out / "unbroken", len(FRAMEWORKS) * steps).result()
            carried = process.submit(train, framework, out / "carried", until).result()
            reset = process.submit(train, framework, out / "reset", until, ("optimizer",)).result()
        click.echo(f"{title:<9} to step {until:>3}: loss {carried[-1]:.7f}, unbroken {unbroken[until - 1]:.7f}")
    unbroken, carried, reset = map(np.array, (unbroken, carried, reset))
    plot(out / "carry.png", unbroken, carried, reset)
    difference = abs(carried - unbroken).max()
    click.echo(f"Largest difference with Adam's state: {difference:.1e}")
    click.echo(f"Largest difference without it:        {abs(reset - unbroken).max():.1e}")
    click.echo(f"The plot and the checkpoints are in {out}")
    if not difference <= TOLERANCE:
        raise click.ClickException(f"the carried run differs by more than {TOLERANCE:g}, the allowance for rounding")


if __name__ == "__main__":
    main()
