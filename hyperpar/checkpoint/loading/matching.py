"""Pairs one rank's leaves with stored ones, and collects every mismatch, without changing anything."""

from collections.abc import Hashable, Mapping
from typing import Any

from hyperpar.checkpoint.loading.binding import Binding, bind, same_data, stored_value
from hyperpar.checkpoint.loading.routing import bind_targets
from hyperpar.checkpoint.names import NameFilter, match_unwrapped
from hyperpar.checkpoint.saving.holdings import find_ties
from hyperpar.checkpoint.source import Source
from hyperpar.checkpoint.state.containers import is_vacant
from hyperpar.checkpoint.state.template import Template
from hyperpar.errors import InvalidValueError, MismatchError, PlatformError
from hyperpar.rules import Rules
from hyperpar.rules.mapping import Target, Usage, map_state, targets_by_origin
from hyperpar.rules.stored import same_value


class Matching:
    def __init__(self, template: Template, source: Source, ignore: NameFilter, rules: Rules = ()) -> None:
        self.bindings: dict[str, Binding] = {}
        self.values: dict[str, Any] = {}
        self.value_sources: dict[str, tuple[str, ...]] = {}
        self.aliases: dict[str, str] = {}
        """Tensors that another name's load fills."""
        self.used: set[str] = set()
        self.missing: list[str] = []
        self.problems: list[str] = []
        self.notes: list[str] = []
        self.usage: Usage = {}
        self._template, self._source = template, source
        self._targets: dict[str, list[Target]] | None = None
        if rules:
            leaves, self.usage = map_state(template, rules)
            self._targets = targets_by_origin(leaves)
        names = [*template.tensors, *template.values]
        self.ignored = [name for name in (*names, *template.per_rank) if self._is_ignored(name, ignore)]
        ignored = set(self.ignored)
        if absent := [name for name in names if name not in ignored and not self._match(name, {})]:
            self._match_absent(absent, ignore)
        self._match_ties()
        self._share_repeated_reads()

    def stored_names(self, name: str) -> tuple[str, ...]:
        """What the rules call a leaf of the state."""
        if self._targets is None:
            return (name,)
        return tuple(dict.fromkeys(target.leaf.name for target in self._targets.get(name, ())))

    def _is_ignored(self, name: str, ignore: NameFilter) -> bool:
        return bool(ignore.patterns) and (ignore(name) or any(map(ignore, self.stored_names(name))))

    def _is_stored(self, name: str) -> bool:
        return name in self._source.tensors or name in self._source.values

    def _match_absent(self, absent: list[str], ignore: NameFilter) -> None:
        source = self._source
        wanted = dict.fromkeys(stored for name in absent for stored in self.stored_names(name))
        spare = [name for name in (*source.tensors, *source.values) if name not in self.used and not ignore(name)]
        spellings = match_unwrapped([name for name in wanted if not self._is_stored(name)], spare)
        for name in absent:
            if self._match(name, spellings) or self._is_left_vacant(name):
                continue
            found = {stored: self._is_stored(spellings.get(stored, stored)) for stored in self.stored_names(name)}
            if any(found.values()):
                lacking = next(stored for stored, is_stored in found.items() if not is_stored)
                self.problems.append(f"{name}: the checkpoint has some of its parts, but not {lacking}")
            else:
                self.missing.append(name)

    def _match(self, name: str, spellings: Mapping[str, str]) -> bool:
        """False if something that it needs is not stored. `spellings` adds or removes wrappers' prefixes."""
        source, stored = self._source, self.stored_names(name)
        if spellings:
            stored = tuple(spellings.get(part, part) for part in stored)
        for part in stored:
            if part not in source.tensors and part not in source.values:
                return False
            if part in source.per_rank:
                self.used.add(part)
                self.problems.append(f"{name}: it was saved for each rank; wrap it in hyperpar.PerRank")
                return True
        view = self._template.tensors.get(name)
        if view is None and self._template.values[name] is None and all(part in source.tensors for part in stored):
            return True  # another rank's tensor
        self.used.update(stored)
        try:
            if view is None:
                self._match_value(name, stored)
                return True
            if self._targets is None:
                binding = bind(source, stored[0], view)
            else:
                binding = bind_targets(source, self._targets.get(name, []), spellings, view)
            view.check_loadable()
            self.bindings[name] = binding
        except (MismatchError, InvalidValueError, PlatformError) as error:
            self.problems.append(f"{name}: {error}")
        return True

    def _match_value(self, name: str, stored: tuple[str, ...]) -> None:
        own = self._template.values[name]
        found = [stored_value(self._source, part, own) for part in stored]
        for part, value in zip(stored[1:], found[1:], strict=True):
            if not same_value(found[0], value):
                raise MismatchError(
                    f"its parts must agree, but {stored[0]} is {found[0]!r:.80} and {part} is {value!r:.80}"
                )
        self.values[name], self.value_sources[name] = found[0] if found else own, stored

    def _is_left_vacant(self, name: str) -> bool:
        values = self._template.values
        return (
            name in values
            and is_vacant(values[name])
            and (not self._source.keeps_vacancies or self._template.has_leaves_under(name))
        )

    def _match_ties(self) -> None:
        """Tied tensors are filled once, from any of their names, provided that all those names agree."""
        groups: dict[str, list[str]] = {}
        changeable = {name: view for name, view in self._template.tensors.items() if not view.immutable}
        for alias, first in find_ties(changeable).items():
            groups.setdefault(first, [first]).append(alias)
        for names in groups.values():
            if bound := [name for name in names if name in self.bindings]:
                self.aliases |= {name: bound[0] for name in names if name != bound[0]}
                self.problems += [
                    f"{name}: it is tied to {bound[0]}, but the checkpoint has different values for them; "
                    "untie them, or leave one out with ignore="
                    for name in bound[1:]
                    if not self._same_data(bound[0], name)
                ]
        self.missing = [name for name in self.missing if name not in self.aliases]

    def _share_repeated_reads(self) -> None:
        """One immutable array in two places stays one array, if both places get the same stored data."""
        tensors, first_names = self._template.tensors, dict[Hashable, str]()
        ties = find_ties({name: tensors[name] for name in self.bindings if tensors[name].immutable})
        for alias, name in ties.items():
            first_names.setdefault((name, self._origin(name)), name)
            if (first := first_names.setdefault((name, self._origin(alias)), alias)) != alias:
                self.aliases[alias] = first

    def _origin(self, name: str) -> Hashable:
        """Equal for bindings that are sure to give tied tensors the same data."""
        binding = self.bindings[name]
        return tuple(self._source.ties.get(stored, stored) for stored in binding.stored), binding.arrangement

    def _same_data(self, first: str, second: str) -> bool:
        return self._origin(first) == self._origin(second) or same_data(
            self.bindings[first], self.bindings[second], self._template.tensors[first]
        )
