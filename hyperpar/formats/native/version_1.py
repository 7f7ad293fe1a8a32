"""The manifest of format version 1. This is frozen: checkpoints of that version must open for ever."""

from typing import Any

import msgspec

from hyperpar.formats.native.schema import BlockBytes, FileEntry, Manifest, TensorEntry
from hyperpar.metadata import Origin
from hyperpar.reshard.tiling import Count, Positive, Tiling


class _FileEntry(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    size: Count
    header_bytes: Count
    header_checksum: str
    index_offset: Count
    index_checksum: str
    tiles: Count


class _Manifest(msgspec.Struct, forbid_unknown_fields=True):
    platform: str
    world_size: Positive
    block_bytes: BlockBytes
    files: list[_FileEntry | None]
    """By the rank that wrote it."""
    tilings: list[Tiling]
    tensors: dict[str, TensorEntry]
    ties: dict[str, str] = {}
    values: dict[str, Any] = {}
    origins: dict[str, Origin] = {}
    per_rank: dict[str, list[Count]] = {}
    save_id: str = ""
    step: Count | None = None


def decode_body(body: msgspec.Raw) -> Manifest:
    """Reads the body of a version 1 manifest, and migrates it.

    Raises:
        msgspec.DecodeError: If it is not one.
    """
    old = msgspec.json.decode(body, type=_Manifest)
    if len(old.files) != old.world_size:
        raise msgspec.ValidationError(f"it has {len(old.files)} file entries for {old.world_size} ranks")
    fields = msgspec.structs.asdict(old)
    fields["files"] = [
        None if file is None else FileEntry(**msgspec.structs.asdict(file), rank=rank)
        for rank, file in enumerate(old.files)
    ]
    # Version 1 gives a converted checkpoint the platform "numpy", for which every optimizer convention is tried.
    return Manifest(**fields)
