"""Megatron's `torch_dist`: a DCP checkpoint under the keys of its sharded state dicts, and a file of plain values."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from hyperpar.errors import DamagedError, UnsupportedFormatError
from hyperpar.formats import run_names
from hyperpar.formats.files import Files
from hyperpar.formats.megatron import common as shared
from hyperpar.formats.megatron.common import EXTRA_STATE, FORMAT, GENERATORS
from hyperpar.formats.megatron.stacks import numbered_key, stacked_axis_count, unflattened, unstacked
from hyperpar.formats.megatron.views import renamed_views
from hyperpar.formats.optimizers import TORCH
from hyperpar.formats.pytorch.dcp_reading import DcpReader
from hyperpar.formats.pytorch.names import DCP_METADATA_FILE
from hyperpar.formats.pytorch.optimizers import slot_name
from hyperpar.formats.pytorch.reading import add_subtree
from hyperpar.formats.pytorch.saved_file import as_damage
from hyperpar.formats.pytorch.small_reads import saved_file
from hyperpar.formats.reader import Reader
from hyperpar.formats.renaming import RenamedReader
from hyperpar.formats.tiles import ForeignTile, TiledReader, TileTable
from hyperpar.formats.unread import unread_entries
from hyperpar.garbage_collection import garbage_collection_paused
from hyperpar.metadata import StoredTensor
from hyperpar.state.optimizers.record import MASTER_COPY
from hyperpar.storage import Storage

CONFIG_FILE = "metadata.json"
COMMON_FILE = "common.pt"
_COMMON_OBJECT = "common_state/shard_0_1"  # newer releases have this in place of the file
_OF_OPTIMIZER = re.compile(r"(chained_\d+\.)?optimizer\.")
_SLOT = re.compile(r"(?:chained_\d+\.)?optimizer\.state\.([^.]+)\.(.+)")
_OBJECT = re.compile(r"(.+)/shard_([\d.]*)_([\d.]*)")
_MASTER_KEYS = ("param", "fp32_param")
_BUCKETS = (
    "optimizer.distributed (the optimizer's state, which Megatron saved as buckets that do not say which parameters "
    "they hold; resume in Megatron, and save once with --dist-ckpt-optim-fully-reshardable)"
)


def open_torch_dist(storage: Storage, names: Sequence[str]) -> Reader | None:
    has_data = DCP_METADATA_FILE in names or any(name.endswith(".distcp") for name in names)
    backend = _backend(storage) if CONFIG_FILE in names and (has_data or COMMON_FILE in names) else None
    if backend not in (None, "torch_dist"):
        raise UnsupportedFormatError(
            f"{storage.location} is in Megatron's {backend!s:.40} format; "
            "resume in Megatron, and save once with --ckpt-format torch_dist"
        )
    if backend is None and not (has_data and COMMON_FILE in names):
        return None
    if DCP_METADATA_FILE not in names:
        raise DamagedError(
            f"{storage.path(DCP_METADATA_FILE)} is missing: the save did not finish, or a copy left it out"
        )
    with as_damage(storage.path(DCP_METADATA_FILE)), garbage_collection_paused():
        dcp = DcpReader(storage)
    with as_damage(storage.location), garbage_collection_paused():
        return _Iteration(storage, names, dcp).by_layer()


def _backend(storage: Storage) -> Any:
    """Other tools have a file of this name too, with whatever they like in it."""
    try:
        return Files(storage).json(CONFIG_FILE, dict).get("sharded_backend")
    except DamagedError:
        return None


class _View(TiledReader):
    """The DCP checkpoint's data under other names."""

    def __init__(self, dcp: DcpReader, table: TileTable, **fields: Any) -> None:
        self._dcp = dcp
        super().__init__(
            table, format=FORMAT, optimizer_conventions=[TORCH], unchecked=dcp.metadata.unchecked, **fields
        )

    def check_files(self, rank: int = 0, world_size: int = 1) -> None:
        self._dcp.check_files(rank, world_size)


