"""A parameter group's settings as plain values, and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from hyperpar_torch.optimizer_state import methods

# These choose an implementation for the hardware at hand, so a load leaves them alone.
_DEFAULT_IMPLEMENTATION = {"foreach": None, "fused": None, "capturable": False, "differentiable": False}
_NOT_HYPERPARAMETERS = frozenset({*_DEFAULT_IMPLEMENTATION, "params", "param_names"})

# PyTorch's pair `betas` is stored under the two names that every framework uses.
_BETA_NAMES = ("beta1", "beta2")

# The usual settings, whatever a constructor calls them, and those that PyTorch's schedulers add to a group.
_COMMON_SETTINGS = frozenset(
    {"lr", "eps", "weight_decay", "momentum", "betas", *_BETA_NAMES}
    | {"initial_lr", "max_lr", "min_lr", "swa_lr", "base_momentum", "max_momentum"}
)


def read(group: Mapping[str, Any]) -> dict[str, Any]:
    """The hyperparameters of one of an optimizer's `param_groups`, with NumPy arrays in place of tensors."""
    values = {key: to_plain(value) for key, value in group.items() if key not in _NOT_HYPERPARAMETERS}
    if _has_two_betas(group):
        betas = values.pop("betas")
        values.update(zip(_BETA_NAMES, betas, strict=True))
    return values


def implementation(group: Mapping[str, Any]) -> dict[str, bool]:
    """The choices that are not the default. An export needs them, since DCP's load overwrites the program's."""
    chosen = {key: group.get(key) for key in _DEFAULT_IMPLEMENTATION}
    return {key: own for key, own in chosen.items() if type(own) is bool and own is not _DEFAULT_IMPLEMENTATION[key]}


def write(group: dict[str, Any], stored: Mapping[str, Any]) -> None:
    """Sets a parameter group's hyperparameters to what `read` once returned."""
    values = {key: value for key, value in stored.items() if key not in _NOT_HYPERPARAMETERS}
    if _has_two_betas(group) and all(name in values for name in _BETA_NAMES):
        betas = [values.pop(name) for name in _BETA_NAMES]
        sequence_type = type(group["betas"])
        values["betas"] = sequence_type(betas)
    group.update({key: to_native(value, group.get(key)) for key, value in values.items()})


def running_state(optimizer: Any, group: Mapping[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
    """The stored entries of a group that are not the program's to choose, such as a count of steps.

    The program chooses the arguments of the optimizer's constructor, and whatever else it wrote into the group itself.
    """
    optimizer_type: type = type(optimizer)
    used = methods.names_used_by(optimizer_type)
    made_by_optimizer = {*optimizer.defaults, *used.keys_while_building}

    def is_running(key: str) -> bool:
        if key in _COMMON_SETTINGS or key in used.constructor_arguments:
            return False
        # A key that a fresh group lacks was put there during the run, if only by a wrapper.
        return key not in group or (key in made_by_optimizer and key in used.keys_while_running)

    return {key: value for key, value in stored.items() if is_running(key)}


def _has_two_betas(group: Mapping[str, Any]) -> bool:
    """Whether the group has a pair `betas`, and no settings that its halves' names would clash with."""
    is_pair = _is_sequence(group.get("betas")) and len(group["betas"]) == 2
    return is_pair and group.keys().isdisjoint(_BETA_NAMES)


def _is_sequence(value: Any) -> bool:
    return type(value) in (list, tuple)


def to_plain(value: Any) -> Any:
    """A value with NumPy arrays in place of its tensors."""
    if _is_sequence(value):
        return type(value)(to_plain(item) for item in value)
    if not isinstance(value, torch.Tensor):
        return value
    if value.dtype is torch.bfloat16:
        value = value.float()
    return value.numpy(force=True)


def to_native(value: Any, current: Any) -> Any:
    """A stored value in the form of `current`, which is what the group holds now."""
    if _is_sequence(value):
        is_alike = _is_sequence(current) and len(current) == len(value)
        current_items = current if is_alike else [None] * len(value)
        return type(value)(map(to_native, value, current_items))
    if isinstance(current, torch.Tensor) and isinstance(value, np.ndarray | float | int):
        # The tensor is changed in place, because a compiled or captured step holds on to it.
        new_value = torch.tensor(value, dtype=current.dtype).reshape(current.shape)
        current.detach().copy_(new_value)
        return current
    if isinstance(value, np.ndarray):
        return torch.tensor(value)
    return value
