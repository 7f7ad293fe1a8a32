"""Gives an optimizer of MindSpore's own its state. It knows its Parameters' names, so any class works."""

from collections.abc import Iterator, Mapping
from functools import cache
from math import prod
from typing import Any

import msgspec

from hyperpar import dtypes
from hyperpar.formats.mindspore.optimizers import is_number_of_optimizer, unnamed_record
from hyperpar.formats.mindspore.parameter_names import by_native_name
from hyperpar.formats.mindspore.slots import COUNTERS, NOT_STARTED, RATE, RENAMED_PREFIX, find_slots, optimizer_step
from hyperpar.formats.mindspore.unsaved_slots import unsaved_slots
from hyperpar.formats.optimizers import ForeignOptimizer
from hyperpar.formats.reader import Reader, read_box
from hyperpar.formats.run_names import MODEL, OPTIMIZER
from hyperpar.layout import Box
from hyperpar.rules import Rules
from hyperpar.rules.mapping import apply_rules, name_leaf, value_leaf
from hyperpar.state.names import some_names
from hyperpar.state.optimizers.extras import named_extras
from hyperpar.state.optimizers.record import RECORD, SHARED, STEP, OptimizerRecord, encode_each, record_text
from hyperpar.state.optimizers.sites import OptimizerSite


