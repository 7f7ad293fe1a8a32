"""Bytes at a path or a URL.

A `Storage` is one directory on a file system or an object store, and `open_storage` finds the right one for a
location. A plugin adds another kind by subclassing `Storage` and `RangeReader`, and returning a `StorageProvider` from
its `hyperpar_storages` hook.
"""

from hyperpar.storage.base import Location, RangeReader, Storage
from hyperpar.storage.opening import open_storage
from hyperpar.storage.providers import StorageProvider

__all__ = ["Location", "RangeReader", "Storage", "StorageProvider", "open_storage"]
