"""Tiles whose array is looked up only when it is read, so that a rank parses only the files that it needs."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import prod

from hyperpar.dtypes import Array
from hyperpar.formats.file_arrays import FileArray
from hyperpar.formats.flat_ranges import flat_slice
from hyperpar.formats.tiles import ForeignTile, ReadRegion
from hyperpar.layout import Box, Shape
from hyperpar.layout.cover import flat_range_boxes, row_major_strides

Locate = Callable[[], FileArray]
"""Finds an array, and raises `DamagedError` unless it has the expected shape and dtype."""


def part_reader(locate: Locate, corner: Shape) -> ReadRegion:
    """Reads a tile that is the part of an array which starts at a corner."""
    return partial(_read_part, locate, corner)


def flattened(array: FileArray) -> FileArray | None:
    """The same elements in one dim; None unless they lie in row-major order."""
    expected = row_major_strides(array.shape)
    dims = zip(array.shape, array.strides or expected, expected, strict=True)
    if any(length > 1 and found != wanted for length, found, wanted in dims):
        return None
    return replace(array, shape=(prod(array.shape),), strides=None)


def late_flat_tiles(
    block: Box, elements: range, locate: Locate, first: int, file: str, rank: int | None = None
) -> list[ForeignTile]:
    """The tiles that a flat array gives of a tensor.

    Args:
        block: The part of the tensor that was flattened.
        elements: The positions in that part, in row-major order, of the elements that the array has.
        locate: Finds the array, which has one dim.
        first: Where the first of those elements is in the array.
        file: The name of the array's file.
        rank: The rank that wrote it.
    """
    tiles = []
    for box in flat_range_boxes(block.size, elements.start, elements.stop):
        placed = Box(_added(block.offset, box.offset), box.size)
        tiles.append(ForeignTile(placed, file, partial(_read_flat, locate, first, box), rank))
        first += box.volume
    return tiles


def _read_part(locate: Locate, corner: Shape, region: Box, out: Array) -> None:
    locate().read_into(Box(_added(corner, region.offset), region.size), out)


def _read_flat(locate: Locate, first: int, box: Box, region: Box, out: Array) -> None:
    replace(flat_slice(locate(), first, first + box.volume), shape=box.size).read_into(region, out)


def _added(first: Shape, second: Shape) -> Shape:
    return tuple(left + right for left, right in zip(first, second, strict=True))
