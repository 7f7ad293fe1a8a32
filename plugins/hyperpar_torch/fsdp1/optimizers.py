"""Shows an optimizer over FSDP1's flat parameters as one over the model's own, each with its part of the slots."""

import logging
from collections.abc import Mapping, MutableMapping
from copy import copy
from typing import Any, NamedTuple

import torch
from torch import nn

from hyperpar.errors import InvalidValueError
from hyperpar_torch import tensors
from hyperpar_torch.fsdp1 import internals, parameters
from hyperpar_torch.optimizer_state.contents import Contents, Group

_MEMBERSHIP_KEYS = ("params", "param_names")
_log = logging.getLogger("hyperpar")


class _Part(NamedTuple):
    parameter: nn.Parameter
    span: slice
    """Where it is in this rank's shard of the flat parameter."""


def unflattened(optimizer: Contents) -> Contents:
    """The contents by original parameter; `optimizer` itself if FSDP1 has none of its parameters.

    Raises:
        InvalidValueError: If a slot of a flat parameter cannot be divided among the parameters that it joins.
    """
    if not internals.is_imported():
        return optimizer
    all_tensors = [tensor for group in optimizer.param_groups for tensor in group["params"]]
    if not any(map(parameters.is_flattened, all_tensors)):
        return optimizer

    parts_by_flat = {tensor: _parts(tensor) for tensor in all_tensors if internals.is_flat_parameter(tensor)}
    contents = copy(optimizer)
    if parts_by_flat:
        contents.state = _divided_state(optimizer.state, parts_by_flat)
        contents.param_groups = [_divided_group(group, parts_by_flat) for group in optimizer.param_groups]
        contents.finish = lambda extras: _write_back(contents, optimizer, parts_by_flat, extras)
    # A rank that holds none of a parameter's elements gets no gradient for it, and so has no state for it.
    contents.local_groups = [
        {**group, "params": [tensor for tensor in group["params"] if tensor.numel()]} for group in contents.param_groups
    ]
    return contents


def _parts(flat: Any) -> list[_Part]:
    members = enumerate(internals.members(flat))
    return [_Part(parameters.of_member(flat, index, member), member.span) for index, member in members]


def _divided_group(group: Group, parts_by_flat: Mapping[Any, list[_Part]]) -> Group:
    divided = {key: value for key, value in group.items() if key not in _MEMBERSHIP_KEYS}
    divided["params"] = []
    for tensor in group["params"]:
        is_flat = tensor in parts_by_flat
        divided["params"] += [part.parameter for part in parts_by_flat[tensor]] if is_flat else [tensor]
    return divided


def _divided_state(state: Mapping[Any, Any], parts_by_flat: Mapping[Any, list[_Part]]) -> dict[Any, Any]:
    divided = {tensor: slots for tensor, slots in state.items() if tensor not in parts_by_flat}
    for flat, parts in parts_by_flat.items():
        slots = state.get(flat, {})
        _check_divisible(slots, flat)
        for parameter, span in parts:
            if slots and parameter.numel():
                divided[parameter] = {key: _part_of_slot(slot, span) for key, slot in slots.items()}
    return divided


def _is_elementwise(slot: Any) -> bool:
    return isinstance(slot, torch.Tensor) and slot.dim() > 0


def _part_of_slot(slot: Any, span: slice) -> Any:
    if _is_elementwise(slot):
        return slot[span]
    # Each part gets a scalar of its own, since the ranks would not agree on which parts share one.
    return slot.clone() if isinstance(slot, torch.Tensor) else slot


def _check_divisible(slots: Mapping[str, Any], flat: Any) -> None:
    shard_shape = internals.local_shard(flat).shape
    for key, slot in slots.items():
        is_plain_tensor = type(slot) in tensors.ORDINARY_TYPES and slot.shape in ((), shard_shape)
        if not is_plain_tensor and not isinstance(slot, int | float | str | None):
            raise InvalidValueError(
                f"the slot {key!r} of one of FSDP1's flat parameters is neither a number nor a plain tensor of its "
                "shape, so it cannot be divided by parameter. Store hyperpar.PerRank(optimizer.state_dict()) instead"
            )


def _write_back(
    loaded: Contents, optimizer: Contents, parts_by_flat: Mapping[Any, list[_Part]], extras: Mapping[str, Any]
) -> Any:
    for group, loaded_group in zip(optimizer.param_groups, loaded.param_groups, strict=True):
        group.update({key: value for key, value in loaded_group.items() if key not in _MEMBERSHIP_KEYS})
        for tensor in group["params"]:
            if tensor in parts_by_flat:
                slots = _joined_slots(tensor, parts_by_flat[tensor], loaded.state)
            else:
                slots = loaded.state.get(tensor, {})
            if slots:
                optimizer.state[tensor] = slots
            else:
                optimizer.state.pop(tensor, None)
    return optimizer.finish(extras)


def _joined_slots(flat: Any, parts: list[_Part], state: MutableMapping[Any, Any]) -> dict[str, Any]:
    """The padding gets zeros. The parts' slots are taken out of `state`."""
    shard = internals.local_shard(flat)
    held = [(span, state.pop(parameter, {})) for parameter, span in parts if parameter.numel()]
    joined: dict[str, Any] = {}
    for span, slots in held:
        for key, slot in slots.items():
            if not _is_elementwise(slot):
                joined.setdefault(key, slot)
                continue
            if key not in joined:
                joined[key] = torch.zeros(shard.shape, dtype=slot.dtype, device=slot.device)
            joined[key][span] = slot

    steps = {int(slots.get("step", 0)) for _, slots in held}
    if len(steps) > 1:
        joined["step"] = max((slots.get("step", 0) for _, slots in held), key=int)
        _log.warning(
            "parameters that FSDP1 has joined were saved after different numbers of updates, %s, but now share one "
            "count, and so go on from the greatest. To keep each, wrap the model with use_orig_params=True",
            sorted(steps),
        )
    return joined
