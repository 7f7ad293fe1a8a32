"""Finds out what is at a path, and opens it."""

import os

from hyperpar.checkpoint.foreign import foreign_formats
from hyperpar.checkpoint.format.manifest import MANIFEST_NAME
from hyperpar.checkpoint.format.reader import NativeSource
from hyperpar.checkpoint.run.steps import Steps
from hyperpar.checkpoint.saving.directory import is_committed, is_own_file
from hyperpar.checkpoint.source import Source
from hyperpar.errors import DamagedError, InvalidValueError, NotFoundError, UnsupportedFormatError
from hyperpar.rules import Merge, RulesLike, as_rules
from hyperpar.storage import Location, Storage, open_storage

_SHOWN_NAMES = 5


def open_source(location: Location) -> Source:
    """A run's directory stands for its latest step."""
    storage = open_storage(location)
    if is_committed(storage):
        return NativeSource(storage)
    kind = storage.kind()
    if kind is None:
        raise NotFoundError(f"there is no checkpoint at {storage.location}: the path does not exist")
    if kind == "file":
        return _open_file(os.fsdecode(storage.location if isinstance(location, Storage) else location))
    steps = Steps(storage)
    if saved := steps.saved():
        return steps.open(saved[0])
    names = storage.names()
    if any(map(is_own_file, names)):
        raise DamagedError(
            f"{storage.location} has data files but no {MANIFEST_NAME}: the save did not finish, or the manifest was "
            "lost. Use another checkpoint"
        )
    if (source := _open_foreign(storage, None)) is not None:
        return source
    found = ", ".join(names[:_SHOWN_NAMES]) + (", ..." if len(names) > _SHOWN_NAMES else "") if names else "nothing"
    raise NotFoundError(
        f"there is no checkpoint in {storage.location}: expected {MANIFEST_NAME} or the files of a known format "
        f"({', '.join(foreign_formats())}), found {found}"
    )


def open_merged(location: Location, rules: RulesLike) -> Source:
    merges = as_rules(rules)
    if others := [rule for rule in merges if not isinstance(rule, Merge)]:
        raise InvalidValueError(f"only merge rules apply here, found {others[0]!r:.80}; use the others with convert")
    return open_source(location).merged(merges, lambda name: False)


def _open_file(path: str) -> Source:
    folder, slash, name = path.rstrip("/").rpartition("/")
    storage = open_storage(folder or slash or ".")
    if name == MANIFEST_NAME or is_own_file(name):
        raise UnsupportedFormatError(f"{storage.path(name)} is a file of a checkpoint; give the checkpoint's directory")
    if (source := _open_foreign(storage, name)) is not None:
        return source
    file = storage.open(name)
    found = f"starts with {bytes(file.read(0, min(file.size, 16)))!r}" if file.size else "is empty, as if truncated"
    raise UnsupportedFormatError(
        f"{file.path} is a file in an unknown format: it {found}. The formats are: {', '.join(foreign_formats())}"
    )


def _open_foreign(storage: Storage, file: str | None) -> Source | None:
    sources = (form.open(storage, file) for form in foreign_formats().values())
    return next((source for source in sources if source is not None), None)
