"""One rank of `job.py FRAMEWORK FOLDER [save] [load]`: saves by rows, and loads every framework's save by columns."""

import sys
from pathlib import Path

import numpy as np

import hyperpar as hp
from hyperpar.platform import codec
from hyperpar.testing.tensors import random_values
from tests.interop.natives import NATIVES, own_part

SHARED_DTYPES = [
    *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128", "float8_e4m3fn", "float8_e5m2"),
]
SHAPES = {"native": (12, 12), "uneven": (7, 2)}
PLAIN = {"step": 2**70, "betas": (0.9, None), "name": "é"}


def tensors(source):
    """Different for each source, so that loading the wrong checkpoint shows."""
    shapes = {f"{kind}-{dtype}": (shape, dtype) for kind, shape in SHAPES.items() for dtype in SHARED_DTYPES}
    shapes |= {"whole-scalar": ((), "int64"), "whole-empty": ((0, 3), "float32"), "whole-vector": ((5,), "bfloat16")}
    at = list(NATIVES).index(source)
    return {name: random_values((3, *shape), dtype)[at, ...] for name, (shape, dtype) in shapes.items()}


def main(framework, folder, *actions):
    native = NATIVES[framework]()
    platform = hp.init(framework, timeout=200)
    rank, size = platform.get_rank(), platform.get_world_size()

    def place(name, values, dim):
        if name.startswith("whole"):
            return [0] * values.ndim, native.plain(values)
        offset, part = own_part(values, dim, rank, size)
        if name.startswith("uneven"):
            return offset, hp.Sharded(native.plain(part), values.shape, offset)
        return offset, native.split(values, dim, rank, size)

    if "save" in actions:
        state = {name: place(name, values, dim=0)[1] for name, values in tensors(framework).items()}
        hp.save(Path(folder, framework), state | PLAIN)
    for source in NATIVES if "load" in actions else ():
        placed = {name: place(name, np.zeros_like(values), dim=1) for name, values in tensors(source).items()}
        state = {name: tensor for name, (_, tensor) in placed.items()} | {"step": 0, "betas": (0.0, None), "name": ""}
        loaded = hp.load(Path(folder, source), state)
        held = {
            name: native.parts(loaded[name].local if name.startswith("uneven") else loaded[name], offset)
            for name, (offset, _) in placed.items()
        }
        result = held, {name: loaded[name] for name in PLAIN}
        Path(folder, f"{source}-to-{framework}.{rank}").write_bytes(codec.dumps(result))
    platform.stop()


if __name__ == "__main__":
    main(*sys.argv[1:])
