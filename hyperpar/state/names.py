"""Comparing leaves' names: patterns, wrappers' prefixes and near misses."""

import re
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from fnmatch import translate

from hyperpar.errors import InvalidValueError
from hyperpar.platform.registry import unwrap_name

NamePredicate = Callable[[str], bool]

_SHORTLIST_LENGTH = 50


class NameFilter:
    """Matches the names that fit a shell pattern (`*.running_mean`), and everything under them (`optimizer`).

    A filter without patterns is false, so that a caller can skip asking it about thousands of names.
    """

    def __init__(self, patterns: str | Iterable[str] = ()) -> None:
        self.patterns = (patterns,) if isinstance(patterns, str) else tuple(patterns)
        if not all(isinstance(pattern, str) for pattern in self.patterns):
            raise InvalidValueError(f"expected patterns such as 'model.head.*', found {self.patterns!r}")
        expressions = [translate(pattern + below) for pattern in self.patterns for below in ("", ".*")]
        self._expression = re.compile("|".join(expressions)) if expressions else None

    def __call__(self, name: str) -> bool:
        return self._expression is not None and self._expression.match(name) is not None

    def __bool__(self) -> bool:
        return bool(self.patterns)


NO_NAMES = NameFilter()


def match_unwrapped(wanted: Iterable[str], available: Iterable[str], taken: Iterable[str] = ()) -> dict[str, str]:
    """Pairs wanted and available names that differ only by what wrappers add, where there is just one way to.

    Args:
        wanted: The names that are not stored as they are.
        available: The stored names that nothing has asked for.
        taken: The names that are both wanted and stored.
    """
    available_by_bare_name = _by_bare_name(available)
    pairs: dict[str, str] = {}
    for bare_name, names in _by_bare_name(wanted).items():
        pairs |= _pair_by_depth(names, available_by_bare_name.get(bare_name, []))
    if not pairs:
        return pairs

    # A model's own child may be called what a wrapper calls the model. If the model has `w` and `network.w`, then a
    # stored `network.w` may well be its `w`, and pairing `w` with `network.network.w` would swap the two.
    taken_by_bare_name = _by_bare_name(taken)
    for name, stored in list(pairs.items()):
        low, high = sorted((_depth(name), _depth(stored)))
        if any(low < _depth(other) < high for other in taken_by_bare_name.get(unwrap_name(name), ())):
            del pairs[name]
    return pairs


def _pair_by_depth(names: Sequence[str], candidates: Sequence[str]) -> dict[str, str]:
    """Several names with one bare name are paired only if each has gained, or lost, the same number of parts."""
    if len(names) != len(candidates) or len(set(map(_depth, names))) != len(names):
        return {}
    pairs = dict(zip(sorted(names, key=_depth), sorted(candidates, key=_depth), strict=True))
    gains = {_depth(stored) - _depth(name) for name, stored in pairs.items()}
    return pairs if len(gains) == 1 else {}


def _depth(name: str) -> int:
    return name.count(".")


def suggestion(name: str, candidates: Collection[str]) -> str:
    """Text such as ` (nearest: model.weight)` to follow a name that was not found, or nothing."""
    from difflib import get_close_matches

    # Comparing characters is slow, so the number of shared parts draws up a shortlist.
    parts = set(name.split("."))
    by_shared_parts = sorted(candidates, key=lambda other: -len(parts.intersection(other.split("."))))
    nearest = get_close_matches(name, by_shared_parts[:_SHORTLIST_LENGTH], n=2, cutoff=0.3)
    return f" (nearest: {', '.join(nearest)})" if nearest else ""


def some_names(names: Sequence[str], limit: int = 3) -> str:
    """The first few names, and how many more there are."""
    shown = ", ".join(names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"


def one_spelling_each(names: Iterable[str], ties: Mapping[str, str]) -> list[str]:
    """Leaves out a stored name if an earlier one is the same tensor, and differs only by what wrappers add."""
    first_names: dict[tuple[str, str], str] = {}
    for name in names:
        first_names.setdefault((unwrap_name(name), ties.get(name, name)), name)
    return list(first_names.values())


def _by_bare_name(names: Iterable[str]) -> dict[str, list[str]]:
    grouped: dict[str, list[str]] = {}
    for name in names:
        grouped.setdefault(unwrap_name(name), []).append(name)
    return grouped


def endings_by_prefix(names: Iterable[str], endings: Container[str]) -> dict[str, list[str]]:
    """For each prefix, those of the endings that some name has after it."""
    found: dict[str, list[str]] = {}
    for name in names:
        rest = name
        while rest:
            if rest in endings:
                found.setdefault(name.removesuffix(rest), []).append(rest)
            rest = rest.partition(".")[2]
    return found
