"""A pytree that is to be written, as a table from each leaf's path to its contents."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from hyperpar.formats.pytree_outlines import PathKey, TreePath
from hyperpar.metadata import StoredTensor

BOX_KEY = PathKey("value")
"""The key under which an NNX variable, or a Linen box such as `Partitioned`, holds its array."""
KEY_DATA = ".key_data"
KEY_IMPL = ".key_impl"
EMPTY_TYPES = {type(None): "None", dict: "Dict", list: "List", tuple: "Tuple"}

_BOXES = re.compile(r"(\.value)+$")


@dataclass(frozen=True)
class Tensor:
    """One of the source's tensors."""

    name: str
    key_impl: str | None = None
    """The name of the generator, if it is the data of a random key."""


@dataclass(frozen=True)
class Value:
    """A plain value or a small array. A list or a dict becomes several of Orbax's leaves when it is written."""

    value: Any
    name: str | None = None
    """What the source calls it, unless the export has made it."""
    key_impl: str | None = None


@dataclass(frozen=True)
class Zeros:
    tensor: StoredTensor


Leaf = Tensor | Value | Zeros
Tree = dict[TreePath, Leaf]


def unboxed(path: TreePath) -> TreePath:
    while len(path) > 1 and path[-1] == BOX_KEY:
        path = path[:-1]
    return path


def unboxed_name(name: str) -> str:
    return _BOXES.sub("", name)


def subtree(tree: Tree, root: TreePath) -> Tree:
    """The leaves under a path, by their paths from there."""
    return {path[len(root) :]: leaf for path, leaf in tree.items() if path[: len(root)] == root}


def is_empty(leaf: Leaf) -> bool:
    return isinstance(leaf, Value) and type(leaf.value) in EMPTY_TYPES and not leaf.value


def pieces(value: Any, path: TreePath = ()) -> Iterator[tuple[TreePath, Any]]:
    """The leaves that Orbax would make of a plain value."""
    if isinstance(value, dict) and value:
        for key, child in value.items():
            yield from pieces(child, (*path, PathKey(str(key))))
    elif type(value) in (list, tuple) and value:
        for index, child in enumerate(value):
            yield from pieces(child, (*path, PathKey(str(index), is_index=True)))
    else:
        yield path, {} if isinstance(value, dict) else value


def value_type(piece: Any) -> str | None:
    """Orbax's name for the type of a leaf; None if it cannot hold one."""
    if isinstance(piece, str):
        return "string"
    if isinstance(piece, np.ndarray | np.generic):
        return None if piece.dtype.kind in "OSUMm" or piece.dtype.fields else "np.ndarray"
    if isinstance(piece, bool | int | float | complex):
        is_too_large = np.array(piece).dtype == object
        return None if is_too_large else "scalar"
    return EMPTY_TYPES.get(type(piece))


def is_json(value: Any) -> bool:
    """Whether JSON holds it. A tuple comes back as a list there, and a number that is a key as its text."""
    if isinstance(value, dict):
        has_plain_keys = all(type(key) in (str, int) for key in value) and len(set(map(str, value))) == len(value)
        return has_plain_keys and all(map(is_json, value.values()))
    if type(value) in (list, tuple):
        return all(map(is_json, value))
    return value is None or isinstance(value, str | bool | int | float)


def with_whole_lists(tree: Tree) -> Tree:
    """Turns each list that lacks an item into a dict, since Orbax's lists cannot have gaps."""
    nodes = {path[: depth + 1] for path in tree for depth in range(len(path))}
    lengths = Counter(node[:-1] for node in nodes)
    lists = {node[:-1] for node in nodes if node[-1].is_index}
    broken = {
        parent
        for parent in lists
        if any((*parent, PathKey(str(index), is_index=True)) not in nodes for index in range(lengths[parent]))
    }

    def mended(path: TreePath) -> TreePath:
        return tuple(PathKey(key.text) if path[:depth] in broken else key for depth, key in enumerate(path))

    return {mended(path): leaf for path, leaf in tree.items()} if broken else tree
