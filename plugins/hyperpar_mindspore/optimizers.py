"""The optimizers of `mindspore.nn`, `mindspore.experimental.optim` and `mindspore.mint.optim`, by parameter."""

from bisect import bisect_right
from collections.abc import Mapping
from typing import Any

import mindspore as ms
import numpy as np

from hyperpar import dtypes
from hyperpar.dtypes import Array
from hyperpar.layout import Box
from hyperpar.platform import OptimizerView, ParameterState, Progress, Restored, TensorView
from hyperpar_mindspore import internals, sharding
from hyperpar_mindspore.tensors import MindSporeView

_COMMON_SLOTS = {
    "moment1": "exp_avg",
    "moments1": "exp_avg",
    "moment2": "exp_avg_sq",
    "moments2": "exp_avg_sq",
    "vhat": "max_exp_avg_sq",
}
_MOMENTUM_SLOTS = {"Momentum": "moments", "SGD": "accum"}
_SETTINGS = {"learning_rate": "lr", "use_nesterov": "nesterov", "use_amsgrad": "amsgrad"} | {
    name: name for name in ("beta1", "beta2", "eps", "weight_decay", "momentum", "dampening", "nesterov", "loss_scale")
}
_STEP_COUNTS = ("state_step", "step_t", "global_step")
_PLAIN_RATE = "lr_float"
"""What mint's SGD reads at each update, instead of `lr`."""
_NOT_STARTED = "stat"
"""SGD's tensor of ones, which the first update makes zero. One number stands for it."""


class MindSporeOptimizer(OptimizerView):
    def __init__(self, optimizer: Any) -> None:
        self._optimizer, weights = optimizer, tuple(optimizer.parameters)
        package = type(optimizer).__module__.split(".")
        family = package[1] if package[0] == "mindspore" else "custom"
        self.kind = f"mindspore.{family}.{type(optimizer).__name__}"
        tuples = internals.own_parameter_tuples(optimizer)
        groups = self._read_groups(len(weights))
        known = {id(item) for item in (*weights, *(value for group in self._groups for value in group.values()))}
        slots = {
            name: items
            for name, items in tuples.items()
            if len(items) == len(weights) and known.isdisjoint(map(id, items))
        }
        known |= {id(item) for items in slots.values() for item in items}
        self._not_started = slots.pop(_NOT_STARTED, None)
        rest = {name: item for name, item in internals.own_parameters(optimizer).items() if id(item) not in known}
        self._counters = {name: item for name, item in rest.items() if item.size == 1}
        self.shared = {name: item for name, item in rest.items() if item.size != 1}
        self.fixed = frozenset(
            name for group in self._groups for name, value in group.items() if not isinstance(value, ms.Parameter)
        ) - {_PLAIN_RATE}
        self.parameters = [
            ParameterState(_whole(weight), self._slots(slots, position, self._groups[group]), None, group)
            for position, (weight, group) in enumerate(zip(weights, groups, strict=True))
        ]

    def hyperparameters(self, group: int) -> Mapping[str, Any]:
        return {name: _plain(value) for name, value in self._groups[group].items()}

    def progress(self, position: int) -> Progress:
        count = next((self._counters[name] for name in _STEP_COUNTS if name in self._counters), None)
        details = {} if self._not_started is None else {_NOT_STARTED: float(_first(self._not_started[position]))}
        return Progress(None if count is None else int(_first(count)), details)

    def counters(self) -> Mapping[str, Any]:
        return {name: _first(counter) for name, counter in self._counters.items()}

    def placed(self, slot: Any, parameter: TensorView) -> Any:
        if isinstance(parameter, MindSporeView) and isinstance(slot, ms.Tensor):
            return parameter.alike(slot) or slot
        return slot

    def restore(self, restored: Restored) -> Any:
        for group, stored in restored.hyperparameters.items():
            for name, own in self._groups[group].items():
                if name in stored and isinstance(own, ms.Parameter):
                    _fill(own, stored[name])
            if _PLAIN_RATE in stored:
                self._optimizer.param_groups[group][_PLAIN_RATE] = stored[_PLAIN_RATE]
        counters = self._counters_at(restored.step) if restored.counters is None else restored.counters
        for name in counters.keys() & self._counters.keys():
            _fill(self._counters[name], counters[name])
        for position, (_, progress) in restored.parameters.items() if self._not_started else ():
            _fill(self._not_started[position], progress.details.get(_NOT_STARTED, restored.step == 0))
        return self._optimizer

    def _read_groups(self, count: int) -> list[int]:
        """Sets each group's settings, and returns each parameter's group."""
        optimizer = self._optimizer
        if hasattr(optimizer, "param_groups"):
            self._groups = [_group_settings(group) for group in optimizer.param_groups]
            return [bisect_right(optimizer.group_start_id, position) - 1 for position in range(count)]
        groups = list(range(count)) if optimizer.is_group else [0] * count
        self._groups = [_attribute_settings(optimizer, group) for group in dict.fromkeys(groups)]
        return groups

    def _slots(self, slots: Mapping[str, Any], position: int, settings: Mapping[str, Any]) -> dict[str, Any]:
        names = _COMMON_SLOTS | {"momentum_buf": "momentum"}
        names |= {slot: "momentum" for kind, slot in _MOMENTUM_SLOTS.items() if self._is(kind)}
        found = {names.get(name, name): items[position] for name, items in slots.items()}
        if not settings.get("amsgrad", True):
            found.pop("max_exp_avg_sq", None)  # allocated whether or not it is used
        return found

    def _is(self, kind: str) -> bool:
        return any(base.__name__ == kind for base in type(self._optimizer).__mro__)

    def _counters_at(self, step: int | None) -> dict[str, Any]:
        if step is None:
            return {}
        settings = self.hyperparameters(0)
        powers = {f"{beta}_power": float(settings[beta]) ** step for beta in ("beta1", "beta2") if beta in settings}
        return dict.fromkeys(_STEP_COUNTS, step) | powers


def _group_settings(group: Mapping[str, Any]) -> dict[str, Any]:
    settings = {name: value for name, value in group.items() if name != "params" and _is_setting(value)}
    if isinstance(group.get("betas"), tuple | list):
        settings |= dict(zip(("beta1", "beta2"), group["betas"], strict=False))
    return settings


def _attribute_settings(optimizer: Any, position: int) -> dict[str, Any]:
    """A schedule is a Cell, and part of the program rather than of its state."""
    settings = {}
    for attribute, name in _SETTINGS.items():
        value = getattr(optimizer, attribute, None)
        if isinstance(value, tuple | list) and len(value) == len(optimizer.parameters):
            value = value[position]
        if _is_setting(value):
            settings[name] = value
    return settings


def _is_setting(value: Any) -> bool:
    return isinstance(value, bool | int | float) or (isinstance(value, ms.Tensor) and value.size == 1)


def _plain(value: Any) -> Any:
    return _first(value) if isinstance(value, ms.Tensor) else value


def _whole(tensor: Any) -> MindSporeView:
    return MindSporeView(tensor, sharding.whole(tensor.shape))


def _first(tensor: Any) -> Array:
    view = _whole(tensor)
    if 0 in view.shape:
        return np.zeros(())
    corner = view.read(Box((0,) * len(view.shape), (1,) * len(view.shape)))
    return np.array(corner).view(dtypes.numpy_dtype(view.dtype)).reshape(())


def _fill(tensor: Any, value: Any) -> None:
    view = _whole(tensor)
    bits = dtypes.as_raw(np.asarray(value).astype(dtypes.numpy_dtype(view.dtype)))
    view.load(lambda _, out: np.copyto(dtypes.as_raw(out), bits))
