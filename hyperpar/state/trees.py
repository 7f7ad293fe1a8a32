"""Trees of plain containers, as other tools' files hold them: from a tree to named leaves, and back."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from hyperpar.errors import InvalidValueError
from hyperpar.metadata import Metadata
from hyperpar.platform import codec
from hyperpar.state.containers import container_kind, is_one_value
from hyperpar.state.paths import Position, key_text, stored_path


def tree_leaves(tree: Any, position: Position) -> Iterator[tuple[Position, Any]]:
    """Each leaf of a tree, named as a save would name it. Whatever is no dict, list or tuple is a leaf."""
    if not isinstance(tree, dict | list | tuple) or is_one_value(tree):
        yield position, tree
        return
    for key, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield from tree_leaves(child, position.child(container_kind(tree), key))


def stored_tree(metadata: Metadata, names: Iterable[str], make_tensor: Callable[[str], Any]) -> Any:
    """Puts stored leaves back into the containers that they came from, with no state to go by.

    Args:
        metadata: The checkpoint.
        names: The leaves to include.
        make_tensor: Takes a tensor's name, and returns what stands for it in the tree.
    """
    root = _Unfinished()
    for name in names:
        path = [(kind, _portable_key(key)) for kind, key in stored_path(metadata, name)]
        *outer_levels, (kind, key) = path or [("dict", "")]
        parent = root
        for outer_kind, outer_key in outer_levels:
            parent.kind = outer_kind
            parent = parent.setdefault(outer_key, _Unfinished())
            if not isinstance(parent, _Unfinished):
                raise _both_leaf_and_container(name)
        if key in parent:
            raise _both_leaf_and_container(name)
        parent.kind = kind
        parent[key] = metadata.values[name] if name in metadata.values else make_tensor(name)
    return _finished(root)


def as_sequence(kind: str, children: dict[Any, Any]) -> list[Any] | tuple[Any, ...] | None:
    """The list or tuple of children that are keyed 0, 1, 2 and so on; None if they are not."""
    if children.keys() != set(range(len(children))):
        return None
    items = [children[index] for index in range(len(children))]
    return items if kind == "list" else tuple(items)


def _portable_key(key: Any) -> Any:
    """Other tools' files have no place for a key such as an enum's member, so its text stands for it."""
    if type(key) is tuple:
        return key if all(_portable_key(part) is part for part in key) else key_text(key)
    return key if type(key) in codec.SCALARS or isinstance(key, np.number | np.bool_) else key_text(key)


class _Unfinished(dict[Any, Any]):
    """A container that is still being filled. A class of its own tells it from a dict that is a stored value."""

    kind = "dict"


def _finished(node: Any) -> Any:
    if not isinstance(node, _Unfinished):
        return node
    children = {key: _finished(child) for key, child in node.items()}
    sequence = None if node.kind == "dict" else as_sequence(node.kind, children)
    return children if sequence is None else sequence


def _both_leaf_and_container(name: str) -> InvalidValueError:
    return InvalidValueError(f"{name} and another name would be both a leaf and a container; rename one")
