"""Looks through the nests of dicts, lists and tuples in which optimizers and schedulers keep things."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch


def children(value: Any) -> list[tuple[Any, Any]]:
    """The keys and items of a container. Anything else has none."""
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, list | tuple | deque):
        return list(enumerate(value))
    return []


def child_path(path: str, key: Any) -> str:
    return f"{path}.{key}" if path else str(key)


def find(value: Any, is_wanted: Callable[[Any], bool], path: str = "") -> Iterator[tuple[str, Any]]:
    """Each wanted item with its path, which is its keys joined with dots. It does not look inside those."""
    if is_wanted(value):
        yield path, value
        return
    for key, child in children(value):
        yield from find(child, is_wanted, child_path(path, key))


def tensors_in(value: Any) -> dict[str, torch.Tensor]:
    return dict(find(value, torch.is_tensor))


def replaced(value: Any, replace: Callable[[str, Any], Any], path: str = "") -> Any:
    """A nest in which each item is what `replace` makes of its path and itself. The given nest is left as it is.

    It looks inside only those dicts, lists and tuples that `replace` returns unchanged.
    """
    replacement = replace(path, value)
    if replacement is not value or not (isinstance(value, dict) or type(value) in (list, tuple)):
        return replacement
    items = {key: replaced(child, replace, child_path(path, key)) for key, child in children(value)}
    if all(item is value[key] for key, item in items.items()):
        return value
    if not isinstance(value, dict):
        return type(value)(items.values())
    rebuilt = value.copy()
    for key, item in items.items():
        rebuilt[key] = item
    return rebuilt
