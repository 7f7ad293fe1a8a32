"""MindSpore's `.ckpt`: protobuf, walked here because a protobuf library would hold the whole file in memory.

The file repeats `Value{tag=1, tensor=2}`, with `Tensor{dims=1, tensor_type=2, tensor_content=3}`. A large tensor is
several Values with one tag.
"""

import io
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, groupby
from math import prod
from typing import Any, NamedTuple

import numpy as np

from hyperpar import dtypes
from hyperpar.checkpoint.blocks import bytes_of
from hyperpar.checkpoint.foreign import Export
from hyperpar.checkpoint.format.tiling import MAX_DIMS
from hyperpar.checkpoint.source import Source
from hyperpar.errors import DamagedError, UnsupportedFormatError
from hyperpar.formats.chunks import ChunkedSource, FileArray, slabs_of
from hyperpar.formats.files import Files, Stream, crc_check, truncated
from hyperpar.storage import RangeReader, Storage

_CRC_MARK, _CRC_BYTES = b"crc_num", 10
_ENCRYPTED = tuple(bytes([mode]) + b"\x5e\x3a\x7f" for mode in (0xD8, 0xD9, 0xDA))
_FIRST, _SECOND, _THIRD, _DIM = 0x0A, 0x12, 0x1A, 0x08  # protobuf keys: field number and wire type
_MAX_TEXT_BYTES = 16 << 20
_TYPE_NAMES = {
    name: name.capitalize().replace("Uint", "UInt").replace("Bfloat", "BFloat")
    for name in dtypes.DTYPES
    if not name.startswith(("float8", "complex"))
}


class _Value(NamedTuple):
    tag: str
    dims: tuple[int, ...]
    type: str
    offset: int
    length: int


def open_ckpt(storage: Storage, file: str | None) -> Source | None:
    return None if file is None else open_ckpt_file(Files(storage), file)


def open_ckpt_file(files: Files, name: str) -> ChunkedSource | None:
    head, file, open_file = files.head(name, 16), files.open(name), partial(files.open, name)
    if head.startswith(_ENCRYPTED):
        raise UnsupportedFormatError(
            f"{file.path} is an encrypted MindSpore checkpoint; load it there with its dec_key, and save it without one"
        )
    if head[:1] != bytes([_FIRST]) or head[1:].lstrip(bytes(range(0x80, 0x100)))[1:2] != bytes([_FIRST]):
        return None
    end, check = file.size - len(_CRC_MARK) - _CRC_BYTES, None
    if end > 0 and (trailer := file.read(end, file.size - end)).startswith(_CRC_MARK):
        check = crc_check(open_file, 0, end, int.from_bytes(trailer[-_CRC_BYTES:], "big"))
    unchecked = "it was saved without crc_check, so a changed value, or a cut between tensors, would not be noticed"
    source = ChunkedSource("mindspore", file.path, None if check else unchecked)
    for tag, run in groupby(_Walker(file, end if check else file.size).values(), lambda value: value.tag):
        values = list(run)
        shape, length = values[0].dims, sum(value.length for value in values)
        if values[0].type == "str":
            source.values[tag] = _text(file, values[0], check)
            continue
        dtype = dtypes.canonical(values[0].type)
        shape = () if shape == (0,) and length else shape  # how older releases wrote a scalar
        if length != prod(shape) * dtypes.itemsize(dtype):
            raise DamagedError(f"{file.path} is truncated or damaged: {tag!r} has {length} bytes for {list(shape)}")
        source.add_array(tag, FileArray(partial(_Joined, open_file, values), 0, shape, dtype, check=check), name)
    return source


def _text(file: RangeReader, value: _Value, check: Callable[[], None] | None) -> str:
    if check is not None:
        check()
    return file.read(value.offset, min(value.length, _MAX_TEXT_BYTES)).decode("utf-32-le", "replace").rstrip("\0")


