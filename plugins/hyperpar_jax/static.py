"""What a pytree holds beside its arrays: static fields, functions and other objects. None of them is restored."""

import dataclasses
import enum
import functools
import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import jax
import numpy as np

from hyperpar.platform import Kept
from hyperpar.platform.views import ProgramBranch

_DEEPEST = 4
_MOST_VALUES = 64
_SCALARS = (int, float, str, type(None), enum.Enum, np.number)

# A mesh or a graph's description is no part of a run's progress, and may differ on other devices.
_DESCRIPTIONS = ("jax.", "jaxlib.", "flax.nnx.")

_HOLDS_ARRAYS = (
    "a function is not stored, and neither are the arrays that this one holds. Unless the program makes the same ones "
    "again, hold them in a pytree, such as jax.tree_util.Partial"
)
_HOLDS_VALUES = (
    "JAX cannot see into this object, so it is not stored. If training changes it, register its class as a pytree"
)


class NodeBranch(ProgramBranch):
    """A pytree node's branch. Any object may be a leaf of a pytree, as a layer's activation function is."""

    def keep(self, value: Any) -> Kept | None:
        holds_arrays = _holds_arrays(value, _DEEPEST)
        if callable(value):
            return Kept(value, _HOLDS_ARRAYS if holds_arrays else None)
        if holds_arrays:
            return None
        is_mere_marker = type(value).__basicsize__ <= _Marker.__basicsize__ and not _held_by(value)
        return Kept(value, None if is_mere_marker else _HOLDS_VALUES)


class _Marker:
    """As small as an object that keeps nothing outside its attributes."""


def static_values(node: Any, keys: list[Any], auxiliary: Any) -> dict[str, Any]:
    """The numbers and strings among a node's static data, by name.

    Args:
        node: A registered pytree node.
        keys: Its children's keys.
        auxiliary: What its flattening function returned beside the children.
    """
    # A mapping's auxiliary data is its keys, which are in the leaves' names.
    if isinstance(node, Mapping):
        return {}
    node_type: type = type(node)
    if dataclasses.is_dataclass(node) and all(isinstance(key, str) for key in keys):
        fields = {name: getattr(node, name, None) for name in _field_names(node_type) if name not in keys}
    else:
        fields = {"auxiliary data": auxiliary}
    values: dict[str, Any] = {}
    for name, field in fields.items():
        if isinstance(field, _SCALARS):
            values[name] = field
        else:
            values.update(islice(_plain_parts(name, field, _DEEPEST), _MOST_VALUES))
    return values


def _plain_parts(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    if _is_plain(value):
        yield name, value
        return
    if not depth or type(value).__module__.startswith(_DESCRIPTIONS):
        return
    value_type: type = type(value)
    parts: Mapping[Any, Any] = {}
    if isinstance(value, Mapping):
        parts = {key: item for key, item in value.items() if _is_plain(key)}
    elif isinstance(value, tuple | list):
        parts = dict(enumerate(value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = {key: getattr(value, key, None) for key in _field_names(value_type)}
    elif not callable(value) and not inspect.ismodule(value):
        parts = {key: item for key, item in getattr(value, "__dict__", {}).items() if not key.startswith("_")}
    for key, item in parts.items():
        yield from _plain_parts(f"{name}.{key}", item, depth - 1)


def _is_plain(value: Any) -> bool:
    if type(value) in (tuple, list):
        return all(map(_is_plain, value))
    return isinstance(value, _SCALARS)


@functools.lru_cache(maxsize=1024)
def _field_names(dataclass: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(dataclass)]


def _holds_arrays(value: Any, depth: int) -> bool:
    if isinstance(value, jax.Array | np.ndarray):
        return True
    return depth > 0 and any(_holds_arrays(item, depth - 1) for item in _held_by(value))


def _held_by(value: Any) -> list[Any]:
    if isinstance(value, type) or inspect.ismodule(value):
        return []
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, tuple | list):
        return list(value)
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if inspect.ismethod(value):
        return [value.__self__]
    held = list(getattr(value, "__dict__", {}).values())
    if inspect.isfunction(value):
        held += value.__defaults__ or ()
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # the variable has no value yet
                held.append(cell.cell_contents)
    else:
        held += [getattr(value, name, None) for name in getattr(value, "__slots__", ())]
    return held
