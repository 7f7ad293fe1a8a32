"""Optax states and `nnx.Optimizer`, by parameter. Optax is never imported here: its states are known by name."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from hyperpar import dtypes
from hyperpar.layout import Box
from hyperpar.platform import OptimizerView, ParameterState, Progress, Restored
from hyperpar_jax import nnx, outlines, pytrees
from hyperpar_jax.arrays import ArrayView, is_array, is_key

_ADAM = {"mu": "exp_avg", "nu": "exp_avg_sq"}
_SLOTS = {
    "ScaleByAdamState": _ADAM,
    "ScaleByAmsgradState": _ADAM | {"nu_max": "max_exp_avg_sq"},
    "TraceState": {"trace": "momentum"},
    # These mean something only to the same transformation. As slots, they follow their parameters' rules.
    "ScaleByLionState": {"mu": "lion_mu"},
    "ScaleByRmsState": {"nu": "rms_nu"},
    "ScaleByRmsWithCountState": {"nu": "rms_nu"},
    "ScaleByRStdDevState": {"mu": "rms_mu", "nu": "rms_nu"},
    "ScaleByRStdDevWithCountState": {"mu": "rms_mu", "nu": "rms_nu"},
    "ScaleByRssState": {"sum_of_squares": "sum_of_squares"},
    "ScaleByBeliefState": {"mu": "belief_mu", "nu": "belief_nu"},
    "ScaleByAdaDeltaState": {"e_g": "e_g", "e_x": "e_x"},
    "MultiStepsState": {"acc_grads": "acc_grads"},
    "EmaState": {"ema": "ema"},
}
_COMMON_NAMES = {"learning_rate": "lr", "b1": "beta1", "b2": "beta2"}
# Other counts start again now and then, as in reduce_on_plateau and apply_every.
_STEP_COUNTER = re.compile(
    r"\w*(Schedule|Inject|Optimizer|MultiSteps|Noise|Conditional|Ema)\w*\.(count|step|gradient_step)"
)


class _Step(NamedTuple):
    node: Any
    key: Any
    place: tuple[Any, ...]
    """The keys that lead to the node."""


class _Leaf(NamedTuple):
    steps: tuple[_Step, ...]
    held: Any
    """An array, or an NNX variable."""

    @property
    def array(self) -> Any:
        return self.held.get_raw_value() if nnx.is_variable(self.held) else self.held


class _Unrecognised(Exception):
    """The state is then stored as the pytree that it is."""


def view_optimizer(value: Any) -> OptimizerView | None:
    try:
        if nnx.is_optimizer(value):
            return OptaxView(_Wrapper(value.step, value.opt_state), value)
        return OptaxView(value) if _is_chain(value) else None
    except _Unrecognised:
        return None


class _Wrapper(NamedTuple):
    step: Any
    opt_state: Any


class OptaxView(OptimizerView):
    """Leaves are referred to by their number in JAX's flattening order."""

    def __init__(self, state: Any, owner: Any = None) -> None:
        self._state, self._owner = state, owner
        self._leaves = list(_leaves(state, ()))
        self._slots: dict[str, dict[str, int]] = {}
        self._moment_states: dict[str, tuple[_Step, ...]] = {}
        others = [number for number in range(len(self._leaves)) if not self._add_slot(number)]
        distinct = {steps[-1].place for steps in self._moment_states.values()}
        if not distinct or (type(state) is tuple and len({place[0] for place in distinct}) > 1):
            raise _Unrecognised  # no moments, or a tuple of several optimizers
        injectors = {name: _injector(steps) for name, steps in self._moment_states.items()}
        groups = list(dict.fromkeys(injectors.values()))
        self._injected: list[dict[str, int]] = [{} for _ in groups]
        self._counts: dict[tuple[Any, ...], int] = {}
        self._counters: dict[str, int] = {}
        self._shared: dict[str, int] = {}
        labels = self._state_labels()
        for number in others:
            self._add_other(number, labels, groups, distinct)
        self.kind = "optax." + "+".join(labels.values())
        self.shared = {name: self._leaves[number].array for name, number in self._shared.items()}
        self.parameters = [
            ParameterState(
                None,
                {slot: self._leaves[number].array for slot, number in slots.items()},
                name,
                groups.index(injectors[name]),
            )
            for name, slots in self._slots.items()
        ]
        self._names = list(self._slots)
        self._numbers: dict[int, np.ndarray[Any, Any]] = {}

    def hyperparameters(self, group: int) -> Mapping[str, Any]:
        return {
            name: self._number(number)
            for name, number in self._injected[group].items()
            if not isinstance(self._leaves[number].array, jax.ShapeDtypeStruct)
        }

    def progress(self, position: int) -> Progress:
        number = self._own_count(position)
        if number is None:
            number = next(self._step_counters(), None)
        return Progress(None if number is None else int(self._number(number)))

    def counters(self) -> Mapping[str, Any]:
        return {name: self._number(number) for name, number in self._counters.items()}

    def outline(self) -> str:
        roles = dict.fromkeys(self._counts.values(), "count")
        for name, slots in self._slots.items():
            roles |= {number: f"slot:{slot}:{name}" for slot, number in slots.items()}
        for settings in self._injected:
            roles |= {number: f"setting:{name}" for name, number in settings.items()}
        roles |= {number: f"counter:{name}" for name, number in self._counters.items()}
        roles |= {number: f"shared:{name}" for name, number in self._shared.items()}
        in_order = [roles[number] for number in range(len(self._leaves))]
        return outlines.outline_text(self._state, in_order, as_nnx_state=self._owner is not None)

    def restore(self, restored: Restored) -> Any:
        arrays = {self._shared[name]: array for name, array in restored.shared.items()}
        numbers: dict[int, Any] = {}
        for position, (slots, progress) in restored.parameters.items():
            arrays |= {self._slots[self._names[position]][slot]: array for slot, array in slots.items()}
            step = restored.step if progress.step is None else progress.step
            if (count := self._own_count(position)) is not None and step is not None:
                numbers[count] = max(step, numbers.get(count, 0))
        for group, stored in restored.hyperparameters.items():
            numbers |= {number: stored[name] for name, number in self._injected[group].items() if name in stored}
        if restored.counters is not None:
            numbers |= {self._counters[name]: value for name, value in restored.counters.items()}
        else:
            numbers |= dict.fromkeys(self._step_counters() if restored.step is not None else (), restored.step)
            stored = restored.other_counters
            numbers |= {number: stored[name] for name, number in self._counters.items() if name in stored}
        arrays |= {number: _filled(self._leaves[number].array, value) for number, value in numbers.items()}
        return self._with(arrays)

    def _add_slot(self, number: int) -> bool:
        steps = self._leaves[number].steps
        for depth, step in enumerate(steps):
            if _is_optax(step.node) and (slot := _SLOTS.get(type(step.node).__name__, {}).get(step.key)):
                name = _dotted(steps[depth + 1 :])
                if not name or self._slots.setdefault(name, {}).setdefault(slot, number) != number:
                    raise _Unrecognised
                if slot in _ADAM.values() or name not in self._moment_states:
                    self._moment_states[name] = steps[: depth + 1]
                return True
        return False

    def _state_labels(self) -> dict[tuple[Any, ...], str]:
        """A name for each state that holds something, which adding a stateless transformation does not change."""
        nodes = {step.place: step.node for leaf in self._leaves for step in leaf.steps if _is_state(step.node)}
        seen, labels = Counter[str](), {}
        for place, node in nodes.items():
            label = "Optimizer" if isinstance(node, _Wrapper) else type(node).__name__.removesuffix("State")
            seen[label] += 1
            labels[place] = label if seen[label] == 1 else f"{label}{seen[label]}"
        return labels

    def _add_other(self, number: int, labels: Mapping[Any, str], groups: list[Any], moments: set[Any]) -> None:
        steps, array = self._leaves[number].steps, self._leaves[number].array
        depth = max(at for at, step in enumerate(steps) if step.place in labels)
        owner, is_field = steps[depth], depth == len(steps) - 1
        is_number = array.shape == () and not (is_array(array) and is_key(array))
        name = f"{labels[owner.place]}.{_dotted(steps[depth:])}"
        if is_number and is_field and owner.place in moments and owner.key == "count":
            self._counts[owner.place] = number
        elif is_number and owner.place in groups and owner.key == "hyperparams":
            key = _dotted(steps[depth + 1 :])
            self._injected[groups.index(owner.place)][_COMMON_NAMES.get(key, key)] = number
        elif (self._counters if is_number and is_field else self._shared).setdefault(name, number) != number:
            raise _Unrecognised

    def _own_count(self, position: int) -> int | None:
        return self._counts.get(self._moment_states[self._names[position]][-1].place)

    def _step_counters(self) -> Iterator[int]:
        return (number for name, number in self._counters.items() if _STEP_COUNTER.fullmatch(name))

    def _number(self, number: int) -> np.ndarray[Any, Any]:
        if number not in self._numbers:
            array = self._leaves[number].array
            if is_array(array):
                ArrayView(array).check_readable()
            self._numbers[number] = np.array(jax.device_get(array))
        return self._numbers[number]

    def _with(self, arrays: Mapping[int, Any]) -> Any:
        held = [leaf.held for leaf in self._leaves]
        for number, array in arrays.items():
            if nnx.is_variable(held[number]):
                held[number].set_raw_value(array)
            else:
                held[number] = array
        state = jax.tree.unflatten(jax.tree.structure(self._state, is_leaf=_is_leaf), held)
        if self._owner is not None and not all(nnx.is_variable(leaf) for leaf in held):
            self._owner.step, self._owner.opt_state = state
        return state if self._owner is None else self._owner


