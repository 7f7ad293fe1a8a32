"""Decides which rank writes what. Every rank works out the same plan, and keeps its own share of it."""

import heapq
from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import prod

from hyperpar import dtypes
from hyperpar.checkpoint.format.data_file import FileLayout, Piece, tile_key
from hyperpar.checkpoint.format.manifest import TensorEntry
from hyperpar.checkpoint.format.tiling import Tiling
from hyperpar.checkpoint.saving.census import Census, Family, Ranks
from hyperpar.errors import InvalidValueError
from hyperpar.layout import Box

_MIN_PART_BYTES = 64 << 10
_PARTS_PER_SHARE = 4  # a replicated cell larger than this fraction of a rank's fair share is cut up
_RUNS_PER_SHARE = 64  # smaller ones stay together in runs, so that a loading rank opens few files

_OwnTile = tuple[int, Box, bool, Ranks]  # its number, its box, whether this rank writes it, and its holders


class SavePlan:
    def __init__(self, census: Census, rank: int, world_size: int) -> None:
        self.ties = census.ties
        self.tilings: list[Tiling] = []
        self.replicated: dict[Ranks, list[Piece]] = {}
        """The pieces that this rank holds along with others, by their holders, who must agree on them."""
        self._rank, self._loads = rank, [0] * world_size
        self._own_tiles: list[list[_OwnTile]] = []
        self._share = sum(_nbytes(family) * len(family.names) for family in census.families) / world_size
        entries: dict[str, TensorEntry] = {}
        # What has no choice of writer goes first, then the largest, so that small pieces even out the rest.
        for family in sorted(census.families, key=lambda family: (_replicas(family) > 1, -_cell_bytes(family))):
            for name, tiling in zip(family.names, self._assign(family), strict=True):
                entries[name] = TensorEntry(family.dtype, tiling)
        self.tensors = {name: entries[name] for name in census.names}
        self.file = FileLayout(list(self._pieces()))
        self.unwritten = [
            piece for pieces in self.replicated.values() for piece in pieces if piece.key not in self.file.keys
        ]
        """This rank's copies of what others write, which it only hashes."""

    def _assign(self, family: Family) -> Iterator[int]:
        """Each tensor's tiling. Replica n of a tensor is the nth holder of each of its cells."""
        replicas, cell_bytes = _replicas(family), _cell_bytes(family)
        largest_part = max(self._share / _PARTS_PER_SHARE, _MIN_PART_BYTES)
        parts = max(1, min(replicas, round(cell_bytes / largest_part)))
        least_loaded = [
            (max((self._loads[ranks[replica % len(ranks)]] for _, ranks in family.cells), default=0), replica)
            for replica in range(replicas)
        ]
        heapq.heapify(least_loaded)
        run = max(1, int(self._share / _RUNS_PER_SHARE / max(1, cell_bytes)))
        tilings: dict[Ranks, int] = {}
        counts: dict[Ranks, int] = {}
        for start in range(0, len(family.names), run):
            count = min(run, len(family.names) - start)
            taken = [heapq.heappop(least_loaded) for _ in range(parts)]
            for load, replica in taken:
                heapq.heappush(least_loaded, (load + count * cell_bytes // parts, replica))
            chosen = tuple(sorted(replica for _, replica in taken))
            if chosen not in tilings:
                tilings[chosen] = self._add_tiling(family, chosen)
            counts[chosen] = counts.get(chosen, 0) + count
            yield from [tilings[chosen]] * count
        for chosen, count in counts.items():
            for box, writer, _ in _tiles(family, chosen):
                self._loads[writer] += count * box.volume * dtypes.itemsize(family.dtype)

    def _add_tiling(self, family: Family, replicas: Ranks) -> int:
        tiles = _tiles(family, replicas)
        holders = min((len(ranks) for _, ranks in family.cells), default=0)
        tiling = Tiling.describe(family.shape, [tile[0] for tile in tiles], [tile[1] for tile in tiles], holders)
        if tiling.count > tiling.limit:
            raise InvalidValueError(f"{family.names[0]} is cut into {tiling.count} tiles; the limit is {tiling.limit}")
        self.tilings.append(tiling)
        self._own_tiles.append(
            [
                (number, box, writer == self._rank, ranks)
                for number, (box, writer, ranks) in enumerate(tiles)
                if self._rank in ranks
            ]
        )
        return len(self.tilings) - 1

    def _pieces(self) -> Iterator[Piece]:
        by_identity: dict[int, list[Piece]] = {}  # hashing a tuple of thousands of ranks for each piece is slow
        for number, (name, entry) in enumerate(self.tensors.items()):
            shape, itemsize = self.tilings[entry.tiling].shape, dtypes.itemsize(entry.dtype)
            for tile, box, writes, ranks in self._own_tiles[entry.tiling]:
                piece = Piece(name, tile_key(number, tile), box, shape, entry.dtype, box.volume * itemsize)
                if len(ranks) > 1:
                    if id(ranks) not in by_identity:
                        by_identity[id(ranks)] = self.replicated.setdefault(ranks, [])
                    by_identity[id(ranks)].append(piece)
                if writes:
                    yield piece


def _tiles(family: Family, replicas: Ranks) -> list[tuple[Box, int, Ranks]]:
    """(box, writer, holders), sorted, with each cell cut into one part for each of the chosen replicas."""
    return sorted(
        (part, ranks[replica % len(ranks)], ranks)
        for cell, ranks in family.cells
        for part, replica in zip(_split(cell, len(replicas)), replicas, strict=False)
    )


def _split(cell: Box, parts: int) -> Sequence[Box]:
    """Along the first dim that can be cut, so that the parts are contiguous."""
    if parts == 1 or cell.volume == 1:
        return (cell,)
    dim = next(dim for dim, length in enumerate(cell.size) if length > 1)
    edges = sorted({cell.size[dim] * part // parts for part in range(parts + 1)})
    return [cell.along(dim, cell.offset[dim] + start, end - start) for start, end in pairwise(edges)]


def _nbytes(family: Family) -> int:
    return prod(family.shape) * dtypes.itemsize(family.dtype)


def _cell_bytes(family: Family) -> int:
    return _nbytes(family) // max(1, len(family.cells))


def _replicas(family: Family) -> int:
    return max((len(ranks) for _, ranks in family.cells), default=1)
