"""The containers that Python itself provides: telling them apart, and changing or rebuilding them."""

import copy
import dataclasses
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Mapping, MutableMapping
from itertools import chain, repeat
from typing import Any

import numpy as np

from hyperpar.metadata import ContainerKind
from hyperpar.platform import Branch
from hyperpar.platform.codec import CONTAINERS, MAX_DEPTH, SCALARS


def is_plain(value: Any, depth: int = 0) -> bool:
    """Whether the value holds no tensor and no object."""
    value_type = type(value)
    if value_type in SCALARS or isinstance(value, np.generic):
        return True
    if value_type not in CONTAINERS or depth > MAX_DEPTH:
        return False
    items = value.values() if isinstance(value, dict) else value
    return all(is_plain(item, depth + 1) for item in items)


def is_one_value(value: Any) -> bool:
    """Plain values are stored whole, except that a dict keyed by strings gives each entry a name of its own."""
    if not is_plain(value):
        return False
    may_have_named_entries = isinstance(value, dict) and bool(value) and not isinstance(value, Counter)
    return not (may_have_named_entries and all(type(key) is str for key in value))


def is_vacant(value: Any) -> bool:
    """None and empty containers are places where other ranks, or a checkpoint, may have something."""
    return value is None or (type(value) in (dict, OrderedDict, defaultdict, list, tuple) and not value)


def is_stateful(value: Any) -> bool:
    return callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))


def container_kind(container: Any) -> ContainerKind:
    """Whatever has keys or fields counts as a dict, a named tuple included."""
    if isinstance(container, list):
        return "list"
    return "tuple" if type(container) is tuple else "dict"


def expand_container(value: Any) -> Branch | None:
    """The contents of a mapping, a sequence or a dataclass. The branch's `rebuild` leaves `value` as it is."""
    if isinstance(value, Mapping):
        return Branch(value, lambda children: _rebuild_mapping(value, children))
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return Branch(dict(zip(value._fields, value, strict=True)), lambda children: type(value)(**children))
    if isinstance(value, list | tuple):
        return Branch(dict(enumerate(value)), lambda children: type(value)(children.values()))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return Branch(_fields(value), lambda children: _set_fields(copy.copy(value), children))
    return None


def update_in_place(container: Any, children: dict[Any, Any]) -> bool:
    """Puts the children into the container. Returns False if the container cannot be changed."""
    if isinstance(container, MutableMapping | list):
        for key, child in children.items():
            container[key] = child
        return True
    if _is_mutable_dataclass(container):
        _set_fields(container, children)
        return True
    return False


def refill(own: Any, loaded: Any, changed: set[int]) -> Any:
    """Gives `own` the contents of `loaded` where it can take them, since the program may hold on to it.

    Args:
        own: What the state had.
        loaded: What the load made.
        changed: The ids of the containers that have been refilled. One that appears twice is refilled only once.

    Returns:
        `own` if it took the contents, and otherwise `loaded`.
    """
    is_mutable = isinstance(own, dict | list | set) or _is_mutable_dataclass(own)
    if own is loaded or type(own) is not type(loaded) or not is_mutable or id(own) in changed:
        return loaded
    changed.add(id(own))
    if isinstance(own, dict):
        items = {key: refill(own.get(key), item, changed) for key, item in loaded.items()}
        own.clear()
        update_in_place(own, items)
    elif isinstance(own, list):
        padded = chain(own, repeat(None))
        own[:] = [refill(old, item, changed) for old, item in zip(padded, loaded, strict=False)]
    elif isinstance(own, set):
        own.clear()
        own.update(loaded)
    else:
        _set_fields(own, {name: refill(old, getattr(loaded, name), changed) for name, old in _fields(own).items()})
    return own


def _is_mutable_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not value.__dataclass_params__.frozen  # type: ignore[union-attr]


def _rebuild_mapping(mapping: Mapping[Any, Any], children: dict[Any, Any]) -> Any:
    if not isinstance(mapping, dict):
        return type(mapping)(children)  # type: ignore[call-arg]
    rebuilt = copy.copy(mapping)  # keeps the subclass and its attributes
    update_in_place(rebuilt, children)
    return rebuilt


def _fields(instance: Any) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}


def _set_fields(instance: Any, children: dict[Any, Any]) -> Any:
    for name, child in children.items():
        object.__setattr__(instance, name, child)
    return instance