def _is_leaf(node: Any) -> bool:
    return nnx.is_variable(node) and not _is_masked(node)


def _is_masked(node: Any) -> bool:
    """Where a mask leaves a parameter out, its NNX variable holds an empty node."""
    return nnx.is_variable(node) and type(node.get_raw_value()).__name__ == "MaskedNode"


def _leaves(node: Any, steps: tuple[_Step, ...]) -> Iterator[_Leaf]:
    if _is_masked(node):
        return
    branch = None if is_array(node) or nnx.is_variable(node) else pytrees.expand_node(node)
    if branch is None:
        leaf = _Leaf(steps, node)
        if not (is_array(leaf.array) or isinstance(leaf.array, np.ndarray)) or isinstance(leaf.array, jax.core.Tracer):
            raise _Unrecognised
        yield leaf
        return
    place = tuple(step.key for step in steps)
    for key, child in branch.children.items():
        yield from _leaves(child, (*steps, _Step(node, key, place)))


def _filled(like: Any, value: Any) -> Any:
    filled = np.asarray(value).astype(like.dtype)

    def fill(_: Box, out: np.ndarray[Any, Any]) -> None:
        dtypes.as_raw(out)[...] = dtypes.as_raw(filled)

    return ArrayView(like).load(fill) if is_array(like) else filled


def _injector(steps: tuple[_Step, ...]) -> tuple[Any, ...] | None:
    """The place of the nearest enclosing state that `inject_hyperparams` made."""
    return next((step.place for step in reversed(steps) if "hyperparams" in getattr(step.node, "_fields", ())), None)


def _dotted(steps: tuple[_Step, ...]) -> str:
    return ".".join(str(step.key) for step in steps if step.key != "")


def _is_optax(value: Any) -> bool:
    return isinstance(value, tuple) and type(value).__module__.startswith("optax.")


def _is_state(value: Any) -> bool:
    return _is_optax(value) or isinstance(value, _Wrapper)


def _is_chain(value: Any) -> bool:
    return _is_optax(value) or (type(value) is tuple and any(map(_is_chain, value)) and all(map(_is_link, value)))


def _is_link(value: Any) -> bool:
    return _is_optax(value) or (type(value) is tuple and all(map(_is_link, value)))
