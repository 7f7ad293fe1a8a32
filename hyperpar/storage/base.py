"""The few operations that a checkpoint needs from a file system or an object store."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property

from hyperpar.errors import AlreadyExistsError, HyperparError, NotFoundError, StorageError
from hyperpar.storage.traffic import Traffic

Write = Callable[[memoryview | bytes], object]

_GROUP_BYTES = 4 << 20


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

    def read_scattered(self, offset: int, buffers: Sequence[memoryview]) -> None:
        """Fills several buffers, one after another, from consecutive bytes of the file.

        Overriding this is optional. The default reads small neighbours together, through `read_into`.

        Args:
            offset: Where in the file the first buffer's bytes start.
            buffers: Writable, contiguous, one-dimensional buffers of bytes. Some may be empty.

        Raises:
            DamagedError: The file ends before the last buffer is full, or changed after it was opened.
            StorageError: The store failed.
        """
        for neighbours in _group_small_buffers(buffers):
            length = sum(map(len, neighbours))
            if len(neighbours) == 1:
                self.read_into(offset, neighbours[0])
            else:
                scatter(memoryview(self.read(offset, length)), neighbours)
            offset += length


def scatter(data: memoryview, buffers: Sequence[memoryview]) -> None:
    """Copies consecutive bytes of `data` into each of the buffers in turn."""
    start = 0
    for buffer in buffers:
        end = start + len(buffer)
        buffer[:] = data[start:end]
        start = end


def _group_small_buffers(buffers: Sequence[memoryview]) -> Iterator[list[memoryview]]:
    """Cuts the buffers into groups of at most `_GROUP_BYTES`, in order. A larger buffer is a group of its own."""
    group: list[memoryview] = []
    group_bytes = 0
    for buffer in buffers:
        if group and group_bytes + len(buffer) > _GROUP_BYTES:
            yield group
            group = []
            group_bytes = 0
        group.append(buffer)
        group_bytes += len(buffer)
    if group:
        yield group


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
