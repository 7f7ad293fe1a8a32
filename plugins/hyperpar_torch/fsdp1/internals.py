"""Everything private to FSDP1 that the backend uses. The tests run it against the installed release."""

import sys
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from hyperpar.layout import Shape

FLAT_PARAMETER = "_flat_param"
FLATTENED_MARK = "_fsdp_flattened"
"""An attribute of a flat parameter, and of each parameter that is a view of one."""

_PACKAGE = "torch.distributed.fsdp"
_HOOK_TABLES = (
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)


class Member(NamedTuple):
    """One of the parameters that a flat parameter joins."""

    shape: Shape
    strides: Shape | None
    """None if it is contiguous. Otherwise, the flat parameter holds its elements in the order of its memory."""
    start: int
    """How many of its elements come before those that this rank holds."""
    span: slice
    """Where those are in this rank's shard of the flat parameter."""
    homes: list[tuple[nn.Module, str]]
    """The modules that have it, each with the attribute. A tied parameter has several."""
    originals: list[nn.Parameter]
    """What `use_orig_params` keeps in each of those places; empty without it."""
    is_dtensor_shard: bool


def is_imported() -> bool:
    return _PACKAGE in sys.modules


def wrapper_type() -> Any:
    return getattr(sys.modules.get(_PACKAGE), "FullyShardedDataParallel", ())


def is_flat_parameter(tensor: object) -> bool:
    return hasattr(tensor, "_is_flat_param")


def is_view_of_flat_parameter(value: object) -> bool:
    return type(value) is torch.Tensor and is_flat_parameter(value._base)


def flat_parameter(wrapper: Any) -> Any:
    """None for a wrapper whose parameters all belong to the wrappers within it."""
    return None if wrapper._handle is None else wrapper._handle.flat_param


def local_shard(flat: Any) -> torch.Tensor:
    """This rank's part in full precision, even while the parameter itself shows a gathered or cast copy."""
    shard: torch.Tensor = getattr(flat, "_local_shard", flat)
    return shard.detach()


def members(flat: Any) -> list[Member]:
    found = []
    for index, (attribute, module, _) in enumerate(flat._param_infos):
        held = flat._shard_param_infos[index]
        first = held.offset_in_shard or 0
        is_contiguous = not hasattr(flat, "_contiguities") or flat._contiguities[index]
        member = Member(
            shape=tuple(flat._shapes[index]),
            strides=None if is_contiguous else tuple(flat._strides[index]),
            start=held.intra_param_start_idx or 0,
            span=slice(first, first + (held.numel_in_shard or 0)),
            homes=[(module, attribute)],
            originals=[] if flat._params is None else [flat._params[index]],
            is_dtensor_shard=flat._param_extensions[index] is not None,
        )
        found.append(member)

    by_first_home = {member.homes[0]: member for member in found}
    for index, tie in enumerate(flat._shared_param_infos):
        member = by_first_home[tie.prim_module, tie.prim_param_name]
        member.homes.append((tie.module, tie.param_name))
        if flat._shared_params is not None:
            member.originals.append(flat._shared_params[index])
    return found


def is_summoned(wrapper: Any) -> bool:
    return bool(wrapper.training_state.name == "SUMMON_FULL_PARAMS")


def reshard(wrapper: Any) -> None:
    """Frees the gathered copy that a forward pass leaves, which the next pass would use instead of loaded values."""
    handle = wrapper._handle
    has_run = hasattr(handle.flat_param, "_local_shard")
    if has_run and handle.uses_sharded_strategy and not handle.needs_unshard():
        handle.reshard(True)
        handle._prefetched = False


def cast_buffers(wrapper: Any) -> Iterator[tuple[nn.Module, str, torch.dtype]]:
    """The persistent buffers that mixed precision has cast, each with its module, attribute and original dtype."""
    if wrapper.mixed_precision.buffer_dtype is None:
        return
    clean_name = sys.modules[f"{_PACKAGE}._common_utils"].clean_tensor_name
    for path, module in wrapper.named_modules():
        for attribute, buffer in module.named_buffers(recurse=False):
            dtype = wrapper._buffer_name_to_orig_dtype.get(clean_name(f"{path}.{attribute}"), buffer.dtype)
            if dtype != buffer.dtype and attribute not in module._non_persistent_buffers_set:
                yield module, attribute, dtype


def parameter_table(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def hook_tables_without_fsdp(wrapper: nn.Module) -> dict[str, Any]:
    """By attribute, a wrapper's `state_dict` hooks without FSDP's own, which gather the parameters."""
    tables = {}
    for attribute in _HOOK_TABLES:
        hooks = getattr(wrapper, attribute).items()
        tables[attribute] = OrderedDict((key, hook) for key, hook in hooks if not _is_from_fsdp(hook))
    return tables


def _is_from_fsdp(hook: object) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(_PACKAGE)
