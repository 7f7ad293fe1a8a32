"""Tiles for tensors that a tool has flattened, laid end to end, and then cut among its ranks."""

from dataclasses import replace
from math import prod

from hyperpar import dtypes
from hyperpar.formats.file_arrays import FileArray
from hyperpar.formats.tiles import ForeignTile
from hyperpar.layout import Shape
from hyperpar.layout.cover import flat_range_boxes


def flat_slice(array: FileArray, start: int, stop: int) -> FileArray:
    """Some of the elements of an array that has one dim."""
    (length,) = array.shape
    if not 0 <= start <= stop <= length:
        raise ValueError(f"a flat array has {length} elements, and those from {start} to {stop} are expected in it")
    if array.strides not in (None, (1,)) and length > 1:
        raise ValueError("a flat array is not contiguous")
    offset = array.offset + start * dtypes.itemsize(array.dtype)
    return replace(array, offset=offset, shape=(stop - start,), strides=None)


def flat_tiles(shape: Shape, start: int, piece: FileArray, file: str, rank: int | None = None) -> list[ForeignTile]:
    """The tiles that one flat piece gives of a tensor.

    Args:
        shape: The tensor's shape.
        start: The position of the piece's first element in the tensor, in row-major order.
        piece: An array with one dim. What reaches beyond the tensor's end is padding, and is left out.
        file: The name of the piece's file.
        rank: The rank that wrote it.
    """
    stop = min(start + piece.shape[0], prod(shape))
    tiles = []
    position = 0
    for box in flat_range_boxes(shape, start, stop) if start < stop else ():
        elements = flat_slice(piece, position, position + box.volume)
        tiles.append(ForeignTile(box, file, replace(elements, shape=box.size).read_into, rank))
        position += box.volume
    return tiles
