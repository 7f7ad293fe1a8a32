"""Takes a state apart as `dcp.save` does: every dict, and every list that holds a dict or a tensor."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from hyperpar import dtypes
from hyperpar.errors import UnsupportedFormatError
from hyperpar.formats.pytorch.exports.contents import Entry, name_of
from hyperpar.formats.pytorch.exports.values import MAX_PICKLED_BYTES, is_storable, numpy_notes, stays_numpy
from hyperpar.metadata import Metadata, StoredTensor
from hyperpar.platform.codec import SCALARS
from hyperpar.state.paths import Path, key_text

Keys = tuple[str | int, ...]


class Item(NamedTuple):
    """One name in DCP's metadata."""

    keys: Keys
    entries: Sequence[Entry]
    """A tuple that holds tensors is pickled whole, and has several. Their paths start within the item."""
    tensor: StoredTensor | None = None


class DcpEntries:
    """DCP's items for some entries. A plain value that does not fit among them is left out.

    Attributes:
        items: By name.
        names: For each of the source's leaves that reads back as it was, its name in the export.
        changed: The source's values that are written, but read back in another form.

    Raises:
        UnsupportedFormatError: If two tensors would have one name.
    """

    def __init__(self, source: Metadata, entries: Sequence[Entry]) -> None:
        self._source = source
        self.items: dict[str, Item] = {}
        self.names: dict[str, str] = {}
        self.changed: list[str] = []
        self.tensors: dict[str, StoredTensor] = {}
        self._taken = {name_of(entry.path) for entry in entries}
        storable = [entry for entry in entries if is_storable(entry)]
        tuples = _small_tuples(storable)
        for entry in storable:
            outer = _outermost_tuple(entry.path)
            if outer not in tuples:
                self._add(entry)
            elif entry is tuples[outer][0]:
                self._add_tuple(outer, tuples[outer])
        self.notes = numpy_notes(storable)
        unstorable = [entry for entry in entries if entry.source is None and not is_storable(entry)]
        self.notes += [f"{name_of(entry.path)} is left out, since torch.load would not read it" for entry in unstorable]

    def _add(self, entry: Entry) -> None:
        name = name_of(entry.path)
        keys = dcp_keys(entry.path)
        tensor = _tensor_of(entry)
        if tensor is not None:
            self._add_item(name, Item(keys, [replace(entry, path=())], None if stays_numpy(entry) else tensor))
            self._note(entry, name)
            return
        parts = list(flattened(keys, entry.content))
        names = [".".join(map(str, own_keys)) for own_keys, _ in parts]
        clashes = len(set(names)) < len(names) or any(own in self.items for own in names)
        clashes = clashes or any(own != name and own in self._taken for own in names)
        # Nothing stands for an empty dict, and an item that did would make `dcp.load` take the export for an old one.
        if clashes or (isinstance(entry.content, dict) and not parts):
            return
        for own_name, (own_keys, value) in zip(names, parts, strict=True):
            self.items[own_name] = Item(own_keys, [Entry((), value)])
        self._note(entry, name)

    def _add_tuple(self, path: Path, entries: Sequence[Entry]) -> None:
        within = [replace(entry, path=entry.path[len(path) :]) for entry in entries]
        self._add_item(name_of(path), Item(dcp_keys(path), within))
        for entry in entries:
            self._note(entry, name_of(entry.path), is_in_tuple=True)

    def _add_item(self, name: str, item: Item) -> None:
        if name in self.items:
            raise UnsupportedFormatError(f"two leaves would both be called {name} in DCP; rename one, or leave it out")
        self.items[name] = item

    def _note(self, entry: Entry, name: str, is_in_tuple: bool = False) -> None:
        tensor = _tensor_of(entry)
        if tensor is not None:
            self.tensors[name] = tensor
        if entry.source is None:
            return
        is_as_stored = entry.content is self._source.values.get(entry.source) and _reads_back(entry.content)
        if entry.tensor is not None or (is_as_stored and not is_in_tuple):
            self.names[entry.source] = name
        else:
            self.changed.append(entry.source)


def without_clashing_keys(items: Mapping[str, Item]) -> dict[str, Item]:
    """`dcp_to_torch_save` follows the keys, so no container may be a leaf as well, or both a list and a dict."""
    leaves = {item.keys for item in items.values()}
    key_types: dict[Keys, type] = {}
    result = {}
    for name, item in items.items():
        containers = {item.keys[:depth]: type(key) for depth, key in enumerate(item.keys)}
        has_other_kind = any(key_types.setdefault(outer, own) is not own for outer, own in containers.items())
        clashes = has_other_kind or not leaves.isdisjoint(containers)
        result[name] = item._replace(keys=(name,)) if clashes else item
    return result


def _tensor_of(entry: Entry) -> StoredTensor | None:
    if isinstance(entry.content, np.ndarray):
        return StoredTensor(entry.content.shape, dtypes.canonical(entry.content.dtype))
    return entry.tensor


def dcp_keys(path: Path) -> Keys:
    """The outermost container is always a dict."""
    keys = [key if kind != "dict" and depth else key_text(key) for depth, (kind, key) in enumerate(path)]
    return tuple(keys) or ("",)


def _outermost_tuple(path: Path) -> Path:
    """The path of the tuple that a leaf is in. It is empty if there is none."""
    return next((path[:depth] for depth, (kind, _) in enumerate(path) if kind == "tuple" and depth), ())


def _small_tuples(entries: Sequence[Entry]) -> dict[Path, list[Entry]]:
    """DCP does not look into a tuple. A large one is taken apart all the same, so that it can be streamed."""
    tuples: dict[Path, list[Entry]] = {}
    for entry in entries:
        tuples.setdefault(_outermost_tuple(entry.path), []).append(entry)
    sizes = {path: sum(entry.tensor.nbytes for entry in own if entry.tensor) for path, own in tuples.items()}
    return {path: own for path, own in tuples.items() if path and sizes[path] <= MAX_PICKLED_BYTES}


def flattened(keys: Keys, value: Any) -> Iterator[tuple[Keys, Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from flattened((*keys, str(key)), item)
    elif _is_taken_apart(value):
        for index, item in enumerate(value):
            yield from flattened((*keys, index), item)
    else:
        yield keys, value


def _is_taken_apart(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, list) and any(map(_is_taken_apart, value)))


def _reads_back(value: Any) -> bool:
    """Whether hyperpar reads the item as the very value that it was."""
    return all(map(_reads_back, value)) if type(value) in (list, tuple) else type(value) in SCALARS
