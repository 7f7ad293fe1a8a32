"""The errors hyperpar raises. Each message says what is wrong, what was expected and found, and what to do."""

from collections.abc import Iterable, Sequence


class HyperparError(Exception):
    """The base of every error that hyperpar raises for bad input or damaged data.

    Most subclasses are also one of Python's own errors, so `except FileNotFoundError` and the like work too.
    """


class InvalidValueError(HyperparError, ValueError):
    """An argument, a state or a file holds something hyperpar cannot use."""


class NotFoundError(HyperparError, FileNotFoundError):
    """There is nothing to read at a path."""


class AlreadyExistsError(HyperparError, FileExistsError):
    """Writing would replace something that is already there."""


class TakenOverError(AlreadyExistsError):
    """Another job now saves into the run. This one should end, since a restart would take the run back."""


class StorageError(HyperparError, OSError):
    """The file system or object store failed."""


class PlatformError(HyperparError, RuntimeError):
    """A backend cannot be chosen, started or used as asked."""


class MismatchError(HyperparError, ValueError):
    """A state does not fit a checkpoint, or the ranks disagree about it."""


class DamagedError(HyperparError):
    """Stored data is incomplete or fails its checksum."""


class UnsupportedFormatError(HyperparError):
    """Stored data is in a format, or a version of it, that this release cannot read."""


def bullet_list(lines: Sequence[str], limit: int = 50) -> str:
    """Formats a list to follow a message's heading.

    Args:
        lines: The list's items.
        limit: How many to show, so that a huge model still gives a readable error. The rest are counted.

    Returns:
        The items, each indented on a new line.

    Examples:
        >>> print("missing:" + bullet_list(["a", "b", "c"], limit=2))
        missing:
          - a
          - b
          ... and 1 more
    """
    shown = [f"\n  - {line}" for line in lines[:limit]]
    if len(lines) > limit:
        shown.append(f"\n  ... and {len(lines) - limit} more")
    return "".join(shown)


def rank_ranges(ranks: Iterable[int]) -> str:
    """Formats ranks briefly.

    Args:
        ranks: The ranks, in any order. They may repeat.

    Returns:
        The ranks in ascending order, with consecutive ones as a range.

    Examples:
        >>> rank_ranges([6, 0, 1, 2, 3])
        '0-3, 6'
    """
    ranges: list[range] = []
    for rank in sorted(set(ranks)):
        continues_last_range = bool(ranges) and ranges[-1].stop == rank
        first = ranges.pop().start if continues_last_range else rank
        ranges.append(range(first, rank + 1))
    return ", ".join(_describe_range(consecutive) for consecutive in ranges)


def name_ranks(ranks: Iterable[int]) -> str:
    """Formats ranks as a phrase for a message.

    Args:
        ranks: The ranks, in any order. They may repeat.

    Returns:
        The word "rank" or "ranks", and then their `rank_ranges`.

    Examples:
        >>> name_ranks([2]), name_ranks([0, 1, 2])
        ('rank 2', 'ranks 0-2')
    """
    distinct = set(ranks)
    noun = "ranks" if len(distinct) > 1 else "rank"
    return f"{noun} {rank_ranges(distinct)}"


def _describe_range(ranks: range) -> str:
    if len(ranks) == 1:
        return str(ranks[0])
    return f"{ranks[0]}-{ranks[-1]}"
