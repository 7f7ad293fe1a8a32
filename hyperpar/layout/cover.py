"""How a set of boxes covers a tensor."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import prod

from hyperpar.layout.box import Box, Shape


def partition(shape: Shape, boxes: Sequence[Box]) -> Iterator[tuple[Box, list[int]]]:
    """Cuts the tensor into cells, in row-major order, each with the indices of the boxes that contain it.

    A cell with no box is a hole; one with several is an overlap. `boxes` must lie within the tensor.
    """

    def cut(offset: Shape, size: Shape, members: list[int]) -> Iterator[tuple[Box, list[int]]]:
        dim = len(offset)
        if dim == len(shape) or not members:
            yield Box(offset + (0,) * (len(shape) - dim), size + shape[dim:]), members
            return
        spans = [(boxes[index].offset[dim], boxes[index].offset[dim] + boxes[index].size[dim]) for index in members]
        edges = sorted({0, shape[dim]}.union(*spans))
        opening: list[list[tuple[int, int]]] = [[] for _ in edges]
        for index, (start, end) in zip(members, spans, strict=True):
            opening[bisect_left(edges, start)].append((index, end))
        active: list[tuple[int, int]] = []
        for (start, end), opened in zip(pairwise(edges), opening, strict=False):
            active = [item for item in active if item[1] > start] + opened
            yield from cut((*offset, start), (*size, end - start), [index for index, _ in active])

    if prod(shape):
        yield from cut((), (), [index for index, box in enumerate(boxes) if 0 not in box.size])


def flat_range_boxes(shape: Shape, start: int, stop: int) -> list[Box]:
    """The boxes, in order, that make up elements `start` to `stop` of a tensor in row-major order."""
    boxes = []
    strides = row_major_strides(shape)
    while start < stop:
        if not shape:
            return [Box((), ())]
        offset = tuple([start // stride % length for stride, length in zip(strides, shape, strict=True)])
        dim = next(dim for dim, stride in enumerate(strides) if start % stride == 0 and stride <= stop - start)
        count = min((stop - start) // strides[dim], shape[dim] - offset[dim])
        boxes.append(Box(offset, (1,) * dim + (count, *shape[dim + 1 :])))
        start += count * strides[dim]
    return boxes


def flat_span(shape: Shape, box: Box) -> tuple[int, int]:
    """The row-major positions of a box's first element and of the one after its last."""
    first = last = 0
    for length, offset, size in zip(shape, *box, strict=True):
        first, last = first * length + offset, last * length + offset + size - 1
    return first, last + 1


def row_major_strides(shape: Shape) -> Shape:
    return tuple([prod(shape[dim + 1 :]) for dim in range(len(shape))])
