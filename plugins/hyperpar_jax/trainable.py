"""The variables of an NNX module that train, for `hyperpar.Trainable`.

NNX has no flag for that. An optimizer picks variables by their type, and `LoRAParam` is the one type that says "only
these". So they are what trains if there are any, and otherwise every `Param` is.
"""

from collections.abc import Iterator
from typing import Any

from hyperpar.errors import InvalidValueError
from hyperpar.platform import Branch, Kept
from hyperpar_jax import nnx, pytrees

_CHANGES_IN_TRAINING = (
    "hyperpar.Trainable stores only parameters, so this is not restored. If training changes it, as it does batch-norm "
    "statistics and dropout's keys, put the whole model in the state and leave the frozen weights out with ignore="
)


def expand(model: Any) -> Branch | None:
    """A module's variables by name, with a `Kept` around those that do not train. None if it is no NNX module.

    Raises:
        InvalidValueError: If the module has no `Param`.
    """
    if not nnx.is_module(model):
        return None
    children = dict(_contents(model, (), ()))
    trains = nnx.is_adapter if any(map(nnx.is_adapter, children.values())) else nnx.is_parameter
    if not any(map(trains, children.values())):
        raise InvalidValueError(
            f"this {type(model).__name__} has no nnx.Param, so Trainable would store nothing; put the model itself in "
            "the state"
        )
    for name, child in children.items():
        if not trains(child):
            is_other_state = nnx.is_variable(child) and not nnx.is_parameter(child)
            children[name] = Kept(child, _CHANGES_IN_TRAINING if is_other_state else None)
    # Variables are loaded in place, so there is nothing to put back.
    return Branch(children, lambda loaded: model)


def _contents(value: Any, path: tuple[str, ...], ancestor_ids: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    if id(value) in ancestor_ids:
        return
    children = None if nnx.is_variable(value) else pytrees.children_of(value)
    if children is None:
        yield ".".join(path), value
        return
    for key, child in children.items():
        child_path = path if key == "" else (*path, str(key))
        yield from _contents(child, child_path, (*ancestor_ids, id(value)))
