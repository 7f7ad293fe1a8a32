"""Finds the pytrees in an Orbax checkpoint, or in the latest step of a CheckpointManager's directory."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import numpy as np

from hyperpar import dtypes
from hyperpar.errors import DamagedError, UnsupportedFormatError
from hyperpar.formats.files import Files
from hyperpar.formats.optimizers import ALL_CONVENTIONS
from hyperpar.formats.orbax.arrays import ChunkCache, array_spec, reading, tensorstore
from hyperpar.formats.orbax.tree_metadata import (
    ARRAYS_FILE,
    CHECKPOINT_FILE,
    SEQUENCE_KEY,
    STRINGS_FILE,
    TREE_FILE,
    ArrayMetadata,
    CheckpointMetadata,
    Key,
    TreeMetadata,
)
from hyperpar.formats.reader import Reader
from hyperpar.formats.tiles import ForeignTile, TiledReader, TileTable
from hyperpar.layout import Box
from hyperpar.metadata import Origin, StoredTensor
from hyperpar.storage import Storage

_TREE_HANDLERS = ("StandardCheckpointHandler", "PyTreeCheckpointHandler")
_EMPTY_TYPES = ("None", "Dict", "List", "Tuple", "NamedTuple")
_UNFINISHED = ".orbax-checkpoint-tmp"
_UNCHECKED = "Orbax keeps no checksums of array data, so a changed value is noticed only if it breaks decompression"


def open_orbax(storage: Storage, file: str | None) -> Reader | None:
    if file is not None:
        return None
    names = storage.names()
    if TREE_FILE in names or CHECKPOINT_FILE in names:
        return _open_checkpoint(storage, names, step=None)
    return _open_latest_step(storage, names)


def _open_latest_step(storage: Storage, names: Sequence[str]) -> Reader | None:
    """A manager calls a step's directory by its number, perhaps after a prefix and an underscore."""
    steps = {}
    prefixes = set()
    for name in names:
        prefix, _, number = name.rpartition("_")
        if number.isdecimal() and storage.child(name).size(CHECKPOINT_FILE) is not None:
            steps[name] = int(number)
            prefixes.add(prefix)
    if not steps:
        return None
    if len(prefixes) > 1:
        raise UnsupportedFormatError(
            f"{storage.location} holds several series of Orbax checkpoints ({', '.join(steps):.200}); name one"
        )
    latest = max(steps, key=steps.__getitem__)
    directory = storage.child(latest)
    return _open_checkpoint(directory, directory.names(), steps[latest])


def _open_checkpoint(storage: Storage, names: Sequence[str], step: int | None) -> Reader:
    """A checkpoint is one pytree, or has a folder for each of its items."""
    if _UNFINISHED in storage.location:
        raise DamagedError(f"{storage.location} is an Orbax save that did not finish; use another checkpoint")
    if storage.remote:
        raise UnsupportedFormatError(f"{storage.location} is an Orbax checkpoint, which is read only locally; copy it")
    tree_items = [name for name in names if storage.child(name).size(TREE_FILE) is not None]
    json_items = [name for name in names if name not in tree_items and storage.child(name).size("metadata") is not None]
    readable_items = [*tree_items, *json_items]
    unread = [f"the item {name}" for name in _other_items(storage, readable_items)]

    table = TileTable(storage.location)
    if TREE_FILE in names:
        _add_tree(table, storage, None)
    elif not tree_items:
        raise DamagedError(f"{storage.location} has no {TREE_FILE}; it is damaged, or from before Orbax 0.4")
    else:
        for name in tree_items:
            _add_tree(table, storage.child(name), name if len(readable_items) > 1 else None)
        for name in json_items:
            _add_json(table, name, Files(storage).json(f"{name}/metadata", object))
    return TiledReader(
        table, format="orbax", optimizer_conventions=ALL_CONVENTIONS, unchecked=_UNCHECKED, step=step, unread=unread
    )


