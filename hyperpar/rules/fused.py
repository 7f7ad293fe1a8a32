"""Where each part lies in a fused tensor.

The fused dim consists of `groups` equal groups, and each group holds its share of every part, in order. A part's share
of one group is a *run*. Here are parts of lengths 4, 2 and 2, fused in two groups:

    q q k v | q q k v
"""

from collections.abc import Sequence
from typing import NamedTuple

from hyperpar.errors import InvalidValueError
from hyperpar.rules.transforms import MoveRuns


class _Run(NamedTuple):
    """One part's place in the first group."""

    start: int
    length: int
    gap: int
    """The distance from the end of this run to the start of the same part's run in the next group."""


def part_lengths(fused_length: int, sizes: Sequence[int]) -> list[int]:
    """Divides a fused dim among its parts, in the proportions `sizes`.

    Raises:
        InvalidValueError: A part's length would not be a whole number.
    """
    total_size = sum(sizes)
    if any(fused_length * size % total_size for size in sizes):
        raise InvalidValueError(f"a length of {fused_length} does not divide in the proportions {list(sizes)}")
    return [fused_length * size // total_size for size in sizes]


def splitting_transforms(lengths: Sequence[int], groups: int, dim: int) -> list[MoveRuns]:
    """For each part, the transform that takes it out of the fused tensor.

    Raises:
        InvalidValueError: A part's length does not divide into `groups`.
    """
    runs = _runs_in_first_group(lengths, groups)
    return [MoveRuns(dim, run.length, count=groups, start=run.start, gap=run.gap) for run in runs]


def fusing_transforms(lengths: Sequence[int], groups: int, dim: int) -> list[MoveRuns]:
    """For each part, the transform that puts it into the fused tensor.

    Raises:
        InvalidValueError: A part's length does not divide into `groups`.
    """
    runs = _runs_in_first_group(lengths, groups)
    return [MoveRuns(dim, run.length, count=groups, new_start=run.start, new_gap=run.gap) for run in runs]


def _runs_in_first_group(lengths: Sequence[int], groups: int) -> list[_Run]:
    if any(length % groups for length in lengths):
        raise InvalidValueError(f"parts of lengths {list(lengths)} do not each divide into {groups} groups")
    group_length = sum(lengths) // groups
    runs = []
    start = 0
    for length in lengths:
        run_length = length // groups
        runs.append(_Run(start, run_length, gap=group_length - run_length))
        start += run_length
    return runs
