"""The structure of the leaves that a checkpoint holds under a name."""

from bisect import bisect_left
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from hyperpar.metadata import Metadata
from hyperpar.platform import codec
from hyperpar.state.paths import Path, key_text, stored_path


@dataclass
class StoredNode:
    """A stored leaf, which has a name, or a stored container, which has children."""

    leaf_name: str | None = None
    kind: str = "dict"
    children: dict[Any, "StoredNode"] = field(default_factory=dict)
    holds_values: bool = False
    """Whether it is a plain value, or has one beneath it."""
    is_ordered: bool = False
    """Whether the children are known to be in the saved order. Otherwise those that hold values come first."""


class StoredStructure:
    """Answers questions about a checkpoint's names without going through them all each time."""

    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata

    def names_under(self, name: str) -> list[str]:
        """The stored leaves within the container of that name, in their stored order."""
        names = self._sorted_names
        if name:
            # The character after "." is "/", so these two bound the names that start with the prefix.
            names = names[bisect_left(names, f"{name}.") : bisect_left(names, f"{name}/")]
        return sorted(filter(None, names), key=self._positions.__getitem__)

    def under(self, name: str, *, with_tensors: bool) -> StoredNode:
        """The stored container of that name. It has no children if nothing is stored there."""
        root = StoredNode()
        for leaf_name in self.names_under(name):
            is_value = leaf_name in self._metadata.values
            if not with_tensors and not is_value:
                continue
            node = root
            for kind, key in self._path_below(name, leaf_name):
                node.kind = kind
                node = node.children.setdefault(key, StoredNode())
                node.holds_values |= is_value
            node.leaf_name = leaf_name
        if self._metadata.containers:
            self._restore_order(root, name)
        return root

    def _path_below(self, container_name: str, leaf_name: str) -> Path:
        rest = leaf_name[len(container_name) + 1 :] if container_name else leaf_name
        path = stored_path(self._metadata, leaf_name)
        for start in reversed(range(len(path))):
            if ".".join(key_text(key) for _, key in path[start:]) == rest:
                return path[start:]
        return (("dict", rest),)

    def _restore_order(self, node: StoredNode, name: str) -> None:
        """Tensors and plain values are stored apart, so only the record of a container says how they alternated."""
        containers = self._metadata.containers.get(name)
        node.is_ordered = bool(containers)
        if containers and node.kind == "dict" and list(node.children) != containers[-1].keys:
            order = {key_text(codec.decode(key)): index for index, key in enumerate(containers[-1].keys)}
            keys = sorted(node.children, key=lambda key: order.get(key_text(key), len(order)))
            node.children = {key: node.children[key] for key in keys}
        for key, child in node.children.items():
            if child.children:
                self._restore_order(child, f"{name}.{key_text(key)}" if name else key_text(key))

    @cached_property
    def _positions(self) -> dict[str, int]:
        names = [*self._metadata.values, *self._metadata.tensors]
        return {name: position for position, name in enumerate(names)}

    @cached_property
    def _sorted_names(self) -> list[str]:
        return sorted(self._positions)
