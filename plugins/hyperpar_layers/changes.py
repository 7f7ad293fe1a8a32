"""Turns a change for each tensor into a few rules.

Every rule is tried on every leaf, so the layers of a deep model share theirs. Patterns span whole names, because a
scheduler has a `gamma` too, and a loss scaler a `scale`.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from hyperpar.checkpoint.rules import Fuse, Rename, Reshape, Rule, Split, Transpose
from hyperpar.layout import Shape

_PART_WITH_INDEX = re.compile(r"(\D*)\d+")
_SPECIAL_IN_A_PATTERN = re.compile(r"[{}^$\\*]|^\s|\s$")
_CAPTURE = re.compile(r"\\\{\w+\\\}")  # as `re.escape` leaves it
_CAPTURE_NAMES = "ijklmn"


class Change(NamedTuple):
    """What one tensor goes through on its way to the checkpoint, in the order of these fields."""

    flips: tuple[tuple[int, int], ...] = ()
    """The dims to reverse, each with its length."""
    dims: tuple[int, ...] | None = None
    """As for `Transpose`."""
    shape: Shape | None = None
    """As for `Reshape`."""
    name: str | None = None
    """Its whole new name."""

    def new_shape(self, shape: Shape) -> Shape:
        if self.shape is not None:
            return self.shape
        return shape if self.dims is None else tuple(shape[dim] for dim in self.dims)


Changes = Mapping[str, Change]
"""By the tensors' names."""


def rules_for(changes: Changes, all_names: Collection[str]) -> list[Rule]:
    """Rules that make these changes, and that match none of the other names.

    The renaming comes last, so that no pattern meets a name that another rule has made.
    """
    shared = _shared(changes, all_names)
    rules = [rule for name, change in shared.items() for rule in _rearranging_rules(name, change)]
    return rules + [Rename(f"^{name}$", change.name) for name, change in shared.items() if change.name is not None]


def can_be_named(name: str) -> bool:
    """Whether a pattern can spell the name out."""
    return all(part and not _SPECIAL_IN_A_PATTERN.search(part) for part in name.split("."))


def _rearranging_rules(name: str, change: Change) -> Iterator[Rule]:
    pattern = f"^{name}$"
    for dim, length in change.flips:
        # No rule reverses a dim, but its slices can be taken apart and joined in the other order.
        slices = tuple(f"{name}_slice_{index}" for index in range(length))
        yield Split(pattern, slices, dim=dim)
        yield Fuse(tuple(f"^{part}$" for part in reversed(slices)), name, dim=dim)
    if change.dims is not None:
        yield Transpose(pattern, change.dims)
    if change.shape is not None:
        yield Reshape(pattern, change.shape)


def _shared(changes: Changes, all_names: Collection[str]) -> dict[str, Change]:
    """The same changes, with captures in place of indices wherever all that would match changes alike."""
    names_by_template: dict[tuple[str, Change], list[str]] = {}
    for name, change in changes.items():
        general = change if change.name is None else change._replace(name=_template(change.name))
        keeps_indices = change.name is None or _indices(change.name) == _indices(name)
        key = (_template(name), general) if keeps_indices else (name, change)
        names_by_template.setdefault(key, []).append(name)

    shared = {}
    for (template, general), names in names_by_template.items():
        if len(names) > 1 and _count_matches(template, all_names) == len(names):
            shared[template] = general
        else:
            shared |= {name: changes[name] for name in names}
    return shared


def _template(name: str) -> str:
    """For `layers.3.block_1.kernel`, gives `layers.{i}.block_{j}.kernel`."""
    parts = name.split(".")
    for position, capture in zip(_indices(name), _CAPTURE_NAMES, strict=False):
        parts[position] = _PART_WITH_INDEX.sub(rf"\1{{{capture}}}", parts[position])
    return ".".join(parts)


def _indices(name: str) -> dict[int, str]:
    """The parts that end in an index, by position. A bare number at the start stays: it would match any key."""
    parts = name.split(".")
    indexed = {position: part for position, part in enumerate(parts) if _PART_WITH_INDEX.fullmatch(part)}
    return {position: part for position, part in indexed.items() if position > 0 or not part.isdigit()}


def _count_matches(template: str, names: Collection[str]) -> int:
    expression = re.compile(_CAPTURE.sub("[^.]+", re.escape(template)))
    return sum(1 for name in names if expression.fullmatch(name))
