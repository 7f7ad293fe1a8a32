"""Boxes: the rectangular parts of a tensor that processes hold and files store.

These methods run for every shard of every tensor, so they avoid needless calls and objects.
"""

from collections.abc import Iterator, Sequence
from math import prod
from operator import add, sub
from types import EllipsisType
from typing import NamedTuple

Shape = tuple[int, ...]
"""A number for each dim of a tensor."""


class Box(NamedTuple):
    """An offset and a size for each dim of a tensor. Boxes that are used together must have as many dims.

    Attributes:
        offset: The index of the box's first element.
        size: The box's length in each dim.

    Examples:
        >>> rows = Box(offset=(2, 0), size=(2, 6))
        >>> columns = Box(offset=(0, 3), size=(4, 3))
        >>> print(rows.intersect(columns))
        [2:4, 3:6]
    """

    offset: Shape
    size: Shape

    @staticmethod
    def whole(shape: Sequence[int]) -> "Box":
        """Makes the box of a whole tensor.

        Args:
            shape: The tensor's shape.

        Returns:
            A box of that size, at offset 0.
        """
        return Box((0,) * len(shape), tuple(shape))

    @property
    def volume(self) -> int:
        """The number of elements in the box."""
        return prod(self.size)

    @property
    def end(self) -> Shape:
        """The index just past the box, in each dim."""
        offset, size = self
        if len(offset) != len(size):
            raise _unequal_dims(offset, size)
        return tuple(map(add, offset, size))

    def intersect(self, other: "Box") -> "Box | None":
        """Finds the elements that are in both boxes.

        Args:
            other: Another box of the same tensor.

        Returns:
            Their box, or `None` if there are none.
        """
        offset = []
        size = []
        for start, length, other_start, other_length in zip(
            self.offset, self.size, other.offset, other.size, strict=True
        ):
            end = start + length
            other_end = other_start + other_length
            # Comparing is quicker than calling `max` and `min`.
            common_start = start if start > other_start else other_start
            common_end = end if end < other_end else other_end
            if common_end <= common_start:
                return None
            offset.append(common_start)
            size.append(common_end - common_start)
        return Box(tuple(offset), tuple(size))

    def contains(self, other: "Box") -> bool:
        """Says whether another box lies within this one.

        Args:
            other: Another box of the same tensor.

        Returns:
            `True` if its range lies within this box's in every dim.
        """
        for start, length, other_start, other_length in zip(
            self.offset, self.size, other.offset, other.size, strict=True
        ):
            if other_start < start or other_start + other_length > start + length:
                return False
        return True

    def slices(self, within: "Box | None" = None) -> tuple[slice | EllipsisType, ...]:
        """Makes the index that selects this box from an array.

        Args:
            within: The box that the array holds. By default, it holds the whole tensor.

        Returns:
            A slice for each dim, and then an ellipsis, which makes the selection a view even of a 0-d array.

        Examples:
            >>> Box((5,), (2,)).slices(within=Box((4,), (4,)))
            (slice(1, 3, None), Ellipsis)
        """
        array_offset = within.offset if within else (0,) * len(self.offset)
        index: list[slice | EllipsisType] = []
        for start, length, array_start in zip(self.offset, self.size, array_offset, strict=True):
            local_start = start - array_start
            index.append(slice(local_start, local_start + length))
        index.append(...)
        return tuple(index)

    def relative_to(self, outer: "Box") -> "Box":
        """Shifts this box into the coordinates of an array that holds part of the tensor.

        Args:
            outer: The box that the array holds.

        Returns:
            A box of the same size, whose offset is counted from `outer`'s.
        """
        if len(self.offset) != len(outer.offset):
            raise _unequal_dims(self.offset, outer.offset)
        return Box(tuple(map(sub, self.offset, outer.offset)), self.size)

    def along(self, dim: int, offset: int, size: int) -> "Box":
        """Makes a box like this one, with another range in one dim.

        Args:
            dim: The dim to change, counted from 0.
            offset: The new offset in that dim.
            size: The new size in that dim.

        Returns:
            The new box.
        """
        new_offset = (*self.offset[:dim], offset, *self.offset[dim + 1 :])
        new_size = (*self.size[:dim], size, *self.size[dim + 1 :])
        return Box(new_offset, new_size)

    def slabs(self, max_volume: int) -> Iterator["Box"]:
        """Cuts the box into slabs.

        Args:
            max_volume: The most elements that a slab may have. It is 1 or more.

        Yields:
            Boxes that follow one another in row-major order, and together make up this one.

        Examples:
            >>> [str(slab) for slab in Box.whole((3, 4)).slabs(max_volume=8)]
            ['[0:2, 0:4]', '[2:3, 0:4]']
        """
        if self.volume <= max_volume:
            yield self
            return

        # The cut goes across the first dim that can be cut. A row is all that lies at one index of that dim.
        dim = next(dim for dim, length in enumerate(self.size) if length > 1)
        row_count = self.size[dim]
        row_volume = prod(self.size[dim + 1 :])
        rows_per_slab = max(1, max_volume // row_volume)
        for first_row in range(0, row_count, rows_per_slab):
            rows = self.along(dim, self.offset[dim] + first_row, min(rows_per_slab, row_count - first_row))
            # A single row may still be too large.
            yield from rows.slabs(max_volume)

    def __str__(self) -> str:
        ranges = [f"{start}:{end}" for start, end in zip(self.offset, self.end, strict=True)]
        return f"[{', '.join(ranges)}]"


def _unequal_dims(first: Shape, second: Shape) -> ValueError:
    return ValueError(f"expected the same number of dims, found {list(first)} and {list(second)}")
