"""The few operations that a checkpoint needs from a file system or an object store."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property

from hyperpar.errors import AlreadyExistsError, HyperparError, NotFoundError, StorageError
from hyperpar.storage.traffic import Traffic

Write = Callable[[memoryview | bytes], object]


class RangeReader(ABC):
    """An open file. Safe to use from several threads."""

    path: str
    size: int
    remote = False
    """Whether each read is a round trip, so that reads are worth merging and running ahead."""

    @abstractmethod
    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fills all of `buffer`, or raises."""

    def read(self, offset: int, length: int) -> bytearray:
        data = bytearray(length)
        self.read_into(offset, memoryview(data))
        return data


class Storage(ABC):
    """One directory, which need not exist yet. Failures are raised as hyperpar's errors."""

    location: str
    """For people: a URL's secrets are hidden, so use `child` rather than opening this again."""
    remote = False

    @cached_property
    def traffic(self) -> Traffic:
        """Shared with the storage's children."""
        return Traffic()

    def path(self, name: str) -> str:
        return f"{self.location.rstrip('/')}/{name}"

    @abstractmethod
    def child(self, name: str) -> "Storage": ...

    @abstractmethod
    def kind(self) -> str | None:
        """`directory` or `file`; None if nothing is at this location."""

    @abstractmethod
    def names(self) -> list[str]:
        """The files and directories directly inside; none if the directory does not exist."""

    @abstractmethod
    def size(self, name: str) -> int | None:
        """None if there is no such file."""

    @abstractmethod
    def open(self, name: str) -> RangeReader: ...

    @abstractmethod
    def make(self) -> None:
        """Creates the directory, durably, if it is missing."""

    @abstractmethod
    def create(self, name: str, size: int) -> AbstractContextManager[Write]:
        """A new file, written in order. Its contents are durable once the block ends."""

    @abstractmethod
    def publish(self, name: str, data: bytes, *, replace: bool = True) -> None:
        """Writes a small file all at once and durably, after every file created before it."""

    @abstractmethod
    def delete(self, names: list[str]) -> None:
        """Removes those of the files that exist."""

    @abstractmethod
    def remove_if_empty(self) -> None: ...


Location = str | os.PathLike[str] | Storage


@contextmanager
def storage_errors(action: str, path: str) -> Iterator[None]:
    try:
        yield
    except HyperparError:
        raise
    except OSError as error:
        raise storage_error(action, path, error) from error


def storage_error(action: str, path: str, error: Exception) -> HyperparError:
    message = f"cannot {action} {path}: {getattr(error, 'strerror', None) or error}"
    if isinstance(error, FileNotFoundError):
        return NotFoundError(message)
    return AlreadyExistsError(message) if isinstance(error, FileExistsError) else StorageError(message)
