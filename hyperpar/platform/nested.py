"""The parameters of a model that is only nested dicts, lists and tuples, which are named alike on every platform."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from hyperpar.errors import InvalidValueError
from hyperpar.platform.codec import MAX_DEPTH
from hyperpar.platform.sharded import Sharded


def is_nested(value: Any) -> bool:
    """Says whether a value is a dict, a list or a tuple."""
    return isinstance(value, Mapping | list | tuple)


def nested_items(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Lists all that is no dict, list or tuple within `value`, under the names that a save would give."""
    if not is_nested(value):
        yield ".".join(path), value
        return
    if len(path) >= MAX_DEPTH:
        raise InvalidValueError(f"the model nests more than {MAX_DEPTH} levels deep, or contains itself")
    keys = value.keys() if isinstance(value, Mapping) else getattr(value, "_fields", range(len(value)))
    items = value.values() if isinstance(value, Mapping) else value
    for key, item in zip(keys, items, strict=True):
        yield from nested_items(item, (*path, str(key)))


def nested_parameters(
    container: Any,
    tensor_type: type = np.ndarray,
    model_type: type | None = None,
    parameters_of: Callable[[Any], Iterable[tuple[str, Any]]] | None = None,
) -> Iterator[tuple[str, Any]]:
    """Lists the tensors in nested dicts, lists and tuples. One that is in several places appears once.

    Args:
        container: A dict, a list or a tuple.
        tensor_type: The class of the framework's tensors. NumPy arrays and `Sharded` count too.
        model_type: The class of the framework's models, if it has one.
        parameters_of: Lists the named parameters of such a model.

    Returns:
        Pairs of a name and a tensor.

    Raises:
        InvalidValueError: The container holds itself.

    Examples:
        >>> [name for name, _ in nested_parameters({"layers": [{"weight": np.zeros(2)}], "depth": 1})]
        ['layers.0.weight']
    """
    seen: dict[int, Any] = {}  # holding the tensors keeps their ids from being used again
    for name, item in nested_items(container):
        if isinstance(item, (tensor_type, np.ndarray, Sharded)):
            found = [(name, item)]
        elif model_type and parameters_of and isinstance(item, model_type):
            found = [(f"{name}.{inner_name}", tensor) for inner_name, tensor in parameters_of(item)]
        else:
            continue
        for full_name, tensor in found:
            if id(tensor) not in seen:
                seen[id(tensor)] = tensor
                yield full_name, tensor
