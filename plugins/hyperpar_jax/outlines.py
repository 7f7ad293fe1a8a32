"""The shape of an Optax state as JSON. A save stores the state by parameter, and an export to Orbax needs the chain."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import msgspec

from hyperpar_jax.pytrees import plain_key

_BOXED = jax.tree_util.GetAttrKey("value")
_MAX_REMEMBERED = 8

_texts: dict[Hashable, str] = {}
"""A run saves the same structure again and again."""


def outline_text(state: Any, roles: Sequence[str], *, as_nnx_state: bool) -> str:
    """Describes a state as Orbax would see it.

    Args:
        state: The pytree.
        roles: The text that stands for each leaf, in JAX's flattening order.
        as_nnx_state: Whether to describe it as `nnx.state` gives it, which has no lists and drops stateless nodes.
    """
    key = (jax.tree.structure(state), tuple(roles), as_nnx_state)
    text = _texts.get(key)
    if text is None:
        if len(_texts) >= _MAX_REMEMBERED:
            _texts.clear()
        text = _texts[key] = _describe(state, roles, as_nnx_state)
    return text


def _describe(state: Any, roles: Sequence[str], as_nnx_state: bool) -> str:
    entries, _ = jax.tree_util.tree_flatten_with_path(state, is_leaf=_is_empty)
    remaining_roles = iter(roles)
    root: dict[Any, Any] = {}
    for path, leaf in entries:
        is_empty = _is_empty(leaf)
        if is_empty and as_nnx_state and path[-1] != _BOXED:
            continue
        node = root
        *outer_keys, key = (_key(entry, as_nnx_state) for entry in path)
        for outer_key in outer_keys:
            node = node.setdefault(outer_key, {})
        node[key] = None if is_empty else next(remaining_roles)
    return msgspec.json.encode({"optax": _with_lists(root)}).decode()


def _is_empty(node: Any) -> bool:
    return node is None or (isinstance(node, tuple | list | Mapping) and len(node) == 0)


def _key(entry: Any, as_nnx_state: bool) -> str | int:
    """Only an index into a list stays a number."""
    if isinstance(entry, jax.tree_util.SequenceKey) and not as_nnx_state:
        return int(entry.idx)
    return str(plain_key(entry))


def _with_lists(node: Any) -> Any:
    if type(node) is not dict:
        return node
    if 0 in node:
        return [_with_lists(child) for child in node.values()]
    return {key: _with_lists(child) for key, child in node.items()}
