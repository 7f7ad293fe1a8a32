"""The files of another tool's checkpoint, with the usual reasons why one cannot be read."""

import io
import json
from functools import lru_cache, partial
from typing import Any, TypeVar

import msgspec

from hyperpar.errors import DamagedError, NotFoundError, UnsupportedFormatError
from hyperpar.formats.single_pass import read_ahead, read_once
from hyperpar.storage import RangeReader, Storage

T = TypeVar("T")
MAX_METADATA_BYTES = 256 << 20
_MAX_OPEN_FILES = 128
_HEAD_BYTES = 32  # every format is told from the others by these
_LFS_POINTER = b"version https://git-lfs"
_MAX_POINTER_BYTES = 1024


class Files:
    """A directory's files, of which a bounded number are kept open."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        # Only a local file takes a descriptor, and opening a remote one again would take a request.
        self.open = lru_cache(None if storage.remote else _MAX_OPEN_FILES)(partial(_open, storage))

    def head(self, name: str, length: int) -> bytes:
        file = self.open(name)
        return read_ahead(file, 0, min(max(length, _HEAD_BYTES), file.size))[:length]

    def whole(self, name: str) -> bytes:
        file = self.open(name)
        check_metadata_size(file.size, file.path)
        return bytes(read_once(file, 0, file.size))

    def json(self, name: str, schema: type[T]) -> T:
        return decode_json(self.whole(name).removeprefix(b"\xef\xbb\xbf"), schema, self.storage.path(name))

    def python_json(self, name: str) -> dict[str, Any]:
        """An object that Python's `json` wrote, which may hold `NaN` and `Infinity`."""
        try:
            contents = json.loads(self.whole(name))
        except (ValueError, RecursionError) as error:
            raise DamagedError(f"{self.storage.path(name)} is damaged: {error}; download or copy it again") from None
        if not isinstance(contents, dict):
            raise DamagedError(f"{self.storage.path(name)} is damaged: expected an object, found {contents!r:.40}")
        return contents


def _open(storage: Storage, name: str) -> RangeReader:
    leads_outside = name.startswith("/") or ".." in name.split("/")
    if not name or leads_outside or "\0" in name:
        raise DamagedError(f"{storage.location} refers to {name!r}, which is outside its directory")
    try:
        file = storage.open(name)
    except NotFoundError:
        raise DamagedError(f"{storage.path(name)} is missing; download or copy it again") from None
    has_size_of_pointer = len(_LFS_POINTER) <= file.size <= _MAX_POINTER_BYTES
    if has_size_of_pointer and read_ahead(file, 0, len(_LFS_POINTER)) == _LFS_POINTER:
        raise UnsupportedFormatError(f"{file.path} is a Git LFS pointer, not the data; run `git lfs pull`")
    return file


def truncated(file: RangeReader, expected: int | None = None) -> DamagedError:
    sizes = f"it ends at byte {file.size}" if expected is None else f"expected {expected} bytes, found {file.size}"
    return DamagedError(f"{file.path} is truncated: {sizes}; download or copy it again")


def check_metadata_size(size: int, path: str) -> None:
    if size > MAX_METADATA_BYTES:
        raise DamagedError(f"{path} has {size} bytes of metadata, and the limit is {MAX_METADATA_BYTES}")


def decode_json(data: bytes | bytearray, schema: type[T], path: str) -> T:
    try:
        return msgspec.json.decode(data, type=schema)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DamagedError(f"{path} is damaged: {error}; download or copy it again") from None


class Stream(io.RawIOBase):
    """Part of a file, for parsers that want a file object. They may look ahead, or look twice: see `read_ahead`."""

    def __init__(self, file: RangeReader, start: int, length: int) -> None:
        self._file = file
        self._start = start
        self._length = length
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._length}
        self._position = max(0, origins[whence] + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._length - self._position))
        if count:
            memoryview(buffer)[:count] = read_ahead(self._file, self._start + self._position, count)
        self._position += count
        return count
