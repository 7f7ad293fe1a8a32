"""An array that lies in another tool's file as plain bytes."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod

import numpy as np

from hyperpar.dtypes import Array
from hyperpar.formats.blocks import StoredArray
from hyperpar.formats.hashing import BLOCK_BYTES
from hyperpar.layout import Box, Shape
from hyperpar.layout.cover import row_major_strides
from hyperpar.storage import RangeReader

_REMOTE_BLOCK_BYTES = 8 << 20
_MAX_SPAN_BYTES = 16 << 20


@dataclass(frozen=True)
class FileArray:
    open: Callable[[], RangeReader]
    offset: int
    shape: Shape
    dtype: str
    strides: Shape | None = None
    """In elements; None for row-major."""
    check: Callable[[], None] | None = None
    """Raises if the bytes fail the file's own checksum."""

    def read_into(self, region: Box, out: Array) -> None:
        if self.check is not None:
            self.check()
        file = self.open()
        if self.strides is not None and not _is_row_major(self.shape, self.strides):
            self._read_strided(file, self.strides, region, out)
            return
        block_bytes = _REMOTE_BLOCK_BYTES if file.remote else BLOCK_BYTES
        nbytes = prod(self.shape) * out.itemsize
        StoredArray(file, self.offset, self.shape, nbytes, block_bytes, None).read_into(region, out)

    def _read_strided(self, file: RangeReader, strides: Shape, region: Box, out: Array) -> None:
        """Reads everything from the region's first element to its last, halving the region until that is small."""
        extents = [(length - 1) * stride for length, stride in zip(region.size, strides, strict=True)]
        span_bytes = (sum(extents) + 1) * out.itemsize
        if span_bytes > _MAX_SPAN_BYTES:
            outermost = max((dim for dim, extent in enumerate(extents) if extent), key=strides.__getitem__)
            for half in _halves(region, outermost):
                self._read_strided(file, strides, half, out[half.slices(region)])
            return
        first = sum(index * stride for index, stride in zip(region.offset, strides, strict=True))
        data = file.read(self.offset + first * out.itemsize, span_bytes)
        out[...] = np.ndarray(region.size, out.dtype, data, strides=[stride * out.itemsize for stride in strides])


def _is_row_major(shape: Shape, strides: Shape) -> bool:
    """The stride of a dim of length 1 is never used, so it may be anything."""
    expected = row_major_strides(shape)
    return all(length == 1 or found == wanted for length, found, wanted in zip(shape, strides, expected, strict=True))


def _halves(box: Box, dim: int) -> tuple[Box, Box]:
    start = box.offset[dim]
    half = box.size[dim] // 2
    return box.along(dim, start, half), box.along(dim, start + half, box.size[dim] - half)
