"""A parameter group's settings as plain values, and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

# These choose an implementation for the hardware at hand, so a load leaves them alone.
_IMPLEMENTATION_CHOICES = frozenset({"foreach", "fused", "capturable", "differentiable"})
_NOT_HYPERPARAMETERS = _IMPLEMENTATION_CHOICES | {"params", "param_names"}

# PyTorch's pair `betas` is stored under the two names that every framework uses.
_BETA_NAMES = ("beta1", "beta2")


def read(group: Mapping[str, Any]) -> dict[str, Any]:
    """The hyperparameters of one of an optimizer's `param_groups`, with NumPy arrays in place of tensors."""
    values = {key: _to_plain(value) for key, value in group.items() if key not in _NOT_HYPERPARAMETERS}
    if _has_two_betas(group):
        betas = values.pop("betas")
        values.update(zip(_BETA_NAMES, betas, strict=True))
    return values


def write(group: dict[str, Any], stored: Mapping[str, Any]) -> None:
    """Sets a parameter group's hyperparameters to what `read` once returned."""
    values = {key: value for key, value in stored.items() if key not in _NOT_HYPERPARAMETERS}
    if _has_two_betas(group) and all(name in values for name in _BETA_NAMES):
        betas = [values.pop(name) for name in _BETA_NAMES]
        sequence_type = type(group["betas"])
        values["betas"] = sequence_type(betas)
    group.update({key: _to_native(value, group.get(key)) for key, value in values.items()})


def _has_two_betas(group: Mapping[str, Any]) -> bool:
    """Whether the group has a pair `betas`, and no settings that its halves' names would clash with."""
    is_pair = _is_sequence(group.get("betas")) and len(group["betas"]) == 2
    return is_pair and group.keys().isdisjoint(_BETA_NAMES)


def _is_sequence(value: Any) -> bool:
    return type(value) in (list, tuple)


def _to_plain(value: Any) -> Any:
    if _is_sequence(value):
        return type(value)(_to_plain(item) for item in value)
    if not isinstance(value, torch.Tensor):
        return value
    if value.dtype is torch.bfloat16:
        value = value.float()
    return value.numpy(force=True)


def _to_native(value: Any, current: Any) -> Any:
    """A stored value in the form of `current`, which is what the group holds now."""
    if _is_sequence(value):
        is_alike = _is_sequence(current) and len(current) == len(value)
        current_items = current if is_alike else [None] * len(value)
        return type(value)(map(_to_native, value, current_items))
    if isinstance(current, torch.Tensor) and isinstance(value, np.ndarray | float | int):
        # The tensor is changed in place, because a compiled or captured step holds on to it.
        new_value = torch.tensor(value, dtype=current.dtype).reshape(current.shape)
        current.detach().copy_(new_value)
        return current
    if isinstance(value, np.ndarray):
        return torch.tensor(value)
    return value
