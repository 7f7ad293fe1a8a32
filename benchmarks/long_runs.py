"""What a Checkpointer's save costs as its run grows, and what its check for NaNs costs."""

import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import mean, median

import numpy as np
from workloads import small_tensors, transformer

import hyperpar as hp
from hyperpar.checkpoint.naming import step_name

SAVES = 100
ROUNDS = 9


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def long_run(run: Path, kept_count: int) -> hp.Checkpointer:
    hp.save(run / step_name(0), {})
    for number in range(1, kept_count):
        shutil.copytree(run / step_name(0), run / step_name(1000 * number))
    checkpoints = hp.Checkpointer(run, keep=3, keep_every=1000, keep_best=1)
    checkpoints.resume({})
    return checkpoints


def growth() -> None:
    """The two runs take turns, so that both meet the same disk. The mean counts the occasional listing too."""
    with tempfile.TemporaryDirectory() as scratch:
        runs = {count: long_run(Path(scratch, str(count)), count) for count in (50, 5000)}
        times: dict[int, list[float]] = {count: [] for count in runs}
        for number in range(1, SAVES + 6):
            for count, run in runs.items():
                began = time.perf_counter()
                run.save(1000 * count + number, {}, metric=1.0, wait=True)
                times[count].append(time.perf_counter() - began)
    short, long = (mean(measured[5:]) for measured in times.values())
    print(f"an empty save: {short * 1000:.1f} ms with 50 kept steps, and {long / short:.2f}x that with 5,000")
    print(f"once for each job, looking for the best of 5,000: {sum(times[5000][:5]) - 5 * long:.2f} s")


def checking(state: dict[str, np.ndarray]) -> tuple[float, float]:
    """A Checkpointer's stall and whole save, over those of `save_async`, which does not check."""
    stalls = []
    wholes = []
    with tempfile.TemporaryDirectory() as scratch, hp.Checkpointer(Path(scratch, "run")) as checkpoints:
        for step in range(ROUNDS + 1):
            began = time.perf_counter()
            saving = hp.save_async(Path(scratch, "plain"), state)
            plain_stall = time.perf_counter() - began
            plain_whole = plain_stall + seconds(saving.result)
            shutil.rmtree(Path(scratch, "plain"))

            began = time.perf_counter()
            checkpoints.save(step, state)
            stall = time.perf_counter() - began
            stalls.append(stall / plain_stall)
            wholes.append((stall + seconds(checkpoints.wait)) / plain_whole)
            shutil.rmtree(Path(scratch, "run", step_name(step)))
    return median(stalls[1:]), median(wholes[1:])


if __name__ == "__main__":
    growth()
    print("\n| a Checkpointer's save, over `save_async` | stall | until it is durable |\n|---|---|---|")
    for title, shapes in (("a 1 GB transformer", transformer()), ("5,000 small tensors", small_tensors(5000))):
        stall_ratio, whole_ratio = checking({name: np.ones(shape, np.float32) for name, shape in shapes.items()})
        print(f"| {title} | {stall_ratio:.2f}x | {whole_ratio:.2f}x |")
