"""Lists the items of a composite checkpoint. Each has a folder, which the handler of its type has written."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from hyperpar.dtypes import Array
from hyperpar.errors import DamagedError
from hyperpar.formats.files import Files
from hyperpar.formats.orbax.reader import OrbaxTable
from hyperpar.formats.orbax.tree_metadata import COMMIT_FILE, TREE_FILE, parse_json, read_json
from hyperpar.formats.orbax.trees import Tree, is_tree
from hyperpar.formats.process_states import packed_records, state_values
from hyperpar.formats.pytree_outlines import ItemOutline, Kind, PathKey, TreePath, name_of
from hyperpar.formats.tiles import ForeignTile
from hyperpar.formats.unread import unread_entries
from hyperpar.layout import Box
from hyperpar.metadata import ProcessStates, StoredTensor
from hyperpar.storage import Storage
from hyperpar.storage.threads import map_concurrently

METRICS = "metrics"
CUSTOM_METADATA = "custom_metadata"
JSON_FILE = "metadata"

_MAX_JSON_DEPTH = 64
_PROCESS_FILE = re.compile(r"process_(\d{1,9})-of-(\d{1,9})\.json", re.ASCII)
_LOADER_KEYS = {"last_seen_indices", "last_worker_index", "worker_count"}
_ELASTIC_KEYS = {"global_next_index"}
_THREEFRY_WORDS = 2


class Item(NamedTuple):
    name: str
    kind: Kind
    storage: Storage
    entries: Sequence[str]
    handler: str
    """The dotted name of the class that wrote it; empty if that is not recorded."""


def find_item(storage: Storage, name: str, handler: str) -> Item:
    """Says what an item is. Handlers are often subclassed, so its files count for more than its handler's name."""
    folder = storage.child(name)
    listing = folder.names() if folder.kind() == "directory" else []
    entries = [entry for entry in listing if entry != COMMIT_FILE and not entry.startswith(".")]
    return Item(name, _kind(name, folder, entries, handler), folder, entries, handler)


def _kind(name: str, folder: Storage, entries: Sequence[str], handler: str) -> Kind:
    if is_tree(folder, entries):
        return Kind.ARRAY if handler.endswith(".ArrayCheckpointHandler") else Kind.TREE
    if handler.endswith(("StandardCheckpointHandler", "PyTreeCheckpointHandler", "PyTreeHandler")):
        raise DamagedError(f"{folder.location} lacks its {TREE_FILE}; copy it again")
    if any(map(_PROCESS_FILE.fullmatch, entries)):
        return Kind.GRAIN
    if name == METRICS and entries == [METRICS]:
        return Kind.METRICS
    is_json = handler.endswith(("JsonCheckpointHandler", "JsonHandler"))
    if JSON_FILE in entries or (is_json and len(entries) == 1):
        return Kind.JSON
    if _key_name(entries) is not None:
        return Kind.KEY
    is_known = is_json or handler.startswith("grain.") or handler.endswith("RandomKeyCheckpointHandler")
    if is_known and name != METRICS:
        raise DamagedError(f"the files of the item {folder.location} are missing; download or copy it again")
    return Kind.UNKNOWN


def add_item(table: OrbaxTable, item: Item, *, has_prefix: bool) -> None:
    """Adds an item that the user chose to save. Only a pytree can go without its name."""
    outline = table.outlines.items[item.name] = ItemOutline(item.kind, item.handler, has_prefix=has_prefix)
    if item.kind in (Kind.TREE, Kind.ARRAY):
        tree = Tree(item.storage, item.entries)
        tree.add_to(table, item.name if has_prefix else None, is_one_leaf=item.kind is Kind.ARRAY)
        table.unread += tree.unread(item.name)
        add_optional_json(table, [CUSTOM_METADATA, item.name], tree.metadata.custom_metadata)
        outline.has_custom_metadata = bool(tree.metadata.custom_metadata)
    elif item.kind is Kind.JSON:
        file = JSON_FILE if JSON_FILE in item.entries else item.entries[0]
        table.values |= _json_values(table, (PathKey(item.name),), read_json(Files(item.storage), file, object))
        outline.file = file
        table.unread += unread_entries(item.entries, [file], item.name)
    elif item.kind is Kind.GRAIN:
        _add_iterator(table, item)
    else:
        _add_random_key(table, item, outline)


