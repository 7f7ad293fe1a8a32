"""Matching leaves' names: patterns, wrappers' prefixes and near misses."""

import re
from collections.abc import Collection, Iterable
from fnmatch import translate

from hyperpar.errors import InvalidValueError

# Wrappers write these into the keys of a state dict, and the checkpoint may be read where their framework is absent.
_WRAPPER_PARTS = frozenset({"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
_VARIABLE_SUFFIX = re.compile(
    r"(\.value)+(?=(\.key_data|\.key_impl)?$)"
)  # how Orbax names the array in an NNX variable


class NameFilter:
    """Matches the names that fit a shell pattern (`*.running_mean`), and everything under them (`optimizer`)."""

    def __init__(self, patterns: str | Iterable[str] = ()) -> None:
        self.patterns = (patterns,) if isinstance(patterns, str) else tuple(patterns)
        if not all(isinstance(pattern, str) for pattern in self.patterns):
            raise InvalidValueError(f"expected patterns such as 'model.head.*', found {self.patterns!r}")
        expressions = [translate(pattern + below) for pattern in self.patterns for below in ("", ".*")]
        self._expression = re.compile("|".join(expressions)) if expressions else None

    def __call__(self, name: str) -> bool:
        return self._expression is not None and self._expression.match(name) is not None


def match_unwrapped(wanted: Iterable[str], available: Iterable[str]) -> dict[str, str]:
    """Pairs names that differ only by wrappers' prefixes, where there is just one way to."""
    ours, theirs = _by_unwrapped(wanted), _by_unwrapped(available)
    return {names[0]: theirs[bare][0] for bare, names in ours.items() if len(names) == len(theirs.get(bare, ())) == 1}


def wrapper_in(name: str) -> str | None:
    """`module` counts only at the start, as models use that name themselves."""
    first, *rest = name.split(".")
    return next(
        (part for part in (first, *(part for part in rest if part != "module")) if part in _WRAPPER_PARTS), None
    )


def suggestion(name: str, candidates: Collection[str]) -> str:
    """` (nearest: ...)`, or nothing."""
    from difflib import get_close_matches

    parts = set(name.split("."))
    # Comparing characters is slow, so a cheap measure draws up a shortlist.
    shortlist = sorted(candidates, key=lambda other: -len(parts.intersection(other.split("."))))[:50]
    nearest = get_close_matches(name, shortlist, n=2, cutoff=0.3)
    return f" (nearest: {', '.join(nearest)})" if nearest else ""


def _by_unwrapped(names: Iterable[str]) -> dict[str, list[str]]:
    grouped: dict[str, list[str]] = {}
    for name in names:
        bare = ".".join(part for part in name.split(".") if part not in _WRAPPER_PARTS)
        grouped.setdefault(_VARIABLE_SUFFIX.sub("", bare), []).append(name)
    return grouped
