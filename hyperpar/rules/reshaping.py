"""The geometry of a reshape: neighbouring dims are joined into one, which is then cut into others."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, product
from math import prod

from hyperpar.dtypes import Array
from hyperpar.layout import Box, Shape
from hyperpar.layout.cover import flat_span, row_major_strides
from hyperpar.rules.transforms import InsertDim, SelectIndex, Transform, Unflatten, inner_box, with_dims

# To get part of a joined dim, whole rows of the earlier tensor are read. So a row longer than this is a box of its own.
_MAX_ROW_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class Flatten(Transform):
    """Joins the dims from `dim` on, whose lengths are `shape`, into one. Its `arrange` may have to copy."""

    shape: Shape
    dim: int = 0

    def forward(self, box: Box) -> Iterator[Box]:
        inner = inner_box(box, self.dim, len(self.shape))
        strides = row_major_strides(self.shape)
        # The elements are consecutive from this dim on, so each index of the dims before it starts another run.
        run_dim = len(self.shape) - 1
        other_volume = box.volume // inner.volume
        while run_dim > 0 and inner.size[run_dim] == self.shape[run_dim]:
            if other_volume * strides[run_dim - 1] > _MAX_ROW_ELEMENTS:
                break
            run_dim -= 1
        length = inner.size[run_dim] * strides[run_dim]
        outer_ranges = [range(inner.offset[dim], inner.end[dim]) for dim in range(run_dim)]
        for indices in product(*outer_ranges):
            first = (*indices, inner.offset[run_dim])
            start = sum(index * stride for index, stride in zip(first, strides, strict=False))
            yield with_dims(box, self.dim, len(self.shape), Box((start,), (length,)))

    def backward(self, box: Box) -> Box:
        return with_dims(box, self.dim, 1, self._rows_around(box))

    def arrange(self, array: Array, box: Box) -> Array:
        rows = self._rows_around(box)
        rows_start, _ = flat_span(self.shape, rows)
        start = box.offset[self.dim] - rows_start
        joined = array.reshape(*box.size[: self.dim], rows.volume, *box.size[self.dim + 1 :])
        return joined[(*[slice(None)] * self.dim, slice(start, start + box.size[self.dim]))]

    def can_view(self, array: Array) -> bool:
        """Whether the array's strides let `arrange` do without a copy."""
        dims = [dim for dim in range(self.dim, self.dim + len(self.shape)) if array.shape[dim] > 1]
        return all(array.strides[outer] == array.shape[inner] * array.strides[inner] for outer, inner in pairwise(dims))

    def _rows_around(self, box: Box) -> Box:
        """The least box of the joined dims that holds a range. Its own elements are consecutive too."""
        first = box.offset[self.dim]
        last = box.end[self.dim] - 1
        offset = []
        size = []
        is_within_one_row = True
        for length, stride in zip(self.shape, row_major_strides(self.shape), strict=True):
            first_index = first // stride % length if is_within_one_row else 0
            last_index = last // stride % length if is_within_one_row else length - 1
            offset.append(first_index)
            size.append(last_index - first_index + 1)
            is_within_one_row = is_within_one_row and first_index == last_index
        return Box(tuple(offset), tuple(size))


def regroupings(shape: Shape, new_shape: Shape) -> list[Transform]:
    """The transforms that reshape a tensor. They leave alone each dim that stays as it is, and so its sharding."""
    if shape == new_shape:
        return []
    if 0 in shape:  # there are no elements to move
        return [Flatten(shape), Unflatten(new_shape)]
    transforms: list[Transform] = [SelectIndex(dim, 0) for dim in reversed(range(len(shape))) if shape[dim] == 1]
    dim = 0
    for lengths, new_lengths in _groups_of_equal_volume(shape, new_shape):
        if len(lengths) > 1:
            transforms.append(Flatten(lengths, dim))
        if len(new_lengths) > 1:
            transforms.append(Unflatten(new_lengths, dim))
        dim += len(new_lengths)
    return transforms + [InsertDim(dim, 0) for dim, length in enumerate(new_shape) if length == 1]


def _groups_of_equal_volume(shape: Shape, new_shape: Shape) -> Iterator[tuple[Shape, Shape]]:
    """For `(6, 2, 3)` and `(6, 6)`, gives `(6,)` with `(6,)`, and then `(2, 3)` with `(6,)`. It leaves out each 1."""
    lengths = (length for length in shape if length != 1)
    new_lengths = (length for length in new_shape if length != 1)
    for first in lengths:
        group = [first]
        new_group = [next(new_lengths)]
        while prod(group) != prod(new_group):
            if prod(group) < prod(new_group):
                group.append(next(lengths))
            else:
                new_group.append(next(new_lengths))
        yield tuple(group), tuple(new_group)
