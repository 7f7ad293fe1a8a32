"""How a set of boxes covers a tensor, and how boxes relate to the row-major order of its elements."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import prod

from hyperpar.layout.box import Box, Shape


def partition(shape: Shape, boxes: Sequence[Box]) -> Iterator[tuple[Box, list[int]]]:
    """Cuts a tensor along the edges of some boxes, so that each piece lies wholly inside or outside each box.

    Args:
        shape: The tensor's shape.
        boxes: Boxes within the tensor. They may overlap, and need not cover it.

    Yields:
        Each piece, in row-major order, with the indices of the boxes that contain it. A piece in no box is a hole, and
        a piece in several is an overlap.

    Examples:
        >>> for piece, holders in partition((6,), [Box((0,), (3,)), Box((2,), (2,))]):
        ...     print(piece, holders)
        [0:2] [0]
        [2:3] [0, 1]
        [3:4] [1]
        [4:6] []
    """
    if prod(shape) == 0:
        return
    nonempty = [index for index, box in enumerate(boxes) if 0 not in box.size]
    yield from _cut_remaining_dims(shape, boxes, offset=(), size=(), holders=nonempty)


def _cut_remaining_dims(
    shape: Shape, boxes: Sequence[Box], offset: Shape, size: Shape, holders: list[int]
) -> Iterator[tuple[Box, list[int]]]:
    """Goes on with a piece whose first dims are fixed by `offset` and `size`. The `holders` contain it in those."""
    dim = len(offset)
    if dim == len(shape) or not holders:
        remaining_shape = shape[dim:]
        yield Box(offset + (0,) * len(remaining_shape), size + remaining_shape), holders
        return

    holders_by_start: dict[int, list[int]] = {}
    end_by_holder = {}
    for holder in holders:
        box = boxes[holder]
        holders_by_start.setdefault(box.offset[dim], []).append(holder)
        end_by_holder[holder] = box.offset[dim] + box.size[dim]
    edges = sorted({0, shape[dim], *holders_by_start, *end_by_holder.values()})

    # This sweeps along the dim. At each edge, some boxes end and others begin.
    current: list[int] = []
    for start, end in pairwise(edges):
        continuing = [holder for holder in current if end_by_holder[holder] > start]
        current = continuing + holders_by_start.get(start, [])
        yield from _cut_remaining_dims(shape, boxes, (*offset, start), (*size, end - start), list(current))


def flat_range_boxes(shape: Shape, start: int, stop: int) -> list[Box]:
    """Finds the boxes that make up a range of a tensor's elements, in row-major order.

    Args:
        shape: The tensor's shape.
        start: The position of the range's first element.
        stop: The position after its last.

    Returns:
        The boxes, in order.

    Examples:
        >>> [str(box) for box in flat_range_boxes((3, 4), 2, 9)]
        ['[0:1, 2:4]', '[1:2, 0:4]', '[2:3, 0:1]']
    """
    if not shape:
        return [Box((), ())] if start < stop else []

    strides = row_major_strides(shape)
    boxes = []
    position = start
    while position < stop:
        box = _largest_box_at(shape, strides, position, max_volume=stop - position)
        boxes.append(box)
        position += box.volume
    return boxes


def _largest_box_at(shape: Shape, strides: Shape, position: int, max_volume: int) -> Box:
    """Returns the largest box of consecutive elements that begins at a position."""
    offset = tuple([position // stride % length for stride, length in zip(strides, shape, strict=True)])

    # Find the first dim in which a whole row begins here and fits. The last dim's rows are single elements, so they do.
    dim = 0
    while position % strides[dim] != 0 or strides[dim] > max_volume:
        dim += 1

    row_count = min(max_volume // strides[dim], shape[dim] - offset[dim])
    return Box(offset, (1,) * dim + (row_count, *shape[dim + 1 :]))


def flat_span(shape: Shape, box: Box) -> tuple[int, int]:
    """Finds the shortest range of a tensor's elements, in row-major order, that includes a box.

    Args:
        shape: The tensor's shape.
        box: A box of the tensor that is not empty.

    Returns:
        The position of the box's first element, and the position after its last.
    """
    first = 0
    last = 0
    for length, offset, size in zip(shape, box.offset, box.size, strict=True):
        first = first * length + offset
        last = last * length + offset + size - 1
    return first, last + 1


def row_major_strides(shape: Shape) -> Shape:
    """Works out how far apart neighbouring elements lie, in row-major order.

    Args:
        shape: The tensor's shape.

    Returns:
        The distance for each dim, in elements.
    """
    return tuple([prod(shape[dim + 1 :]) for dim in range(len(shape))])
