"""Decides whether a tensor that describes no shards may be taken for a whole one.

Comparing the ranks' copies does not settle that: the shards of a tensor are all equal when it has just been zeroed.
"""

import re
from enum import Enum
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

_TAG_TYPES = (type(None), bool, int, float, str, bytes, Enum, torch.dtype, torch.device)
_SHARDING_WORDS = re.compile(r"shard|placement|mesh|partition|layout|global_(shape|size|offset)|to_local|local_tensor")
_REMEDY = (
    "If it is a shard, describe it with hyperpar.Sharded(tensor, global_shape, offset). If it is whole, say so with "
    "its own shape and an offset of zeros, or pass tensor.as_subclass(torch.Tensor)"
)


def doubt(tensor: torch.Tensor, memory: torch.Tensor) -> str | None:
    """Says why a tensor subclass may be only a shard, and what to do about it; None if it counts as whole.

    Args:
        tensor: An instance of a subclass that keeps its values in its own memory.
        memory: That memory, as a plain tensor.
    """
    sign = _other_shape(tensor, memory)
    is_one_of_several_ranks = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    if sign is None and is_one_of_several_ranks:
        sign = _sign_of_sharding(tensor)
    if sign is None:
        return None
    return f"a {type(tensor).__name__} may be one shard of a larger tensor, since {sign}. {_REMEDY}"


def _other_shape(tensor: torch.Tensor, memory: torch.Tensor) -> str | None:
    for claimed in (tensor.shape, tensor.size()):
        if tuple(claimed) != memory.shape:
            return f"it claims the shape {list(claimed)} and holds {list(memory.shape)}"
    return None


def _sign_of_sharding(tensor: torch.Tensor) -> str | None:
    attributes = vars(tensor)
    for name in [*attributes, *_added_members(type(tensor))]:
        if _SHARDING_WORDS.search(name) and attributes.get(name, True) is not None:
            return f"it has the attribute {name}"
    # Libraries subclass Parameter to attach what they know of its values, such as how they were quantized.
    if issubclass(type(tensor), nn.Parameter):
        return None
    if "__torch_function__" in _added_members(type(tensor)):
        return "it has operations of its own"
    for name, value in attributes.items():
        if not _is_tag(value):
            return f"its attribute {name} is more than a tag"
    return None


def _added_members(subclass: type) -> list[str]:
    own_classes = [base for base in subclass.__mro__ if base not in nn.Parameter.__mro__]
    return [name for base in own_classes for name in vars(base)]


def _is_tag(value: Any) -> bool:
    """A collection of numbers could be a shape or an offset, but one of words could not."""
    if isinstance(value, list | tuple | set | frozenset):
        return all(isinstance(item, str) for item in value)
    return isinstance(value, _TAG_TYPES)