class _Walker:
    def __init__(self, file: RangeReader, end: int) -> None:
        self._file, self._end = file, end
        self._stream = io.BufferedReader(Stream(file, 0, end))

    def values(self) -> Iterator[_Value]:
        while self._stream.tell() < self._end:
            self._field(_FIRST)
            tag = self._string(_FIRST)
            if self._stream.peek(1)[:1] == bytes([_THIRD]):
                raise UnsupportedFormatError(
                    f"{tag!r} in {self._file.path} is a MapParameter, which has no fixed shape"
                )
            self._field(_SECOND)
            dims: list[int] = []
            while self._stream.peek(1)[:1] == bytes([_DIM]) and len(dims) <= MAX_DIMS:
                self._stream.read(1)
                dims.append(self._number())
            type_name, length = self._string(_SECOND), self._field(_THIRD)
            yield _Value(tag, tuple(dims), type_name, self._stream.tell(), length)
            self._stream.seek(length, io.SEEK_CUR)

    def _field(self, key: int) -> int:
        """Its length."""
        if self._number() != key:
            raise DamagedError(f"{self._file.path} is damaged: unexpected field at byte {self._stream.tell()}")
        length = self._number()
        if self._stream.tell() + length > self._end:
            raise truncated(self._file)
        return length

    def _string(self, key: int) -> str:
        return self._stream.read(min(self._field(key), _MAX_TEXT_BYTES)).decode(errors="replace")

    def _number(self) -> int:
        number = 0
        for shift in range(0, 64, 7):
            if not (byte := self._stream.read(1)):
                raise truncated(self._file)
            number |= (byte[0] & 0x7F) << shift
            if byte[0] < 0x80:
                return number
        raise DamagedError(f"{self._file.path} is damaged: endless number at byte {self._stream.tell()}")


class _Joined(RangeReader):
    """The contents of a tensor's Values, as one file."""

    def __init__(self, open_file: Callable[[], RangeReader], values: list[_Value]) -> None:
        self._file, self._values = open_file(), values
        self._starts = [0, *accumulate(value.length for value in values)]
        self.path, self.size, self.remote = self._file.path, self._starts[-1], self._file.remote

    def read_into(self, offset: int, buffer: memoryview) -> None:
        while buffer:
            number = bisect_right(self._starts, offset) - 1
            count = min(len(buffer), self._starts[number + 1] - offset)
            self._file.read_into(self._values[number].offset + offset - self._starts[number], buffer[:count])
            offset, buffer = offset + count, buffer[count:]


def cannot_store(source: Source) -> list[str]:
    return [name for name, value in source.values.items() if _as_array(value) is None]


def write(export: Export) -> None:
    source, crc = export.source, 0
    if unnamed := [name for name, tensor in source.tensors.items() if tensor.dtype not in _TYPE_NAMES]:
        raise UnsupportedFormatError(
            f"a .ckpt cannot hold {source.tensors[unnamed[0]].dtype}, as {unnamed[0]} is; cast it with a rule"
        )
    with open(export.path, "xb") as file:
        for name, dims, type_name, content in _contents(source):
            tensor = b"".join(bytes([_DIM]) + _varint(dim) for dim in dims) + _prefixed(_SECOND, type_name.encode())
            tensor = _prefixed(_SECOND, tensor + _prefixed(_THIRD, b"", len(content)), len(content))
            for data in (_prefixed(_FIRST, _prefixed(_FIRST, name.encode()) + tensor, len(content)), content):
                file.write(data)
                crc = zlib.crc32(data, crc)
        file.write(_CRC_MARK + crc.to_bytes(_CRC_BYTES, "big"))


def _contents(source: Source) -> Iterator[tuple[str, tuple[int, ...], str, bytes | memoryview]]:
    for name, tensor in source.tensors.items():
        if not tensor.nbytes:
            yield name, tensor.shape, _TYPE_NAMES[tensor.dtype], b""
        for _, slab in slabs_of(source, name):
            yield name, tensor.shape, _TYPE_NAMES[tensor.dtype], bytes_of(slab)
    for name, value in source.values.items():
        if (array := _as_array(value)) is not None:
            is_text = isinstance(value, str)
            yield name, (0,) if is_text else (), "str" if is_text else _TYPE_NAMES[array.dtype.name], array.tobytes()


def _as_array(value: Any) -> dtypes.Array | None:
    if not isinstance(value, bool | int | float | str | np.generic):
        return None
    array = np.array(value)
    return array if isinstance(value, str) or array.dtype.name in _TYPE_NAMES else None


def _prefixed(key: int, data: bytes, following: int = 0) -> bytes:
    return bytes([key]) + _varint(len(data) + following) + data


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
