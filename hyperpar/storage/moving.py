"""Moves a checkpoint's files within one store, so that at every moment they are whole in at least one of two places."""

import os
from collections.abc import Callable, Sequence

from hyperpar.errors import StorageError
from hyperpar.files import sync_directory
from hyperpar.storage.base import Storage, storage_errors
from hyperpar.storage.threads import map_concurrently

Guard = Callable[[], object]
"""Is called just before anything leaves its old place, and may forbid that by raising."""


def move_directory(source: Storage, target: Storage, marker: str, guard: Guard) -> None:
    """Renames a directory where the store can, and otherwise moves its files. A link moves, not what it leads to.

    Args:
        source: The directory.
        target: Its new place. What an interrupted move has left there is used.
        marker: As for `move_files`.
        guard: See `Guard`.
    """
    target.make()
    if not source.remote:
        guard()
        if os.path.islink(source.location):
            _move_link(source.location, target.location)
            return
        if _try_renaming(source.location, target.location):
            return
    names = source.names()
    kinds = map_concurrently(lambda name: source.child(name).kind(), names)
    files = [name for name, kind in zip(names, kinds, strict=True) if kind == "file" and name != marker]
    move_files(source, target, files, marker, guard)
    source.remove_if_empty()


def move_files(source: Storage, target: Storage, names: Sequence[str], marker: str, guard: Guard) -> None:
    """Copies files, and then removes the originals. It needs no rename.

    Args:
        source: The directory that holds them.
        target: The directory for the copies. What an interrupted move has left there is used.
        names: The files, apart from the marker.
        marker: The small file whose presence says that the others are whole. It arrives last, and leaves first.
        guard: See `Guard`.
    """
    target.make()
    map_concurrently(lambda name: _copy_unless_there(source, target, name), names)
    file = source.open(marker)
    target.publish(marker, bytes(file.read(0, file.size)))
    guard()
    source.delete([marker])
    source.delete(list(names))


def _copy_unless_there(source: Storage, target: Storage, name: str) -> None:
    size = source.open(name).size
    if target.size(name) == size:
        return
    target.delete([name])
    source.copy(name, target)
    copied_size = target.size(name)
    if copied_size != size:
        raise StorageError(f"the copy {target.path(name)} should have {size} bytes, found {copied_size}; try again")


def _try_renaming(source: str, target: str) -> bool:
    """A mounted bucket may have no rename, and the target may be on another disk."""
    try:
        os.rename(source, target)
    except OSError:
        return False
    with storage_errors("move", source):
        sync_directory(os.path.dirname(target))
        sync_directory(os.path.dirname(source))
    return True


def _move_link(source: str, target: str) -> None:
    """A relative link would lead elsewhere from its new place, so an absolute one is made."""
    with storage_errors("move", source):
        if not os.path.islink(target):
            os.rmdir(target)
            os.symlink(os.path.realpath(source), target)
            sync_directory(os.path.dirname(target))
        os.unlink(source)
