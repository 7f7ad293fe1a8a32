"""Chooses the class of a container that a load makes, or gives other children."""

import copy
import dataclasses
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection
from functools import partial
from types import SimpleNamespace
from typing import Any

from hyperpar.platform.reviving import Reviver, instance_of
from hyperpar.platform.stand_ins import class_name
from hyperpar.state.containers import NAMESPACES, expand_container, has_fixed_fields, new_deque, set_fields
from hyperpar.state.stored_structure import StoredNode

Build = Callable[[dict[Any, Any]], Any]
"""Makes a container of the loaded children."""

PLAIN_CLASSES: dict[str, type] = {"dict": dict, "list": list, "tuple": tuple}
_STANDARD_CLASSES = {class_name(cls): cls for cls in (OrderedDict, deque, Namespace, SimpleNamespace)}
DICT_CLASS_NAMES = frozenset(map(class_name, (OrderedDict, defaultdict, Counter)))


def builder_like(own: Any, stored: StoredNode, keys: Collection[Any]) -> Build:
    """For a container of the same class as the program's own, which is left as it is."""
    if isinstance(own, deque):
        maxlen = stored.maxlen if stored.class_name is not None else own.maxlen
        return lambda children: new_deque(own, children.values(), maxlen)
    if isinstance(own, dict) and list(keys) != list(own):
        return partial(_dict_like, own)
    branch = expand_container(own)
    assert branch is not None
    return branch.rebuild


def builder_of_stored_class(stored: StoredNode, keys: Collection[Any], reviver: Reviver) -> Build | None:
    """For a container of the class that was saved; None if nothing in the target says what that class is."""
    if stored.class_name is None:
        return plain_builder(stored.kind)
    if stored.is_object:
        return None
    cls = _STANDARD_CLASSES.get(stored.class_name) or reviver.find_class(stored.class_name)
    if cls is None:
        return None
    if cls is OrderedDict:
        return OrderedDict
    if cls is deque:
        return lambda children: deque(children.values(), stored.maxlen)
    if issubclass(cls, NAMESPACES):
        return lambda children: set_fields(cls.__new__(cls), children)
    if has_fixed_fields(cls):
        return _builder_of_fields(cls, keys)
    is_numbered = list(keys) == list(range(len(keys)))
    base = next((base for base in (list, tuple) if issubclass(cls, base)), None)
    if base is None or not is_numbered:
        return None
    return lambda children: instance_of(cls, base(children.values()))


def can_make_classes(stored: StoredNode, reviver: Reviver) -> bool:
    """Whether all that is stored there is known to be containers, and no model, optimizer or other object."""
    if stored.leaf_name is not None:
        return True
    is_known = stored.class_name in DICT_CLASS_NAMES or builder_of_stored_class(stored, stored.children, reviver)
    if not stored.is_ordered or not is_known:
        return False
    return all(can_make_classes(child, reviver) for child in stored.children.values())


def plain_builder(kind: str) -> Build:
    cls = PLAIN_CLASSES[kind]
    return dict if cls is dict else lambda children: cls(children.values())


def _dict_like(own: dict[Any, Any], children: dict[Any, Any]) -> Any:
    rebuilt = copy.copy(own)  # keeps the subclass and its attributes
    rebuilt.clear()
    for key, child in children.items():
        rebuilt[key] = child
    return rebuilt


def _builder_of_fields(cls: Any, keys: Collection[Any]) -> Build | None:
    is_dataclass = dataclasses.is_dataclass(cls)
    names = [field.name for field in dataclasses.fields(cls)] if is_dataclass else cls._fields
    if set(names) != set(keys):
        return None
    if is_dataclass:  # its `__post_init__` has had its say in the saved values
        return lambda children: set_fields(object.__new__(cls), children)
    return lambda children: instance_of(cls, tuple(children[name] for name in names))
