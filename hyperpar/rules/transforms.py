"""The geometry of rules: each transform takes boxes of one tensor to boxes of the next, nearer to the stored one.

Transforms are frozen and compare by value, so that two tied tensors can be seen to be rearranged alike.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from hyperpar.dtypes import Array
from hyperpar.layout import Box, Shape
from hyperpar.layout.cover import flat_range_boxes, flat_span, row_major_strides


class Transform(ABC):
    """One stage of a route. *Forward* is towards the stored tensor, and *backward* is towards the program's."""

    @abstractmethod
    def forward(self, box: Box) -> Iterator[Box]:
        """Finds where the elements of a box go.

        Args:
            box: A box of the earlier tensor. It is not empty.

        Returns:
            Boxes of the later tensor, none of them empty. There are none if the transform drops all the elements.
        """

    @abstractmethod
    def backward(self, box: Box) -> Box:
        """Finds where the elements of a box come from.

        Args:
            box: A box of the later tensor, which lies within one result of `forward`.

        Returns:
            The least box of the earlier tensor that holds its elements.
        """

    def arrange(self, array: Array, box: Box) -> Array:
        """Shows elements of the earlier tensor as they lie in the later one, without copying them.

        The default suits a transform that only shifts boxes.

        Args:
            array: Holds `backward(box)`.
            box: A box of the later tensor.

        Returns:
            A view that holds `box`.
        """
        return array


@dataclass(frozen=True)
class Permute(Transform):
    """Reorders dims, as `numpy.transpose` does."""

    dims: tuple[int, ...]

    def forward(self, box: Box) -> Iterator[Box]:
        yield _permute(box, self.dims)

    def backward(self, box: Box) -> Box:
        inverse = [self.dims.index(dim) for dim in range(len(self.dims))]
        return _permute(box, inverse)

    def arrange(self, array: Array, box: Box) -> Array:
        return array.transpose(self.dims)


