"""Settles what a match could not without data. It reads, but changes nothing, so a load can still be refused whole."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hyperpar.checkpoint.loading.filling import filled_slabs
from hyperpar.errors import InvalidValueError, MismatchError
from hyperpar.formats.reader import Reader, read_tensor
from hyperpar.reshard.bindings import RoutedBinding
from hyperpar.reshard.matching import Match, SameData
from hyperpar.rules.stored import same_value
from hyperpar.state.completion import Completed
from hyperpar.state.growing import grouped_notes
from hyperpar.state.leaves import Leaves


class Checked(NamedTuple):
    values: Mapping[str, Any]
    """What replaces each plain value of the state."""
    problems: Sequence[str]
    notes: Sequence[str]


def check_data(reader: Reader, state: Completed, match: Match) -> Checked:
    leaves = state.leaves
    values = {}
    notes: list[tuple[str, str]] = []
    problems = list(_casts_that_do_not_fit(reader, leaves, match))
    for name, stored_names in match.value_names.items():
        try:
            own = leaves.values[name]
            stored = _agreed_value(reader, stored_names, own)
            values[name] = state.reviver.revive(stored, own, partial(_add_note, notes, name))
            if name in leaves.encodings:
                leaves.encodings[name].check_same(values[name])
        except MismatchError as error:
            problems.append(f"{name}: {error}")
    if not problems:  # otherwise a comparison could meet the same cast
        problems += [condition.problem for condition in match.conditions if not _holds(reader, leaves, condition)]
    return Checked(values, problems, grouped_notes(notes))


def _add_note(notes: list[tuple[str, str]], name: str, text: str) -> None:
    notes.append((name, text))


def _casts_that_do_not_fit(reader: Reader, leaves: Leaves, match: Match) -> Iterator[str]:
    if match.names_by_rules is None:  # only a rule can ask for a cast
        return
    for name, binding in match.bindings.items():
        if isinstance(binding, RoutedBinding) and binding.may_not_fit:
            try:
                for _ in filled_slabs(reader, binding, leaves.tensors[name]):
                    pass
            except (MismatchError, InvalidValueError) as error:
                yield f"{name}: {error}"


def _holds(reader: Reader, leaves: Leaves, condition: SameData) -> bool:
    view = leaves.tensors[condition.name]
    first = filled_slabs(reader, condition.first, view)
    second = filled_slabs(reader, condition.second, view)
    return all(map(np.array_equal, first, second))


def _agreed_value(reader: Reader, stored_names: Sequence[str], own: Any) -> Any:
    if not stored_names:  # the rules store nothing of it
        return own
    first_name, *other_names = stored_names
    first = _stored_value(reader, first_name, own)
    for name in other_names:
        other = _stored_value(reader, name, own)
        if not same_value(first, other):
            raise MismatchError(f"its parts must agree, but {first_name} is {first!r:.80} and {name} is {other!r:.80}")
    return first


def _stored_value(reader: Reader, name: str, own: Any) -> Any:
    if name in reader.metadata.values:
        return reader.metadata.values[name]
    array = read_tensor(reader, name)  # the match has seen that it is 0-d
    return array[()] if isinstance(own, np.generic) else array.item()
