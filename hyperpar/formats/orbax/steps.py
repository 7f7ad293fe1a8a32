"""Finds the steps that Orbax has saved in a directory, and tells which of them it finished.

On a file system, Orbax writes a step under a temporary name and then renames it. On GCS, or if asked to, it writes in
place and ends with a commit file. Recent releases write that file in either case.
"""

import re
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

from hyperpar.errors import DamagedError, HyperparError, UnsupportedFormatError
from hyperpar.formats.flax.reading import STEP_PREFIX
from hyperpar.formats.flax.training_views import OPTIMIZER_KEYS
from hyperpar.formats.found_steps import FoundStep
from hyperpar.formats.orbax.checkpoint import open_finished, read_description
from hyperpar.formats.orbax.tree_metadata import CHECKPOINT_FILE, COMMIT_FILE, INDEX_FILE, TREE_FILE
from hyperpar.formats.orbax.trees import Tree, is_tree
from hyperpar.formats.reader import Reader
from hyperpar.formats.step_names import LATEST_POINTER, parse_step_name
from hyperpar.state.names import some_names
from hyperpar.storage import Storage
from hyperpar.storage.threads import map_concurrently

TEMPORARY_SUFFIX = ".orbax-checkpoint-tmp"

_NUMBERED = re.compile(r"(?P<prefix>|[^.].*_|.*?[a-z]-?)(?P<step>\d{1,18})", re.ASCII | re.IGNORECASE)
_GCS_SCHEMES = ("gs://", "gcs://")
_MANAGER_METADATA = "metadata"
_MAX_ITEMS = 8


class Folder(NamedTuple):
    """A folder that Orbax has written, or has begun to."""

    name: str
    prefix: str
    step: int
    storage: Storage
    entries: Sequence[str]


def parse_name(name: str) -> tuple[str, int] | None:
    """A manager puts an underscore after its prefix. Flax does not, so there the prefix must tell."""
    match = _NUMBERED.fullmatch(name)
    if match is None or TEMPORARY_SUFFIX in name:
        return None
    prefix = match["prefix"]
    fits = not prefix or (prefix.endswith("_") and not prefix.endswith("rank_")) or STEP_PREFIX.fullmatch(prefix)
    return (prefix, int(match["step"])) if fits else None


def find_orbax_steps(storage: Storage, names: Sequence[str]) -> list[FoundStep]:
    # A manager can be told to use hyperpar's own names. Once hyperpar has saved, those are its own to look at.
    if LATEST_POINTER in names:
        names = [name for name in names if parse_step_name(name) is None]
    folders = find_folders(storage, names)
    series = {folder.prefix: folder for folder in folders}
    runs = {prefix for prefix, folder in series.items() if is_step_of_a_run(folder)}
    return finished_steps(storage, names, [folder for folder in folders if folder.prefix in runs])


def find_folders(storage: Storage, names: Iterable[str]) -> list[Folder]:
    """Orbax's folders with a number in their name, in the order of the numbers."""
    numbered = {name: parsed for name in names if (parsed := parse_name(name)) is not None}

    def look(name: str) -> Folder | None:
        child = storage.child(name)
        entries = _listing(child)
        return Folder(name, *numbered[name], child, entries) if is_written_by_orbax(child, entries) else None

    looked_at = map_concurrently(look, numbered) if storage.remote and numbered else map(look, numbered)
    return sorted((folder for folder in looked_at if folder is not None), key=lambda folder: folder.step)


def finished_steps(storage: Storage, names: Sequence[str], folders: Sequence[Folder]) -> list[FoundStep]:
    finished = []
    unfinished = temporary_steps(names)
    has_commit_files = False
    for folder in folders:
        # A run that has written commit files does not stop writing them.
        if is_finished(folder.storage, folder.entries, expects_commit_file=has_commit_files):
            finished.append(folder)
        else:
            unfinished[folder.name] = folder.step
        has_commit_files |= COMMIT_FILE in folder.entries

    if len({folder.prefix for folder in finished}) > 1:
        refuse = partial(_refuse_series, storage, finished)
        return [FoundStep(folder.step, folder.name, refuse) for folder in finished]
    unread = [f"the manager's own {_MANAGER_METADATA}/"] if _MANAGER_METADATA in names else []
    return [FoundStep(folder.step, folder.name, partial(_open_step, folder, unfinished, unread)) for folder in finished]


def is_written_by_orbax(storage: Storage, entries: Sequence[str]) -> bool:
    if INDEX_FILE in entries:  # an export may be a manager's whole directory, which is no checkpoint itself
        return CHECKPOINT_FILE in entries
    if CHECKPOINT_FILE in entries or COMMIT_FILE in entries or is_tree(storage, entries):
        return True
    # Early releases left no file of their own beside the items.
    items = [storage.child(entry) for entry in entries if "." not in entry and "rank" not in entry]
    return any(is_tree(item, _listing(item)) for item in items[:_MAX_ITEMS])


def is_finished(storage: Storage, entries: Sequence[str], *, expects_commit_file: bool = False) -> bool:
    if COMMIT_FILE in entries:
        return True
    has_unfinished_item = any(TEMPORARY_SUFFIX in entry for entry in entries)
    if expects_commit_file or has_unfinished_item or storage.location.startswith(_GCS_SCHEMES):
        return False
    try:
        description = read_description(storage, entries)
    except DamagedError:  # the resume then says so, and goes back a step
        return True
    return description is None or description.commit_timestamp_nsecs is not None


def is_step_of_a_run(folder: Folder) -> bool:
    """Pretrained weights may have a name such as `gemma_2`. A manager saves items, and training has an optimizer."""
    if not folder.prefix or STEP_PREFIX.fullmatch(folder.prefix) or not _has_one_tree(folder):
        return True
    try:
        leaves = Tree(folder.storage, folder.entries).metadata.tree_metadata.values()
    except HyperparError:
        return True
    return any(key.key in OPTIMIZER_KEYS for leaf in leaves for key in leaf.key_metadata)


def _has_one_tree(folder: Folder) -> bool:
    return TREE_FILE in folder.entries and INDEX_FILE not in folder.entries


def unfinished_error(storage: Storage) -> DamagedError:
    return DamagedError(
        f"{storage.location} is an Orbax save that did not finish: expected a {COMMIT_FILE} in it, and a name without "
        f"{TEMPORARY_SUFFIX}. Use another checkpoint"
    )


def _listing(storage: Storage) -> list[str]:
    return storage.names() if storage.kind() == "directory" else []


def temporary_steps(names: Iterable[str]) -> dict[str, int]:
    parsed = {name: parse_name(name.partition(TEMPORARY_SUFFIX)[0]) for name in names if TEMPORARY_SUFFIX in name}
    return {name: found[1] for name, found in parsed.items() if found is not None}


def _open_step(folder: Folder, unfinished: dict[str, int], unread: Sequence[str]) -> Reader:
    later = [name for name, step in unfinished.items() if step > folder.step]
    notes = [f"passed over {some_names(later)}, which Orbax did not commit"] if later else []
    entries = folder.storage.names()  # it may have changed since it was found
    description = read_description(folder.storage, entries)
    return open_finished(folder.storage, entries, description, folder.step, notes, unread)


def _refuse_series(storage: Storage, folders: Sequence[Folder]) -> Reader:
    raise UnsupportedFormatError(
        f"{storage.location} holds several series of Orbax checkpoints "
        f"({some_names([folder.name for folder in folders])}); name one of them. To continue from it, give a "
        "Checkpointer a new directory, and resume with start=StartingPoint(path, everything=True)"
    )
