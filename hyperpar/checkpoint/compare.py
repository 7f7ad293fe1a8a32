"""Compares two checkpoints bit for bit, a bounded slab at a time."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from hyperpar import dtypes
from hyperpar.checkpoint.source import Source
from hyperpar.layout import Box
from hyperpar.platform import codec

_SLAB_ELEMENTS = 2 << 20


class Difference(NamedTuple):
    name: str
    kind: Literal["only_in_a", "only_in_b", "type", "value"]
    detail: str


def compare(a: Source, b: Source) -> Iterator[Difference]:
    names_a, names_b = (dict.fromkeys([*source.tensors, *source.values]) for source in (a, b))
    for name in names_a | names_b:
        if name not in names_b:
            yield Difference(name, "only_in_a", _summary(a, name))
        elif name not in names_a:
            yield Difference(name, "only_in_b", _summary(b, name))
        elif a.tensors.get(name) != b.tensors.get(name):
            yield Difference(name, "type", f"{_summary(a, name)} against {_summary(b, name)}")
        elif name in a.values:
            if codec.dumps(a.values[name]) != codec.dumps(b.values[name]):
                yield Difference(name, "value", f"{_summary(a, name)} against {_summary(b, name)}")
        elif detail := _tensor_difference(a, b, name):
            yield Difference(name, "value", detail)


def _summary(source: Source, name: str) -> str:
    return str(source.tensors[name]) if name in source.tensors else f"{source.values[name]!r:.60}"


def _tensor_difference(a: Source, b: Source, name: str) -> str | None:
    shape, dtype = a.tensors[name]
    whole, count, largest, first = Box.whole(shape), 0, 0.0, None
    for slab in whole.slabs(_SLAB_ELEMENTS):
        left, right = a.read_box(name, slab), b.read_box(name, slab)
        differs = np.asarray(left != right)
        if not differs.any():
            continue
        count += int(np.count_nonzero(differs))
        if first is None:
            position = np.unravel_index(differs.argmax(), slab.size)
            first = [start + int(index) for start, index in zip(slab.offset, position, strict=True)]
        numbers = dtypes.numpy_dtype(dtype)
        # Python's integers are exact where float64 would round a 64-bit difference to nothing.
        wide = object if dtype.endswith("int64") else np.complex128 if numbers.kind == "c" else np.float64
        with np.errstate(all="ignore"):
            gaps = abs(left[differs].view(numbers).astype(wide) - right[differs].view(numbers).astype(wide))
            largest = float(np.maximum(largest, float(gaps.max())))
    if not count:
        return None
    return f"{count} of {whole.volume} elements differ, first at {first}, by at most {largest:.3g}"
