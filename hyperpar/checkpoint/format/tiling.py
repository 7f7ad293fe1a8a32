"""How a stored tensor is cut into tiles, and which file has each. Regular cuts are described, not listed."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, groupby, product
from math import prod
from typing import Annotated, NamedTuple

import msgspec

from hyperpar.layout import Box, Shape
from hyperpar.layout.cover import partition

MAX_DIMS = 32
MAX_TILES = 1 << 22
MAX_LISTED_TILES = 1 << 16

Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Positive = Annotated[int, msgspec.Meta(ge=1, le=2**62)]


class Tile(NamedTuple):
    number: int
    box: Box
    file: int


class Tiling(msgspec.Struct, frozen=True, dict=True, omit_defaults=True, forbid_unknown_fields=True):
    shape: Annotated[tuple[Count, ...], msgspec.Meta(max_length=MAX_DIMS)]
    files: tuple[tuple[Count, Positive, int], ...]
    """Each tile's file, as runs of (first, count, step)."""
    holders: Count
    """The fewest ranks that held any one tile."""
    grid: tuple[tuple[tuple[Positive, Positive], ...], ...] | None = None
    """For each dim, the tiles' lengths as runs of (length, count). Tiles are numbered in row-major order."""
    boxes: tuple[tuple[tuple[Count, ...], tuple[Positive, ...]], ...] = ()
    """Where there is no grid: each tile's offset and size."""

    @staticmethod
    def describe(shape: Shape, boxes: Sequence[Box], files: Sequence[int], holders: int) -> "Tiling":
        """`boxes` cover the tensor exactly, and are sorted."""
        spans = [sorted({(box.offset[dim], box.size[dim]) for box in boxes}) for dim in range(len(shape))]
        is_grid = prod(map(len, spans)) == len(boxes) > 0 and all(
            sum(size for _, size in along) == length for along, length in zip(spans, shape, strict=True)
        )
        if not is_grid:
            return Tiling(shape, _runs(files), holders, boxes=tuple(boxes))
        grid = tuple(
            tuple((length, len(list(run))) for length, run in groupby(size for _, size in along)) for along in spans
        )
        return Tiling(shape, _runs(files), holders, grid)

    @cached_property
    def count(self) -> int:
        if self.grid is None:
            return len(self.boxes)
        return prod(sum(count for _, count in runs) for runs in self.grid)

    @property
    def limit(self) -> int:
        return MAX_LISTED_TILES if self.grid is None else MAX_TILES

    def tiles(self, within: Box) -> Iterator[Tile]:
        """The tiles that overlap a box."""
        if 0 in within.size:
            return
        if self.grid is None:
            for number, box in enumerate(map(Box._make, self.boxes)):
                if box.intersect(within) is not None:
                    yield Tile(number, box, self._file(number))
            return
        touched = [
            range(bisect_right(edges, start) - 1, bisect_right(edges, start + size - 1))
            for edges, start, size in zip(self._edges, *within, strict=True)
        ]
        for cell in product(*touched):
            number, offset, size = 0, [], []
            for edges, index in zip(self._edges, cell, strict=True):
                number = number * (len(edges) - 1) + index
                offset.append(edges[index])
                size.append(edges[index + 1] - edges[index])
            yield Tile(number, Box(tuple(offset), tuple(size)), self._file(number))

    def fault(self, file_count: int) -> str | None:
        """What keeps this from covering the tensor exactly once with tiles in existing files, if anything."""
        if self.count > self.limit:
            return f"has {self.count} tiles, and the limit is {self.limit}"
        if self._run_starts[-1] != self.count:
            return f"has {self.count} tiles but names files for {self._run_starts[-1]}"
        for first, count, step in self.files:
            if first >= file_count or not 0 <= first + (count - 1) * step < file_count:
                return f"refers to a file beyond the {file_count} listed"
        if self.grid is None:
            return self._listed_fault()
        covered = tuple(sum(length * count for length, count in runs) for runs in self.grid)
        if covered != self.shape or self.boxes:
            return f"has a hole or an overlap: its tiles span {list(covered)} of shape {list(self.shape)}"
        return None

    def _listed_fault(self) -> str | None:
        boxes, whole = [Box(*box) for box in self.boxes], Box.whole(self.shape)
        if not all(len(box.offset) == len(box.size) == len(self.shape) and whole.contains(box) for box in boxes):
            return f"has a tile outside its shape {list(self.shape)}"
        # Listed tiles are the cells of their own partition, which keeps this check linear.
        for number, (cell, members) in enumerate(partition(self.shape, boxes)):
            if len(members) != 1:
                return f"has {'an overlap' if members else 'a hole'} at {cell}"
            if number >= len(boxes):
                return "has tiles that do not line up in bands"
        return None

    def _file(self, number: int) -> int:
        run = bisect_right(self._run_starts, number) - 1
        first, _, step = self.files[run]
        return first + (number - self._run_starts[run]) * step

    @cached_property
    def _run_starts(self) -> list[int]:
        return [0, *accumulate(count for _, count, _ in self.files)]

    @cached_property
    def _edges(self) -> list[list[int]]:
        return [[0, *accumulate(length for length, count in runs for _ in range(count))] for runs in self.grid or ()]


def _runs(numbers: Sequence[int]) -> tuple[tuple[int, int, int], ...]:
    runs: list[tuple[int, int, int]] = []
    for number in numbers:
        if runs:
            first, count, step = runs[-1]
            if count == 1 or number == first + count * step:
                runs[-1] = (first, count + 1, number - first if count == 1 else step)
                continue
        runs.append((number, 1, 0))
    return tuple(runs)
