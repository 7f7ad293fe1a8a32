"""Pairs one rank's leaves with stored ones, and collects every mismatch. It reads no data, and changes nothing."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hyperpar.errors import InvalidValueError, MismatchError, PlatformError
from hyperpar.metadata import Metadata
from hyperpar.platform import TensorView
from hyperpar.reshard.bindings import Binding, DirectBinding, RoutedBinding, bind, bind_targets, check_fits_value
from hyperpar.reshard.ties import find_ties
from hyperpar.rules import Rules
from hyperpar.rules.mapping import Target, Usage, map_leaves, targets_by_state_name
from hyperpar.rules.routes import LeafKind
from hyperpar.state.completion import Completed
from hyperpar.state.containers import is_vacant
from hyperpar.state.names import NO_NAMES, NamePredicate, match_unwrapped, one_spelling_each

_LEAF_ERRORS = (MismatchError, InvalidValueError, PlatformError)


class SameData(NamedTuple):
    """A condition that only the data can settle: two bindings must give a tensor the same values."""

    name: str
    first: Binding
    second: Binding
    problem: str
    """What to say if they do not."""


@dataclass(frozen=True)
class Match:
    """What one rank's leaves correspond to. The keys and lists hold the state's names, except in `used`."""

    bindings: Mapping[str, Binding]
    value_names: Mapping[str, tuple[str, ...]]
    """For each plain value, the stored leaves that replace it. If there are several, they must be equal."""
    aliases: Mapping[str, str]
    """Tensors that are filled by loading another name."""
    conditions: Sequence[SameData]
    used: set[str]
    """The stored names that the rank asks for."""
    missing: Sequence[str]
    ignored: Sequence[str]
    problems: Sequence[str]
    rule_usage: Usage
    names_by_rules: Mapping[str, tuple[str, ...]] | None
    """What the rules call each leaf; None if there are no rules."""

    def stored_names(self, name: str) -> tuple[str, ...]:
        return (name,) if self.names_by_rules is None else self.names_by_rules.get(name, ())


def match(
    state: Completed,
    metadata: Metadata,
    rules: Rules = (),
    ignore: NamePredicate = NO_NAMES,
    ignore_stored: NamePredicate = NO_NAMES,
) -> Match:
    """Matches the tensors and plain values of a completed state. Its `PerRank`s are matched apart.

    Args:
        state: The target of the load.
        metadata: The checkpoint.
        rules: How the state's leaves relate to the stored ones.
        ignore: Leaves to leave out, by their own names or by their stored ones.
        ignore_stored: More stored names that the load has no interest in.
    """
    return _Matcher(state, metadata, rules).match(ignore, ignore_stored)


class _Matcher:
    def __init__(self, state: Completed, metadata: Metadata, rules: Rules) -> None:
        self._state = state
        self._leaves = state.leaves
        self._metadata = metadata
        self._bindings: dict[str, Binding] = {}
        self._value_names: dict[str, tuple[str, ...]] = {}
        self._aliases: dict[str, str] = {}
        self._conditions: list[SameData] = []
        self._used: set[str] = set()
        self._missing: list[str] = []
        self._problems: list[str] = []

        self._usage: Usage = {}
        self._targets: dict[str, list[Target]] = {}
        self._names_by_rules: dict[str, tuple[str, ...]] | None = None
        if rules:
            mapped, self._usage = map_leaves(state.leaves, rules)
            self._targets = targets_by_state_name(mapped)
            self._names_by_rules = {
                name: tuple(dict.fromkeys(target.leaf.name for target in targets))
                for name, targets in self._targets.items()
            }

    def match(self, ignore: NamePredicate, ignore_stored: NamePredicate) -> Match:
        ignored = self._ignored_names(ignore)
        unmatched = [*self._bind_identical_tensors(ignored), *self._match_stored_values(ignored)]
        absent = [name for name in unmatched if name not in ignored and not self._match_leaf(name, {})]
        if absent:
            unused = (name for name in self._metadata.names if name not in self._used)
            self._match_absent(absent, [name for name in unused if not ignore(name) and not ignore_stored(name)])
        if find_ties(self._leaves.tensors):
            self._match_tied_in_place()
            self._match_tied_immutable()
        return Match(
            bindings=self._bindings,
            value_names=self._value_names,
            aliases=self._aliases,
            conditions=self._conditions,
            used=self._used,
            missing=[name for name in self._missing if name not in self._aliases],
            ignored=list(ignored),
            problems=self._problems,
            rule_usage=self._usage,
            names_by_rules=self._names_by_rules,
        )

    def _stored_names(self, name: str) -> tuple[str, ...]:
        return (name,) if self._names_by_rules is None else self._names_by_rules.get(name, ())

    def _ignored_names(self, ignore: NamePredicate) -> dict[str, None]:
        if not ignore:  # type: ignore[truthy-function]
            return {}
        names = (*self._leaves.tensors, *self._leaves.values, *self._leaves.per_rank)
        return dict.fromkeys(name for name in names if ignore(name) or any(map(ignore, self._stored_names(name))))

    def _bind_identical_tensors(self, ignored: Mapping[str, None]) -> list[str]:
        """A shortcut for the tensors that are stored just as they are, as most are. Returns the names of the rest."""
        if self._names_by_rules is not None:
            return list(self._leaves.tensors)
        stored_tensors = self._metadata.tensors
        excluded = ignored.keys() | self._metadata.per_rank.keys()
        others = []
        for name, view in self._leaves.tensors.items():
            if stored_tensors.get(name) != (view.shape, view.dtype) or name in excluded:
                others.append(name)
                continue
            try:
                view.check_loadable()
            except _LEAF_ERRORS:
                others.append(name)  # the long way meets the same error, and reports it
            else:
                self._bindings[name] = DirectBinding(name)
        self._used.update(self._bindings)
        return others

    def _match_stored_values(self, ignored: Mapping[str, None]) -> list[str]:
        """The same shortcut for plain values."""
        if self._names_by_rules is not None:
            return list(self._leaves.values)
        stored_values = self._metadata.values
        found = {name: (name,) for name in self._leaves.values if name in stored_values and name not in ignored}
        self._value_names.update(found)
        self._used.update(found)
        return [name for name in self._leaves.values if name not in found]

    def _match_absent(self, absent: Sequence[str], spare_names: Sequence[str]) -> None:
        """Tries again past wrappers' prefixes, and then says what is wrong with each leaf that is left."""
        wanted = dict.fromkeys(stored for name in absent for stored in self._stored_names(name))
        not_stored = [name for name in wanted if name not in self._metadata]
        spellings = match_unwrapped(not_stored, one_spelling_each(spare_names, self._metadata.ties), self._used)
        for name in absent:
            if self._match_leaf(name, spellings) or self._may_stay_vacant(name):
                continue
            stored_names = self._stored_names(name)
            lacking = [stored for stored in stored_names if spellings.get(stored, stored) not in self._metadata]
            if len(lacking) < len(stored_names):
                self._problems.append(f"{name}: the checkpoint has some of its parts, but not {lacking[0]}")
            else:
                self._missing.append(name)

    def _match_leaf(self, name: str, spellings: Mapping[str, str]) -> bool:
        """Returns False if something that the leaf needs is not stored.

        Args:
            name: The leaf.
            spellings: For stored names that it asks for, the names that they really have.
        """
        metadata = self._metadata
        stored_names = tuple(spellings.get(stored, stored) for stored in self._stored_names(name))
        for stored in stored_names:
            if stored not in metadata:
                return False
            if stored in metadata.per_rank:
                self._used.add(stored)
                self._problems.append(f"{name}: it was saved for each rank; wrap it in hyperpar.PerRank")
                return True

        view = self._leaves.tensors.get(name)
        is_none = view is None and self._leaves.values[name] is None
        if is_none and all(stored in metadata.tensors for stored in stored_names):
            return True  # it holds the place of another rank's tensor
        self._used.update(stored_names)
        try:
            if view is None:
                for stored in stored_names:
                    check_fits_value(metadata, stored, self._leaves.values[name])
                self._value_names[name] = stored_names
            else:
                binding = self._bind(name, view, spellings)
                view.check_loadable()
                self._bindings[name] = binding
        except _LEAF_ERRORS as error:
            self._problems.append(f"{name}: {error}")
        return True

    def _bind(self, name: str, view: TensorView, spellings: Mapping[str, str]) -> Binding:
        if self._names_by_rules is None:
            return bind(self._metadata, spellings.get(name, name), view)
        targets = [
            Target(leaf._replace(name=spellings.get(leaf.name, leaf.name)), route)
            for leaf, route in self._targets.get(name, [])
        ]
        if not targets or targets[0].leaf.kind is not LeafKind.SCALAR_SLOT:
            return bind_targets(self._metadata, targets, view)

        # A scalar slot is stored once for each part of its parameter, and those copies must be equal.
        copies = [Target(leaf._replace(shape=()), route._replace(transforms=())) for leaf, route in targets]
        first, *others = (bind_targets(self._metadata, [copy], view) for copy in copies)
        for other in others:
            problem = f"{name}: its parts must agree, but {first.stored_names[0]} and {other.stored_names[0]} differ"
            self._conditions.append(SameData(name, first, other, problem))
        return first

    def _may_stay_vacant(self, name: str) -> bool:
        """An empty place is not missing if the format drops such places, or if other ranks have filled it."""
        values = self._leaves.values
        if name not in values or not is_vacant(values[name]):
            return False
        return not self._metadata.keeps_vacancies or bool(self._state.structure.names_under(name))

    def _match_tied_in_place(self) -> None:
        """Tied tensors are filled once, from any of their names, provided that all those names agree."""
        in_place = {name: view for name, view in self._leaves.tensors.items() if not view.immutable}
        names_by_tensor: dict[str, list[str]] = {}
        for alias, first in find_ties(in_place).items():
            names_by_tensor.setdefault(first, [first]).append(alias)

        for names in names_by_tensor.values():
            bound = [name for name in names if name in self._bindings]
            if not bound:
                continue
            loaded, *others = bound
            self._aliases |= {name: loaded for name in names if name != loaded}
            for other in others:
                if self._data_key(other) != self._data_key(loaded):
                    problem = (
                        f"{other}: it is tied to {loaded}, but the checkpoint has different values for them; "
                        "untie them, or leave one out with ignore="
                    )
                    self._conditions.append(SameData(loaded, self._bindings[loaded], self._bindings[other], problem))

    def _match_tied_immutable(self) -> None:
        """One immutable array in two places stays one array, if both places get the same stored data."""
        tensors = self._leaves.tensors
        immutable = {name: view for name, view in tensors.items() if view.immutable and name in self._bindings}
        loaded_names: dict[Hashable, str] = {}
        for alias, first in find_ties(immutable).items():
            loaded_names.setdefault((first, self._data_key(first)), first)
            loaded = loaded_names.setdefault((first, self._data_key(alias)), alias)
            if loaded != alias:
                self._aliases[alias] = loaded

    def _data_key(self, name: str) -> Hashable:
        """Equal for tied tensors whose bindings are sure to give them the same data."""
        binding = self._bindings[name]
        holders = tuple(self._metadata.ties.get(stored, stored) for stored in binding.stored_names)
        return holders, binding.arrangement if isinstance(binding, RoutedBinding) else None