class FlatFile:
    """A checkpoint under the names of MindSpore's file, whichever names its reader shows."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self.metadata = reader.metadata
        self.names = by_native_name(reader.metadata)
        self.slots = find_slots(self.names)
        self.first_element = cache(self._read_first_element)
        self.numbers = {name: self.first_element(name) for name in self.names if self._is_number(name)}

    def has_one_element(self, name: str) -> bool:
        return name in self.names and prod(self.metadata.tensors[self.names[name]].shape) == 1

    def _read_first_element(self, name: str) -> Any:
        tensor = self.metadata.tensors[self.names[name]]
        corner = Box((0,) * len(tensor.shape), (1,) * len(tensor.shape))
        return read_box(self._reader, self.names[name], corner).view(dtypes.numpy_dtype(tensor.dtype)).reshape(())

    def _is_number(self, name: str) -> bool:
        return is_number_of_optimizer(name) and self.has_one_element(name)


class OwnOptimizer:
    """Looks for one optimizer of the state.

    Args:
        file: The checkpoint.
        site: The optimizer.
        stored_parameters: The stored name of each of the state's Parameters.
        rules: The load's rules.
    """

    def __init__(self, file: FlatFile, site: OptimizerSite, stored_parameters: Mapping[str, str], rules: Rules) -> None:
        self._file = file
        self._site = site
        self._view = site.view
        self._stored_parameters = stored_parameters
        self._rules = rules
        self._prefix = f"{self._asked(site.name)}." if site.name else ""
        self._slots: dict[str, str] = {}
        self._values: dict[str, Any] = {}
        self._consumed: set[str] = set()
        self._derived: dict[str, None] = {}
        self._has_other_slots = False
        self._counter_names = {key: self._native_numbers(0).get(key, key) for key in self._view.counters()}

    def find(self, inner_names: list[str]) -> ForeignOptimizer | None:
        """Takes the names of the inner optimizers that have been found. Returns None if nothing is stored for it."""
        file = self._file
        step = optimizer_step(file.numbers, file.metadata.step, self._view.hyperparameters(0))
        parts = [(position, *part) for position in range(len(self._site.places)) for part in self._parts(position)]
        keys = [self._add_slots(position, asked, stored) for position, asked, stored in parts]
        if not any(keys) and not inner_names:
            return None
        extras = [*inner_names, *self._add_other_tensors()]
        is_own_kind = self._is_own_kind(holds_others=bool(inner_names))

        for (position, asked, stored), found_keys in zip(parts, keys, strict=True):
            if self._view.parameters[position].slots and not found_keys:
                continue  # the load reports it as missing
            if is_own_kind:
                record = self._own_record(position, stored, found_keys)
                self._add_unsaved_slots(position, asked, found_keys, step)
            else:
                record = unnamed_record(found_keys, file.numbers)
            self._values[f"{self._prefix}{RECORD}.{asked}"] = record_text(
                msgspec.structs.replace(record, extras=extras)
            )
            if step is not None:
                self._values[f"{self._prefix}{STEP}.{asked}"] = step
            self._consume_rest_of(stored)
        self._consumed.update(stored for name, stored in file.names.items() if is_number_of_optimizer(name))
        notes = list(self._notes(holds_others=bool(inner_names))) if is_own_kind else []
        return ForeignOptimizer(self._slots, self._values, self._consumed | set(self._slots.values()), notes)

    def _asked(self, name: str) -> str:
        return apply_rules([name_leaf(name)], self._rules).leaves[0].name

    def _parts(self, position: int) -> Iterator[tuple[str, str]]:
        """A parameter's name within its slots' names, and its name in the file. A rule may cut it into several."""
        site = self._site
        place = site.places[position][0]
        record = value_leaf(site.leaf_name(RECORD, place), place.link(site.prefix(RECORD)))
        native_names = self._file.metadata.native_names
        for leaf in apply_rules([record], self._rules).leaves:
            asked = leaf.name.removeprefix(f"{self._prefix}{RECORD}.")
            stored = self._stored_parameters.get(place.model_prefix + place.name)
            if stored is not None:
                yield asked, native_names.get(stored, stored)
            elif place.is_outside:
                yield asked, place.name
            else:
                yield asked, native_names.get(f"{MODEL}.{asked}", asked)

    def _add_slots(self, position: int, asked: str, parameter: str) -> list[str]:
        """Returns the keys of those that are stored."""
        state = self._view.parameters[position]
        own_name = state.name or ""
        keys = []
        for key, slot in state.slots.items():
            name = self._native_name(slot)
            # A slot is named when it is made, so a Cell that renames the parameter later leaves the slot's name alone.
            may_be_same_parameter = self._is_paired(position) and not self._belongs_to_another(name, parameter)
            spellings = [name.removesuffix(own_name) + parameter] if name.endswith(own_name) else []
            spellings += [name] if may_be_same_parameter else []
            found = next((spelling for spelling in spellings if spelling in self._file.names), None)
            if found is None or found == parameter:
                found = self._file.slots.get(parameter, {}).get(key)
                self._has_other_slots |= found is not None
            if found is not None:
                self._slots[f"{self._prefix}{key}.{asked}"] = self._file.names[found]
                keys.append(key)
        return keys

    def _is_paired(self, position: int) -> bool:
        place = self._site.places[position][0]
        return place.is_outside or place.model_prefix + place.name in self._stored_parameters

    def _belongs_to_another(self, slot_name: str, parameter: str) -> bool:
        other = slot_name.partition(".")[2]
        return other != parameter and other in self._file.names

    def _native_name(self, value: Any) -> str:
        view = self._site.dispatcher.view_tensor(value)
        return "" if view is None else (view.native_name or "").removeprefix(RENAMED_PREFIX)

    def _native_numbers(self, group: int) -> dict[str, str]:
        return {key: name.removeprefix(RENAMED_PREFIX) for key, name in self._view.native_numbers(group).items()}

    def _add_other_tensors(self) -> list[str]:
        """Adds the tensors that belong to no parameter, and returns the names of the extras among them."""
        extras = named_extras(self._view)
        shared = {f"{SHARED}.{key}": value for key, value in self._view.shared.items()}
        found = {key: self._file.names.get(self._native_name(value)) for key, value in (shared | extras).items()}
        self._slots |= {self._prefix + key: stored for key, stored in found.items() if stored is not None}
        return [key for key in extras if found[key] is not None]

    def _is_own_kind(self, holds_others: bool) -> bool:
        own_counters = set(self._counter_names.values())
        stored_counters = self._file.numbers.keys() & COUNTERS
        has_other_counters = not holds_others and not stored_counters <= own_counters
        return all(map(self._file.has_one_element, own_counters)) and not (has_other_counters or self._has_other_slots)

    def _own_record(self, position: int, parameter: str, keys: list[str]) -> OptimizerRecord:
        state = self._view.parameters[position]
        names = self._native_numbers(state.group)
        settings = {key: name for key, name in names.items() if key not in self._counter_names}
        not_started = self._file.slots.get(parameter, {}).get(NOT_STARTED)
        return OptimizerRecord(
            optimizer=self._view.kind,
            hyperparameters=self._take_numbers(settings),
            slots=dict.fromkeys(keys, "like_parameter"),
            counters=self._take_numbers(self._counter_names),
            details={} if not_started is None else {NOT_STARTED: float(self._file.first_element(not_started))},
        )

    def _take_numbers(self, names: Mapping[str, str]) -> dict[str, Any]:
        stored = {key: name for key, name in names.items() if self._file.has_one_element(name)}
        self._consumed.update(self._file.names[name] for name in stored.values())
        return encode_each({key: self._file.first_element(name) for key, name in stored.items()})

    def _add_unsaved_slots(self, position: int, asked: str, found_keys: list[str], step: int | None) -> None:
        state = self._view.parameters[position]
        if len(found_keys) == len(state.slots) or step is None:
            return
        for key, value in unsaved_slots(self._view.kind, self._view.hyperparameters(state.group), step).items():
            if key not in found_keys:
                self._values[f"{self._prefix}{key}.{asked}"] = value
                self._derived[key] = None

    def _consume_rest_of(self, parameter: str) -> None:
        """The record stands for these, and for the record that a run's reader shows."""
        file = self._file
        slots = file.slots.get(parameter, {})
        if NOT_STARTED in slots:
            self._consumed.add(file.names[slots[NOT_STARTED]])
        shown = file.names.get(parameter, "").removeprefix(f"{MODEL}.")
        self._consumed.update(f"{OPTIMIZER}.{key}.{shown}" for key in (RECORD, STEP))

    def _notes(self, holds_others: bool) -> Iterator[str]:
        if self._derived:
            yield f"MindSpore does not save {', '.join(self._derived)}, so that was worked out from the step count"
        if holds_others:
            return
        own_rates = {self._native_numbers(group).get("lr", "") for group in range(self._view.group_count)} - {""}
        stored_rates = {name for name in self._file.numbers if RATE.fullmatch(name)}
        if own_rates - stored_rates:
            lacking = some_names(sorted(own_rates - stored_rates))
            yield f"the checkpoint has no single rate called {lacking}, so that is as the program set it"
        if stored_rates - own_rates:
            yield f"it has no rate called {some_names(sorted(stored_rates - own_rates))}, so the stored one is not used"
