"""Rank 0's duties in a checkpoint's directory: making room, committing, and clearing up.

Each save names its files after an id of its own, so it never touches the files of the checkpoint it replaces.
"""

import logging
import os
import re
from contextlib import suppress

from hyperpar.checkpoint.format.manifest import MANIFEST_NAME, Manifest, encode_manifest
from hyperpar.checkpoint.naming import LATEST_POINTER
from hyperpar.errors import AlreadyExistsError, HyperparError, StorageError, name_ranks
from hyperpar.storage import Storage

_log = logging.getLogger("hyperpar")
_OWN_FILE = re.compile(
    rf"(?:data-[0-9a-f]{{16}}-\d+\.(?:safetensors|receipt)|{re.escape(MANIFEST_NAME)}(?=\.))(?:\.[0-9a-f]{{16}}\.tmp)?"
)


def new_save_id() -> str:
    return os.urandom(8).hex()


def data_file_name(save_id: str, rank: int) -> str:
    return f"data-{save_id}-{rank:05d}.safetensors"


def receipt_name(save_id: str, rank: int) -> str:
    return f"data-{save_id}-{rank:05d}.receipt"


def is_own_file(name: str) -> bool:
    return _OWN_FILE.fullmatch(name) is not None


def is_committed(storage: Storage) -> bool:
    return storage.size(MANIFEST_NAME) is not None


def make_room(storage: Storage, overwrite: bool) -> None:
    if not overwrite and is_committed(storage):
        raise AlreadyExistsError(
            f"there is already a checkpoint at {storage.location}; pass overwrite=True to replace it"
        )
    if storage.size(LATEST_POINTER) is not None:
        raise AlreadyExistsError(
            f"{storage.location} is a run's directory, whose steps this would hide; save into a folder within it"
        )
    storage.make()


def commit(storage: Storage, manifest: Manifest, overwrite: bool) -> None:
    data = encode_manifest(manifest)
    names = set(storage.names())
    files = {rank: file for rank, file in enumerate(manifest.files) if file is not None}
    # A network file system's listing can lag behind, so ask again by name.
    if unseen := [rank for rank, file in files.items() if file.name not in names and storage.size(file.name) is None]:
        raise StorageError(
            f"rank 0 cannot see the data of {name_ranks(unseen)} in {storage.location}; "
            "every rank must save to the same directory, on storage that they share"
        )
    storage.publish(MANIFEST_NAME, data, replace=overwrite)
    try:
        storage.delete([name for name in names - {file.name for file in files.values()} if is_own_file(name)])
    except HyperparError as error:
        _log.warning("the checkpoint is saved, but older files remain: %s", error)


def abandon(storage: Storage, save_id: str) -> None:
    """Removes the files of a save that will never be committed, as far as the storage allows."""
    with suppress(HyperparError):
        storage.delete([name for name in storage.names() if save_id in name and is_own_file(name)])
        storage.remove_if_empty()


def remove(storage: Storage) -> None:
    """The manifest goes first, so that a crash leaves no checkpoint with missing data. Others' files stay."""
    storage.delete([MANIFEST_NAME])
    storage.delete([name for name in storage.names() if is_own_file(name)])
    storage.remove_if_empty()
