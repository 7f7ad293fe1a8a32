"""The private parts of `nn.Module` and of torchmetrics that this package uses. A test exercises each."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from inspect import ismethod
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

EXTRA_STATE = "_extra_state"
TABLES = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")
"""The attributes in which a module registers what it holds."""


class LoadOutcome(NamedTuple):
    unexpected_keys: list[str]
    errors: list[str]


def parameters(module: nn.Module) -> dict[str, Any]:
    """A module's own parameters, with those that are None."""
    return module._parameters


def buffers(module: nn.Module) -> dict[str, Any]:
    """A module's own buffers, with those that are None."""
    return module._buffers


def is_persistent(module: nn.Module, buffer_name: str) -> bool:
    return buffer_name not in module._non_persistent_buffers_set


def has_switchable_buffers(module: nn.Module) -> bool:
    """In a normalisation layer, a buffer that is None means that the layer keeps no statistics."""
    return isinstance(module, _NormBase)


def write_count(tensor: torch.Tensor) -> int | None:
    """How often a tensor has been changed in place; None for a lazy or an inference tensor, which has no count."""
    return None if nn.parameter.is_lazy(tensor) or tensor.is_inference() else int(tensor._version)


def fsdp2_memory(module: Any) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each parameter that an FSDP2 module shards, with the tensor through which FSDP2 copied its shard."""
    state = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    for group in filter(None, groups):
        for parameter in group.fsdp_params:
            yield parameter.sharded_param, parameter._sharded_param_data


def has_extra_state(module: nn.Module) -> bool:
    return type(module).get_extra_state is not nn.Module.get_extra_state


def takes_extra_state(module: nn.Module) -> bool:
    return type(module).set_extra_state is not nn.Module.set_extra_state


def has_own_saving(module: nn.Module) -> bool:
    """Whether the module has code that may add entries to its `state_dict`."""
    module_type = type(module)
    overrides_entries = module_type._save_to_state_dict is not nn.Module._save_to_state_dict
    overrides_state_dict = module_type.state_dict is not nn.Module.state_dict
    return overrides_entries or overrides_state_dict or bool(module._state_dict_hooks) or has_extra_state(module)


def loaders(module: nn.Module) -> tuple[Any, ...]:
    """The module's functions that see its entries in a load. Those of `torch.nn`'s layers take nothing unusual."""
    method = type(module)._load_from_state_dict
    is_ordinary = str(getattr(method, "__module__", "")).startswith("torch.nn.modules.")
    hooks = (getattr(hook, "hook", hook) for hook in module._load_state_dict_pre_hooks.values())
    functions = tuple(getattr(hook, "__func__", hook) for hook in hooks)
    return functions if is_ordinary else (method, *functions)


def load_post_hooks(module: nn.Module) -> list[Any]:
    return list(module._load_state_dict_post_hooks.values())


def no_incompatible_keys() -> Any:
    """What a post hook gets after a load in which every key fitted."""
    return nn.modules.module._IncompatibleKeys([], [])


def load_stand_in(module: nn.Module, stand_in: nn.Module, entries: dict[str, Any]) -> LoadOutcome | None:
    """Runs a module's own loading code on its stand-in; None if one of its hooks cannot be turned to another module."""
    for wrapped in module._load_state_dict_pre_hooks.values():
        hook: Any = getattr(wrapped, "hook", wrapped)
        if ismethod(hook) and hook.__self__ is module:
            hook = partial(hook.__func__, stand_in)
        elif ismethod(hook) or not getattr(wrapped, "with_module", False):
            return None
        stand_in._register_load_state_dict_pre_hook(hook, getattr(wrapped, "with_module", False))  # type: ignore[no-untyped-call]
    outcome = LoadOutcome([], [])
    metadata = {"version": module._version}
    stand_in._load_from_state_dict(entries, "", metadata, True, [], outcome.unexpected_keys, outcome.errors)
    return outcome


def declines_saving(module: nn.Module) -> bool:
    """Whether the module's own part of `state_dict` says that it is not implemented."""
    if type(module)._save_to_state_dict is nn.Module._save_to_state_dict:
        return False
    try:
        module._save_to_state_dict({}, "", True)
    except NotImplementedError:
        return True
    return False


@contextmanager
def ordinary_saving(module: nn.Module) -> Iterator[None]:
    """Within this, `state_dict` takes the module's parameters and buffers without asking the module."""
    vars(module)["_save_to_state_dict"] = partial(nn.Module._save_to_state_dict, module)
    try:
        yield
    finally:
        del vars(module)["_save_to_state_dict"]


def layer_initializer(module: nn.Module) -> Callable[[nn.Module], object] | None:
    """The method with which a model initialises one of its layers, as in transformers and timm."""
    return module._init_weights if hasattr(type(module), "_init_weights") else None  # type: ignore[return-value]


def metric_defaults(module: nn.Module) -> dict[str, Any]:
    """What each state of a metric held before the first update."""
    defaults = vars(module).get("_defaults")
    return defaults if isinstance(defaults, dict) else {}


def metric_bookkeeping(metric: nn.Module) -> set[str]:
    """The attributes that every metric has, and on which its results do not depend."""
    reductions = vars(metric).get("_reductions", {}).values()
    takes_means = any(getattr(reduction, "__name__", "") == "dim_zero_mean" for reduction in reductions)
    return {"_computed", "_forward_cache"} if takes_means else {"_computed", "_forward_cache", "_update_count"}


def forget_metric_result(metric: nn.Module) -> None:
    """A metric would go on returning its last result, since only its `update` drops that."""
    vars(metric)["_computed"] = None