def _other_items(storage: Storage, readable_items: Collection[str]) -> list[str]:
    """The items of a composite checkpoint that are neither a pytree nor JSON."""
    if storage.size(CHECKPOINT_FILE) is None:
        return []
    handlers = Files(storage).json(CHECKPOINT_FILE, CheckpointMetadata).item_handlers
    if not isinstance(handlers, dict):
        return []
    others = [name for name in handlers if name not in readable_items]
    for name in others:
        if str(handlers[name]).endswith(_TREE_HANDLERS):
            raise DamagedError(f"{storage.path(name)} lacks its {TREE_FILE}; copy it again")
    return others


def _add_json(table: TileTable, name: str, value: Any) -> None:
    if isinstance(value, dict) and value:
        for key, item in value.items():
            _add_json(table, f"{name}.{key}", item)
    else:
        table.values[name] = value


def _add_tree(table: TileTable, storage: Storage, item: str | None) -> None:
    """Adds a pytree's leaves. If `item` is given, their names start with it."""
    files = Files(storage)
    tree = files.json(TREE_FILE, TreeMetadata)
    strings = {} if storage.size(STRINGS_FILE) is None else files.json(STRINGS_FILE, dict[str, str])
    key_algorithms = _random_key_algorithms(files)
    has_database = storage.size("manifest.ocdbt") is not None
    context = tensorstore().Context({"cache_pool": {"total_bytes_limit": 1 << 20}})
    prefix = "" if item is None else f"{item}."

    # All the arrays are opened at once, and waited for afterwards.
    openings = {}
    for leaf in tree.tree_metadata.values():
        name = leaf.name
        value_type = leaf.value_metadata.value_type
        if any(key.key_type == SEQUENCE_KEY for key in leaf.key_metadata) and name not in key_algorithms:
            keys = leaf.key_metadata if item is None else [Key(item), *leaf.key_metadata]
            table.origins[prefix + name] = Origin([key.level for key in keys])
        if value_type == "string" and name in strings:
            table.values[prefix + name] = strings[name]
        elif not leaf.value_metadata.skip_deserialize:
            spec = array_spec(storage.location, name, has_database, tree.use_zarr3)
            # Older releases of Orbax left out the chunks that were all zero.
            spec["fill_missing_data_reads"] = not tree.store_array_data_equal_to_fill_value
            openings[name] = (value_type, tensorstore().open(spec, open=True, read=True, context=context))
        elif value_type not in _EMPTY_TYPES:
            raise UnsupportedFormatError(f"{name} in {storage.location} is in Orbax's old msgpack file; save it again")

    cache = ChunkCache()
    for name, (value_type, opening) in openings.items():
        with reading(f"{name} in {storage.location}"):
            store = opening.result()
            if value_type == "scalar":
                table.values[prefix + name] = np.asarray(store.read().result()).item()
                continue
        tensor_name = prefix + name
        if name in key_algorithms:  # these are the names that a save gives a random key's parts
            table.values[f"{tensor_name}.key_impl"] = key_algorithms[name]
            tensor_name += ".key_data"
        tile = ForeignTile(Box.whole(store.shape), name, partial(cache.read_into, name, store))
        table.add(tensor_name, StoredTensor(tuple(store.shape), dtypes.canonical(store.dtype.name)), [tile])


def _random_key_algorithms(files: Files) -> dict[str, str]:
    """For each array that is the data of a random key, the name of its algorithm."""
    if files.storage.size(ARRAYS_FILE) is None:
        return {}
    algorithms = {}
    for entry in files.json(ARRAYS_FILE, dict[str, list[dict[str, ArrayMetadata]]]).get("array_metadatas", []):
        for array in entry.values():
            if array.ext_metadata and "random_key_impl" in array.ext_metadata:
                algorithms[array.param_name] = str(array.ext_metadata["random_key_impl"])
    return algorithms
