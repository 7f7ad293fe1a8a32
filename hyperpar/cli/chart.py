"""Draws an estimate."""

import numpy as np

from hyperpar.errors import InvalidValueError, StorageError
from hyperpar.planner import Estimate


def draw(result: Estimate, path: str) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise InvalidValueError("--chart needs matplotlib; install hyperpar[plots]") from None

    figure = Figure((10, 4), layout="constrained")
    memory, time = figure.subplots(1, 2, width_ratios=(2, 1))
    parts = [stage.memory | {"overhead": stage.overhead_bytes} for stage in result.stages]
    below = np.zeros(len(parts))
    for name in parts[0]:
        sizes = np.array([part[name] for part in parts]) / 2**30
        memory.bar(range(len(parts)), sizes, bottom=below, label=name)
        below += sizes
    memory.axhline(result.hardware.memory_gib, color="black", linestyle="--", label="capacity")
    memory.set(xlabel="stage", ylabel="GiB", xticks=range(0, len(parts), len(parts) // 16 + 1))
    memory.legend(loc="upper left", bbox_to_anchor=(1, 1))
    time.barh(list(result.time), list(result.time.values()))
    time.set(xlabel="seconds of a step")
    try:
        figure.savefig(path)
    except (OSError, ValueError) as error:
        raise StorageError(f"cannot write {path}: {error}") from None
