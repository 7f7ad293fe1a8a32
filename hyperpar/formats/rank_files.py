"""A file of weights from each rank, with `.layout` files that say which box each rank held."""

import re
from collections.abc import Mapping
from functools import partial

from hyperpar.errors import DamagedError, UnsupportedFormatError
from hyperpar.formats.any_file import open_any_file
from hyperpar.formats.files import Files
from hyperpar.formats.mindspore_runs.file_names import is_step_file
from hyperpar.formats.mindspore_runs.flat import Flat, is_pytorchs
from hyperpar.formats.mindspore_runs.progress import progress_of
from hyperpar.formats.mindspore_runs.views import show
from hyperpar.formats.optimizers import ALL_CONVENTIONS
from hyperpar.formats.reader import Reader
from hyperpar.formats.tiles import ForeignTile, TiledReader, TileTable, first_unchecked
from hyperpar.layout import Box
from hyperpar.layout.entries import Entry, entry_boxes
from hyperpar.layout.files import combine_layout
from hyperpar.metadata import Metadata, StoredTensor
from hyperpar.storage import Storage

_SUFFIXES = (".safetensors", ".ckpt")
_RANK = re.compile(r"rank[_-]?(\d{1,9})", re.ASCII | re.IGNORECASE)
_NUMBER = re.compile(r"\d{1,9}", re.ASCII)


def open_rank_files(storage: Storage, file: str | None) -> Reader | None:
    if file is not None or not any(name.endswith(".layout") for name in storage.names()):
        return None
    if storage.remote:
        raise UnsupportedFormatError(f"{storage.location} has .layout files, which are read only locally; copy it")
    layouts = {int(rank): entries for rank, entries in combine_layout(storage.location).items()}
    file_names = _file_names_by_rank(storage)
    unpaired = sorted(file_names.keys() ^ layouts.keys())
    if unpaired:
        rank = unpaired[0]
        lacking = "layout" if rank in file_names else f"file; expected one such as rank{rank}.safetensors"
        raise DamagedError(f"in {storage.location}, rank {rank} is missing its {lacking}")

    files = Files(storage)
    readers = {rank: open_any_file(files, name) for rank, name in sorted(file_names.items())}
    table = TileTable(storage.location)
    tensors: dict[str, StoredTensor] = {}
    tiles: dict[str, list[ForeignTile]] = {}
    for rank, reader in readers.items():
        own = reader.metadata
        _check_has_its_shards(own, layouts[rank], rank)
        table.add_annotations(own)
        for name, local in own.tensors.items():
            tensor, box = _place(layouts[rank].get(name), rank, local, f"{name!r} in {own.location}")
            if tensors.setdefault(name, tensor) != tensor:
                raise DamagedError(f"{name!r} is {tensor} on rank {rank}, but {tensors[name]} on an earlier one")
            own_tiles = tiles.setdefault(name, [])
            if box is not None:
                own_tiles.append(ForeignTile(box, file_names[rank], partial(reader.read_into, name), rank))
        for name, value in own.values.items():
            if table.values.setdefault(name, value) != value:
                raise DamagedError(f"{name!r} differs between the ranks' files in {storage.location}")
    for name, tensor in tensors.items():
        table.add(name, tensor, tiles[name])
    whole = TiledReader(
        table,
        format="per-rank",
        optimizer_conventions=ALL_CONVENTIONS,
        unchecked=first_unchecked(readers.values()),
        details={"world_size": len(readers)},
    )
    if not all(_is_mindspores(files, name) for name in file_names.values()):
        return whole
    flat = Flat(whole, {name: array for reader in readers.values() for name, array in reader.arrays.items()})
    return show(flat, progress_of(flat))


def _is_mindspores(files: Files, name: str) -> bool:
    has_its_name = name.endswith(".ckpt") or is_step_file(name.rpartition("/")[2])
    return has_its_name and not is_pytorchs(files, name)


def _check_has_its_shards(own: Metadata, layout: Mapping[str, Entry], rank: int) -> None:
    for name, entry in layout.items():
        if name not in own.tensors and entry_boxes(entry, rank):
            raise DamagedError(f"the layout of rank {rank} has {name!r}, which {own.location} lacks")


def _place(entry: Entry | None, rank: int, local: StoredTensor, subject: str) -> tuple[StoredTensor, Box | None]:
    """The whole tensor, and the box that a rank's file has of it. Without an entry, it counts as replicated."""
    if entry is None:
        return local, Box.whole(local.shape)
    whole = StoredTensor(tuple(entry["full_shape"]), entry["type"])
    boxes = entry_boxes(entry, rank)
    if not boxes:
        return whole, None
    if len(boxes) > 1:
        raise UnsupportedFormatError(f"{subject} is several boxes, in no stated order; save it with hyperpar.save")
    expected = StoredTensor(boxes[0].size, whole.dtype)
    if local != expected:
        raise DamagedError(f"{subject} is {local}, but its layout gives {expected}")
    return whole, boxes[0]


def _file_names_by_rank(storage: Storage) -> dict[int, str]:
    names = storage.names()
    folders = [name for name in names if _RANK.fullmatch(name)]
    in_folders = [f"{folder}/{name}" for folder in folders for name in storage.child(folder).names()]
    found: dict[int, str] = {}
    for name in (*names, *in_folders):
        if not name.endswith(_SUFFIXES):
            continue
        numbers = _RANK.findall(name)[:1] or _NUMBER.findall(name)
        if len(numbers) != 1:
            raise UnsupportedFormatError(f"cannot tell whose {storage.path(name)} is; put rank<N> in its name")
        first_name = found.setdefault(int(numbers[0]), name)
        if first_name != name:
            raise DamagedError(f"{first_name} and {name} in {storage.location} are one rank's; remove one")
    return found
