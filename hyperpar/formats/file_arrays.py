"""An array that lies in another tool's file as plain bytes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hyperpar.dtypes import Array
from hyperpar.formats.blocks import bytes_of, scratch_bytes
from hyperpar.formats.crcs import Crc
from hyperpar.formats.single_pass import PassFile, current_pass
from hyperpar.layout import Box, Shape
from hyperpar.layout.cover import row_major_strides
from hyperpar.storage import RangeReader
from hyperpar.storage.local import LocalFile
from hyperpar.workers import spread

_MIN_MAPPED_BYTES = 1 << 20
_MAX_MAPPED_BYTES = 4 << 20  # for each thread; mapped pages count as the process's memory


@dataclass(frozen=True)
class FileArray:
    open: Callable[[], RangeReader]
    offset: int
    shape: Shape
    dtype: str
    strides: Shape | None = None
    """In elements; None for row-major."""
    check: Crc | None = None
    """The file's own checksum of a range that includes the array."""

    def read_into(self, region: Box, out: Array) -> None:
        if not out.size:
            return
        with current_pass() as reads:
            file = reads.file(self.open(), self.check)
            wanted = self._in_file_order(region, out)
            # Copying columns straight out of the page cache saves copying whole rows first. A CRC needs them whole.
            may_map = self.check is None and isinstance(file.inner, LocalFile) and wanted.has_holes
            pieces = list(wanted.pieces(_MAX_MAPPED_BYTES if may_map else file.piece_bytes))

            def read_share(share: range) -> None:
                for piece in pieces[share.start : share.stop]:
                    if not (may_map and _copy_mapped(file.inner, piece)):
                        _read_piece(file, piece)

            spread(range(len(pieces)), read_share)
            if self.check is not None:
                reads.check_now(self.check)

    def _in_file_order(self, region: Box, out: Array) -> "_Elements":
        strides = row_major_strides(self.shape) if self.strides is None else self.strides
        first = sum(index * stride for index, stride in zip(region.offset, strides, strict=True))
        # The stride of a dim of length 1 is never used, so it may be anything.
        used = [stride * out.itemsize for length, stride in zip(region.size, strides, strict=True) if length > 1]
        order = sorted(range(len(used)), key=used.__getitem__, reverse=True)
        offset = self.offset + first * out.itemsize
        return _Elements(offset, tuple(used[dim] for dim in order), out.squeeze().transpose(order))


class _Elements(NamedTuple):
    """Elements in a file, and the array that they go to."""

    offset: int
    strides: Shape
    """In bytes, the largest first."""
    out: Array

    @property
    def span(self) -> int:
        """The number of bytes from the first element to the end of the last."""
        extents = [(length - 1) * stride for length, stride in zip(self.out.shape, self.strides, strict=True)]
        return sum(extents) + self.out.itemsize

    @property
    def has_holes(self) -> bool:
        return self.span > self.out.nbytes

    def pieces(self, max_span: int) -> Iterator["_Elements"]:
        span = self.span
        if span <= max_span:
            yield self
            return
        row_count = len(self.out)
        stride = self.strides[0]
        row_span = span - (row_count - 1) * stride
        if row_span > max_span:
            for row in range(row_count):
                yield from _Elements(self.offset + row * stride, self.strides[1:], self.out[row]).pieces(max_span)
            return
        step = (max_span - row_span) // stride + 1
        for row in range(0, row_count, step):
            yield _Elements(self.offset + row * stride, self.strides, self.out[row : row + step])

    def copy_from(self, span: memoryview) -> None:
        self.out[...] = np.ndarray(self.out.shape, self.out.dtype, span, strides=self.strides)


def _read_piece(file: PassFile, piece: _Elements) -> None:
    span = piece.span
    if span > piece.out.nbytes:  # the holes may be the columns that are read next
        piece.copy_from(file.read_and_keep(piece.offset, span))
    elif piece.out.flags.c_contiguous and _is_row_major(piece):
        file.read_into(piece.offset, bytes_of(piece.out))
    else:
        scratch = scratch_bytes(span)
        file.read_into(piece.offset, scratch)
        piece.copy_from(scratch)


def _is_row_major(piece: _Elements) -> bool:
    """Whether the file has the strides of `out`, which is contiguous."""
    dims = zip(piece.out.shape, piece.strides, piece.out.strides, strict=True)
    return all(length == 1 or in_file == in_memory for length, in_file, in_memory in dims)


def _copy_mapped(file: RangeReader, piece: _Elements) -> bool:
    """Returns False, having done nothing, if the piece cannot be mapped, or is better read."""
    if not isinstance(file, LocalFile) or not piece.has_holes or piece.span < _MIN_MAPPED_BYTES:
        return False
    mapped = file.map_if_cached(piece.offset, piece.span, used_bytes=piece.out.nbytes)
    if mapped is not None:
        piece.copy_from(mapped)
    return mapped is not None
