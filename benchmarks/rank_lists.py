"""What a `PerRank` list of many small tensors costs, against pickling the same list. All times are of the CPU."""

import pickle
import tempfile
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import hyperpar as hp

COUNT = 40_000
ROUNDS = 5


def cpu_seconds(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def measure(convert: Callable[[Any], Any], path: Path) -> dict[str, tuple[float, float]]:
    """For each operation, hyperpar's time and pickle's."""
    saved = [convert(np.full(8, number, np.float32)) for number in range(COUNT)]
    full = [convert(np.zeros(8, np.float32)) for _ in range(COUNT)]
    empty: list[Any] = []

    # Only this thread's time is the stall, since another writes meanwhile.
    began = time.thread_time()
    saving = hp.save_async(path, {"own": hp.PerRank(saved)})
    stall = time.thread_time() - began
    saving.result()
    into_empty = cpu_seconds(lambda: hp.load(path, {"own": hp.PerRank(empty)}))
    into_full = cpu_seconds(lambda: hp.load(path, {"own": hp.PerRank(full)}))
    assert empty[-1].tolist() == full[-1].tolist() == saved[-1].tolist()

    pickled: list[bytes] = []
    dumping = cpu_seconds(lambda: pickled.append(pickle.dumps(saved)))
    loading = cpu_seconds(lambda: pickle.loads(pickled[0]))
    return {
        "stall": (stall, dumping),
        "load into an empty list": (into_empty, loading),
        "load into a full list": (into_full, loading),
    }


def main() -> None:
    converters: dict[str, Callable[[Any], Any]] = {"NumPy": np.asarray}
    if find_spec("torch") is not None:
        import torch

        converters["PyTorch"] = torch.tensor
    print(f"| {COUNT:,} tensors of | operation | seconds | time / pickle's |\n|---|---|---|---|")
    for framework, convert in converters.items():
        with tempfile.TemporaryDirectory() as scratch:
            rounds = [measure(convert, Path(scratch, str(number))) for number in range(ROUNDS)]
        for operation in rounds[0]:
            times = [measured[operation] for measured in rounds]
            ratio = median(own / peer for own, peer in times)
            print(f"| {framework} | {operation} | {median(own for own, _ in times):.3f} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
