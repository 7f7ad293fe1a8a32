"""Random tensors and layouts, with plain NumPy slicing as the oracle."""

import json

import numpy as np

import hyperpar as hp
from hyperpar import dtypes
from hyperpar.formats.native.manifest import MANIFEST_NAME, checksum


def random_array(rng, shape, dtype):
    """Random bits, so NaNs of every kind occur."""
    count = int(np.prod(shape)) * dtypes.itemsize(dtype)
    data = rng.integers(0, 2 if dtype == "bool" else 256, count, np.uint8)
    return data.view(dtypes.numpy_dtype(dtype)).reshape(shape)


def random_layout(rng, shape, world_size):
    """For each rank, disjoint (offset, size) boxes. Together they cover the tensor, some more than once."""
    boxes = [((0,) * len(shape), shape)]
    for _ in range(rng.integers(0, 7) if shape else 0):
        offset, size = boxes.pop(rng.integers(len(boxes)))
        dim = rng.integers(len(shape))
        cut = int(rng.integers(0, size[dim] + 1))
        boxes.append((offset, _with(size, dim, cut)))
        boxes.append((_with(offset, dim, offset[dim] + cut), _with(size, dim, size[dim] - cut)))
    layout = [[] for _ in range(world_size)]
    for box in boxes:
        for rank in rng.choice(world_size, rng.integers(1, world_size + 1), replace=False):
            layout[rank].append(box)
    return layout


def cut(array, boxes, fresh=False):
    """The boxes of `array` as one Sharded: strided views of it, or zeros to load into."""
    source = np.zeros_like(array) if fresh else array
    parts = [source[(*(slice(at, at + n) for at, n in zip(*box, strict=True)), ...)] for box in boxes]
    return hp.Sharded(parts, global_shape=array.shape, offset=[offset for offset, _ in boxes])


def rows(array, rank, world_size, dim=0):
    """A copy of this rank's part of an even split, or as even as it can be."""
    parts = np.array_split(array, world_size, axis=dim)
    offset = _with((0,) * array.ndim, dim, sum(part.shape[dim] for part in parts[:rank]))
    return hp.Sharded(parts[rank].copy(), global_shape=array.shape, offset=offset)


def same_bits(first, second):
    return (first.shape, first.dtype, first.tobytes()) == (second.shape, second.dtype, second.tobytes())


def data_files(path):
    return sorted(path.glob("*.safetensors"))


def flip_bit(file, position, bit=0):
    data = bytearray(file.read_bytes())
    data[position] ^= 1 << bit
    file.write_bytes(data)


def edit_manifest(path, edit):
    """Changes the manifest's body and gives it a valid checksum, as a faulty or hostile writer would."""
    file = path / MANIFEST_NAME
    envelope = json.loads(file.read_text())
    edit(envelope["body"])
    envelope["checksum"] = checksum(json.dumps(envelope["body"]).encode())
    file.write_text(json.dumps(envelope))


def _with(values, dim, value):
    return (*values[:dim], value, *values[dim + 1 :])
