"""The optimizers of `mindspore.nn`, `mindspore.experimental.optim` and `mindspore.mint.optim`, by parameter.

They declare nothing about their state, so it is told apart by its form. A tuple with one Parameter for each weight is a
slot. Any other Parameter that is not a setting is a counter if it holds one number, and is shared state if not.
Whatever else an optimizer holds is an extra.
"""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import mindspore as ms
import numpy as np

from hyperpar import dtypes
from hyperpar.dtypes import Array
from hyperpar.layout import Box
from hyperpar.platform import OptimizerView, ParameterState, Progress, Restored, TensorView
from hyperpar.platform.beta_powers import BETA_NAMES, STEP_IS_LOWER_BOUND, UpdateCount, count_updates
from hyperpar_mindspore import cells, internals, placements
from hyperpar_mindspore.aliases import ALIASES
from hyperpar_mindspore.extras import InnerOptimizer, find_extras, schedule_parameters
from hyperpar_mindspore.tensors import MindSporeView, view_of

Settings = dict[str, Any]
"""One group's hyperparameters under their common names: numbers, and tensors that hold one number."""

_SLOT_NAMES = {
    "moment1": "exp_avg",
    "moments1": "exp_avg",
    "moment2": "exp_avg_sq",
    "moments2": "exp_avg_sq",
    "vhat": "max_exp_avg_sq",
    "momentum_buf": "momentum",
}
"""The common name of each attribute that means the same in every optimizer."""

_MOMENTUM_ATTRIBUTES = {"Momentum": "moments", "SGD": "accum"}
"""Attributes that hold the momentum in one class, and something else in others."""

_SETTING_NAMES = {
    "learning_rate": "lr",
    "use_nesterov": "nesterov",
    "use_amsgrad": "amsgrad",
    "beta1": "beta1",
    "beta2": "beta2",
    "eps": "eps",
    "weight_decay": "weight_decay",
    "momentum": "momentum",
    "dampening": "dampening",
    "nesterov": "nesterov",
    "loss_scale": "loss_scale",
}
"""The common name of each attribute in which an optimizer of `mindspore.nn` keeps a setting."""

_STEP_COUNTERS = ("state_step", "step_t", "global_step")

_COUNTING_FROM_MINUS_ONE = ("mindspore.mint.AdamW", "mindspore.mint.FusedAdamW")
"""Their counters start at -1, and so stay one behind the number of updates."""

_PLAIN_RATE = "lr_float"
"""What mint's SGD reads at each update, instead of `lr`."""

_NOT_STARTED = "stat"
"""SGD's tensor of ones, which the first update makes zero. One number stands for it."""