class _Iteration:
    def __init__(self, storage: Storage, names: Sequence[str], dcp: DcpReader) -> None:
        self._dcp = dcp
        self._location = storage.location
        self._notes = []
        self._common: Mapping[str, Any] = {}
        if COMMON_FILE in names:
            self._common = saved_file(Files(storage), COMMON_FILE).value
        elif _COMMON_OBJECT in dcp.value_names:
            self._common = self._object(_COMMON_OBJECT)
        else:
            self._notes.append(
                f"{storage.path(COMMON_FILE)} is missing, and with it the settings and the data position"
            )
        self._step = shared.step_of(self._common, storage.location)
        data_files = [name for name in names if name.endswith(".distcp")]
        self._unread = unread_entries(names, {CONFIG_FILE, COMMON_FILE, *data_files})
        self._unread += [part for part in dcp.metadata.unread if "/shard_" not in part]  # objects are listed by key
        self._tensors = dict(self._own_tensors())

    def by_layer(self) -> Reader:
        """The names that a model has in one process, and hyperpar's names for the optimizer."""
        table = self._new_table()
        slots: dict[str, dict[str, None]] = {}
        for key, (tensor, tiles) in self._tensors.items():
            slot = _SLOT.fullmatch(key)
            if slot is not None:
                slot_key = MASTER_COPY if slot[1] in _MASTER_KEYS else slot[1]
                for parameter, layer, layer_tiles in unstacked(_unwrapped(slot[2]), tensor, tiles):
                    table.add(slot_name(slot_key, parameter), layer, layer_tiles)
                    slots.setdefault(slot_key, {})[parameter] = None
            elif _OF_OPTIMIZER.match(key):
                table.unread.append(_BUCKETS)
            else:
                for name, layer, layer_tiles in unstacked(_unwrapped(key), tensor, tiles):
                    table.add(f"{run_names.MODEL}.{name}", layer, layer_tiles)
        for name, key, place, _ in self._objects():
            if _OF_OPTIMIZER.match(key):
                table.unread.append(_BUCKETS)
            elif key.endswith(EXTRA_STATE) and not any(place[stacked_axis_count(key) :]):
                self._add_object(table, f"{run_names.MODEL}.{numbered_key(_unwrapped(key), place)}", name)
            else:
                table.unread.append(GENERATORS if key == "rng_state" else f"{key} (an object of each rank)")
        if slots:
            optimizers = shared.chained(self._common.get("optimizer"))
            parameters = list(dict.fromkeys(parameter for names in slots.values() for parameter in names))
            group = shared.shared_group(table, optimizers, parameters)
            shared.complete_optimizer(table, [group], slots, shared.update_count(optimizers), self._step)
        reader: Reader = self._finish(table, lambda: [*renamed_views(reader), self._by_key(), self._as_dcp()])
        return reader

    def _by_key(self) -> Reader:
        """The names that the `sharded_state_dict()` of a model and of its optimizer have in a state."""
        table = self._new_table()
        for key, (tensor, tiles) in self._tensors.items():
            table.add(_name_in_state(key), tensor, tiles)
        for name, key, place, grid in self._objects():
            if key.endswith(EXTRA_STATE) or _OF_OPTIMIZER.match(key):
                shard = f"shard_{'_'.join(map(str, place))}_of_{'_'.join(map(str, grid))}"
                self._add_object(table, f"{_name_in_state(key)}.{shard}", name)
            else:
                table.unread.append(GENERATORS if key == "rng_state" else f"{key} (an object of each rank)")
        if self._common.get("optimizer"):
            add_subtree(table, run_names.OPTIMIZER, self._common["optimizer"], COMMON_FILE)
        return self._finish(table, tuple)

    def _as_dcp(self) -> Reader:
        metadata = self._dcp.metadata
        unread = (
            *metadata.unread,
            *self._unread,
            *([COMMON_FILE] if _COMMON_OBJECT not in self._dcp.value_names else []),
        )
        names = {name: name for name in metadata.names}
        return RenamedReader(self._dcp, names, replace(metadata, step=self._step, unread=tuple(dict.fromkeys(unread))))

    def _new_table(self) -> TileTable:
        table = TileTable(self._location)
        # The models' places in the state dict are left behind, with no tensors in them.
        rest = {key: value for key, value in self._common.items() if not (re.fullmatch(r"model\d*", key) and not value)}
        shared.add_progress(table, rest, self._step, COMMON_FILE)
        return table

    def _finish(self, table: TileTable, other_views: Callable[[], Sequence[Reader]]) -> Reader:
        table.optional.update(name for name in (*table.tensors, *table.values) if f".{EXTRA_STATE}" in name)
        return _View(self._dcp, table, step=self._step, unread=self._unread, notes=self._notes, other_views=other_views)

    def _own_tensors(self) -> Iterator[tuple[str, tuple[StoredTensor, list[ForeignTile]]]]:
        tensors = self._dcp.metadata.tensors
        for key in tensors:
            if "/shard_" not in key:  # otherwise it is a part of an object
                slot = _SLOT.fullmatch(key)
                parameter = None if slot is None else tensors.get(slot[2])
                yield key, unflattened(self._dcp, key, None if parameter is None else parameter.shape)

    def _objects(self) -> Iterator[tuple[str, str, list[int], list[int]]]:
        """Each ShardedObject's stored name, its key, its place in the grid of that key's objects, and the grid."""
        for name in self._dcp.value_names:
            match = _OBJECT.fullmatch(name)
            if match is None:
                yield name, name, [], []
            elif name != _COMMON_OBJECT:
                yield name, match[1], _numbers(match[2]), _numbers(match[3])

    def _object(self, stored_name: str) -> Any:
        values = self._dcp.metadata.values
        stored = values[stored_name] if stored_name in values else self._dcp.stored(stored_name)
        return stored[0] if isinstance(stored, list) and len(stored) == 1 else stored

    def _add_object(self, table: TileTable, name: str, stored_name: str) -> None:
        add_subtree(table, name, self._object(stored_name), DCP_METADATA_FILE)


def _numbers(text: str) -> list[int]:
    return [int(number) for number in text.split(".") if number]


def _unwrapped(key: str) -> str:
    return re.sub(r"^(module\.)+", "", key)


def _name_in_state(key: str) -> str:
    if key.startswith(f"{run_names.OPTIMIZER}."):
        return key
    return f"{run_names.OPTIMIZER if _OF_OPTIMIZER.match(key) else run_names.MODEL}.{key}"
