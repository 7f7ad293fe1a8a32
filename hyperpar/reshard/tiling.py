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
MAX_VOLUME = 2**58
MAX_TILES = 1 << 22
MAX_LISTED_TILES = 1 << 16

Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Positive = Annotated[int, msgspec.Meta(ge=1, le=2**62)]


class Tile(NamedTuple):
    number: int
    box: Box
    file: int


class Tiling(msgspec.Struct, frozen=True, dict=True, omit_defaults=True, forbid_unknown_fields=True):
    """The tiles of one tensor. Manifests store this as it is, so its fields are part of the native format."""

    shape: Annotated[tuple[Count, ...], msgspec.Meta(max_length=MAX_DIMS)]
    files: tuple[tuple[Count, Positive, int], ...]
    """Each tile's file, as runs of (first, count, stride)."""
    holders: Count
    """The fewest ranks that held any one tile."""
    grid: tuple[tuple[tuple[Positive, Positive], ...], ...] | None = None
    """For each dim, the tiles' lengths as runs of (length, count). Tiles are numbered in row-major order."""
    boxes: tuple[tuple[tuple[Count, ...], tuple[Positive, ...]], ...] = ()
    """Where there is no grid: each tile's offset and size."""

    @staticmethod
    def describe(shape: Shape, boxes: Sequence[Box], files: Sequence[int], holders: int) -> "Tiling":
        """The tiling of these boxes, which are sorted and cover the tensor exactly once."""
        spans_by_dim = [sorted({(box.offset[dim], box.size[dim]) for box in boxes}) for dim in range(len(shape))]
        lengths_by_dim = [[length for _, length in spans] for spans in spans_by_dim]
        fills_a_grid = bool(boxes) and prod(map(len, lengths_by_dim)) == len(boxes)
        spans_are_disjoint = tuple(map(sum, lengths_by_dim)) == tuple(shape)
        if not (fills_a_grid and spans_are_disjoint):
            return Tiling(shape, _file_runs(files), holders, boxes=tuple(boxes))
        return Tiling(shape, _file_runs(files), holders, grid=tuple(map(_length_runs, lengths_by_dim)))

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
        for indices in product(*touched):
            number = 0
            offset = []
            size = []
            for edges, index in zip(self._edges, indices, strict=True):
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
        for first, count, stride in self.files:
            if first >= file_count or not 0 <= first + (count - 1) * stride < file_count:
                return f"refers to a file beyond the {file_count} listed"
        if self.grid is None:
            return self._listed_fault()
        covered = tuple(sum(length * count for length, count in runs) for runs in self.grid)
        if covered != self.shape or self.boxes:
            return f"has a hole or an overlap: its tiles span {list(covered)} of shape {list(self.shape)}"
        return None

    def _listed_fault(self) -> str | None:
        boxes = [Box(*box) for box in self.boxes]
        whole = Box.whole(self.shape)
        if not all(len(box.offset) == len(box.size) == len(self.shape) and whole.contains(box) for box in boxes):
            return f"has a tile outside its shape {list(self.shape)}"
        # Tiles that line up in bands are their own partition, so the check can stop after that many boxes.
        for number, (box, members) in enumerate(partition(self.shape, boxes)):
            if len(members) != 1:
                return f"has {'an overlap' if members else 'a hole'} at {box}"
            if number >= len(boxes):
                return "has tiles that do not line up in bands"
        return None

    def _file(self, number: int) -> int:
        run = bisect_right(self._run_starts, number) - 1
        first, _, stride = self.files[run]
        return first + (number - self._run_starts[run]) * stride

    @cached_property
    def _run_starts(self) -> list[int]:
        return [0, *accumulate(count for _, count, _ in self.files)]

    @cached_property
    def _edges(self) -> list[list[int]]:
        """For each dim of the grid, where each tile starts, and then where the last one ends."""
        edges = []
        for runs in self.grid or ():
            lengths = (length for length, count in runs for _ in range(count))
            edges.append([0, *accumulate(lengths)])
        return edges


def _length_runs(lengths: Sequence[int]) -> tuple[tuple[int, int], ...]:
    return tuple((length, len(list(run))) for length, run in groupby(lengths))


def _file_runs(files: Sequence[int]) -> tuple[tuple[int, int, int], ...]:
    runs: list[tuple[int, int, int]] = []
    for file in files:
        if runs:
            first, count, stride = runs[-1]
            if count == 1:  # any second file continues a run, and sets its stride
                stride = file - first
            if file == first + count * stride:
                runs[-1] = (first, count + 1, stride)
                continue
        runs.append((file, 1, 0))
    return tuple(runs)
