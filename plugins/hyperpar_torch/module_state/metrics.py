"""Modules that keep their state in plain attributes and list it in `metric_state`, as torchmetrics' metrics do."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import torch
from torch import nn

from hyperpar_torch.module_state import internals

NOT_PERSISTENT = (
    "this state of a metric is not in its state_dict, so it was not restored. Call persistent(True) on the metric "
    "wherever it is built, with a hyperpar.PerRank around it if each rank updates its own; or name it in ignore="
)
UNREGISTERED = (
    "a metric keeps this outside its registered state, so it was not restored, and results may differ until the "
    "metric is reset. If that does not matter, name it in ignore="
)


@lru_cache(maxsize=1024)
def is_metric(module_type: type) -> bool:
    return isinstance(getattr(module_type, "metric_state", None), property)


def state_of(module: nn.Module) -> Mapping[str, Any]:
    """A metric's state, whether it is persistent or not. Any other module has none."""
    module_type: type = type(module)
    state: Any = module.metric_state if is_metric(module_type) else None
    if not isinstance(state, Mapping):
        return {}
    # A collection lists the states of its metrics, which are modules of their own.
    return {name: value for name, value in state.items() if not isinstance(value, Mapping)}


def unregistered_state(metric: nn.Module) -> dict[str, Any]:
    """The other attributes that an update may change: tensors, such as a running minimum, and private counters."""
    known = {*state_of(metric), *internals.metric_bookkeeping(metric)}
    others = {name: value for name, value in vars(metric).items() if name not in known}
    counters = {name: value for name, value in others.items() if type(value) is int and name.startswith("_")}
    return counters | {name: value for name, value in others.items() if isinstance(value, torch.Tensor)}


def on_own_device(metric: nn.Module, state: Any) -> Any:
    """A load makes the tensors of a list on the CPU, since an empty list does not say where they belong."""
    if not isinstance(state, list):
        return state
    device: Any = getattr(metric, "device", None)
    return [item.to(device) if isinstance(item, torch.Tensor) else item for item in state]
