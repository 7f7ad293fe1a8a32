"""Recognises an Orbax checkpoint, or a directory of them."""

from collections.abc import Sequence

from hyperpar.formats.orbax.checkpoint import open_finished, read_description
from hyperpar.formats.orbax.steps import (
    TEMPORARY_SUFFIX,
    Folder,
    find_folders,
    finished_steps,
    is_finished,
    is_step_of_a_run,
    is_written_by_orbax,
    parse_name,
    temporary_steps,
    unfinished_error,
)
from hyperpar.formats.orbax.tree_metadata import CHECKPOINT_FILE
from hyperpar.formats.orbax.trees import is_tree
from hyperpar.formats.reader import Reader
from hyperpar.storage import Storage

_WEIGHTS = (".safetensors", ".bin", ".pt", ".ckpt", ".msgpack")


def open_orbax(storage: Storage, file: str | None) -> Reader | None:
    if file is not None:
        return None
    names = storage.names()
    name = storage.location.rstrip("/").rpartition("/")[2]
    parsed = parse_name(name)
    if CHECKPOINT_FILE in names or is_tree(storage, names):
        is_step = parsed is not None and is_step_of_a_run(Folder(name, *parsed, storage, names))
        return _open_one(storage, names, parsed[1] if parsed is not None and is_step else None)

    folders = find_folders(storage, names)
    if folders:
        return _open_latest(storage, names, folders)
    if parsed is not None and is_written_by_orbax(storage, names):
        return _open_one(storage, names, parsed[1])
    unfinished = temporary_steps(names)
    if unfinished and not any(name.endswith(_WEIGHTS) for name in names):
        raise unfinished_error(storage.child(max(unfinished, key=unfinished.__getitem__)))
    return None


def _open_one(storage: Storage, names: Sequence[str], step: int | None) -> Reader:
    description = read_description(storage, names)
    # An item's own folder need not say whether its step was finished.
    is_item = description is None and is_tree(storage, names)
    is_unfinished = not is_item and not is_finished(storage, names)
    if is_unfinished or TEMPORARY_SUFFIX in storage.location:
        raise unfinished_error(storage)
    return open_finished(storage, names, description, step)


def _open_latest(storage: Storage, names: Sequence[str], folders: Sequence[Folder]) -> Reader:
    """For a directory that is no run, since its steps are unfinished or hold only weights."""
    steps = finished_steps(storage, names, folders)
    if not steps:
        raise unfinished_error(folders[-1].storage)
    latest = storage.child(steps[-1].entry)
    is_one_series = len({folder.prefix for folder in folders}) == 1
    return _open_one(latest, latest.names(), None) if is_one_series else steps[-1].open()
