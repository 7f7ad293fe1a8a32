"""How time and memory grow, how much a reshard reads, and how long importing takes."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from measuring import reset_peak, status
from workloads import Shapes, small_tensors, transformer

import hyperpar as hp
from hyperpar.checkpoint.locate import open_checkpoint
from hyperpar.formats.reader import read_box
from hyperpar.layout import Box
from hyperpar.storage import open_storage

ROUNDS = 5


def cost(run: Callable[[], object]) -> tuple[float, float]:
    resident, began = reset_peak(), time.perf_counter()
    run()
    return time.perf_counter() - began, max(0, status("VmHWM") - resident) / 2**20


def save_and_load(shapes: Shapes) -> tuple[float, float, float]:
    state, rounds = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}, []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as path:
            rounds.append((*cost(partial(hp.save, path, state)), *cost(partial(hp.load, path, state))))
    saves, save_memory, loads, load_memory = zip(*rounds, strict=True)
    return median(saves), median(loads), max(save_memory + load_memory)


def growth() -> None:
    print("| ten times the | save time | load time | extra MiB |\n|---|---|---|---|")
    wide, narrow = ({str(number): (rows, 2560) for number in range(100)} for rows in (1000, 100))
    for title, *pair in (
        ("bytes: 0.1 to 1 GB", narrow, wide),
        ("tensors: 5,000 to 50,000", *map(small_tensors, (5000, 50000))),
    ):
        small, large = map(save_and_load, pair)
        print(
            f"| {title} | {large[0] / small[0]:.1f}x | {large[1] / small[1]:.1f}x | {small[2]:.0f} to {large[2]:.0f} |"
        )


def amplification() -> None:
    print("\n| load of the transformer | bytes read / bytes needed |\n|---|---|")
    shapes = transformer(layers=2)
    with tempfile.TemporaryDirectory() as path:
        hp.save(path, {name: np.ones(shape, np.float32) for name, shape in shapes.items()})
        for dim, parts in ((0, 2), (0, 3), (0, 7), (-1, 2), (-1, 8)):
            storage, needed = open_storage(Path(path)), 0
            reader = open_checkpoint(storage)
            for name, shape in shapes.items():
                for part in range(parts):
                    start, stop = (shape[dim] * edge // parts for edge in (part, part + 1))
                    needed += read_box(
                        reader, name, Box.whole(shape).along(dim % len(shape), start, stop - start)
                    ).nbytes
            ratio = storage.traffic.totals().bytes_read / needed
            print(f"| by {'columns' if dim else 'rows'} on {parts} ranks | {ratio:.2f} |")


def importing() -> None:
    def seconds(code: str) -> float:
        timed = f"import time; began = time.perf_counter(); {code}; print(time.perf_counter() - began)"
        return float(subprocess.run([sys.executable, "-c", timed], check=True, capture_output=True).stdout)

    print("\n| statement | time / that of `import numpy` |\n|---|---|")
    for code in ("import hyperpar", "from hyperpar import save"):
        print(f"| `{code}` | {median(seconds(code) / seconds('import numpy') for _ in range(3 * ROUNDS)):.2f} |")


if __name__ == "__main__":
    growth()
    amplification()
    importing()
