"""Fills the Optax states of `--like`'s checkpoint from the source's optimizers, which are stored by parameter."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hyperpar.errors import MismatchError, bullet_list
from hyperpar.formats.orbax.export.counterparts import Counterpart, common_length, find_counterpart
from hyperpar.formats.orbax.export.leaves import (
    KEY_DATA,
    Leaf,
    Tensor,
    Tree,
    Value,
    Zeros,
    is_empty,
    unboxed,
    unboxed_name,
)
from hyperpar.formats.orbax.export.like_states import States, parameter_name, parameters_of
from hyperpar.formats.orbax.export.optax_names import (
    OPTAX_KIND,
    SETTING_NAMES,
    SUMS,
    counters_of,
    first_record,
    slot_keys,
    steps_of,
)
from hyperpar.formats.orbax.export.optax_states import note_on_steps
from hyperpar.formats.orbax.export.own_tree import Arranged, bookkeeping
from hyperpar.formats.orbax.export.pairing import words
from hyperpar.formats.orbax.export.writing import array_of
from hyperpar.formats.pytree_outlines import PathKey, TreePath, name_of
from hyperpar.formats.reader import Reader, read_tensor
from hyperpar.formats.saved_optimizers import SavedOptimizer
from hyperpar.state.names import some_names
from hyperpar.state.optimizers.record import RECORD, SHARED, STEP, decode_each

_STEP_FIELDS = ("count", "step", "gradient_step")
_PARTIAL_COUNTS = ("mini_step", "notfinite_count", "total_notfinite")
_SHOWN_NAMES = 20


class OptimizerFiller:
    """Adds the optimizers to a tree that already has the parameters."""

    def __init__(
        self,
        reader: Reader,
        optimizers: Sequence[SavedOptimizer],
        like: Reader,
        model: Tree,
        states: States,
        arranged: Arranged,
        step: int | None,
    ) -> None:
        self._reader = reader
        self._optimizers = optimizers
        self._like = like
        self._model = model
        self._states = states
        self._arranged = arranged
        self._step = step
        self._slot_keys = {optimizer.prefix: slot_keys(optimizer) for optimizer in optimizers}
        self._problems: list[str] = []
        self._remarks: dict[str, list[str]] = {}
        self._counterparts = {
            state: find_counterpart(reader, optimizers, arranged.tree, states.root_of(state) or (), names)
            for state, names in parameters_of(model, states).items()
            if names
        }

    def fill(self) -> None:
        others: dict[tuple[TreePath, str], list[TreePath]] = {}
        for path, own in self._model.items():
            root = self._states.root_of(path)
            state = self._states.state_of(path)
            if root is None:
                continue
            if isinstance(own, Value) and is_empty(own):
                self._arranged.tree[path] = Value(own.value)
            elif state is not None:
                self._fill_slot(state, path)
            elif self._is_count_of_moments(path):
                self._arranged.tree[path] = self._count(path)
            else:
                others.setdefault((root, unboxed(path)[-1].text), []).append(path)
        for (_, field), paths in others.items():
            for position, path in enumerate(paths):
                self._arranged.tree[path] = self._other(path, field, position, len(paths))
        if self._problems:
            raise MismatchError(
                f"the optimizer in {self._reader.metadata.location} does not fit {self._like.metadata.location}:"
                f"{bullet_list(self._problems)}\nPass --like a checkpoint with the same kind of optimizer, or with none"
            )
        self._absorb()
        self._arranged.notes += [f"{text}: {some_names(names, _SHOWN_NAMES)}" for text, names in self._remarks.items()]

    def _remark(self, text: str, name: str) -> None:
        self._remarks.setdefault(text, []).append(name)

    def _fill_slot(self, state: TreePath, path: TreePath) -> None:
        optimizer = self._counterparts[state].optimizer
        parameter = self._counterparts[state].parameters.get(parameter_name(state, path))
        stored_keys = self._slot_keys[optimizer.prefix]
        candidates = self._states.slots[state]
        slots = next((own for own in candidates if stored_keys.issuperset(own.values())), candidates[0])
        key = slots[path[len(state)].text]
        entries = {} if parameter is None else optimizer.parameters[parameter].entries
        found = self._reader.metadata.tensors.get(entries.get(key, ""))
        expected = array_of(self._like.metadata, self._model[path])
        name = name_of(unboxed(path))
        has_no_state = entries.keys() <= {STEP, RECORD} and (key in stored_keys or not stored_keys)
        # An optimizer whose slots were left out, or that has none, must not pass for one that has not yet stepped.
        has_not_stepped = bool(stored_keys) or not self._step
        if found is not None and expected is not None and found.shape == expected.shape:
            self._arranged.tree[path] = Tensor(entries[key])
        elif found is not None:
            self._problems.append(f"{name}: expected {expected}, found {found} in {entries[key]}")
        elif expected is not None and (key == SUMS or (has_no_state and has_not_stepped)):
            self._arranged.tree[path] = Zeros(expected)
            self._remark("these start from zero, since the source's optimizer has nothing for them", name)
        else:
            self._problems.append(f"{name}: the source has no {key} for it")

    def _is_count_of_moments(self, path: TreePath) -> bool:
        """Only Adam and its like have a count that hyperpar stores by parameter."""
        *state, field = unboxed(path)
        return field.text == "count" and tuple(state) in self._counterparts and not self._is_average(tuple(state))

    def _is_average(self, state: TreePath) -> bool:
        """An average that follows another optimizer keeps its own count among the counters."""
        counterpart = self._counterparts[state]
        return "ema" in self._states.slots[state][0] and self._slot_keys[counterpart.optimizer.prefix] != {"ema"}

    def _nearest(self, path: TreePath) -> Counterpart:
        root = self._states.root_of(path)
        states = [state for state in self._counterparts if self._states.root_of(state) == root]
        if states:
            return self._counterparts[max(states, key=lambda state: common_length(state, path))]
        optimizer = max(self._optimizers, key=lambda own: len(words(own.name) & words(name_of(path))))
        return Counterpart(optimizer, {name: name for name in optimizer.parameters})

    def _count(self, path: TreePath) -> Leaf:
        counterpart = self._nearest(path)
        optimizer = counterpart.optimizer
        steps = steps_of(self._reader, optimizer, counterpart.parameters.values())
        if len(steps) > 1 and (note := note_on_steps(optimizer.name, steps)) not in self._arranged.notes:
            self._arranged.notes.append(note)
        if not steps:
            known = "the source has no step, so these are 0" if self._step is None else "these are the source's step"
            self._remark(known, name_of(unboxed(path)))
        return self._number(path, max(steps, default=self._step or 0))

    def _other(self, path: TreePath, field: str, position: int, count: int) -> Leaf:
        """A leaf that is no slot. It is number `position` of the `count` that its optimizer has with this field."""
        counterpart = self._nearest(path)
        optimizer = counterpart.optimizer
        name = name_of(unboxed(path))
        wrapper = unboxed(path)[:-2]
        is_setting = unboxed(path)[-2:-1] == (PathKey("hyperparams"),)
        # A record has only the settings of the wrapper around its own parameter's state.
        if is_setting and any(state[: len(wrapper)] == wrapper for state in self._counterparts):
            return self._setting(path, counterpart, SETTING_NAMES.get(field, field))
        counters = [value for key, value in counters_of(optimizer).items() if key.endswith(f".{field}")]
        if len(counters) == count and not is_setting:
            return self._number(path, counters[position])
        shared = self._shared(path, optimizer)
        if shared is not None:
            return shared
        if field in _STEP_FIELDS:
            if counters:
                self._remark("these take the moments' count, since the source's chain has other counters", name)
            return self._count(path)
        if field in _PARTIAL_COUNTS:
            self._remark("these start from zero, since the source's optimizer has nothing for them", name)
            return self._number(path, 0)
        return self._from_like(path)

    def _setting(self, path: TreePath, counterpart: Counterpart, key: str) -> Leaf:
        """As in a load, another framework's settings give way to the program's."""
        record = first_record(counterpart.optimizer, counterpart.parameters.values())
        settings = decode_each(record.hyperparameters)
        if key in settings and record.optimizer.startswith(OPTAX_KIND):
            return self._number(path, settings[key])
        leaf = self._from_like(path)
        is_number = isinstance(settings.get(key), float | int | np.generic) and isinstance(leaf, Value)
        if is_number and isinstance(leaf, Value) and not np.allclose(settings[key], leaf.value, atol=0):
            self._remark("these settings differ from the source's", f"{key} is {leaf.value:g}, not {settings[key]:g}")
        return leaf

    def _shared(self, path: TreePath, optimizer: SavedOptimizer) -> Tensor | None:
        """The source names such an array after its state's class, and then by its path within that state."""
        own = self._model[path]
        prefix = f"{optimizer.prefix}{SHARED}."
        tensors = self._reader.metadata.tensors
        within = {name: name.removeprefix(prefix).partition(".")[2] for name in tensors if name.startswith(prefix)}
        own_name = f".{name_of(unboxed(path))}"
        found = [
            name for name, rest in within.items() if own_name.endswith(f".{unboxed_name(rest.removesuffix(KEY_DATA))}")
        ]
        if len(found) != 1 or not isinstance(own, Tensor):
            return None
        return Tensor(found[0], own.key_impl) if tensors[found[0]] == self._like.metadata.tensors[own.name] else None

    def _from_like(self, path: TreePath) -> Leaf:
        own = self._model[path]
        name = name_of(unboxed(path))
        tensor = array_of(self._like.metadata, own)
        is_key = isinstance(own, Tensor) and tensor is not None and tensor.dtype == "uint32" and len(tensor.shape) == 1
        if tensor is not None and tensor.shape and not is_key:
            self._problems.append(f"{name}: not in the source")
            return own
        self._remark("these parts of the optimizer are taken from --like's checkpoint", name)
        return Value(read_tensor(self._like, own.name), key_impl=own.key_impl) if isinstance(own, Tensor) else own

    def _number(self, path: TreePath, number: Any) -> Value:
        tensor = array_of(self._like.metadata, self._model[path])
        return Value(np.array(number, None if tensor is None else tensor.dtype))

    def _absorb(self) -> None:
        """A parameter's step and record go with its slots, and say what is lost when only some of those are taken."""
        written = {leaf.name for leaf in self._arranged.tree.values() if isinstance(leaf, Tensor)}
        for optimizer in {own.optimizer.prefix: own.optimizer for own in self._counterparts.values()}.values():
            whole = [
                name
                for name, parameter in optimizer.parameters.items()
                if all(stored in written for key, stored in parameter.entries.items() if key not in (STEP, RECORD))
            ]
            self._arranged.absorbed |= bookkeeping(optimizer, whole)
            if not first_record(optimizer, optimizer.parameters).optimizer.startswith(OPTAX_KIND):
                self._remark(
                    "Optax will use the program's own rate and other settings, and not those of", optimizer.name
                )
