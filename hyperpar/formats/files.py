"""The files of another tool's checkpoint, with the usual reasons why one cannot be read."""

import io
import zlib
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, TypeVar

import msgspec

from hyperpar.errors import DamagedError, NotFoundError, UnsupportedFormatError
from hyperpar.storage import RangeReader, Storage

T = TypeVar("T")
MAX_METADATA_BYTES = 256 << 20
_MAX_OPEN_FILES = 128
_CRC_BYTES = 1 << 20
_REMOTE_CRC_BYTES = 8 << 20
_LFS_POINTER = b"version https://git-lfs"
_MAX_POINTER_BYTES = 1024


class Files:
    """A directory's files, of which a bounded number are kept open."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.open = lru_cache(_MAX_OPEN_FILES)(lambda name: _open(storage, name))

    def head(self, name: str, length: int) -> bytes:
        file = self.open(name)
        return bytes(file.read(0, min(length, file.size)))

    def whole(self, name: str) -> bytes:
        file = self.open(name)
        check_metadata_size(file.size, file.path)
        return bytes(file.read(0, file.size))

    def json(self, name: str, schema: type[T]) -> T:
        return decode_json(self.whole(name).removeprefix(b"\xef\xbb\xbf"), schema, self.storage.path(name))


def _open(storage: Storage, name: str) -> RangeReader:
    leads_outside = name.startswith("/") or ".." in name.split("/")
    if not name or leads_outside or "\0" in name:
        raise DamagedError(f"{storage.location} refers to {name!r}, which is outside its directory")
    try:
        file = storage.open(name)
    except NotFoundError:
        raise DamagedError(f"{storage.path(name)} is missing; download or copy it again") from None
    has_size_of_pointer = len(_LFS_POINTER) <= file.size <= _MAX_POINTER_BYTES
    if has_size_of_pointer and file.read(0, len(_LFS_POINTER)) == _LFS_POINTER:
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


def crc_check(open_file: Callable[[], RangeReader], start: int, length: int, expected: int) -> Callable[[], None]:
    """A function that checks the CRC of a range of a file. Once it has passed, it does not read the range again."""

    @cache
    def check() -> None:
        file = open_file()
        read_bytes = _REMOTE_CRC_BYTES if file.remote else _CRC_BYTES
        crc = 0
        for offset in range(start, start + length, read_bytes):
            crc = zlib.crc32(file.read(offset, min(read_bytes, start + length - offset)), crc)
        if crc != expected:
            raise DamagedError(f"bytes {start} to {start + length} of {file.path} fail their CRC")

    return check


class Stream(io.RawIOBase):
    """Part of a file, for parsers that want a file object."""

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
            self._file.read_into(self._start + self._position, memoryview(buffer)[:count])
        self._position += count
        return count
