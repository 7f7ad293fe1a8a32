"""The arithmetic of DTensor's placements: which indices of a dim a rank holds."""

from collections.abc import Sequence
from itertools import accumulate, product
from operator import mul
from typing import NamedTuple

from hyperpar.layout import Box

Run = tuple[int, int]
"""The start and length of consecutive indices."""


class Split(NamedTuple):
    """One mesh axis's cut of a dim: into `factor` pieces, then each into `parts`, of which we keep number `kept`."""

    axis: int
    parts: int
    kept: int
    factor: int


def decode_order(splits: Sequence[Split]) -> list[Split]:
    """The same cuts as plain ones in another order, if the factors can be read that way; otherwise unchanged.

    FSDP over tensor parallel says "the later axis cut first" with a factor equal to that axis's size.
    """
    ordered: list[Split] = []
    for split in reversed(splits):
        factors = list(accumulate((other.parts for other in ordered), mul, initial=1))
        if split.factor not in factors:
            return list(splits)
        ordered.insert(factors.index(split.factor), Split(split.axis, split.parts, split.kept, factor=1))
    return ordered


def held_runs(length: int, splits: Sequence[Split]) -> list[Run]:
    """What is left of a dim after each cut in turn, in the order of the local tensor."""
    runs = [(0, length)] if length else []
    for split in splits:
        whole = (0, sum(size for _, size in runs))
        pieces = [_chunk(whole, split.factor, piece) for piece in range(split.factor)]
        runs = _select(runs, [_chunk(piece, split.parts, split.kept) for piece in pieces])
    return runs


def places(runs_by_dim: Sequence[Sequence[Run]]) -> dict[Box, Box]:
    """Each held box of the global tensor, and where it lies in the local one."""
    located = [list(zip(runs, _local_starts(runs), strict=True)) for runs in runs_by_dim]
    found = {}
    for corner in product(*located):
        size = tuple(length for (_, length), _ in corner)
        found[Box(tuple(start for (start, _), _ in corner), size)] = Box(tuple(local for _, local in corner), size)
    return found


def _local_starts(runs: Sequence[Run]) -> list[int]:
    return list(accumulate((size for _, size in runs), initial=0))[:-1]


def _chunk(run: Run, parts: int, index: int) -> Run:
    """As `torch.chunk` cuts: full parts first, so that the last may be short or empty."""
    start, length = run
    step = -(-length // parts)
    low = min(step * index, length)
    return start + low, min(step, length - low)


def _select(runs: Sequence[Run], windows: Sequence[Run]) -> list[Run]:
    """The indices at those positions of the runs laid end to end."""
    selected: list[Run] = []
    located = list(zip(runs, _local_starts(runs), strict=True))
    for (window, width), ((start, size), position) in product(windows, located):
        low, high = max(window, position), min(window + width, position + size)
        if low >= high:
            continue
        first = start + low - position
        if selected and sum(selected[-1]) == first:
            selected[-1] = (selected[-1][0], selected[-1][1] + high - low)
        else:
            selected.append((first, high - low))
    return selected
