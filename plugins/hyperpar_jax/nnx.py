"""Flax NNX objects, which are updated in place. Flax is never imported here: without it, none can exist."""

import sys
from collections.abc import Container, Hashable
from typing import Any

import jax
import numpy as np

from hyperpar.platform import Branch, TensorView
from hyperpar_jax.arrays import is_array, is_key, view_array
from hyperpar_jax.keys import expand_key
from hyperpar_jax.static import NodeBranch


def is_variable(value: Any) -> bool:
    return _is_instance(value, "Variable")


def is_parameter(value: Any) -> bool:
    return _is_instance(value, "Param")


def is_adapter(value: Any) -> bool:
    return _is_instance(value, "LoRAParam")


def is_optimizer(value: Any) -> bool:
    """Whether `value` is an `nnx.Optimizer` that holds neither its model nor further state of its own."""
    return _is_instance(value, "Optimizer") and _stateful_attributes(value).keys() == {"step", "opt_state"}


def is_module(value: Any) -> bool:
    """Whether `value` is an `nnx.Pytree`, which is the base of modules, `Rngs`, optimizers and metrics."""
    return _is_instance(value, "Pytree")


def expand(value: Any) -> Branch | None:
    """The contents of an NNX variable, module or state; None for anything else."""
    if is_variable(value):
        return _expand_variable(value)
    if is_module(value):
        branch = _updated_in_place(value, vars(value), _stateful_attributes(value))
        branch.static = _static_numbers(value, branch.children)
        return branch
    if _is_instance(value, "State"):
        return _updated_in_place(value, value.raw_mapping, dict(value.raw_mapping))
    return None


def expand_ref(ref: Any) -> Branch:
    """The content of a `jax.Ref`: a mutable array, which NNX variables may hold."""
    content = _expand_content(ref[...], cell=("ref", id(ref)))

    def rebuild(loaded: dict[Any, Any]) -> Any:
        ref[...] = content.rebuild(loaded)
        return ref

    return Branch(content.children, rebuild)


def _expand_variable(variable: Any) -> Branch:
    # The raw value is used, because a variable's hooks may change what is read or written.
    content = _expand_content(variable.get_raw_value(), cell=("variable", id(variable)))

    def rebuild(loaded: dict[Any, Any]) -> Any:
        variable.set_raw_value(content.rebuild(loaded))
        return variable

    return Branch(content.children, rebuild)


def _expand_content(value: Any, cell: Hashable) -> Branch:
    """What a mutable cell holds, tied wherever the cell appears. Its key, the empty string, adds nothing to names."""
    view = view_array(value, cell)
    if view is None and is_array(value) and is_key(value):
        return expand_key(value, cell)

    def rebuild(loaded: dict[Any, Any]) -> Any:
        # A partial load hands back the view of what it left out.
        was_left_out = isinstance(loaded[""], TensorView)
        return value if was_left_out else loaded[""]

    return Branch({"": value if view is None else view}, rebuild)


def _updated_in_place(owner: Any, contents: dict[Any, Any], children: dict[Any, Any]) -> NodeBranch:
    """A branch that puts its loaded children back into `contents`, the dict in which `owner` keeps them."""

    def rebuild(loaded: dict[Any, Any]) -> Any:
        contents.update({key: loaded[key] for key in children})
        return owner

    return NodeBranch(children, rebuild)


def _static_numbers(module: Any, children: Container[str]) -> dict[str, Any]:
    """A program may count in a plain attribute. Flags are left out, since `train` and `eval` switch them."""
    numbers = {name: value for name, value in vars(module).items() if type(value) in (int, float)}
    return {name: value for name, value in numbers.items() if name not in children and not name.startswith("_")}


def _stateful_attributes(module: Any) -> dict[str, Any]:
    """The attributes that hold state. Sizes, functions and absent biases are left out."""
    attributes = vars(module)
    data_names = _data_attribute_names(module)
    if data_names is None:
        return {name: value for name, value in attributes.items() if any(map(_holds_state, _leaves(value)))}
    return {name: value for name, value in attributes.items() if name in data_names and _leaves(value)}


def _data_attribute_names(module: Any) -> set[str] | None:
    """The attributes that Flax calls data. None if the module's class has opted out of being a pytree."""
    entries, _ = jax.tree_util.tree_flatten_with_path(module, is_leaf=lambda item: item is not module)
    paths = [path for path, _ in entries]
    is_leaf = paths == [()]
    if is_leaf:
        return None
    return {jax.tree_util.keystr(path, simple=True) for path in paths}


def _leaves(value: Any) -> list[Any]:
    """The leaves of a pytree, without looking inside variables and modules."""
    if _holds_state(value):
        return [value]
    return jax.tree_util.tree_leaves(value, is_leaf=_holds_state)


def _holds_state(value: Any) -> bool:
    return is_variable(value) or is_module(value) or is_array(value) or isinstance(value, np.ndarray | jax.Ref)


def _is_instance(value: Any, class_name: str) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(value, getattr(nnx, class_name, ()))
