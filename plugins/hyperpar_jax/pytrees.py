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
from hyperpar_jax.static import NodeBranch, static_values

_LEFT_TO_THE_CORE = frozenset({type(None), bool, int, float, str, bytes, dict, list, tuple, OrderedDict, defaultdict})


def expand(value: Any) -> Branch | None:
    """The contents of any container that JAX or Flax knows, and that the core cannot take apart by itself."""
    if type(value) in _LEFT_TO_THE_CORE:
        return None
    if _is_namedtuple(value):
        return _expand_namedtuple(value)
    if isinstance(value, jax.Ref):
        return nnx.expand_ref(value)
    if is_array(value):
        return expand_key(value) if is_key(value) else None
    return nnx.expand(value) or expand_node(value, describes_static=True)


def expand_node(node: Any, *, describes_static: bool = False) -> Branch | None:
    """Takes one level of a pytree apart.

    Args:
        node: Any object.
        describes_static: Whether the branch is to list the node's static values.

    Returns:
        Its children, and a function that builds a new node from them. None if JAX takes the object for a leaf.

    Raises:
        InvalidValueError: If two children have the same key.
    """
    entries, structure = jax.tree_util.tree_flatten_with_path(node, is_leaf=lambda item: item is not node)
    paths = [path for path, _ in entries]
    children = [child for _, child in entries]
    is_leaf = paths == [()]
    if is_leaf:
        return None
    # A Linen box only annotates its value, so it adds nothing to the value's name.
    is_transparent = len(children) == 1 and _is_linen_box(node)
    keys = [""] if is_transparent else [plain_key(path[0]) for path in paths]
    if len(set(keys)) != len(keys):
        raise InvalidValueError(f"a {type(node).__name__} flattens to keys that repeat, {keys}; give each its own")

    def rebuild(loaded: dict[Any, Any]) -> Any:
        return jax.tree_util.tree_unflatten(structure, [loaded[key] for key in keys])

    branch = NodeBranch(dict(zip(keys, children, strict=True)), rebuild)
    # A box's static data is its sharding, which may well differ from the saved one.
    if describes_static and not is_transparent:
        _, auxiliary = structure.node_data()  # type: ignore[attr-defined]
        branch.static = static_values(node, keys, auxiliary)
    return branch


def _expand_namedtuple(value: Any) -> Branch | None:
    """A named tuple is left to the core, unless it serves as a model: with functions beside JAX's arrays."""
    holds_function = any(callable(item) and expand_node(item) is None for item in value)
    if not holds_function or not any(map(is_array, jax.tree_util.tree_leaves(value))):
        return None
    return NodeBranch(value._asdict(), lambda loaded: value._replace(**loaded))


def named_parameters(model: Any) -> Iterator[tuple[str, Any]]:
    """Every array of a pytree except PRNG keys, with its name. Of NNX's variables, only each `Param`, once."""
    if children_of(model) is None:
        raise InvalidValueError(f"expected a pytree of arrays or an NNX module, found a {type(model).__name__}")
    return _parameters_under(model, (), {})


def _parameters_under(value: Any, path: tuple[str, ...], visited: dict[int, Any]) -> Iterator[tuple[str, Any]]:
    """`visited` holds the NNX objects met so far, and so keeps their ids from being used again."""
    if nnx.is_variable(value) or nnx.is_module(value):
        if id(value) in visited:
            return
        visited[id(value)] = value
    if nnx.is_variable(value):
        if nnx.is_parameter(value):
            yield from _parameters_under(value.get_raw_value(), path, visited)
    elif isinstance(value, jax.Ref):
        yield ".".join(path), value[...]
    elif isinstance(value, np.ndarray | Sharded):
        yield ".".join(path), value
    elif is_array(value):
        if not is_key(value):
            yield ".".join(path), value
    else:
        children = children_of(value) or {}
        for key, child in children.items():
            child_path = path if key == "" else (*path, str(key))
            yield from _parameters_under(child, child_path, visited)


def children_of(value: Any) -> Mapping[Any, Any] | None:
    """The children of any container, Python's own included; None if `value` is no container."""
    branch = expand(value)
    if branch is not None:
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


def plain_key(entry: Any) -> Any:
    """The key, attribute name or index that one entry of a JAX key path stands for."""
    if isinstance(entry, jax.tree_util.DictKey | jax.tree_util.FlattenedIndexKey):
        return entry.key
    if isinstance(entry, jax.tree_util.GetAttrKey):
        return entry.name
    if isinstance(entry, jax.tree_util.SequenceKey):
        return entry.idx
    return str(entry)


def _is_namedtuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def _is_linen_box(node: Any) -> bool:
    """Whether the node is a box of metadata around one value, such as `flax.linen.Partitioned`."""
    meta = sys.modules.get("flax.core.meta")
    return meta is not None and isinstance(node, meta.AxisMetadata)
