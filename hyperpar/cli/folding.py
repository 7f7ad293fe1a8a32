"""Folds names that differ only in a number, such as those of a model's layers, into one line of a listing."""

import re
from collections.abc import Hashable, Mapping
from itertools import pairwise
from typing import NamedTuple

_MIN_FOLDED = 4  # fewer names are easier to read one by one
_NUMBER = re.compile(r"(?<!\d)(\d{1,9})(?!\d)", re.ASCII)

_Parts = tuple[str, ...]
"""A name cut at its numbers, which are at the odd positions."""


class Fold(NamedTuple):
    label: str
    """Such as `layers.{0-31}.bias`. It stands for exactly the names."""
    names: list[str]


class _Group(NamedTuple):
    parts: _Parts
    description: Hashable
    names: list[str]


def fold(descriptions: Mapping[str, Hashable]) -> list[Fold]:
    """Folds the names that have the same description. The folds are in the order of their first names."""
    groups = [_Group(tuple(_NUMBER.split(name)), description, [name]) for name, description in descriptions.items()]
    finished = []
    # One number is folded at a time, so a label with several ranges stands for all their combinations.
    position = 1
    while groups:
        finished += [group for group in groups if len(group.parts) <= position]
        groups = _fold_number([group for group in groups if len(group.parts) > position], position)
        position += 2

    order = {name: index for index, name in enumerate(descriptions)}
    finished.sort(key=lambda group: min(map(order.__getitem__, group.names)))
    return [Fold("".join(group.parts), group.names) for group in finished]


def _fold_number(groups: list[_Group], position: int) -> list[_Group]:
    alike: dict[tuple[_Parts, _Parts, Hashable], list[_Group]] = {}
    for group in groups:
        alike.setdefault((group.parts[:position], group.parts[position + 1 :], group.description), []).append(group)

    folded = []
    for (before, after, description), members in alike.items():
        if len(members) < _MIN_FOLDED:
            folded += members
            continue
        numbers = _ranges(sorted((member.parts[position] for member in members), key=int))
        names = [name for member in members for name in member.names]
        folded.append(_Group((*before, f"{{{numbers}}}", *after), description, names))
    return folded


def _ranges(numbers: list[str]) -> str:
    """Sorted numbers as `0-3,7`, or as `0,2,...,30` if they are evenly spaced. Leading zeros are kept."""
    gaps = {int(second) - int(first) for first, second in pairwise(numbers)}
    is_evenly_spaced = len(gaps) == 1 and min(gaps) > 1
    if is_evenly_spaced and len(numbers) > _MIN_FOLDED:
        return f"{numbers[0]},{numbers[1]},...,{numbers[-1]}"

    runs = [[numbers[0]]]
    for previous, number in pairwise(numbers):
        if number == str(int(previous) + 1).zfill(len(previous)):
            runs[-1].append(number)
        else:
            runs.append([number])
    return ",".join(run[0] if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
