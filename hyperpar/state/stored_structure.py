"""The structure of the leaves that a checkpoint holds under a name."""

from bisect import bisect_left
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

from hyperpar.errors import DamagedError
from hyperpar.metadata import ContainerKind, Metadata, enclosing_names
from hyperpar.platform import codec
from hyperpar.state.paths import Path, is_hashable, key_text, stored_path


@dataclass
class StoredNode:
    """A stored leaf, which has a name, or a stored container, which has children."""

    leaf_name: str | None = None
    kind: ContainerKind = "dict"
    children: dict[Any, "StoredNode"] = field(default_factory=dict)
    holds_values: bool = False
    """Whether it is a plain value, or has one beneath it."""
    holds_tensors: bool = False
    class_name: str | None = None
    """The container's class, if the checkpoint records that, and it is no plain dict, list or tuple."""
    is_object: bool = False
    """Whether that class is of an object which had the container as its contents."""
    maxlen: int | None = None
    is_ordered: bool = False
    """Whether the children are known to be in the saved order. Otherwise those that hold values come first."""


class StoredStructure:
    """Answers questions about a checkpoint's names without going through them all each time."""

    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        self._keys_by_container: dict[str, dict[str, Any]] = {}

    def names_under(self, name: str) -> list[str]:
        """The stored leaves within the container of that name, in their stored order."""
        names = self._sorted_names
        if name:
            # The character after "." is "/", so these two bound the names that start with the prefix.
            names = names[bisect_left(names, f"{name}.") : bisect_left(names, f"{name}/")]
        return sorted(filter(None, names), key=self._positions.__getitem__)

    def contents_class_name(self, name: str) -> str | None:
        """The class of the container that the object of that name gave as its contents."""
        return self._metadata.containers[name][-1].type_name

    def under(self, name: str, *, with_tensors: bool) -> StoredNode:
        """The stored container of that name. It has no children if nothing is stored there."""
        root = StoredNode()
        names = self.names_under(name)
        for leaf_name in names:
            is_value = leaf_name in self._metadata.values
            if not with_tensors and not is_value:
                continue
            node = root
            root.holds_tensors |= not is_value
            for kind, key in self._path_below(name, leaf_name):
                node.kind = kind
                node = node.children.setdefault(key, StoredNode())
                node.holds_values |= is_value
                node.holds_tensors |= not is_value
            node.leaf_name = leaf_name
        if self._metadata.containers:
            is_whole = with_tensors or all(leaf_name in self._metadata.values for leaf_name in names)
            self._apply_record(root, name, is_whole)
        return root

    def is_hollow(self, name: str) -> bool:
        """Whether a container of that name was saved with no leaf in it, as an empty namespace is."""
        return name in self._metadata.containers and name not in self._metadata and not self.names_under(name)

    def _path_below(self, container_name: str, leaf_name: str) -> Path:
        rest = leaf_name[len(container_name) + 1 :] if container_name else leaf_name
        metadata = self._metadata
        if (
            leaf_name in metadata.tensors
            and leaf_name not in metadata.origins
            and container_name in metadata.containers
        ):
            return self._recorded_path(container_name, leaf_name)
        path = stored_path(metadata, leaf_name)
        for start in reversed(range(len(path))):
            if ".".join(key_text(key) for _, key in path[start:]) == rest:
                return path[start:]
        return (("dict", rest),)

    def _recorded_path(self, container_name: str, leaf_name: str) -> Path:
        """A key may have dots of its own, so the name is cut only where there was a container."""
        places = [place for place in enclosing_names(leaf_name) if len(place) > len(container_name)]
        cuts = [container_name]
        for place in reversed(places[1:]):
            if self._is_recorded(place) and not self._lists(cuts[-1], leaf_name):
                cuts.append(place)
        cuts.append(leaf_name)
        return tuple(self._step(outer, inner[len(outer) + 1 :] if outer else inner) for outer, inner in pairwise(cuts))

    def _step(self, container_name: str, text: str) -> tuple[ContainerKind, Any]:
        containers = self._metadata.containers.get(container_name)
        if not containers:
            return "dict", text
        return containers[-1].kind, self._recorded_keys(container_name).get(text, text)

    def _is_recorded(self, name: str) -> bool:
        """Whether its container lists the name. An optimizer is listed there, but has no record of its own."""
        if name in self._metadata.containers:
            return True
        return self._lists(name.rpartition(".")[0], name)

    def _lists(self, container_name: str, name: str) -> bool:
        key = name[len(container_name) + 1 :] if container_name else name
        return bool(self._metadata.containers.get(container_name)) and key in self._recorded_keys(container_name)

    def _recorded_keys(self, name: str) -> dict[str, Any]:
        """The keys of the container of that name, in their order, by the text that they have in names."""
        if name not in self._keys_by_container:
            keys = tuple(map(codec.decode, self._metadata.containers[name][-1].keys))
            if not is_hashable(keys):
                raise DamagedError(f"the checkpoint {self._metadata.location} has an invalid key in {name!r:.80}")
            self._keys_by_container[name] = {key_text(key): key for key in keys}
        return self._keys_by_container[name]

    def _apply_record(self, node: StoredNode, name: str, is_whole: bool) -> None:
        """Only a container's record gives its class, and says how its tensors and plain values alternated."""
        containers = self._metadata.containers.get(name)
        if containers:
            node.is_ordered = True
            node.class_name = containers[0].type_name
            node.is_object = len(containers) > 1
            node.maxlen = containers[-1].maxlen
            self._restore_keys(node, name, containers[-1].kind, is_whole)
        for key, child in node.children.items():
            if child.leaf_name is None:
                self._apply_record(child, _child_name(name, key_text(key)), is_whole)

    def _restore_keys(self, node: StoredNode, name: str, kind: ContainerKind, is_whole: bool) -> None:
        recorded = self._recorded_keys(name)
        found = {key_text(key): child for key, child in node.children.items()}
        if len(found) < len(node.children):  # such as 1 and "1", which only their types tell apart
            return
        children = {}
        for text, key in recorded.items():
            if text in found:
                children[key] = found[text]
            elif is_whole and self.is_hollow(_child_name(name, text)):
                children[key] = StoredNode()
        unlisted = {key: child for key, child in node.children.items() if key_text(key) not in recorded}
        node.children = children | unlisted
        if not unlisted:
            node.kind = kind

    @cached_property
    def _positions(self) -> dict[str, int]:
        names = [*self._metadata.values, *self._metadata.tensors]
        return {name: position for position, name in enumerate(names)}

    @cached_property
    def _sorted_names(self) -> list[str]:
        return sorted(self._positions)


def _child_name(name: str, text: str) -> str:
    return f"{name}.{text}" if name else text