def add_optional_json(table: OrbaxTable, keys: Sequence[str], value: Any) -> None:
    """Adds what describes a checkpoint, and is no part of its state. The state's own names come first."""
    if not value:
        return
    own_names = {*table.tensors, *table.values} - table.optional
    if any(own.partition(".")[0] == keys[0] for own in own_names):
        table.unread.append(f"Orbax's own {'.'.join(keys)}")
    else:
        table.add_optional_values(_json_values(table, tuple(map(PathKey, keys)), value))


def _json_values(table: OrbaxTable, path: TreePath, value: Any) -> dict[str, Any]:
    name = name_of(path)
    if not isinstance(value, dict) or not value:
        table.outlines.add(path)
        return {name: value}
    if len(path) > _MAX_JSON_DEPTH:
        raise DamagedError(f"{name:.80} is nested more than {_MAX_JSON_DEPTH} levels deep")
    values: dict[str, Any] = {}
    for key, child in value.items():
        values |= _json_values(table, (*path, PathKey(key)), child)
    return values


def _add_iterator(table: OrbaxTable, item: Item) -> None:
    """One process's state is shown as it is. Several are shown as those of a `PerRank` are."""
    counts = {int(match[2]) for match in map(_PROCESS_FILE.fullmatch, item.entries) if match is not None}
    if len(counts) != 1 or 0 in counts:
        raise DamagedError(f"{item.storage.location} has the files of jobs with {sorted(counts)} processes")
    (count,) = counts
    entries = set(item.entries)
    names = []
    for process in range(count):
        names.append(f"process_{process}-of-{count}.json")
        if names[-1] not in entries:
            raise DamagedError(f"{item.storage.path(names[-1])} is missing; download or copy it again")
    table.unread += unread_entries(item.entries, set(names), item.name)

    files = Files(item.storage)
    states = map_concurrently(lambda name: _iterator_state(files, name), names)
    is_elastic = all(isinstance(state, dict) and state.keys() == _ELASTIC_KEYS for state in states)
    table.process_states[item.name] = ProcessStates(states, fits_any_size=is_elastic)
    if count == 1:
        table.values |= state_values(item.name, states[0])
        return
    records, table.record_lengths[item.name] = packed_records(item.name, states)

    def read_into(region: Box, out: Array) -> None:
        out[...] = records[region.slices()]

    tile = ForeignTile(Box.whole(records.shape), item.name, read_into)
    table.add(item.name, StoredTensor(records.shape, "uint8"), [tile])


def _iterator_state(files: Files, name: str) -> Any:
    """The state as the iterator's `set_state` takes it. A `DataLoader`'s takes the JSON itself."""
    text = files.whole(name)
    state = parse_json(text, files.storage.path(name), object)
    return text.removeprefix(b"\xef\xbb\xbf") if isinstance(state, dict) and state.keys() >= _LOADER_KEYS else state


def _key_name(entries: Sequence[str]) -> str | None:
    """A random key is a composite of its own, of the key and a little JSON."""
    return next((entry for entry in entries if f"{entry}_metadata" in entries), None)


def _add_random_key(table: OrbaxTable, item: Item, outline: ItemOutline) -> None:
    key_name = _key_name(item.entries)
    assert key_name is not None
    described = read_json(Files(item.storage), f"{key_name}_metadata/{JSON_FILE}", dict[str, Any])
    outline.file = key_name
    outline.key_description = described
    folder = item.storage.child(key_name)
    names = folder.names()
    if not is_tree(folder, names):
        raise DamagedError(f"{folder.location} lacks its {TREE_FILE}; copy it again")
    tree = Tree(folder, names)
    if not described.get("typed"):
        tree.add_to(table, item.name, is_one_leaf="typed" in described)
        return

    data_name = f"{item.name}.key_data"
    tree.add_to(table, data_name, is_one_leaf=True)
    is_default = data_name in table.tensors and table.tensors[data_name].shape[-1:] == (_THREEFRY_WORDS,)
    table.values[f"{item.name}.key_impl"] = "threefry2x32" if is_default else "rbg"
    if not is_default:
        table.notes.append(f"Orbax does not record the generator of the key {item.name}; by its size, it is rbg")
