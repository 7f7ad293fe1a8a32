"""Whole tensors, out of the pieces that DeepSpeed's ranks store."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import numpy as np

from hyperpar import dtypes
from hyperpar.dtypes import Array
from hyperpar.formats.file_arrays import FileArray
from hyperpar.formats.flat_ranges import flat_slice, flat_tiles
from hyperpar.formats.tiles import ForeignTile, TileTable
from hyperpar.layout import Box, Shape
from hyperpar.layout.cover import flat_span
from hyperpar.metadata import StoredTensor
from hyperpar.rules.casting import SLAB_ELEMENTS, cast


class Piece(NamedTuple):
    """Consecutive elements of a tensor."""

    start: int
    """The position of the first of them in the tensor."""
    array: FileArray


class CutGroup:
    """Tensors that were laid end to end, and then cut among the ranks, as in stages 1 and 2."""

    def __init__(self, partitions: Sequence[FileArray], lengths: Sequence[int]) -> None:
        self._partitions = partitions
        self._starts = list(accumulate(lengths, initial=0))
        self.dtype = _common_dtype(partitions)

    def pieces(self, offset: int, size: int, start: int, stop: int) -> list[Piece]:
        """The elements from `start` to `stop` of the tensor that begins at `offset` in the group."""
        pieces = []
        while start < stop:
            rank = bisect_right(self._starts, offset + start) - 1
            first = offset + start - self._starts[rank]
            length = min(stop - start, self._starts[rank + 1] - offset - start)
            pieces.append(Piece(start, flat_slice(self._partitions[rank], first, first + length)))
            start += length
        return pieces


class CutTensors:
    """Tensors that were each cut among the ranks, and whose shares each rank laid end to end, as in stage 3."""

    def __init__(self, partitions: Sequence[FileArray]) -> None:
        self._partitions = partitions
        self.dtype = _common_dtype(partitions)

    def pieces(self, offset: int, size: int, start: int, stop: int) -> list[Piece]:
        """The elements from `start` to `stop` of the tensor of `size` whose shares begin at `offset` on every rank."""
        share = share_of(size, len(self._partitions))
        pieces = []
        while start < stop:
            rank, within = divmod(start, share)
            length = min(stop - start, share - within)
            pieces.append(Piece(start, flat_slice(self._partitions[rank], offset + within, offset + within + length)))
            start += length
        return pieces


@dataclass(frozen=True)
class JoinedArray:
    """A tensor whose pieces are worked out as it is read.

    A run of hundreds of ranks has millions of pieces, and each rank that loads it needs only a few of them.
    """

    shape: Shape
    source: CutGroup | CutTensors
    offset: int = 0

    @property
    def dtype(self) -> str:
        return self.source.dtype

    def read_into(self, region: Box, out: Array) -> None:
        start, stop = flat_span(self.shape, region)
        for piece in self.source.pieces(self.offset, prod(self.shape), start, stop):
            for tile in flat_tiles(self.shape, piece.start, piece.array, ""):
                overlap = tile.box.intersect(region)
                if overlap is not None:
                    tile.read_into(overlap.relative_to(tile.box), out[overlap.slices(region)])


@dataclass(frozen=True)
class CastArray:
    """A tensor in another dtype than the stored one."""

    inner: "FileArray | JoinedArray | CastArray"
    dtype: str

    @property
    def shape(self) -> Shape:
        return self.inner.shape

    def read_into(self, region: Box, out: Array) -> None:
        for slab in region.slabs(SLAB_ELEMENTS):
            stored = np.empty(slab.size, dtypes.raw_dtype(self.inner.dtype))
            self.inner.read_into(slab, stored)
            out[slab.slices(region)] = cast(stored, self.inner.dtype, self.dtype, "a weight")


class Tensor(NamedTuple):
    array: FileArray | JoinedArray | CastArray
    file: str
    """Where it is stored, for people. A star stands for every rank."""

    def as_dtype(self, dtype: str) -> "Tensor":
        return self if dtype == self.array.dtype else Tensor(CastArray(self.array, dtype), self.file)

    def add_to(self, table: TileTable, name: str) -> None:
        array = self.array
        if isinstance(array, FileArray):
            table.add_array(name, array, self.file)
        else:
            tile = ForeignTile(Box.whole(array.shape), self.file, array.read_into)
            table.add(name, StoredTensor(array.shape, array.dtype), [tile])


def share_of(size: int, rank_count: int) -> int:
    """How many of a tensor's elements each rank holds in stage 3, with the padding."""
    return -(-size // rank_count)


def as_shape(stored: Any) -> Shape:
    if not all(type(length) is int and length >= 0 for length in stored):
        raise ValueError(f"expected a shape, found {stored!r:.40}")
    return tuple(stored)


def flat_length(value: Any) -> int | None:
    """The length of a tensor that has one dim. For anything else it is None."""
    is_flat = isinstance(value, FileArray) and len(value.shape) == 1
    is_contiguous = is_flat and (value.strides in (None, (1,)) or value.shape[0] <= 1)
    return value.shape[0] if is_contiguous else None


def _common_dtype(partitions: Sequence[FileArray]) -> str:
    found = {partition.dtype for partition in partitions}
    if len(found) != 1:
        raise ValueError(f"expected one dtype for the ranks' slices of a tensor, found {sorted(found)}")
    return found.pop()
