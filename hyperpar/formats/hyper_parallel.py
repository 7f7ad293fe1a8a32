"""hyper-parallel's distributed checkpoints: a pickled `.metadata`, and a file of tensors for each rank.

The classes in the pickle have moved between its releases, so only their attributes are looked at.
"""

import io
import re
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from hyperpar import dtypes
from hyperpar.dtypes import Array
from hyperpar.errors import DamagedError, UnsupportedFormatError
from hyperpar.formats.any_file import open_any_file
from hyperpar.formats.files import Files, check_metadata_size, truncated
from hyperpar.formats.lone_ranks import as_one_ranks_slice
from hyperpar.formats.optimizers import ALL_CONVENTIONS
from hyperpar.formats.pytorch.reading import add_tree
from hyperpar.formats.pytorch.saved_file import as_damage
from hyperpar.formats.pytorch.unpickling import unpickle
from hyperpar.formats.reader import Reader
from hyperpar.formats.tiles import ForeignTile, TiledReader, TileTable
from hyperpar.formats.trackers import step_in_name
from hyperpar.formats.unread import unread_entries
from hyperpar.layout import Box
from hyperpar.metadata import Origin, StoredTensor
from hyperpar.state.order import containers_along
from hyperpar.state.paths import Position
from hyperpar.storage import Storage

_METADATA = ".metadata"
_RANK_METADATA = re.compile(r"\.rank(\d{1,7})_metadata|(\d{1,7})\.metadata", re.ASCII)  # with use_collectives=False
_TENSOR_FILE = re.compile(r"_rank(\d{1,7})_\.safetensors", re.ASCII)
_PACKAGE = b"hyper_parallel."
_HEAD_BYTES = 64  # a pickle names the class of its value first
_PICKLE_START = b"\x80"
_MAX_METADATA_ITEMS = 64_000_000
_UNCHECKED = "its metadata and safetensors have no checksums, so a changed value would not be noticed"


def open_hyper_parallel(storage: Storage, file: str | None) -> Reader | None:
    files = Files(storage)
    if file is not None:
        is_a_ranks = _TENSOR_FILE.fullmatch(file)
        return as_one_ranks_slice(open_any_file(files, file), storage.location) if is_a_ranks else None
    names = storage.names()
    if any(name.endswith(".distcp") for name in names):
        return None
    metadata_names = metadata_files(names)
    tensor_files = list(filter(_TENSOR_FILE.fullmatch, names))
    if not metadata_names and len(tensor_files) == 1:  # a folder with one file of weights has always opened
        return as_one_ranks_slice(open_any_file(files, tensor_files[0]), f"that has its {_METADATA}")
    if not metadata_names and tensor_files:
        raise DamagedError(f"{storage.path(_METADATA)} is missing: the save did not finish, or a copy left it out")
    if tensor_files or (metadata_names and _PACKAGE in files.head(metadata_names[0], _HEAD_BYTES)):
        return _Reader(files, names, metadata_names)
    return None


def metadata_files(names: Sequence[str]) -> list[str]:
    """The one for all the ranks, or else each rank's own, in order."""
    by_rank = {int(match[1] or match[2]): match[0] for match in map(_RANK_METADATA.fullmatch, names) if match}
    return [_METADATA] if _METADATA in names else [by_rank[rank] for rank in sorted(by_rank)]


