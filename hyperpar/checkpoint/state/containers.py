"""The containers that Python itself provides."""

import copy
import dataclasses
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Mapping, MutableMapping
from enum import Enum
from itertools import chain, repeat
from typing import Any

import numpy as np

from hyperpar.errors import InvalidValueError
from hyperpar.platform import Branch
from hyperpar.platform.codec import CONTAINERS, MAX_DEPTH, SCALARS, is_unicode


def is_plain(value: Any, depth: int = 0) -> bool:
    """Whether the value holds no tensor and no object."""
    kind = type(value)
    if kind in SCALARS or isinstance(value, np.generic):
        return True
    if kind not in CONTAINERS or depth > MAX_DEPTH:
        return False
    return all(is_plain(item, depth + 1) for item in (value.values() if isinstance(value, dict) else value))


def is_one_value(value: Any) -> bool:
    """Plain values are stored whole, except that a dict keyed by strings gives each entry a name of its own."""
    if isinstance(value, dict) and value and not isinstance(value, Counter) and all(type(key) is str for key in value):
        return False
    return is_plain(value)


def is_vacant(value: Any) -> bool:
    """None and empty containers are places where other ranks, or a checkpoint, may have something."""
    return value is None or (type(value) in (dict, OrderedDict, defaultdict, list, tuple) and not value)


def is_stateful(value: Any) -> bool:
    return callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))


def expand_builtin(value: Any) -> Branch | None:
    """The branch's `rebuild` makes a new container, and leaves `value` as it is."""
    if isinstance(value, Mapping):
        return Branch(value, lambda children: _rebuild_mapping(value, children))
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return Branch(dict(zip(value._fields, value, strict=True)), lambda children: type(value)(**children))
    if isinstance(value, list | tuple):
        return Branch(dict(enumerate(value)), lambda children: type(value)(children.values()))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return Branch(fields, lambda children: _set_fields(copy.copy(value), children))
    return None


def update_in_place(container: Any, children: dict[Any, Any]) -> bool:
    """False if the container cannot be changed."""
    if isinstance(container, MutableMapping | list):
        for key, child in children.items():
            container[key] = child
        return True
    if _is_mutable_dataclass(container):
        _set_fields(container, children)
        return True
    return False


def refill(own: Any, loaded: Any, changed: set[int]) -> Any:
    """`own` with the contents of `loaded` if it can take them, since the program may hold on to it; else `loaded`."""
    if own is loaded or type(own) is not type(loaded) or id(own) in changed:
        return loaded
    if isinstance(own, dict | list | set):
        changed.add(id(own))
    if isinstance(own, dict):
        items = {key: refill(own.get(key), item, changed) for key, item in loaded.items()}
        own.clear()
        update_in_place(own, items)
    elif isinstance(own, list):
        own[:] = [refill(old, item, changed) for old, item in zip(chain(own, repeat(None)), loaded, strict=False)]
    elif isinstance(own, set):
        own.clear()
        own.update(loaded)
    elif _is_mutable_dataclass(own):
        changed.add(id(own))
        names = [field.name for field in dataclasses.fields(own)]
        _set_fields(own, {name: refill(getattr(own, name), getattr(loaded, name), changed) for name in names})
    else:
        return loaded
    return own


def _is_mutable_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not value.__dataclass_params__.frozen  # type: ignore[union-attr]


def key_text(key: Any) -> str:
    """How a key appears in a leaf's name."""
    if isinstance(key, Enum):
        return str(key.value if isinstance(key, str | int) else key.name)
    if (isinstance(key, str) or is_plain(key)) and is_unicode(text := str(key)):
        return text
    raise InvalidValueError(f"a key must be a string or a number, found {key!a:.80}")


def _rebuild_mapping(mapping: Mapping[Any, Any], children: dict[Any, Any]) -> Any:
    if not isinstance(mapping, dict):
        return type(mapping)(children)  # type: ignore[call-arg]
    rebuilt = copy.copy(mapping)  # keeps the subclass and its attributes
    update_in_place(rebuilt, children)
    return rebuilt


def _set_fields(instance: Any, children: dict[Any, Any]) -> Any:
    for name, child in children.items():
        object.__setattr__(instance, name, child)
    return instance
