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

KEPT_COUNTS = (50, 500, 5000)
WARM_UP_SAVES = 5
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
    """The runs take turns, so that all meet the same disk. The mean counts the occasional listing too."""
    with tempfile.TemporaryDirectory() as scratch:
        runs = {count: long_run(Path(scratch, str(count)), count) for count in KEPT_COUNTS}
        times: dict[int, list[float]] = {count: [] for count in runs}
        for number in range(1, WARM_UP_SAVES + SAVES + 1):
            for count, run in runs.items():
                began = time.perf_counter()
                run.save(1000 * count + number, {}, metric=1.0, wait=True)
                times[count].append(time.perf_counter() - began)
    means = {count: mean(measured[WARM_UP_SAVES:]) for count, measured in times.items()}
    print("\n| kept steps | an empty save, ms | over the shortest run's | a job's first saves, extra seconds |")
    print("|---|---|---|---|")
    for count, usual in means.items():
        at_first = sum(times[count][:WARM_UP_SAVES]) - WARM_UP_SAVES * usual
        print(f"| {count:,} | {usual * 1000:.1f} | {usual / means[KEPT_COUNTS[0]]:.2f}x | {at_first:.2f} |")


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