class MindSporeOptimizer(OptimizerView):
    """An optimizer whose state exists from the start, in Parameters that a load fills in place.

    Args:
        value: An optimizer, or an `InnerOptimizer`.
        get_rank: Gives this process's rank.
    """

    def __init__(self, value: Any, get_rank: Callable[[], int]) -> None:
        ALIASES.forget()
        optimizer, originals = (value.optimizer, value.originals) if isinstance(value, InnerOptimizer) else (value, {})
        self._value = value
        self._optimizer = optimizer
        self.kind = _kind_of(optimizer)
        self._first_count = -1 if self.kind in _COUNTING_FROM_MINUS_ONE else 0
        weights = tuple(optimizer.parameters)
        self._settings, group_numbers = _read_groups(optimizer, len(weights))

        known_ids = set(map(id, weights))
        for settings in self._settings:
            known_ids.update(map(id, settings.values()))
        slot_tuples = {}
        for attribute, tensors in internals.own_parameter_tuples(optimizer).items():
            if len(tensors) == len(weights) and known_ids.isdisjoint(map(id, tensors)):
                slot_tuples[attribute] = tensors
        for tensors in slot_tuples.values():
            known_ids.update(map(id, tensors))
        self._not_started = slot_tuples.pop(_NOT_STARTED, None)

        others = {name: item for name, item in internals.own_parameters(optimizer).items() if id(item) not in known_ids}
        self._counters = {name: item for name, item in others.items() if item.size == 1}
        self.shared = {name: item for name, item in others.items() if item.size != 1}

        known_ids.update(map(id, others.values()))
        # An inner optimizer's state for a master copy goes by the name and the sharding of the weight behind it.
        weights = tuple(originals.get(id(weight), weight) for weight in weights)
        self._weights = weights
        in_place, self._assigned = find_extras(optimizer, known_ids, _weights_by_copy(optimizer, weights))
        self.extras = in_place | self._assigned
        self.fixed = _fixed_settings(self._settings) - {_SETTING_NAMES.get(name) for name in self._assigned}

        slot_names = _slot_names(optimizer)
        named_tuples = {slot_names.get(attribute, attribute): tensors for attribute, tensors in slot_tuples.items()}
        # A Cell's first call may rename its Parameters. It still lists them under the names that they came with.
        first_names = {id(item): name for name, item in internals.own_parameters(optimizer).items()}
        parameters = []
        for position, (weight, group) in enumerate(zip(weights, group_numbers, strict=True)):
            slots = {name: tensors[position] for name, tensors in named_tuples.items()}
            # This slot is allocated whether or not it is used.
            if not self._settings[group].get("amsgrad", True):
                slots.pop("max_exp_avg_sq", None)
            name = first_names.get(id(weight)) or weight.name
            # Without a layout of its own, only the model knows a weight's sharding, and the core asks that.
            has_layout = vars(weight).get("layout") is not None
            view = view_of(weight, get_rank) if has_layout else _whole_view(weight)
            parameters.append(ParameterState(view, slots, name, group))
        self.parameters = parameters

    def hyperparameters(self, group: int) -> Mapping[str, Any]:
        return {name: _plain(value) for name, value in self._settings[group].items()}

    def progress(self, position: int) -> Progress:
        details: dict[str, Any] = {}
        if self._not_started is not None:
            details[_NOT_STARTED] = float(_first_element(self._not_started[position]))
        count = self._update_count
        if count is None:
            return Progress(None, details)
        if not count.is_exact:
            details[STEP_IS_LOWER_BOUND] = True
        return Progress(count.step, details)

    def counters(self) -> Mapping[str, Any]:
        return {name: _first_element(counter) for name, counter in self._counters.items()}

    def native_numbers(self, group: int) -> Mapping[str, str]:
        numbers = self._settings[group] | self._counters
        return {key: number.name for key, number in numbers.items() if isinstance(number, ms.Parameter)}

    def native_constants(self) -> Mapping[str, Any]:
        return {parameter.name: _whole_array(parameter) for parameter in schedule_parameters(self._optimizer)}

    def parameter_tensor(self, position: int) -> Any:
        return self._weights[position]

    def placed(self, slot: Any, parameter: TensorView) -> Any:
        if isinstance(parameter, MindSporeView) and isinstance(slot, ms.Tensor):
            return parameter.alike(slot) or slot
        return slot

    def restore(self, restored: Restored) -> Any:
        for group, stored in restored.hyperparameters.items():
            self._restore_settings(group, stored)
        counters = self._counters_at(restored.step) if restored.counters is None else restored.counters
        for name in counters.keys() & self._counters.keys():
            _fill(self._counters[name], counters[name])
        if self._not_started:
            has_taken_no_step = restored.step == 0
            for position, (_, progress) in restored.parameters.items():
                _fill(self._not_started[position], progress.details.get(_NOT_STARTED, has_taken_no_step))
        for name, before in self._assigned.items():
            loaded = restored.shared.get(name, before)
            if loaded is not before:
                setattr(self._optimizer, name, loaded)
        return self._value

    def _restore_settings(self, group: int, stored: Mapping[str, Any]) -> None:
        for name, current in self._settings[group].items():
            if name in stored and isinstance(current, ms.Parameter):
                _fill(current, stored[name])
        if _PLAIN_RATE in stored:
            self._optimizer.param_groups[group][_PLAIN_RATE] = stored[_PLAIN_RATE]

    def _counters_at(self, step: int | None) -> dict[str, Any]:
        """What the counters would hold after that many updates."""
        if step is None:
            # While its count is 0, mint's SGD replaces the momentum with the gradient.
            return {"step_t": 1} if self.kind == "mindspore.mint.SGD" else {}
        counters: dict[str, Any] = dict.fromkeys(_STEP_COUNTERS, step + self._first_count)
        for name, beta in self._betas().items():
            # The optimizer multiplies by a float32, and the powers are later read as a count.
            counters[f"{name}_power"] = float(np.float32(beta)) ** step
        return counters

    @cached_property
    def _update_count(self) -> UpdateCount | None:
        """Every optimizer inherits a `global_step`, but it has to advance that itself, and not all do."""
        counters = self.counters()
        for name in _STEP_COUNTERS:
            if name in counters:
                return count_updates(int(counters[name]) - self._first_count, counters, self._betas())
        return None

    def _betas(self) -> dict[str, float]:
        settings = _settings_of_param_group({"betas": getattr(self._optimizer, "betas", None)}) | self._settings[0]
        return {name: float(_plain(settings[name])) for name in BETA_NAMES if name in settings}


