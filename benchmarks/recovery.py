"""The time from killing a rank to the first step after it: forked, respawned cold, and under torchrun."""

import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import click

from hyperpar.platform.addresses import free_ports

TRAINER = Path(__file__).parents[1] / "tests" / "support" / "trainer.py"
RANKS = {"torch": 4, "jax": 3, "mindspore": 2}
KILLS = 3


def seconds(launcher: list[str], platform: str) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        faults = [f"SIGKILL:{(number + 1) % RANKS[platform]}:{6 * number + 6}" for number in range(KILLS)]
        options = ["--nproc-per-node", str(RANKS[platform]), "--max-restarts", str(2 * KILLS)]
        script = [str(TRAINER), platform, scratch, str(6 * KILLS + 2), *faults]
        subprocess.run(
            [sys.executable, "-m", *launcher, *options, *script], check=True, capture_output=True, timeout=900
        )
        steps = [line.split() for line in Path(scratch, "steps").read_text().splitlines()]
        kills = [float(Path(scratch, fault).read_text()) for fault in faults]
        firsts = [float(at) for step, _, at, start in steps if int(step) == int(start) + 1]
        return median(min(at for at in firsts if at > kill) - kill for kill in kills)


@click.command(help=__doc__)
@click.option("--framework", "frameworks", type=click.Choice(list(RANKS)), multiple=True, default=list(RANKS))
def main(frameworks: list[str]) -> None:
    click.echo("| framework | ranks | `hyperpar run` | cold respawn | torchrun |\n|---|---|---|---|---|")
    for platform in frameworks:
        own = ["hyperpar", "run", "--platform", platform, "--backoff", "0"]
        torchrun = ["torch.distributed.run", "--master-addr", "127.0.0.1", "--master-port", str(*free_ports(1))]
        forked, *others = (seconds(launcher, platform) for launcher in (own, [*own, "--no-fork"], torchrun))
        cells = " | ".join(f"{other:.1f} s, {other / forked:.1f}x" for other in others)
        click.echo(f"| {platform} | {RANKS[platform]} | {forked:.2f} s | {cells} |")


if __name__ == "__main__":
    main()
