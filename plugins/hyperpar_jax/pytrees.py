"""Registered pytree nodes, one level at a time, and the parameters in them."""

import dataclasses
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from hyperpar.errors import InvalidValueError
from hyperpar.platform import Branch, Sharded
from hyperpar_jax import nnx
from hyperpar_jax.arrays import is_array, is_key
from hyperpar_jax.keys import expand_key

_LEFT_TO_THE_CORE = frozenset({type(None), bool, int, float, str, bytes, dict, list, tuple, OrderedDict, defaultdict})


def expand(value: Any) -> Branch | None:
    if type(value) in _LEFT_TO_THE_CORE or _is_namedtuple(value):
        return None
    if isinstance(value, jax.Ref):
        return nnx.expand_ref(value)
    if is_array(value):
        return expand_key(value) if is_key(value) else None
    return nnx.expand(value) or expand_node(value)


def named_parameters(model: Any) -> Iterator[tuple[str, Any]]:
    """Every array of a pytree except PRNG keys. Of NNX's variables, only each `Param`, once."""
    if _children(model) is None:
        raise InvalidValueError(f"expected a pytree of arrays or an NNX module, found a {type(model).__name__}")
    return _walk(model, (), {})


def _walk(value: Any, path: tuple[str, ...], seen: dict[int, Any]) -> Iterator[tuple[str, Any]]:
    if nnx.is_variable(value) or nnx.is_module(value):
        if id(value) in seen:
            return
        seen[id(value)] = value
    if nnx.is_variable(value):
        if nnx.is_parameter(value):
            yield from _walk(value.get_raw_value(), path, seen)
    elif isinstance(value, jax.Ref):
        yield ".".join(path), value[...]
    elif isinstance(value, np.ndarray | Sharded) or (is_array(value) and not is_key(value)):
        yield ".".join(path), value
    elif not is_array(value):
        for key, child in (_children(value) or {}).items():
            yield from _walk(child, path if key == "" else (*path, str(key)), seen)


def _children(value: Any) -> Mapping[Any, Any] | None:
    if (branch := expand(value)) is not None:
        return branch.children
    if isinstance(value, Mapping):
        return value
    if _is_namedtuple(value):
        return dict(zip(value._fields, value, strict=True))
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def expand_node(node: Any) -> Branch | None:
    entries, structure = jax.tree_util.tree_flatten_with_path(node, is_leaf=lambda item: item is not node)
    if entries and not entries[0][0]:  # an empty path: the node is a leaf
        return None
    keys = [""] if len(entries) == 1 and _is_linen_box(node) else [_readable(path[0]) for path, _ in entries]
    if len(set(keys)) != len(keys):
        raise InvalidValueError(f"a {type(node).__name__} flattens to keys that repeat, {keys}; give each its own")
    children = {key: child for key, (_, child) in zip(keys, entries, strict=True)}
    return Branch(children, lambda loaded: jax.tree_util.tree_unflatten(structure, [loaded[key] for key in keys]))


def _readable(entry: Any) -> Any:
    if isinstance(entry, jax.tree_util.DictKey | jax.tree_util.FlattenedIndexKey):
        return entry.key
    if isinstance(entry, jax.tree_util.GetAttrKey):
        return entry.name
    return entry.idx if isinstance(entry, jax.tree_util.SequenceKey) else str(entry)


def _is_namedtuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def _is_linen_box(node: Any) -> bool:
    meta = sys.modules.get("flax.core.meta")
    return meta is not None and isinstance(node, meta.AxisMetadata)
