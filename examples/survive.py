"""Fine-tunes distilgpt2 on four processes, loses one for good, carries on with fewer, and exports the model."""

import subprocess
import sys
from pathlib import Path

import click
import numpy as np
from matplotlib.figure import Figure
from relay.gpt2 import fetch

import hyperpar as hp

TRAIN = Path(__file__).with_name("survive_train.py")
TOLERANCE = 1e-4  # float32 sums in another order, compounded by training


def train(model: Path, out: Path, steps: int, lose_at: int) -> np.ndarray:
    launcher = [sys.executable, "-m", "hyperpar", "run", "--nproc-per-node", "2:4", "--log-dir", out / "logs"]
    options = ["--preload", "transformers.models.gpt2.modeling_gpt2"]
    if subprocess.run([*launcher, *options, TRAIN, model, out, str(steps), str(lose_at)]).returncode:
        raise click.ClickException("training failed")
    return np.array(hp.read(out / "checkpoints")["losses"])


def plot(path: Path, unbroken: np.ndarray, survived: np.ndarray, lost_at: int) -> None:
    figure, steps = Figure((7, 3.6), layout="constrained"), range(1, len(unbroken) + 1)
    axes = figure.subplots()
    axes.plot(steps, unbroken, color="0.75", linewidth=6, label="unbroken, on 4 processes")
    axes.plot(steps, survived, "o-", markersize=4, label="loses a worker, replans and reshards")
    axes.axvline(lost_at + 0.5, color="C3", linestyle="--", label="the worker is lost")
    axes.set(xlabel="step", ylabel="loss")
    axes.legend()
    figure.savefig(path, dpi=100)


@click.command(help=__doc__)
@click.argument("out", type=click.Path(file_okay=False, path_type=Path))
@click.option("--steps", type=click.IntRange(6), default=12, show_default=True)
@click.option("--small", is_flag=True, help="Use a small random model, which needs no download.")
def main(out: Path, steps: int, small: bool) -> None:
    if out.exists() and any(out.iterdir()):
        raise click.UsageError(f"{out} is not empty; name a new folder")
    model, lost_at = fetch(out / "start", small=small), steps // 2 + 1
    click.echo("A run that loses a worker:")
    survived = train(model, out, steps, lost_at)
    click.echo("An unbroken run:")
    unbroken = train(model, out / "unbroken", steps, -1)
    hp.convert(out / "checkpoints", out / "hf", to="hf", select="model", assets=model)
    plot(out / "loss.png", unbroken, survived, lost_at)
    click.echo(f"The losses differ by at most {(difference := abs(survived - unbroken).max()):.1e}.")
    click.echo(f"The plot is {out / 'loss.png'}, and transformers opens {out / 'hf'}.")
    if not difference <= TOLERANCE:
        raise click.ClickException(f"that is more than {TOLERANCE:g}, the allowance for rounding")


if __name__ == "__main__":
    main()
