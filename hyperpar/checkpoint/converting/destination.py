"""Puts a conversion's result at its destination, whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hyperpar.files import sync_directory
from hyperpar.storage import open_storage


@contextmanager
def moved_into_place(destination: Path) -> Iterator[Path]:
    """Gives a path in a hidden directory. What is written there is synced, and then renamed to the destination."""
    open_storage(destination.parent).make()
    hidden = destination.parent / f".{destination.name[:100]}.{os.urandom(4).hex()}.converting"
    hidden.mkdir()
    try:
        yield hidden / destination.name
        for path in hidden.rglob("*"):
            if path.is_dir():
                sync_directory(path)
            else:
                with open(path, "rb") as file:
                    os.fsync(file.fileno())
        os.rename(hidden / destination.name, destination)
        sync_directory(destination.parent)
    finally:
        shutil.rmtree(hidden, ignore_errors=True)
