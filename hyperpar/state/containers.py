"""The containers that Python itself provides: telling them apart, and changing or rebuilding them."""

import copy
import dataclasses
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from hyperpar.hooks.plugins import cache_until_reset
from hyperpar.metadata import ContainerKind
from hyperpar.platform import Branch
from hyperpar.platform.codec import CONTAINERS, MAX_DEPTH, SCALARS
from hyperpar.platform.stand_ins import StoredInstance, stand_in_for
from hyperpar.platform.standard_values import standard_type_of
from hyperpar.state.kinds import is_taught

NAMESPACES = (Namespace, SimpleNamespace)

_MAX_REMEMBERED_CLASSES = 1024


def is_plain(value: Any, depth: int = 0) -> bool:
    """Whether the value holds no tensor and no object."""
    value_type = type(value)
    if value_type in SCALARS or isinstance(value, np.generic):
        return True
    if depth > MAX_DEPTH:
        return False
    if value_type is set or value_type is frozenset:
        return all(is_plain_key(item, depth + 1) for item in value)
    if value_type not in CONTAINERS:
        return _is_typed_value(value, depth)
    items = value.values() if isinstance(value, dict) else value
    return all(is_plain(item, depth + 1) for item in items)


def is_plain_key(key: Any, depth: int = 0) -> bool:
    """As `is_plain`. A named tuple is stored by its fields elsewhere, but is one value as a key or in a set."""
    if isinstance(key, tuple) and depth <= MAX_DEPTH:
        is_whole = type(key) is tuple or stand_in_for(key) is not None
        return is_whole and all(is_plain_key(item, depth + 1) for item in key)
    return is_plain(key, depth)


def _is_typed_value(value: Any, depth: int) -> bool:
    """Whether it is a value that the codec stores with the name of its type, such as a path or a member of an enum."""
    other_classes = _classes_of_no_values()
    if type(value) in other_classes:
        return False
    if type(value) is deque:
        return is_plain(list(value), depth) and not is_taught(value)
    if standard_type_of(value) is not None:
        return not is_taught(value)

    stand_in = stand_in_for(value)
    if isinstance(stand_in, StoredInstance) and stand_in is not value:
        return not isinstance(value, tuple) and is_plain(stand_in.plain, depth + 1) and not is_taught(value)
    if stand_in is not None:
        return not is_taught(value)
    depends_on_instance = isinstance(value, (type, set, frozenset, *SCALARS))
    if not depends_on_instance and len(other_classes) < _MAX_REMEMBERED_CLASSES:
        other_classes.add(type(value))
    return False


@cache_until_reset
def _classes_of_no_values() -> set[type]:
    """Every container of tensors is asked whether it is plain, and asking the platforms each time would be slow."""
    return set()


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


def is_model(value: Any) -> bool:
    """Whatever can be called is taken for a model, in which None stands for a parameter that it was built without."""
    return callable(value)


def has_fixed_fields(cls: type) -> bool:
    """Whether it is a dataclass or a named tuple. A dataclass that is also a mapping counts as the mapping."""
    if issubclass(cls, tuple):
        return hasattr(cls, "_fields")
    return dataclasses.is_dataclass(cls) and not issubclass(cls, Mapping | list)


def container_kind(container: Any) -> ContainerKind:
    """Whatever has keys or fields counts as a dict, a named tuple included."""
    if type(container) is dict:  # by far the commonest
        return "dict"
    if isinstance(container, list | deque):
        return "list"
    return "tuple" if isinstance(container, tuple) and not hasattr(container, "_fields") else "dict"


def expand_container(value: Any) -> Branch | None:
    """The contents of a mapping, a sequence, a dataclass or a namespace. Its `rebuild` leaves `value` as it is."""
    if isinstance(value, Mapping):
        return Branch(value, lambda children: _rebuild_mapping(value, children))
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return Branch(dict(zip(value._fields, value, strict=True)), lambda children: type(value)(**children))
    if isinstance(value, list | tuple):
        return Branch(dict(enumerate(value)), lambda children: type(value)(children.values()))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return Branch(_fields(value), lambda children: set_fields(copy.copy(value), children))
    if isinstance(value, deque):
        return Branch(dict(enumerate(value)), lambda children: new_deque(value, children.values(), value.maxlen))
    if isinstance(value, NAMESPACES):
        return Branch(vars(value), lambda children: _set_attributes(copy.copy(value), children))
    return None


def new_deque(like: deque[Any], items: Iterable[Any], maxlen: int | None) -> deque[Any]:
    """A deque with the class and the attributes of another. A subclass's constructor may take other arguments."""
    rebuilt = deque.__new__(type(like))
    deque.__init__(rebuilt, items, maxlen)
    return set_fields(rebuilt, getattr(like, "__dict__", {}))  # type: ignore[no-any-return]


def update_in_place(container: Any, children: dict[Any, Any]) -> bool:
    """Puts the children into the container. Returns False if the container cannot be changed."""
    if isinstance(container, MutableMapping | list):
        for key, child in children.items():
            container[key] = child
        return True
    if _is_mutable_dataclass(container):
        set_fields(container, children)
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
    if own is loaded or type(own) is not type(loaded) or id(own) in changed:
        return loaded
    if not isinstance(own, (dict, list, set, deque, *NAMESPACES)) and not _is_mutable_dataclass(own):
        return loaded
    changed.add(id(own))
    if isinstance(own, dict):
        items = {key: refill(own.get(key), item, changed) for key, item in loaded.items()}
        own.clear()
        update_in_place(own, items)
    elif isinstance(own, list):
        own[:] = _refilled_items(own, loaded, changed)
    elif isinstance(own, deque):
        deque.__init__(own, _refilled_items(own, loaded, changed), loaded.maxlen)  # the only way to change `maxlen`
    elif isinstance(own, NAMESPACES) and not _is_mutable_dataclass(own):
        _set_attributes(own, {name: refill(vars(own).get(name), item, changed) for name, item in vars(loaded).items()})
    elif isinstance(own, set):
        own.clear()
        own.update(loaded)
    else:
        set_fields(own, {name: refill(old, getattr(loaded, name), changed) for name, old in _fields(own).items()})
    return own


def _refilled_items(own: Iterable[Any], loaded: Iterable[Any], changed: set[int]) -> list[Any]:
    items = list(loaded)
    for index, (old, item) in enumerate(zip(own, items, strict=False)):
        if old is not item:
            items[index] = refill(old, item, changed)
    return items


def _set_attributes(namespace: Any, attributes: dict[Any, Any]) -> Any:
    vars(namespace).clear()
    vars(namespace).update(attributes)
    return namespace


def _is_mutable_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not value.__dataclass_params__.frozen  # type: ignore[union-attr]


def _rebuild_mapping(mapping: Mapping[Any, Any], children: dict[Any, Any]) -> Any:
    if not isinstance(mapping, dict):
        return type(mapping)(children)  # type: ignore[call-arg]
    rebuilt = copy.copy(mapping)  # keeps the subclass and its attributes
    update_in_place(rebuilt, children)
    return rebuilt


def _fields(instance: Any) -> dict[str, Any]:
    """A field with `init=False` and no default is absent until the program sets it."""
    names = [field.name for field in dataclasses.fields(instance)]
    return {name: getattr(instance, name) for name in names if hasattr(instance, name)}


def set_fields(instance: Any, children: dict[Any, Any]) -> Any:
    for name, child in children.items():
        object.__setattr__(instance, name, child)
    return instance
