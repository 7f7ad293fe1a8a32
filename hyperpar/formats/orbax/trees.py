"""Lists the leaves of one pytree that Orbax has saved."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from hyperpar import dtypes
from hyperpar.errors import DamagedError
from hyperpar.formats.files import Files
from hyperpar.formats.flax.msgpack_file import EMPTY, is_msgpack_tree, read_leaves
from hyperpar.formats.flax.msgpack_leaves import add_leaf
from hyperpar.formats.orbax.chunks import Request
from hyperpar.formats.orbax.reader import OrbaxTable
from hyperpar.formats.orbax.stores import Database, Directory, Store
from hyperpar.formats.orbax.tree_metadata import (
    AGGREGATE_FILE,
    ARRAYS_FILE,
    COMMIT_FILE,
    INDEX_FILE,
    MANIFEST,
    SEQUENCE_KEY,
    STRINGS_FILE,
    TREE_FILE,
    ArrayMetadata,
    Key,
    LeafMetadata,
    TreeMetadata,
    ValueMetadata,
    read_json,
)
from hyperpar.formats.orbax.zarr import ZarrArray, open_array
from hyperpar.formats.pytree_outlines import PathKey
from hyperpar.formats.unread import unread_entries
from hyperpar.layout import Box
from hyperpar.metadata import Origin
from hyperpar.storage import Storage
from hyperpar.storage.threads import map_concurrently

_EMPTY_TYPES = ("None", "Dict", "List", "Tuple", "NamedTuple")
_PLACEHOLDER = "PLACEHOLDER://"
_OWN_ENTRIES = (AGGREGATE_FILE, COMMIT_FILE, "array_metadatas", "d", "descriptor", MANIFEST)


def is_tree(storage: Storage, names: Collection[str]) -> bool:
    if TREE_FILE in names:
        return INDEX_FILE not in names
    is_file = AGGREGATE_FILE in names and storage.child(AGGREGATE_FILE).kind() == "file"
    return is_file and is_msgpack_tree(storage.open(AGGREGATE_FILE))


class Tree:
    """A pytree's folder.

    Args:
        storage: The folder.
        names: Its listing.
    """

    def __init__(self, storage: Storage, names: Collection[str]) -> None:
        self._storage = storage
        self._names = names
        self._files = Files(storage)
        self._aggregated: dict[str, Any] | None = None
        has_metadata = TREE_FILE in names
        self.metadata = read_json(self._files, TREE_FILE, TreeMetadata) if has_metadata else self._from_aggregate()

    def add_to(self, table: OrbaxTable, item: str | None, *, is_one_leaf: bool = False) -> None:
        """Adds the leaves, under the item's name if there is one. A tree that only wraps one leaf adds no key to it."""
        leaves = list(self.metadata.tree_metadata.values())
        if is_one_leaf and len(leaves) != 1:
            raise DamagedError(f"{self._storage.location} should hold one array, found {len(leaves)} leaves")
        strings = self._strings()
        key_algorithms = self._random_key_algorithms()
        is_array = {leaf.name: not (leaf.value_metadata.skip_deserialize or leaf.name in strings) for leaf in leaves}
        arrays = self._open_arrays(table, [name for name in is_array if is_array[name]])

        numbers = {}
        for leaf in leaves:
            keys = [*([] if item is None else [Key(item)]), *([] if is_one_leaf else leaf.key_metadata)]
            name = ".".join(str(key.key) for key in keys)
            value_type = leaf.value_metadata.value_type
            path = tuple(PathKey(str(key.key), key.level[0] == "list") for key in keys)
            table.outlines.add(path, value_type if value_type in _EMPTY_TYPES else None)
            if any(key.key_type == SEQUENCE_KEY for key in keys) and leaf.name not in key_algorithms:
                table.origins[name] = Origin([key.level for key in keys])
            if leaf.name in strings:
                table.values[name] = strings[leaf.name]
            elif leaf.name not in arrays:
                if value_type not in _EMPTY_TYPES:
                    add_leaf(table, name, self._aggregated_leaf(leaf.name), AGGREGATE_FILE)
            elif value_type == "scalar" and not arrays[leaf.name].layout.shape:
                numbers[name] = arrays[leaf.name]
            elif leaf.name in key_algorithms:  # these are the names that a save gives a random key's parts
                table.values[f"{name}.key_impl"] = key_algorithms[leaf.name]
                table.add_zarr(f"{name}.key_data", arrays[leaf.name])
            else:
                table.add_zarr(name, arrays[leaf.name])
        table.values |= _read_numbers(table, numbers)

    def unread(self, folder: str) -> list[str]:
        """What else has been put in the folder."""
        own = {leaf.name.partition("/")[0] for leaf in self.metadata.tree_metadata.values()}
        own.update(_OWN_ENTRIES, (name for name in self._names if name.startswith(("_", "ocdbt.process_"))))
        return unread_entries(self._names, own, folder)

    def _open_arrays(self, table: OrbaxTable, names: list[str]) -> dict[str, ZarrArray]:
        if not names:
            return {}
        has_database = MANIFEST in self._names or self.metadata.use_ocdbt
        store: Store = Database(self._storage) if has_database else Directory(self._storage)
        table.stores.append(store)
        may_lack_chunks = not self.metadata.store_array_data_equal_to_fill_value

        def open_one(name: str) -> ZarrArray:
            return open_array(store, name, is_zarr3=self.metadata.use_zarr3, may_lack_chunks=may_lack_chunks)

        makes_requests = self._storage.remote and not has_database
        arrays = map_concurrently(open_one, names) if makes_requests else map(open_one, names)
        return dict(zip(names, arrays, strict=True))

    def _strings(self) -> dict[str, str]:
        names = [leaf.name for leaf in self.metadata.tree_metadata.values() if _is_stored_string(leaf)]
        if not names:
            return {}
        strings = read_json(self._files, STRINGS_FILE, dict[str, str])
        for name in names:
            if name not in strings:
                raise DamagedError(f"{self._storage.path(STRINGS_FILE)} lacks {name}; download or copy it again")
        return strings

    def _random_key_algorithms(self) -> dict[str, str]:
        """For each array that is the data of a random key, the name of its algorithm."""
        if ARRAYS_FILE.partition("/")[0] not in self._names or self._storage.size(ARRAYS_FILE) is None:
            return {}
        algorithms = {}
        described = read_json(self._files, ARRAYS_FILE, dict[str, list[dict[str, ArrayMetadata]]])
        for entry in described.get("array_metadatas", []):
            for array in entry.values():
                if array.ext_metadata and "random_key_impl" in array.ext_metadata:
                    algorithms[array.param_name] = str(array.ext_metadata["random_key_impl"])
        return algorithms

    def _from_aggregate(self) -> TreeMetadata:
        """The description that a later release of Orbax would have written."""
        self._aggregated = {}
        described = {}
        for path, value in read_leaves(self._files.open(AGGREGATE_FILE)):
            keys = [Key(str(key), SEQUENCE_KEY) if kind == "list" else Key(str(key)) for kind, key in path]
            is_apart = isinstance(value, str) and value.startswith(_PLACEHOLDER)
            is_empty = value is None or value is EMPTY  # None also stood for any node without leaves
            leaf = LeafMetadata(
                keys, ValueMetadata("None" if is_empty else "np.ndarray", skip_deserialize=not is_apart)
            )
            described[leaf.name] = leaf
            self._aggregated[leaf.name] = value
        return TreeMetadata(described)

    def _aggregated_leaf(self, name: str) -> Any:
        if self._aggregated is None:
            self._from_aggregate()
        assert self._aggregated is not None
        if name not in self._aggregated:
            raise DamagedError(f"{self._storage.path(AGGREGATE_FILE)} lacks {name}; download or copy it again")
        return self._aggregated[name]


def _is_stored_string(leaf: LeafMetadata) -> bool:
    return leaf.value_metadata.value_type == "string" and not leaf.value_metadata.skip_deserialize


def _read_numbers(table: OrbaxTable, arrays: Mapping[str, ZarrArray]) -> dict[str, Any]:
    numbers = {name: np.empty((), dtypes.numpy_dtype(array.layout.dtype)) for name, array in arrays.items()}
    table.chunks.read([Request(arrays[name], Box.whole(()), dtypes.as_raw(out)) for name, out in numbers.items()])
    return {name: number.item() for name, number in numbers.items()}
