"""What a checkpoint's names do not say about the pytrees that Orbax or Flax saved: their lists, empty nodes and items.

No load needs these outlines. A conversion passes them on, so that an export can have the structure of its source.
"""

from collections.abc import Iterable
from enum import Enum
from typing import Any, NamedTuple

import msgspec

from hyperpar.errors import DamagedError
from hyperpar.metadata import Metadata, enclosing_names


class PathKey(NamedTuple):
    text: str
    is_index: bool = False
    """Whether it is a position in a list or a tuple."""


TreePath = tuple[PathKey, ...]


def name_of(path: TreePath) -> str:
    return ".".join(key.text for key in path)


class Kind(Enum):
    """The types of item."""

    TREE = "tree"
    ARRAY = "array"
    JSON = "json"
    METRICS = "metrics"
    GRAIN = "grain"
    KEY = "key"
    UNKNOWN = "unknown"


class ItemOutline(msgspec.Struct, omit_defaults=True):
    kind: Kind
    handler: str
    has_prefix: bool = True
    """Whether the names of its leaves start with its own."""
    has_custom_metadata: bool = False
    file: str = ""
    """The file of a JSON item, or the folder that a random key has within its item."""
    key_description: dict[str, Any] = {}
    """The JSON beside a random key."""


class Outline(msgspec.Struct, omit_defaults=True):
    """One container. The last three fields are only the whole checkpoint's."""

    keys: list[str] = []
    is_list: bool = False
    empty_nodes: list[tuple[TreePath, str]] = []
    """The path from here to each node without leaves, and Orbax's name for its type."""
    optax: Any = None
    """For an optimizer that is stored by parameter, its state as JSON, in which each leaf says what belongs there."""
    folder: str = ""
    """The name of the checkpoint's directory."""
    items: dict[str, ItemOutline] = {}
    has_custom_metadata: bool = False


def outlines_of(metadata: Metadata) -> dict[str, Outline]:
    outlines = {}
    for name, text in metadata.outlines.items():
        try:
            outlines[name] = msgspec.json.decode(text, type=Outline)
        except (msgspec.DecodeError, RecursionError) as error:
            raise DamagedError(f"the outline of {name!r} in {metadata.location} is damaged: {error}") from None
    return outlines


class OutlineTable:
    """Collects the outlines while a checkpoint is parsed."""

    def __init__(self) -> None:
        self.folder = ""
        self.items: dict[str, ItemOutline] = {}
        self.has_custom_metadata = False
        self._leaves: list[TreePath] = []
        self._empty_nodes: list[tuple[TreePath, str]] = []

    def add(self, path: TreePath, empty_type: str | None = None) -> None:
        if empty_type is None:
            self._leaves.append(path)
        else:
            self._empty_nodes.append((path, empty_type))

    def texts(self, names: Iterable[str]) -> dict[str, str]:
        """Most containers are dicts that their leaves' names describe in full, and those get no outline."""
        outlines = {"": Outline(folder=self.folder, items=self.items, has_custom_metadata=self.has_custom_metadata)}
        unusual = {path[: depth + 1]: None for path in self._leaves for depth, key in enumerate(path) if _is_odd(key)}
        for path in unusual:
            outline = outlines.setdefault(name_of(path[:-1]), Outline())
            outline.keys.append(path[-1].text)
            outline.is_list = path[-1].is_index

        filled = {container for name in names for container in enclosing_names(name)} if self._empty_nodes else set()
        for path, empty_type in self._empty_nodes:
            depth = next((depth for depth in reversed(range(len(path))) if name_of(path[:depth]) in filled), 0)
            outlines.setdefault(name_of(path[:depth]), Outline()).empty_nodes.append((path[depth:], empty_type))
        return {name: msgspec.json.encode(outline).decode() for name, outline in outlines.items()}


def _is_odd(key: PathKey) -> bool:
    return key.is_index or key.text.isdecimal() or "." in key.text