def _kind_of(optimizer: Any) -> str:
    """Such as `mindspore.nn.Adam`. The family is part of it, because each has its own class of that name."""
    optimizer_type = type(optimizer)
    packages = optimizer_type.__module__.split(".")
    family = packages[1] if packages[0] == "mindspore" else "custom"
    return f"mindspore.{family}.{optimizer_type.__name__}"


def _weights_by_copy(optimizer: Any, weights: Sequence[Any]) -> dict[int, Any]:
    """Each weight, by the ids of the Parameters that the optimizer keeps for it and that have its shape."""
    by_copy: dict[int, Any] = {}
    for tensors in internals.own_parameter_tuples(optimizer).values() if cells.held_optimizers(optimizer) else ():
        if [tensor.shape for tensor in tensors] == [weight.shape for weight in weights]:
            by_copy.update(zip(map(id, tensors), weights, strict=True))
    return by_copy


def _slot_names(optimizer: Any) -> dict[str, str]:
    names = dict(_SLOT_NAMES)
    for base in type(optimizer).__mro__:
        if base.__name__ in _MOMENTUM_ATTRIBUTES:
            names[_MOMENTUM_ATTRIBUTES[base.__name__]] = "momentum"
    return names


def _read_groups(optimizer: Any, weight_count: int) -> tuple[list[Settings], list[int]]:
    """Each group's settings, and the number of each weight's group."""
    positions = range(weight_count)
    if hasattr(optimizer, "param_groups"):
        settings = [_settings_of_param_group(group) for group in optimizer.param_groups]
        group_numbers = [bisect_right(optimizer.group_start_id, position) - 1 for position in positions]
        return settings, group_numbers
    # An optimizer of `mindspore.nn` that was given groups keeps only each weight's settings, so each is a group.
    group_numbers = list(positions) if optimizer.is_group else [0] * weight_count
    settings = [_settings_of_attributes(optimizer, group) for group in dict.fromkeys(group_numbers)]
    return settings, group_numbers


def _settings_of_param_group(group: Mapping[str, Any]) -> Settings:
    settings = {name: value for name, value in group.items() if name != "params" and _is_setting(value)}
    if isinstance(group.get("betas"), tuple | list):
        settings.update(zip(BETA_NAMES, group["betas"], strict=False))
    return settings


def _settings_of_attributes(optimizer: Any, position: int) -> Settings:
    """A schedule is left out: it is a Cell, and part of the program rather than of its state."""
    settings = {}
    for attribute, name in _SETTING_NAMES.items():
        value = getattr(optimizer, attribute, None)
        is_by_weight = isinstance(value, tuple | list) and len(value) == len(optimizer.parameters)
        if value is not None and is_by_weight:
            value = value[position]
        if _is_setting(value):
            settings[name] = value
    return settings


def _fixed_settings(settings_by_group: Sequence[Settings]) -> frozenset[str]:
    """The settings that a load cannot change, because the optimizer has built them in as constants."""
    fixed = set()
    for settings in settings_by_group:
        for name, value in settings.items():
            if name != _PLAIN_RATE and not isinstance(value, ms.Parameter):
                fixed.add(name)
    return frozenset(fixed)


def _is_setting(value: Any) -> bool:
    if isinstance(value, ms.Tensor):
        return bool(value.size == 1)
    return isinstance(value, bool | int | float)


def _plain(value: Any) -> Any:
    return _first_element(value) if isinstance(value, ms.Tensor) else value


def _whole_view(tensor: Any) -> MindSporeView:
    return MindSporeView(tensor, placements.whole(tensor.shape))


def _whole_array(tensor: Any) -> Array:
    view = _whole_view(tensor)
    return np.asarray(view.read(Box.whole(view.shape))).view(dtypes.numpy_dtype(view.dtype))


def _first_element(tensor: Any) -> Array:
    """A copy of it, as a 0-d array; zero if the tensor is empty."""
    view = _whole_view(tensor)
    if 0 in view.shape:
        return np.zeros(())
    ndim = len(view.shape)
    corner = view.read(Box((0,) * ndim, (1,) * ndim))
    return np.array(corner).view(dtypes.numpy_dtype(view.dtype)).reshape(())


def _fill(tensor: Any, value: Any) -> None:
    """Sets every element of the tensor to `value`."""
    view = _whole_view(tensor)
    element = np.asarray(value).astype(dtypes.numpy_dtype(view.dtype))

    def fill(box: Box, out: Array) -> None:
        np.copyto(dtypes.as_raw(out), dtypes.as_raw(element))

    view.load(fill)
