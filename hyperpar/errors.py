"""The errors hyperpar raises. Each message says what is wrong, what was expected and found, and what to do."""

from collections.abc import Iterable, Sequence


class HyperparError(Exception):
    """Base of the errors raised for bad input or damaged data."""


class InvalidValueError(HyperparError, ValueError):
    """An argument, a state or a file holds something hyperpar cannot use."""


class NotFoundError(HyperparError, FileNotFoundError):
    """There is nothing to read at a path."""


class AlreadyExistsError(HyperparError, FileExistsError):
    """Writing would replace something that is already there."""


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
    """Indented lines to follow a heading, cut short so that a huge model gives a readable error."""
    shown = [f"\n  - {line}" for line in lines[:limit]]
    if len(lines) > limit:
        shown.append(f"\n  ... and {len(lines) - limit} more")
    return "".join(shown)


def rank_ranges(ranks: Iterable[int]) -> str:
    """`0-3, 6` for ranks 0, 1, 2, 3 and 6."""
    runs: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 2` or `ranks 0-3, 6`."""
    distinct = set(ranks)
    return f"rank{'s' if len(distinct) > 1 else ''} {rank_ranges(distinct)}"
