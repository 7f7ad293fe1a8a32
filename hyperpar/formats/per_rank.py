"""A file of weights from each rank, with `.layout` files that say which box each rank held."""

import re
from functools import partial

from hyperpar.checkpoint.source import Source, StoredTensor
from hyperpar.errors import DamagedError, UnsupportedFormatError
from hyperpar.formats.chunks import Chunk, ChunkedSource
from hyperpar.formats.files import Files
from hyperpar.formats.huggingface import open_any_file
from hyperpar.layout import Box
from hyperpar.layout.entries import Entry, entry_boxes
from hyperpar.layout.files import combine_layout
from hyperpar.storage import Storage

_SUFFIXES = (".safetensors", ".ckpt")
_RANK = re.compile(r"rank[_-]?(\d{1,9})", re.ASCII | re.IGNORECASE)
_NUMBER = re.compile(r"\d{1,9}", re.ASCII)


def open_per_rank(storage: Storage, file: str | None) -> Source | None:
    if file is not None or not any(name.endswith(".layout") for name in storage.names()):
        return None
    if storage.remote:
        raise UnsupportedFormatError(f"{storage.location} has .layout files, which are read only locally; copy it")
    layout, files, names = combine_layout(storage.location), Files(storage), _files_by_rank(storage)
    if odd := sorted(names.keys() ^ set(map(int, layout))):
        lacking = "layout" if odd[0] in names else f"file; expected one such as rank{odd[0]}.safetensors"
        raise DamagedError(f"in {storage.location}, rank {odd[0]} is missing its {lacking}")
    source = ChunkedSource("per-rank", storage.location)
    chunks: dict[str, list[Chunk]] = {}
    tensors: dict[str, StoredTensor] = {}
    for rank, name in sorted(names.items()):
        own, entries = open_any_file(files, name), layout[str(rank)]
        source.unchecked = source.unchecked or own.unchecked
        if absent := [key for key in entries if key not in own.tensors and entry_boxes(entries[key], rank)]:
            raise DamagedError(f"the layout of rank {rank} has {absent[0]!r}, which {own.location} lacks")
        for key, local in own.tensors.items():
            tensor, box = _place(entries.get(key), rank, local, f"{key!r} in {own.location}")
            if tensors.setdefault(key, tensor) != tensor:
                raise DamagedError(f"{key!r} is {tensor} on rank {rank}, but {tensors[key]} on an earlier one")
            chunks.setdefault(key, []).extend([Chunk(box, name, partial(own.read_into, key), rank)] if box else [])
        if differing := [key for key, value in own.values.items() if source.values.setdefault(key, value) != value]:
            raise DamagedError(f"{differing[0]!r} differs between the ranks' files in {storage.location}")
    for key, tensor in tensors.items():
        source.add(key, tensor, chunks[key])
    source.details = {"world_size": len(names)}
    return source


def _place(entry: Entry | None, rank: int, local: StoredTensor, subject: str) -> tuple[StoredTensor, Box | None]:
    """What has no entry counts as replicated, which reading it then checks."""
    if entry is None:
        return local, Box.whole(local.shape)
    boxes = entry_boxes(entry, rank)
    if len(boxes) > 1:
        raise UnsupportedFormatError(f"{subject} is several boxes, in no stated order; save it with hyperpar.save")
    if boxes and StoredTensor(boxes[0].size, entry["type"]) != local:
        raise DamagedError(f"{subject} is {local}, but its layout gives {StoredTensor(boxes[0].size, entry['type'])}")
    return StoredTensor(tuple(entry["full_shape"]), entry["type"]), boxes[0] if boxes else None


def _files_by_rank(storage: Storage) -> dict[int, str]:
    names = storage.names()
    folders = [name for name in names if _RANK.fullmatch(name)]
    names += [f"{folder}/{name}" for folder in folders for name in storage.child(folder).names()]
    found: dict[int, str] = {}
    for name in (name for name in names if name.endswith(_SUFFIXES)):
        numbers = _RANK.findall(name)[:1] or _NUMBER.findall(name)
        if len(numbers) != 1:
            raise UnsupportedFormatError(f"cannot tell whose {storage.path(name)} is; put rank<N> in its name")
        if found.setdefault(int(numbers[0]), name) != name:
            raise DamagedError(f"{found[int(numbers[0])]} and {name} in {storage.location} are one rank's; remove one")
    return found
