"""Finds out what is at a path, and opens it."""

import os
from collections.abc import Iterable

from hyperpar.checkpoint.survey import RunView, look_at_run, open_latest
from hyperpar.errors import DamagedError, InvalidValueError, NotFoundError, UnsupportedFormatError
from hyperpar.formats.native.directory import is_committed, is_own_file
from hyperpar.formats.native.manifest import MANIFEST_NAME
from hyperpar.formats.native.reader import open_native
from hyperpar.formats.reader import Reader
from hyperpar.formats.registry import Format, installed_formats
from hyperpar.formats.source import as_reader
from hyperpar.rules import Merge, RulesLike, as_rules
from hyperpar.state.names import NO_NAMES
from hyperpar.storage import Location, Storage, open_storage

_SHOWN_NAMES = 5


def open_checkpoint(location: Location) -> Reader:
    """Opens a checkpoint in any format. A run's directory stands for its latest step that is whole.

    Args:
        location: A path, a URL or a storage.

    Returns:
        Its reader.

    Raises:
        NotFoundError: If nothing there is a checkpoint.
        DamagedError: If it is one, but not whole.
        UnsupportedFormatError: If it is in a form that cannot be read.
    """
    storage = open_storage(location)
    # The native format always comes first. Asking for the others imports them, which takes longer than a small load.
    reader = open_native(storage, None)
    if reader is not None:
        return reader
    kind = storage.kind()
    if kind is None:
        raise NotFoundError(f"there is no checkpoint at {storage.location}: the path does not exist")
    if kind == "file":
        return _open_file(storage.location if isinstance(location, Storage) else os.fsdecode(location))
    run = find_run(storage)
    return _open_directory(storage) if run is None else open_latest(run).result


def find_run(location: Location) -> RunView | None:
    """The run that `open_checkpoint` would take a path for, if it would."""
    storage = open_storage(location)
    if is_committed(storage) or storage.kind() != "directory":
        return None
    run = look_at_run(storage)
    if run.own is not None and run.own.pointed_at() is not None:
        return run
    latest = run.survey().latest
    return run if latest is not None and run.stores[latest.store_name].stands_for_directory() else None


def split_path(path: str) -> tuple[Storage, str]:
    """The directory that holds something, and its name there."""
    folder, slash, name = path.rstrip("/").rpartition("/")
    return open_storage(folder or slash or "."), name


def open_joined(location: Location, rules: RulesLike) -> Reader:
    """As `open_checkpoint`, with the ranks' parts joined by `Merge` rules where the format needs that."""
    merges = as_rules(rules)
    for rule in merges:
        if not isinstance(rule, Merge):
            raise InvalidValueError(f"only merge rules apply here, found {rule!r:.80}; use the others with convert")
    return open_checkpoint(location).joined(merges, NO_NAMES)


def _open_directory(storage: Storage) -> Reader:
    formats = _other_formats()
    names = storage.names()
    if any(map(is_own_file, names)):
        raise DamagedError(
            f"{storage.location} has data files but no {MANIFEST_NAME}: the save did not finish, or the manifest was "
            "lost. Use another checkpoint"
        )
    reader = _first_that_opens(formats, storage, None)
    if reader is not None:
        return reader
    shown = names if len(names) <= _SHOWN_NAMES else [*names[:_SHOWN_NAMES], "..."]
    raise NotFoundError(
        f"there is no checkpoint in {storage.location}: expected {MANIFEST_NAME} or the files of a known format "
        f"({_listed(formats)}), found {', '.join(shown) or 'nothing'}"
    )


def _open_file(path: str) -> Reader:
    formats = _other_formats()
    storage, name = split_path(path)
    if name == MANIFEST_NAME or is_own_file(name):
        raise UnsupportedFormatError(f"{storage.path(name)} is a file of a checkpoint; give the checkpoint's directory")
    reader = _first_that_opens(formats, storage, name)
    if reader is not None:
        return reader
    file = storage.open(name)
    found = f"starts with {bytes(file.read(0, min(file.size, 16)))!r}" if file.size else "is empty, as if truncated"
    raise UnsupportedFormatError(
        f"{file.path} is a file in an unknown format: it {found}. The formats are: {_listed(formats)}"
    )


def _other_formats() -> list[Format]:
    _native, *others = installed_formats().values()
    return others


def _first_that_opens(formats: Iterable[Format], storage: Storage, file: str | None) -> Reader | None:
    for candidate in formats:
        opened = candidate.open(storage, file)
        if opened is not None:
            return as_reader(opened)
    return None


def _listed(formats: Iterable[Format]) -> str:
    return ", ".join(candidate.name for candidate in formats)
