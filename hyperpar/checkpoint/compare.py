"""Compares two checkpoints bit for bit, a bounded slab at a time."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from hyperpar import dtypes
from hyperpar.dtypes import Array
from hyperpar.formats.reader import Reader, read_box
from hyperpar.layout import Box
from hyperpar.metadata import Metadata
from hyperpar.rules.stored import same_value

_SLAB_ELEMENTS = 2 << 20


class Difference(NamedTuple):
    name: str
    kind: Literal["only_in_a", "only_in_b", "type", "value"]
    detail: str


def compare(reader_a: Reader, reader_b: Reader) -> Iterator[Difference]:
    a = reader_a.metadata
    b = reader_b.metadata
    for name in dict.fromkeys([*a.names, *b.names]):
        if name not in b:
            yield Difference(name, "only_in_a", _summary(a, name))
        elif name not in a:
            yield Difference(name, "only_in_b", _summary(b, name))
        elif a.tensors.get(name) != b.tensors.get(name):
            yield Difference(name, "type", f"{_summary(a, name)} against {_summary(b, name)}")
        elif name in a.values:
            if not same_value(a.values[name], b.values[name]):
                yield Difference(name, "value", f"{_summary(a, name)} against {_summary(b, name)}")
        elif detail := _tensor_difference(reader_a, reader_b, name):
            yield Difference(name, "value", detail)


def _summary(metadata: Metadata, name: str) -> str:
    if name in metadata.tensors:
        return str(metadata.tensors[name])
    return f"{metadata.values[name]!r:.60}"


def _tensor_difference(reader_a: Reader, reader_b: Reader, name: str) -> str | None:
    shape, dtype = reader_a.metadata.tensors[name]
    whole = Box.whole(shape)
    count = 0
    largest_gap = 0.0
    first_index = None
    for slab in whole.slabs(_SLAB_ELEMENTS):
        bits_a = read_box(reader_a, name, slab)
        bits_b = read_box(reader_b, name, slab)
        differs = np.asarray(bits_a != bits_b)
        if not differs.any():
            continue
        count += int(np.count_nonzero(differs))
        if first_index is None:
            index_in_slab = np.unravel_index(differs.argmax(), slab.size)
            first_index = [start + int(index) for start, index in zip(slab.offset, index_in_slab, strict=True)]
        # NumPy's maximum keeps a NaN, where Python's would depend on the order.
        with np.errstate(all="ignore"):
            largest_gap = float(np.maximum(largest_gap, _largest_gap(bits_a[differs], bits_b[differs], dtype)))
    if not count:
        return None
    summary = f"{count} of {whole.volume} elements differ, first at {first_index}"
    return summary if dtype in dtypes.PACKED else f"{summary}, by at most {largest_gap:.3g}"


def _largest_gap(bits_a: Array, bits_b: Array, dtype: str) -> float:
    if dtype in dtypes.PACKED:
        return np.nan  # an element is two numbers
    numpy_dtype = dtypes.numpy_dtype(dtype)
    wide: Any = np.float64
    if dtype.endswith("int64"):
        wide = object  # Python's integers are exact, where float64 would round a small difference to nothing
    elif numpy_dtype.kind == "c":
        wide = np.complex128
    gaps = abs(bits_a.view(numpy_dtype).astype(wide) - bits_b.view(numpy_dtype).astype(wide))
    return float(gaps.max())
