"""Finds out what is at a path, and opens it."""

from hyperpar.checkpoint.format.manifest import MANIFEST_NAME
from hyperpar.checkpoint.format.reader import NativeSource
from hyperpar.checkpoint.run.steps import Steps
from hyperpar.checkpoint.saving.directory import is_committed, is_own_file
from hyperpar.checkpoint.source import Source
from hyperpar.checkpoint.storage import Location, open_storage
from hyperpar.errors import DamagedError, NotFoundError, UnsupportedFormatError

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
        raise UnsupportedFormatError(f"{storage.location} is a file; give the checkpoint's directory")
    steps = Steps(storage)
    if saved := steps.saved():
        return steps.open(saved[0])
    names = storage.names()
    if any(map(is_own_file, names)):
        raise DamagedError(
            f"{storage.location} has data files but no {MANIFEST_NAME}: the save did not finish, or the manifest was "
            "lost. Use another checkpoint"
        )
    found = ", ".join(names[:_SHOWN_NAMES]) + (", ..." if len(names) > _SHOWN_NAMES else "") if names else "nothing"
    raise NotFoundError(f"there is no checkpoint in {storage.location}: expected {MANIFEST_NAME}, found {found}")
