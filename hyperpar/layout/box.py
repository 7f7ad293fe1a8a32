"""Boxes: the rectangular parts of a tensor that processes hold and files store."""

from collections.abc import Iterator, Sequence
from math import prod
from types import EllipsisType
from typing import NamedTuple

Shape = tuple[int, ...]


class Box(NamedTuple):
    """An offset and a size for each dim of a tensor."""

    offset: Shape
    size: Shape

    @staticmethod
    def whole(shape: Sequence[int]) -> "Box":
        return Box((0,) * len(shape), tuple(shape))

    @property
    def volume(self) -> int:
        return prod(self.size)

    @property
    def end(self) -> Shape:
        return tuple([start + length for start, length in zip(self.offset, self.size, strict=True)])

    def intersect(self, other: "Box") -> "Box | None":
        """The elements in both boxes, or None if there are none."""
        offset, size = [], []
        for start, length, other_start, other_length in zip(*self, *other, strict=True):
            low, high = max(start, other_start), min(start + length, other_start + other_length)
            if high <= low:
                return None
            offset.append(low)
            size.append(high - low)
        return Box(tuple(offset), tuple(size))

    def contains(self, other: "Box") -> bool:
        return all(
            start <= other_start and other_start + other_length <= start + length
            for start, length, other_start, other_length in zip(*self, *other, strict=True)
        )

    def slices(self, within: "Box | None" = None) -> tuple[slice | EllipsisType, ...]:
        """Selects this box from an array that holds `within` (by default, the whole tensor).

        The trailing Ellipsis makes the result a view even for a 0-d array.
        """
        origin = within.offset if within else (0,) * len(self.offset)
        return (*[slice(at - base, at - base + n) for at, n, base in zip(*self, origin, strict=True)], ...)

    def relative_to(self, outer: "Box") -> "Box":
        """This box in the coordinates of an array that holds `outer`."""
        return Box(tuple([at - base for at, base in zip(self.offset, outer.offset, strict=True)]), self.size)

    def along(self, dim: int, offset: int, size: int) -> "Box":
        """This box with another range in one dim."""
        return Box(
            (*self.offset[:dim], offset, *self.offset[dim + 1 :]), (*self.size[:dim], size, *self.size[dim + 1 :])
        )

    def slabs(self, max_volume: int) -> Iterator["Box"]:
        """Cuts the box into parts of at most `max_volume` elements that follow one another in row-major order."""
        if self.volume <= max_volume:
            yield self
            return
        dim = next(dim for dim, length in enumerate(self.size) if length > 1)
        step = max(1, max_volume // prod(self.size[dim + 1 :]))
        for start in range(0, self.size[dim], step):
            yield from self.along(dim, self.offset[dim] + start, min(step, self.size[dim] - start)).slabs(max_volume)

    def __str__(self) -> str:
        return "[" + ", ".join(f"{start}:{end}" for start, end in zip(self.offset, self.end, strict=True)) + "]"