@dataclass(frozen=True)
class MoveRuns(Transform):
    """Takes evenly spaced runs of indices along a dim to other evenly spaced places, and drops everything else.

    Attributes:
        dim: The dim along which the runs lie.
        length: The length of each run.
        start: Where the first run starts in the earlier tensor.
        new_start: Where it starts in the later tensor.
        count: The number of runs.
        gap: The distance from the end of one run to the start of the next, in the earlier tensor.
        new_gap: The same distance in the later tensor.
    """

    dim: int
    length: int
    start: int = 0
    new_start: int = 0
    count: int = 1
    gap: int = 0
    new_gap: int = 0

    def forward(self, box: Box) -> Iterator[Box]:
        if self.length == 0:
            return
        stride = self.length + self.gap
        new_stride = self.length + self.new_gap
        # These two are measured from the start of the first run.
        box_start = box.offset[self.dim] - self.start
        box_end = box_start + box.size[self.dim]
        first_run = max(0, box_start // stride)
        last_run = min(self.count - 1, (box_end - 1) // stride)
        for run in range(first_run, last_run + 1):
            # These two are measured from the start of this run.
            overlap_start = max(0, box_start - run * stride)
            overlap_end = min(self.length, box_end - run * stride)
            if overlap_start < overlap_end:
                new_offset = self.new_start + run * new_stride + overlap_start
                yield box.along(self.dim, new_offset, overlap_end - overlap_start)

    def backward(self, box: Box) -> Box:
        stride = self.length + self.gap
        new_stride = self.length + self.new_gap
        run, offset_in_run = divmod(box.offset[self.dim] - self.new_start, new_stride)
        offset = self.start + run * stride + offset_in_run
        return box.along(self.dim, offset, box.size[self.dim])


@dataclass(frozen=True)
class InsertDim(Transform):
    """Makes a tensor the layer at `index` of a stack, whose layers lie along `dim`."""

    dim: int
    index: int

    def forward(self, box: Box) -> Iterator[Box]:
        yield _insert_dim(box, self.dim, self.index)

    def backward(self, box: Box) -> Box:
        return _remove_dim(box, self.dim)

    def arrange(self, array: Array, box: Box) -> Array:
        return np.expand_dims(array, self.dim)


@dataclass(frozen=True)
class SelectIndex(Transform):
    """Takes the layer at `index` out of a stack, whose layers lie along `dim`, and drops the others."""

    dim: int
    index: int

    def forward(self, box: Box) -> Iterator[Box]:
        start = box.offset[self.dim]
        if start <= self.index < start + box.size[self.dim]:
            yield _remove_dim(box, self.dim)

    def backward(self, box: Box) -> Box:
        return _insert_dim(box, self.dim, self.index)

    def arrange(self, array: Array, box: Box) -> Array:
        return array.squeeze(self.dim)


@dataclass(frozen=True)
class Unflatten(Transform):
    """Cuts one dim into several, whose lengths are `shape`, in row-major order."""

    shape: Shape
    dim: int = 0

    def forward(self, box: Box) -> Iterator[Box]:
        for inner in flat_range_boxes(self.shape, box.offset[self.dim], box.end[self.dim]):
            yield with_dims(box, self.dim, 1, inner)

    def backward(self, box: Box) -> Box:
        start, end = flat_span(self.shape, inner_box(box, self.dim, len(self.shape)))
        return with_dims(box, self.dim, len(self.shape), Box((start,), (end - start,)))

    def arrange(self, array: Array, box: Box) -> Array:
        # The array runs from the box's first element to its last, so it may hold others, which the strides skip.
        bytes_per_element = array.strides[self.dim]
        inner_strides = [stride * bytes_per_element for stride in row_major_strides(self.shape)]
        strides = [*array.strides[: self.dim], *inner_strides, *array.strides[self.dim + 1 :]]
        return np.lib.stride_tricks.as_strided(array, box.size, strides)


@dataclass(frozen=True)
class AppendZeros(Transform):
    """Makes `length` indices of padding, from `start` along `dim`, that only the stored tensor has.

    Whoever holds the last real index writes the padding, and nobody reads it.
    """

    dim: int
    start: int
    length: int

    def forward(self, box: Box) -> Iterator[Box]:
        last_real_index = self.start - 1
        if box.offset[self.dim] <= last_real_index < box.end[self.dim]:
            yield box.along(self.dim, self.start, self.length)

    def backward(self, box: Box) -> Box:
        last_real_index = self.start - 1
        return box.along(self.dim, last_real_index, 1)

    def arrange(self, array: Array, box: Box) -> Array:
        return np.broadcast_to(np.zeros((), array.dtype), box.size)


def with_length(shape: Shape, dim: int, length: int) -> Shape:
    """The shape with another length in one dim."""
    return (*shape[:dim], length, *shape[dim + 1 :])


def inner_box(box: Box, dim: int, count: int) -> Box:
    """What a box covers of `count` dims, from `dim` on."""
    return Box(box.offset[dim : dim + count], box.size[dim : dim + count])


def with_dims(box: Box, dim: int, count: int, inner: Box) -> Box:
    """The box with the dims of `inner` in place of `count` of its own, from `dim` on."""
    offset = (*box.offset[:dim], *inner.offset, *box.offset[dim + count :])
    size = (*box.size[:dim], *inner.size, *box.size[dim + count :])
    return Box(offset, size)


def _permute(box: Box, dims: Sequence[int]) -> Box:
    offset = [box.offset[dim] for dim in dims]
    size = [box.size[dim] for dim in dims]
    return Box(tuple(offset), tuple(size))


def _insert_dim(box: Box, dim: int, index: int) -> Box:
    return with_dims(box, dim, 0, Box((index,), (1,)))


def _remove_dim(box: Box, dim: int) -> Box:
    return with_dims(box, dim, 1, Box((), ()))
