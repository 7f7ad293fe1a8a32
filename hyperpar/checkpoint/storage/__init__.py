"""Where checkpoints are kept."""

import os

from hyperpar.checkpoint.storage.base import Location, RangeReader, Storage
from hyperpar.checkpoint.storage.local import LocalStorage
from hyperpar.errors import InvalidValueError

__all__ = ["Location", "RangeReader", "Storage", "open_storage"]


def open_storage(location: Location) -> Storage:
    if isinstance(location, Storage):
        return location
    if not isinstance(location, str | os.PathLike) or not os.fspath(location):
        found = repr(location) if isinstance(location, str) else f"a {type(location).__name__}"
        raise InvalidValueError(f"expected the path of a checkpoint as the first argument, found {found}")
    return LocalStorage(os.fspath(location))
