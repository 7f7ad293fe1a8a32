"""The geometry of rules: each transform takes boxes of one tensor to boxes of the next, nearer to the stored one."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from hyperpar.dtypes import Array
from hyperpar.layout import Box, Shape
from hyperpar.layout.cover import flat_range_boxes, flat_span, row_major_strides


class Transform(ABC):
    @abstractmethod
    def forward(self, box: Box) -> Iterator[Box]:
        """Where the elements of a box go. Neither it nor the results are empty."""

    @abstractmethod
    def backward(self, box: Box) -> Box:
        """The least box that holds the elements of `box`, which lies within one result of `forward`."""

    def arrange(self, array: Array, box: Box) -> Array:
        """From an array that holds `backward(box)`, a view that holds `box`."""
        return array


@dataclass(frozen=True)
class Permute(Transform):
    dims: tuple[int, ...]

    def forward(self, box: Box) -> Iterator[Box]:
        yield Box(*(tuple([values[dim] for dim in self.dims]) for values in box))

    def backward(self, box: Box) -> Box:
        return Box(*(tuple([values[self.dims.index(dim)] for dim in range(len(values))]) for values in box))

    def arrange(self, array: Array, box: Box) -> Array:
        return array.transpose(self.dims)


@dataclass(frozen=True)
class MoveRuns(Transform):
    """Takes `count` evenly spaced runs along a dim to other evenly spaced places, and drops everything else."""

    dim: int
    length: int
    start: int = 0
    new_start: int = 0
    count: int = 1
    gap: int = 0
    new_gap: int = 0

    def forward(self, box: Box) -> Iterator[Box]:
        if not self.length:
            return
        low, stride = box.offset[self.dim] - self.start, self.length + self.gap
        high = low + box.size[self.dim]
        for run in range(max(0, low // stride), min(self.count, -(-high // stride))):
            first, end = max(0, low - run * stride), min(self.length, high - run * stride)
            if first < end:
                yield box.along(self.dim, self.new_start + run * (self.length + self.new_gap) + first, end - first)

    def backward(self, box: Box) -> Box:
        run, within = divmod(box.offset[self.dim] - self.new_start, self.length + self.new_gap)
        return box.along(self.dim, self.start + run * (self.length + self.gap) + within, box.size[self.dim])


@dataclass(frozen=True)
class InsertDim(Transform):
    dim: int
    index: int

    def forward(self, box: Box) -> Iterator[Box]:
        yield _inserted(box, self.dim, self.index)

    def backward(self, box: Box) -> Box:
        return _removed(box, self.dim)

    def arrange(self, array: Array, box: Box) -> Array:
        return np.expand_dims(array, self.dim)


@dataclass(frozen=True)
class SelectIndex(Transform):
    dim: int
    index: int

    def forward(self, box: Box) -> Iterator[Box]:
        if 0 <= self.index - box.offset[self.dim] < box.size[self.dim]:
            yield _removed(box, self.dim)

    def backward(self, box: Box) -> Box:
        return _inserted(box, self.dim, self.index)

    def arrange(self, array: Array, box: Box) -> Array:
        return array.squeeze(self.dim)


@dataclass(frozen=True)
class Unflatten(Transform):
    shape: Shape

    def forward(self, box: Box) -> Iterator[Box]:
        return iter(flat_range_boxes(self.shape, box.offset[0], box.end[0]))

    def backward(self, box: Box) -> Box:
        start, end = flat_span(self.shape, box)
        return Box((start,), (end - start,))

    def arrange(self, array: Array, box: Box) -> Array:
        strides = [stride * array.strides[0] for stride in row_major_strides(self.shape)]
        return np.lib.stride_tricks.as_strided(array, box.size, strides)


@dataclass(frozen=True)
class AppendZeros(Transform):
    """Padding that only the stored tensor has. Whoever holds the last real index writes it, and nobody reads it."""

    dim: int
    start: int
    length: int

    def forward(self, box: Box) -> Iterator[Box]:
        if box.offset[self.dim] < self.start <= box.end[self.dim]:
            yield box.along(self.dim, self.start, self.length)

    def backward(self, box: Box) -> Box:
        return box.along(self.dim, self.start - 1, 1)

    def arrange(self, array: Array, box: Box) -> Array:
        return np.broadcast_to(np.zeros((), array.dtype), box.size)


def with_length(shape: Shape, dim: int, length: int) -> Shape:
    return (*shape[:dim], length, *shape[dim + 1 :])


def _inserted(box: Box, dim: int, index: int) -> Box:
    return Box((*box.offset[:dim], index, *box.offset[dim:]), (*box.size[:dim], 1, *box.size[dim:]))


def _removed(box: Box, dim: int) -> Box:
    return Box(box.offset[:dim] + box.offset[dim + 1 :], box.size[:dim] + box.size[dim + 1 :])
