"""Carries a language model from PyTorch to JAX to MindSpore and back, on a different layout each time."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import click
import gpt2

import hyperpar as hp
from hyperpar.testing import run_ranks

HERE = Path(__file__).resolve().parent
QUIET_CPU = {
    "JAX_PLATFORMS": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}
STAGES = [
    ("torch_save.py", 4, "PyTorch, 4 processes on a 2x2 mesh: shard and save"),
    ("jax_relay.py", 2, "JAX, 2 processes of 2 devices on a 4-way mesh: load and save"),
    ("mindspore_relay.py", 2, "MindSpore, 2 processes on a 2-way Layout: load and save"),
    ("torch_load.py", 3, "PyTorch, 3 processes under FSDP2: load and run"),
]


@click.command(help=__doc__)
@click.option("--small", is_flag=True, help="Use a small random model instead of downloading distilgpt2.")
@click.option("--keep", type=click.Path(file_okay=False, path_type=Path), help="Leave the checkpoints in this folder.")
def main(small: bool, keep: Path | None) -> None:
    if keep is not None and keep.exists() and any(keep.iterdir()):
        raise click.UsageError(f"{keep} is not empty; name a new folder")
    os.environ.update(QUIET_CPU)
    with tempfile.TemporaryDirectory() as scratch:
        work = keep or Path(scratch)
        work.mkdir(parents=True, exist_ok=True)
        model = gpt2.fetch(Path(scratch, "model"), small=small)
        for number, (script, world_size, title) in enumerate(STAGES, 1):
            click.secho(f"\n{number}. {title}", bold=True)
            started = time.monotonic()
            try:
                run_ranks([sys.executable, HERE / script, model, work], world_size, timeout=900)
            except hp.HyperparError as error:
                raise click.ClickException(str(error)) from None
            report = work / gpt2.REPORT
            for line in json.loads(report.read_text()):
                click.echo(f"   {line}")
            report.unlink()
            click.echo(f"   ({time.monotonic() - started:.0f} s, with the processes' start-up)")
    click.secho("\nThe model came through three frameworks and four layouts unchanged.", bold=True)
    if keep is not None:
        click.echo(f"The checkpoints are in {keep}; try `hyperpar inspect` and `hyperpar diff` on them.")


if __name__ == "__main__":
    main()
