"""Resizes a ZeRO-3 run from three ranks to two, with hyperpar and with DeepSpeed's universal checkpoints in turn."""

import json
import math
import os
import re
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any

import click
import psutil
from measuring import peak_of_command

from hyperpar.testing import run_ranks

RANKS = {"write": 3, "to_universal": 1, "load_universal": 2, "load_with_hyperpar": 2}
CONTENDERS = {"DeepSpeed": ["to_universal", "load_universal"], "hyperpar": ["load_with_hyperpar"]}
TITLES = {
    "to_universal": "`ds_to_universal`",
    "load_universal": "DeepSpeed's load of its output",
    "load_with_hyperpar": "hyperpar's load",
}
SAMPLE_SECONDS = 0.01


def run_part(part: str, scratch: Path, gigabytes: int = 1) -> dict[str, Any]:
    job = [sys.executable, Path(__file__).with_name("job_zero.py"), part, scratch, str(gigabytes)]
    environment = {"DS_ACCELERATOR": "cpu", "HOME": str(scratch)}  # DeepSpeed keeps caches in the home directory
    # Every process has one thread. `ds_to_universal` is faster that way, since it has several workers of its own.
    output = run_ranks(job, RANKS[part], timeout=3600, env=environment)[0]
    return next(json.loads(line) for line in output.splitlines() if line.startswith('{"part"'))


def memory_of_part(part: str, scratch: Path) -> int:
    """The greatest rise in the memory of all the part's processes together. Watching it would disturb a timing."""
    samples = []
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run_part, part, scratch)
        while not wait([running], SAMPLE_SECONDS).done:
            if (scratch / "working").exists():
                samples.append(sum(map(allocated_bytes, psutil.Process().children(recursive=True))))
        running.result()
    return max(samples) - samples[0]


def allocated_bytes(process: psutil.Process) -> int:
    """Mapped files do not count, since the kernel can drop them. Pages that forked workers share count once."""
    with suppress(OSError):
        text = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
        return 1024 * sum(map(int, re.findall(r"Pss_(?:Anon|Shmem):\s+(\d+)", text)))
    return 0


def size_of(directory: Path) -> int:
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


def resize(scratch: Path, rounds: int) -> None:
    expected = run_part("write", scratch)["sums"]
    os.sync()
    memory = {part: memory_of_part(part, scratch) for part in TITLES}  # this also warms up
    written = size_of(scratch / "universal")
    results: dict[str, list[dict[str, Any]]] = {part: [] for part in TITLES}
    for number in range(rounds):
        shutil.rmtree(scratch / "universal")
        for name in sorted(CONTENDERS, reverse=bool(number % 2)):
            os.sync()
            for part in CONTENDERS[name]:
                results[part].append(run_part(part, scratch))
            if not all(map(math.isclose, results[part][-1]["sums"], expected)):
                sys.exit(f"{name} did not load what was saved")

    size = size_of(scratch / "run")
    seconds = {part: [result["seconds"] for result in results[part]] for part in TITLES}
    click.echo(f"| resizing {size / 1e9:.2f} GB from 3 ranks to 2 | seconds | peak MB |\n|---|---|---|")
    for part, title in TITLES.items():
        click.echo(f"| {title} | {median(seconds[part]):.2f} | {memory[part] / 1e6:.0f} |")
    speedups = [(convert + load) / own for convert, load, own in zip(*seconds.values(), strict=True)]
    peer_memory = max(memory[part] for part in CONTENDERS["DeepSpeed"])
    click.echo(
        f"\nhyperpar is {median(speedups):.1f} times as fast ({min(speedups):.1f} to {max(speedups):.1f}), and takes "
        f"{memory['load_with_hyperpar'] / peer_memory:.2f} times the memory. A rank reads at most "
        f"{results['load_with_hyperpar'][0]['bytes_read'] / size:.2f} of the checkpoint's bytes. "
        f"DeepSpeed writes {written / 1e9:.2f} GB, and hyperpar nothing."
    )


def stream(scratch: Path) -> None:
    run_part("write", scratch, gigabytes=4)
    run = scratch / "run"
    click.echo(f"\n| a ZeRO-3 checkpoint of {size_of(run) / 1e9:.2f} GB | seconds | peak MB |\n|---|---|---|")
    for command, *arguments in (("verify", run), ("convert", run, scratch / "converted")):
        began = time.perf_counter()
        peak = peak_of_command(command, *arguments)
        click.echo(f"| `hyperpar {command}` | {time.perf_counter() - began:.0f} | {peak / 1e6:.0f} |")


@click.command(help=__doc__)
@click.option("--rounds", type=click.IntRange(1), default=5, show_default=True)
@click.option(
    "--large/--no-large", default=True, help="Also verify and convert 4 GB. Writing that takes 12 GB of memory."
)
@click.option("--directory", type=click.Path(exists=True, path_type=Path), help="On the disk to measure.")
def main(rounds: int, large: bool, directory: Path | None) -> None:
    with tempfile.TemporaryDirectory(dir=directory) as scratch:
        resize(Path(scratch), rounds)
    if large:
        with tempfile.TemporaryDirectory(dir=directory) as scratch:
            stream(Path(scratch))


if __name__ == "__main__":
    main()
