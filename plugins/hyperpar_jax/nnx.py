"""Flax NNX objects, which are updated in place. Flax is never imported here: without it, none can exist."""

import sys
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from hyperpar.platform import Branch, TensorView
from hyperpar_jax.arrays import is_array, is_key, view_array
from hyperpar_jax.keys import expand_key


def is_variable(value: Any) -> bool:
    return _is(value, "Variable")


def is_parameter(value: Any) -> bool:
    return _is(value, "Param")


def is_optimizer(value: Any) -> bool:
    """Not one that also holds its model, or more state of its own."""
    return _is(value, "Optimizer") and _stateful_attributes(value).keys() == {"step", "opt_state"}


def is_module(value: Any) -> bool:
    """`Pytree` is the base of modules, `Rngs`, optimizers and metrics."""
    return _is(value, "Pytree")


def expand(value: Any) -> Branch | None:
    if is_variable(value):
        return _expand_variable(value)
    if is_module(value):
        return _in_place(value, vars(value), _stateful_attributes(value))
    if _is(value, "State"):
        return _in_place(value, value.raw_mapping, dict(value.raw_mapping))
    return None


def expand_ref(ref: Any) -> Branch:
    """A `jax.Ref` is a mutable array, which NNX variables may hold."""
    content = _content(ref[...], ("ref", id(ref)))

    def rebuild(loaded: dict[Any, Any]) -> Any:
        ref[...] = content.rebuild(loaded)
        return ref

    return Branch(content.children, rebuild)


def _expand_variable(variable: Any) -> Branch:
    content = _content(variable.get_raw_value(), ("variable", id(variable)))  # raw: hooks would change the bits

    def rebuild(loaded: dict[Any, Any]) -> Any:
        variable.set_raw_value(content.rebuild(loaded))
        return variable

    return Branch(content.children, rebuild)


def _content(value: Any, cell: Hashable) -> Branch:
    """What a mutable cell holds, tied wherever the cell appears. The key "" adds nothing to names."""
    view = view_array(value, cell)
    if view is None and is_array(value) and is_key(value):
        return expand_key(value, cell)
    # A partial load hands back the view of what it left out.
    return Branch({"": view or value}, lambda loaded: value if isinstance(loaded[""], TensorView) else loaded[""])


def _in_place(owner: Any, store: dict[Any, Any], children: dict[Any, Any]) -> Branch:
    def rebuild(loaded: dict[Any, Any]) -> Any:
        store.update({key: loaded[key] for key in children})
        return owner

    return Branch(children, rebuild)


def _stateful_attributes(module: Any) -> dict[str, Any]:
    """Attributes that Flax calls data, or that hold arrays. Sizes, functions and absent biases are left out."""
    entries, _ = jax.tree_util.tree_flatten_with_path(module, is_leaf=lambda item: item is not module)
    is_pytree = not entries or bool(entries[0][0])
    data = {jax.tree_util.keystr(path, simple=True) for path, _ in entries}
    stateful = {}
    for name, value in vars(module).items():
        if not is_pytree or name in data:
            leaves = [value] if _holds_state(value) else jax.tree_util.tree_leaves(value, is_leaf=_holds_state)
            if leaves and (is_pytree or any(map(_holds_state, leaves))):
                stateful[name] = value
    return stateful


def _holds_state(value: Any) -> bool:
    return is_variable(value) or is_module(value) or is_array(value) or isinstance(value, np.ndarray | jax.Ref)


def _is(value: Any, class_name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get("flax.nnx"), class_name, ()))
