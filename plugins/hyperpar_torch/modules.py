"""A module's tensors, under the names they would have without wrappers."""

import inspect
from collections.abc import Iterable, Iterator
from copy import copy
from typing import Any

import torch
from torch import nn

from hyperpar.errors import InvalidValueError
from hyperpar.platform import Branch
from hyperpar_torch import internals


def named_parameters(model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    _reshard(model.modules())
    parameters = dict(model.named_parameters())
    return ((name, parameters[key]) for name, key in _keys_by_name(model, parameters).items())


def expand(model: nn.Module) -> Branch:
    modules = list(model.modules())
    _reshard(modules)
    state = _state_dict(model)
    keys = _keys_by_name(model, state)

    def rebuild(loaded: dict[Any, Any]) -> nn.Module:
        updated = copy(state)  # keeps the modules' version numbers, which ride on the dict
        updated.update({keys[name]: value for name, value in loaded.items()})
        live = {id(tensor) for module in modules for tensor in internals.own_tensors(module) if tensor is not None}
        in_place = all(value is state[key] and id(value) in live for key, value in updated.items())
        # load_state_dict takes time quadratic in the number of modules, so skip it if it has nothing to do.
        if not in_place or any(map(internals.has_custom_loading, modules)):
            model.load_state_dict(updated)
        return model

    return Branch({name: state[key] for name, key in keys.items()}, rebuild)


def _reshard(modules: Iterable[Any]) -> None:
    """After a forward pass, FSDP2 may expose gathered copies of the parameters, which it later throws away."""
    for module in modules:
        if internals.is_fsdp1(module):
            raise InvalidValueError(
                "FullyShardedDataParallel (FSDP1) is not supported: its flat shards do not say which part of each "
                "parameter they hold. Shard the model with torch.distributed.fsdp.fully_shard"
            )
        if internals.is_fsdp2(module):
            module.reshard()


def _state_dict(model: nn.Module) -> dict[str, Any]:
    """With the parameters themselves where possible, so that a hook's copies can be told from them."""
    try:
        inspect.signature(model.state_dict).bind(keep_vars=True)
    except TypeError:
        return model.state_dict()
    with torch.no_grad():
        return model.state_dict(keep_vars=True)


def _keys_by_name(model: nn.Module, keys: Iterable[str]) -> dict[str, str]:
    resolved: dict[str, tuple[nn.Module | None, str]] = {"": (model, "")}

    def resolve(path: str) -> tuple[nn.Module | None, str]:
        """The module at a path, if there is one, and the prefix of its tensors' names."""
        if path not in resolved:
            parent, _, step = path.rpartition(".")
            resolved[path] = _descend(*resolve(parent), step)
        return resolved[path]

    found: dict[str, str] = {}
    for key in keys:
        path, _, leaf = key.rpartition(".")
        name = resolve(path)[1] + leaf
        if found.setdefault(name, key) != key:
            raise InvalidValueError(f"without wrappers, {found[name]!r} and {key!r} are both {name!r}; rename one")
    return found


def _descend(module: nn.Module | None, prefix: str, step: str) -> tuple[nn.Module | None, str]:
    while module is not None:
        children, wrapped = internals.children(module), internals.wrapped_child(module)
        if step == wrapped:
            return children[step], prefix
        if wrapped is None or step in children:
            return children.get(step), f"{prefix}{step}."
        module = children[wrapped]  # this wrapper has taken its own step out of the key already
    return None, f"{prefix}{step}."
