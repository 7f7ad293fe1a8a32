"""Puts stored leaves back into the containers that they came from, with no template to go by."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

from hyperpar.checkpoint.source import Source
from hyperpar.errors import DamagedError, InvalidValueError
from hyperpar.platform import codec

Steps = list[tuple[str, Any]]


class _Node(dict[Any, Any]):
    kind = "dict"


def steps_of(source: Source, name: str) -> Steps:
    origin = source.origins.get(name)
    if origin is None:
        steps: Steps = [("dict", key) for key in name.split(".")]
    else:
        steps = [(kind, codec.decode(key)) for kind, key in origin.path]
    if len(steps) > codec.MAX_DEPTH or not all(isinstance(key, Hashable) for _, key in steps):
        raise DamagedError(f"the checkpoint {source.location} has an invalid path for {name!r:.80}")
    return steps


def nest_of(source: Source, names: Iterable[str], tensor: Callable[[str], Any]) -> Any:
    """`tensor(name)` stands for each tensor."""
    root = _Node()
    for name in names:
        node = root
        *steps, (kind, key) = steps_of(source, name) or [("dict", "")]
        for node.kind, inner in steps:
            node = node.setdefault(inner, _Node())
            if not isinstance(node, _Node):
                break
        if not isinstance(node, _Node) or key in node:
            raise InvalidValueError(f"{name} and another name would be both a leaf and a container; rename one")
        node.kind, node[key] = kind, source.values[name] if name in source.values else tensor(name)
    return _finished(root)


def _finished(node: Any) -> Any:
    if not isinstance(node, _Node):
        return node
    children = {key: _finished(child) for key, child in node.items()}
    if node.kind == "dict" or children.keys() != set(range(len(children))):
        return children
    return (list if node.kind == "list" else tuple)(children[index] for index in range(len(children)))
