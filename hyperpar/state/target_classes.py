"""Lists the classes that the target of a load uses. They are all that a stored name of a class can stand for."""

import dataclasses
import sys
import typing
from collections import deque
from collections.abc import Iterator
from typing import Any

from hyperpar.platform import codec
from hyperpar.state.containers import has_fixed_fields
from hyperpar.state.nodes import Node, OpenNode, ParentNode, PlainOptimizerNode, ValueNode


def classes_in(root: Node) -> list[type]:
    """The classes of a state's containers, keys and values, and those that their fields are annotated with."""
    found = dict.fromkeys(_used_classes(root))
    waiting = list(found)
    while waiting:
        for cls in _annotated_classes(waiting.pop()):
            if cls not in found:
                found[cls] = None
                waiting.append(cls)
    return list(found)


def _used_classes(node: Node) -> Iterator[type]:
    if isinstance(node, ValueNode):
        yield from _classes_in_value(node.original)
    elif isinstance(node, OpenNode | PlainOptimizerNode):
        yield from _used_classes(node.inner)
    elif isinstance(node, ParentNode):
        yield type(node.original)
        for key, child in node.children.items():
            yield from _classes_in_value(key)
            yield from _used_classes(child)


def _classes_in_value(value: Any) -> Iterator[type]:
    if type(value) in codec.SCALARS:
        return
    yield type(value)
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple | set | frozenset | deque):
        for item in value:
            yield from _classes_in_value(item)


def _annotated_classes(cls: type) -> Iterator[type]:
    if not has_fixed_fields(cls):
        return
    for hint in _hints(cls):
        yield from _classes_in_hint(hint)


def _hints(cls: Any) -> Iterator[Any]:
    try:
        yield from typing.get_type_hints(cls).values()
    except Exception:  # one annotation may name what is imported only for a type checker, and the rest still count
        module = getattr(sys.modules.get(cls.__module__), "__dict__", {})
        for field in dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ():
            yield from map(module.get, _words(field.type)) if isinstance(field.type, str) else [field.type]


def _words(text: str) -> list[str]:
    return "".join(letter if letter.isalnum() or letter == "_" else " " for letter in text).split()


def _classes_in_hint(hint: Any) -> Iterator[type]:
    arguments = typing.get_args(hint)
    if isinstance(hint, type) and not arguments:
        yield hint
    for argument in arguments:
        yield from _classes_in_hint(argument)