class _Reader(TiledReader):
    def __init__(self, files: Files, names: Sequence[str], metadata_names: Sequence[str]) -> None:
        self._files = files
        self._open_tensors = cache(partial(open_any_file, files))
        self._tensors: dict[str, tuple[StoredTensor, list[ForeignTile]]] = {}
        self._payloads: dict[str, bytes] = {}
        self._paths: dict[str, Any] = {}
        self._data_files: set[str] = set()
        location = files.storage.location
        table = TileTable(location)
        for name in metadata_names:
            with as_damage(files.storage.path(name)):
                self._add_metadata(table, name)
        if metadata_names != [_METADATA]:
            _check_every_rank(files.storage, names, metadata_names)
        with as_damage(files.storage.path(metadata_names[0])):
            self._fill(table)

        # Its own trainer adds this, and names each step's folder.
        table.make_optional("extra_state")
        super().__init__(
            table,
            format="hyper-parallel",
            optimizer_conventions=ALL_CONVENTIONS,
            unchecked=_UNCHECKED,
            step=step_in_name(location, "global_step_"),
            unread=unread_entries(names, {*metadata_names, *self._data_files}),
        )

    def check_files(self, rank: int = 0, world_size: int = 1) -> None:
        for name in sorted(filter(_TENSOR_FILE.fullmatch, self._data_files))[rank::world_size]:
            self._open_tensors(name)

    def _add_metadata(self, table: TileTable, file: str) -> None:
        path = self._files.storage.path(file)
        metadata = unpickle(io.BytesIO(self._files.whole(file)), path, _MAX_METADATA_ITEMS).attributes
        self._paths |= metadata.get("planner_data") or {}
        places = {}
        for index, place in metadata["storage_data"].items():
            places[index.attributes["fqn"], tuple(index.attributes.get("offset") or ())] = place.attributes
            self._data_files.add(place.attributes["relative_path"])
        for name, entry in metadata["state_dict_metadata"].items():
            if "chunks" in entry.attributes:
                self._add_chunks(name, entry.attributes, places)
                continue
            payload = self._payload(places[name, ()])
            if self._payloads.setdefault(name, payload) != payload:
                table.notes.append(f"{name} differs between the ranks, and the first rank's is read")

    def _add_chunks(self, name: str, entry: dict[str, Any], places: dict[Any, dict[str, Any]]) -> None:
        recorded_dtype = entry["properties"].attributes["dtype"]  # as `torch.float32`, or as MindSpore's `Float32`
        dtype = recorded_dtype.rpartition(".")[2].lower()
        if dtype not in dtypes.DTYPES:
            raise UnsupportedFormatError(f"{name!r} has the dtype {recorded_dtype:.40}, which hyperpar lacks")
        tensor = StoredTensor(tuple(map(int, entry["size"])), dtype)
        first, tiles = self._tensors.setdefault(name, (tensor, []))
        if first != tensor:
            raise DamagedError(f"the ranks of {self._files.storage.location} have {name!r} as {first} and as {tensor}")
        for chunk in entry["chunks"]:
            box = Box(tuple(map(int, chunk.attributes["offsets"])), tuple(map(int, chunk.attributes["sizes"])))
            if box.volume:
                place = places[name, box.offset]
                file = place["relative_path"]
                read_into = partial(self._read, file, place.get("tensor_key") or name, StoredTensor(box.size, dtype))
                tiles.append(ForeignTile(box, file, read_into))

    def _payload(self, place: dict[str, Any]) -> bytes:
        file = self._files.open(place["relative_path"])
        check_metadata_size(place["length"], file.path)
        if place["offset"] + place["length"] > file.size:
            raise truncated(file)
        return bytes(file.read(place["offset"], place["length"]))

    def _fill(self, table: TileTable) -> None:
        paths = []
        for name, (tensor, tiles) in self._tensors.items():
            table.add(name, tensor, tiles)
            position = self._position(name)
            table.origins[name] = Origin(list(position.path))
            paths.append(position.path)
        for name, payload in self._payloads.items():
            # Bytes are stored as they are, and anything else is pickled.
            is_pickle = payload.startswith(_PICKLE_START) and payload.endswith(b".")
            value = unpickle(io.BytesIO(payload), f"{name} in {table.location}") if is_pickle else payload
            paths += add_tree(table, value, _METADATA, self._position(name))
        table.containers = containers_along(paths)

    def _position(self, name: str) -> Position:
        """Newer releases flatten nested containers, and record the keys that led to each entry."""
        position = Position()
        for key in self._paths.get(name) or (name,):
            position = position.child("list" if type(key) is int else "dict", key)
        return position

    def _read(self, file: str, key: str, expected: StoredTensor, region: Box, out: Array) -> None:
        reader = self._open_tensors(file)  # early releases wrote it with `torch.save`, in spite of its name
        found = reader.metadata.tensors.get(key)
        if found != expected:
            raise DamagedError(f"expected a chunk of {expected} in {reader.metadata.location}, found {found}")
        reader.read_into(key, region, out)


def _check_every_rank(storage: Storage, names: Sequence[str], metadata_names: Sequence[str]) -> None:
    """Each rank writes its own metadata last."""
    finished = {int(match[1] or match[2]) for match in map(_RANK_METADATA.fullmatch, metadata_names) if match}
    begun = {int(match[1]) for match in map(_TENSOR_FILE.fullmatch, names) if match}
    unfinished = sorted(begun - finished)
    if unfinished:
        raise DamagedError(
            f"{storage.path(f'_rank{unfinished[0]}_.safetensors')} has no metadata: that rank's save did not finish, "
            "or a copy left it out"
        )
