"""The names that a module's tensors would have without wrappers.

A *key* is what PyTorch calls a tensor in a `state_dict`. A *name* is that key without the steps that wrappers add.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import nn

from hyperpar.errors import InvalidValueError
from hyperpar_torch import internals
from hyperpar_torch.module_state.internals import buffers, parameters


class _Location(NamedTuple):
    """Where the first steps of a key lead."""

    lineage: tuple[nn.Module, ...]
    prefix: str
    """How the names of the tensors there begin."""
    rest: str = ""
    """The steps that name no module, as in a key that a hook made up."""


class Address(NamedTuple):
    """Whose an entry is."""

    lineage: tuple[nn.Module, ...]
    """The innermost module that the key leads to, and then each one that encloses it."""
    attribute: str
    """The rest of the key."""

    def put(self, loaded: torch.Tensor) -> torch.Tensor:
        """Makes a copy of a tensor the buffer at this address. Unlike a loaded tensor, the copy can be resized."""
        buffer = loaded.clone()
        setattr(self.lineage[0], self.attribute, buffer)
        return buffer


class Names:
    """Follows keys through one model."""

    def __init__(self, model: nn.Module) -> None:
        self._locations = {"": _Location((model,), "")}

    def name(self, key: str) -> str:
        path, _, attribute = key.rpartition(".")
        return self._locate(path).prefix + attribute

    def address(self, key: str) -> Address:
        path, _, attribute = key.rpartition(".")
        location = self._locate(path)
        lineage = location.lineage
        while (inner := _wrapped(lineage[0])) is not None and not _has_own(lineage[0], attribute):
            lineage = (inner, *lineage)
        return Address(lineage, location.rest + attribute)

    def keys_by_name(self, keys: Iterable[str]) -> dict[str, str]:
        keys_by_name: dict[str, str] = {}
        for key in keys:
            name = self.name(key)
            first_key = keys_by_name.setdefault(name, key)
            if first_key != key:
                raise InvalidValueError(f"without wrappers, {first_key!r} and {key!r} are both {name!r}; rename one")
        return keys_by_name

    def _locate(self, path: str) -> _Location:
        if path not in self._locations:
            parent_path, _, step = path.rpartition(".")
            self._locations[path] = _descend(self._locate(parent_path), step)
        return self._locations[path]


def key_in(path: str, attribute: str) -> str:
    """The key of an attribute of the module that `named_modules` gives under this path."""
    return f"{path}.{attribute}" if path else attribute


def _wrapped(module: nn.Module) -> nn.Module | None:
    step = internals.wrapped_child(module)
    return None if step is None else internals.children(module)[step]


def _has_own(module: nn.Module, attribute: str) -> bool:
    return attribute in parameters(module) or attribute in buffers(module)


def _descend(parent: _Location, step: str) -> _Location:
    """Follows one step of a key. The step from a wrapper to what it wraps adds nothing to the prefix."""
    lineage = parent.lineage
    longer_prefix = f"{parent.prefix}{step}."
    while not parent.rest:
        children = internals.children(lineage[0])
        wrapped = internals.wrapped_child(lineage[0])
        child = children[step] if step in children else None  # noqa: SIM401 (a scripted module's table has no `get`)
        if child is not None:
            return _Location((child, *lineage), parent.prefix if step == wrapped else longer_prefix)
        inner = _wrapped(lineage[0])
        if inner is None:
            break
        # This wrapper has already taken its own step out of the key.
        lineage = (inner, *lineage)
    return _Location(lineage, longer_prefix, f"{parent.rest}{step}.")
