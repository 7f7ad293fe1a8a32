"""Local and shared POSIX file systems."""

import ctypes
import errno
import os
import stat
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

from hyperpar.errors import DamagedError, StorageError
from hyperpar.files import sync_directory
from hyperpar.storage.base import RangeReader, Storage, Write, storage_error, storage_errors
from hyperpar.storage.traffic import Traffic

_BUFFERS_PER_CALL = 1024  # IOV_MAX on Linux, macOS and the BSDs
_WRITE_BUFFER_BYTES = 128 << 10  # gathers small tensors; whole blocks go straight from their views
_WRITEBACK_BYTES = 8 << 20
_START_WRITEBACK = 2  # SYNC_FILE_RANGE_WRITE


class LocalFile(RangeReader):
    def __init__(self, path: str, traffic: Traffic) -> None:
        self.path = path
        self._count_read = traffic.add_read
        with storage_errors("open", path):
            self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # opening a pipe must not hang
            weakref.finalize(self, os.close, self._descriptor)
            status = os.fstat(self._descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise DamagedError(f"expected {path} to be a regular file")
        self.size = status.st_size

    def read_into(self, offset: int, buffer: memoryview) -> None:
        # A load may call this for every tensor, so the usual case is one system call and little else.
        length = len(buffer)
        self._count_read(length)
        try:
            received = os.preadv(self._descriptor, (buffer,), offset)
            if received != length:
                self._finish_short_read(offset, (buffer,), received)
        except OSError as error:
            raise storage_error("read", self.path, error) from error

    def read_scattered(self, offset: int, buffers: Sequence[memoryview]) -> None:
        try:
            for first in range(0, len(buffers), _BUFFERS_PER_CALL):
                batch = buffers[first : first + _BUFFERS_PER_CALL]
                length = sum(map(len, batch))
                self._count_read(length)
                received = os.preadv(self._descriptor, batch, offset)
                if received != length:
                    self._finish_short_read(offset, batch, received)
                offset += length
        except OSError as error:
            raise storage_error("read", self.path, error) from error

    def _finish_short_read(self, offset: int, buffers: Sequence[memoryview], received: int) -> None:
        """Goes on with a read at `offset` that has filled only the first `received` bytes of the buffers.

        Linux stops a read at 2 GiB, and a network file system may stop one anywhere.
        """
        unfilled = _skip_bytes(buffers, received)
        offset += received
        while unfilled:
            received = os.preadv(self._descriptor, unfilled, offset)
            if received == 0:
                raise DamagedError(f"{self.path} is truncated: it ends at byte {offset}, before its data does")
            unfilled = _skip_bytes(unfilled, received)
            offset += received


def _skip_bytes(buffers: Sequence[memoryview], count: int) -> list[memoryview]:
    """What is left of the buffers after their first `count` bytes."""
    for index, buffer in enumerate(buffers):
        if count < len(buffer):
            # Slicing a bytearray would copy it, and the copy would be filled in its place.
            return [memoryview(buffer)[count:], *buffers[index + 1 :]]
        count -= len(buffer)
    return []


class _Writer:
    """Has the disk start on what is written, so that the final fsync finds little left to do."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._written, self._started = file, 0, 0

    def write(self, data: memoryview | bytes) -> None:
        self._written += self._file.write(data)
        if self._written - self._started >= _WRITEBACK_BYTES:
            if (sync_file_range := _sync_file_range()) is not None:  # a hint only: fsync reports any failure
                sync_file_range(self._file.fileno(), self._started, self._written - self._started, _START_WRITEBACK)
            self._started = self._written


@cache
def _sync_file_range() -> Callable[[int, int, int, int], int] | None:
    function = getattr(ctypes.CDLL(None), "sync_file_range", None) if sys.platform == "linux" else None
    if function is not None:
        function.argtypes = (ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint)
    return function


class LocalStorage(Storage):
    def __init__(self, location: str) -> None:
        # Absolute, so that a background save is not affected by a change of working directory.
        self.location = str(Path(location).expanduser().absolute())

    def child(self, name: str) -> Storage:
        child = LocalStorage(self.path(name))
        child.traffic = self.traffic
        return child

    def kind(self) -> str | None:
        with storage_errors("look at", self.location), suppress(FileNotFoundError, NotADirectoryError):
            return "directory" if stat.S_ISDIR(os.stat(self.location).st_mode) else "file"
        return None

    def names(self) -> list[str]:
        with storage_errors("list", self.location), suppress(FileNotFoundError):
            return sorted(os.listdir(self.location))
        return []

    def size(self, name: str) -> int | None:
        with storage_errors("look at", self.path(name)), suppress(FileNotFoundError, NotADirectoryError):
            return os.stat(self.path(name)).st_size
        return None

    def open(self, name: str) -> RangeReader:
        return LocalFile(self.path(name), self.traffic)

    def make(self) -> None:
        if self.kind() == "file":
            raise StorageError(f"{self.location} is a file, but a checkpoint is a directory; choose another path")
        directory = Path(self.location)
        with storage_errors("create", self.location):
            missing = [path for path in (directory, *directory.parents) if not path.exists()]
            directory.mkdir(parents=True, exist_ok=True)
            for created in missing:
                sync_directory(created.parent)

    @contextmanager
    def create(self, name: str, size: int) -> Iterator[Write]:
        with storage_errors("write", self.path(name)), open(self.path(name), "xb", _WRITE_BUFFER_BYTES) as file:
            yield _Writer(file).write
            file.flush()
            os.fsync(file.fileno())
        self.traffic.add(1, bytes_written=size)

    def publish(self, name: str, data: bytes, *, replace: bool = True) -> None:
        draft = f"{name}.{os.urandom(8).hex()}.tmp"
        try:
            with self.create(draft, len(data)) as write:
                write(data)
            with storage_errors("write", self.path(name)):
                sync_directory(self.location)
                (os.replace if replace else _rename_exclusively)(self.path(draft), self.path(name))
                sync_directory(self.location)
        finally:
            with suppress(OSError):
                os.unlink(self.path(draft))

    def delete(self, names: list[str]) -> None:
        for name in names:
            with storage_errors("remove", self.path(name)), suppress(FileNotFoundError):
                os.unlink(self.path(name))

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            os.rmdir(self.location)


def _rename_exclusively(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError as error:
        # Without hard links, the best on offer is to look first.
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS) or os.path.lexists(target):
            raise
        os.replace(source, target)
