"""One process, against MindSpore's own checkpoints."""

import os
import sys
from pathlib import Path
from typing import Any

import mindspore as ms
import numpy as np
from measuring import Contender, Floor, Hyperpar, compete
from workloads import WORKLOADS

import hyperpar as hp

hp.init("mindspore")
SHAPES = WORKLOADS[sys.argv[1]]


def model(seed: int) -> Any:
    cell, generator = ms.nn.Cell(), np.random.default_rng(seed)
    for name, shape in SHAPES.items():
        setattr(cell, name, ms.Parameter(ms.Tensor(generator.random(shape, np.float32)), name=name))
    return cell


STATE, TARGETS = model(0), (model(1), model(1))


class Own(Contender):
    """It does not call fsync, so that is added."""

    operations = ("save", "load")

    def save(self, path: Path) -> None:
        path.mkdir()
        ms.save_checkpoint(STATE, str(path / "model.ckpt"))
        with open(path / "model.ckpt", "rb") as file:
            os.fsync(file.fileno())

    def load(self, path: Path, columns: bool) -> Any:
        ms.load_checkpoint(str(path / "model.ckpt"), TARGETS[1])
        return TARGETS[1]


def check(loaded: Any) -> None:
    name = next(iter(SHAPES))
    if not np.array_equal(getattr(loaded, name).asnumpy(), getattr(STATE, name).asnumpy()):
        raise SystemExit(f"{name} did not load as it was saved")


floor = Floor([parameter.asnumpy() for parameter in STATE.get_parameters()], 0)
floor.operations = ("save", "load", "stall")
compete({"floor": floor, "hyperpar": Hyperpar(STATE, TARGETS[0], None), "peer": Own()}, check)
