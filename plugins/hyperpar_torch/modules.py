"""A module's tensors, under the names that they would have without wrappers.

A *key* is what PyTorch calls a tensor in a `state_dict`. A *name* is that key without the steps that wrappers add.
"""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from typing import Any, NamedTuple

import torch
from torch import nn

from hyperpar.errors import InvalidValueError
from hyperpar.platform import Branch
from hyperpar_torch import internals


class _Location(NamedTuple):
    """Where the first steps of a key lead."""

    module: nn.Module | None
    """None if the steps name no module, as with a key that a hook made up."""
    prefix: str
    """How the names of the tensors there begin."""


def named_parameters(model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """Each parameter of a module once, with its name."""
    _reshard(model.modules())
    parameters = dict(model.named_parameters())
    keys_by_name = _keys_by_name(model, parameters)
    return ((name, parameters[key]) for name, key in keys_by_name.items())


def expand(model: nn.Module) -> Branch:
    """The entries of a module's `state_dict`, by name, and the way to put loaded ones back."""
    modules = list(model.modules())
    _reshard(modules)
    state = _state_dict(model)
    keys_by_name = _keys_by_name(model, state)

    def rebuild(loaded: dict[Any, Any]) -> nn.Module:
        # A copy keeps the modules' version numbers, which are an attribute of the dict.
        updated = copy(state)
        for name, value in loaded.items():
            updated[keys_by_name[name]] = value
        # load_state_dict takes time quadratic in the number of modules, so it is skipped if it has nothing to do.
        if not _was_loaded_in_place(modules, state, updated) or internals.has_custom_loading(*modules):
            model.load_state_dict(updated)
        return model

    children = {name: state[key] for name, key in keys_by_name.items()}
    return Branch(children, rebuild)


def _was_loaded_in_place(modules: Sequence[nn.Module], state: Mapping[str, Any], updated: Mapping[str, Any]) -> bool:
    """Whether every entry is still the same object, and is a module's own tensor rather than a hook's copy."""
    own_ids: set[int] = set()
    for module in modules:
        own_ids.update(map(id, internals.own_tensors(module)))
    return all(value is state[key] and id(value) in own_ids for key, value in updated.items())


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
    """Asks for the parameters themselves where it can, so that a hook's copies can be told from them."""
    try:
        inspect.signature(model.state_dict).bind(keep_vars=True)
    except TypeError:
        return model.state_dict()
    with torch.no_grad():
        return model.state_dict(keep_vars=True)


def _keys_by_name(model: nn.Module, keys: Iterable[str]) -> dict[str, str]:
    locations = {"": _Location(model, "")}

    def locate(path: str) -> _Location:
        if path not in locations:
            parent_path, _, step = path.rpartition(".")
            locations[path] = _descend(locate(parent_path), step)
        return locations[path]

    keys_by_name: dict[str, str] = {}
    for key in keys:
        path, _, attribute = key.rpartition(".")
        name = locate(path).prefix + attribute
        first_key = keys_by_name.setdefault(name, key)
        if first_key != key:
            raise InvalidValueError(f"without wrappers, {first_key!r} and {key!r} are both {name!r}; rename one")
    return keys_by_name


def _descend(parent: _Location, step: str) -> _Location:
    """Follows one step of a key. The step from a wrapper to what it wraps adds nothing to the prefix."""
    module = parent.module
    longer_prefix = f"{parent.prefix}{step}."
    while module is not None:
        children = internals.children(module)
        wrapped = internals.wrapped_child(module)
        if step == wrapped:
            return _Location(children[step], parent.prefix)
        if wrapped is None or step in children:
            return _Location(children.get(step), longer_prefix)
        # This wrapper has already taken its own step out of the key.
        module = children[wrapped]
    return _Location(None, longer_prefix)
