"""A parameter group's settings as plain values, and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

# The last four choose an implementation for the hardware at hand, so a load leaves them alone.
_NOT_HYPERPARAMETERS = frozenset({"params", "param_names", "foreach", "fused", "capturable", "differentiable"})
_BETAS = ("beta1", "beta2")


def read(group: Mapping[str, Any]) -> dict[str, Any]:
    values = {key: _plain(value) for key, value in group.items() if key not in _NOT_HYPERPARAMETERS}
    if _has_two_betas(group):
        values.update(zip(_BETAS, values.pop("betas"), strict=True))
    return values


def write(group: dict[str, Any], stored: Mapping[str, Any]) -> None:
    values = {key: value for key, value in stored.items() if key not in _NOT_HYPERPARAMETERS}
    if _has_two_betas(group) and all(key in values for key in _BETAS):
        values["betas"] = type(group["betas"])(values.pop(key) for key in _BETAS)
    group.update({key: _native(value, group.get(key)) for key, value in values.items()})


def _has_two_betas(group: Mapping[str, Any]) -> bool:
    return type(group.get("betas")) in (list, tuple) and len(group["betas"]) == 2 and group.keys().isdisjoint(_BETAS)


def _plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
    return type(value)(map(_plain, value)) if type(value) in (list, tuple) else value


def _native(value: Any, own: Any) -> Any:
    if type(value) in (list, tuple):
        owns = own if type(own) in (list, tuple) and len(own) == len(value) else [None] * len(value)
        return type(value)(map(_native, value, owns))
    if isinstance(own, torch.Tensor) and isinstance(value, np.ndarray | float | int):
        # In place, because a compiled or captured step holds on to the tensor.
        own.detach().copy_(torch.tensor(value, dtype=own.dtype).reshape(own.shape))
        return own
    return torch.tensor(value) if isinstance(value, np.ndarray) else value
