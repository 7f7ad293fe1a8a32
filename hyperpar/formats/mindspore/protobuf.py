"""The protobuf of a `.ckpt`. It is handled here because a protobuf library would hold the whole file in memory.

The file repeats `Value{tag=1, tensor=2}`, with `Tensor{dims=1, tensor_type=2, tensor_content=3}`. A large tensor is
several Values with one tag. A CRC may follow the last. An export's index is a field that protobuf skips as unknown.
"""

import io
from collections.abc import Iterator
from typing import NamedTuple

from hyperpar import dtypes
from hyperpar.errors import DamagedError, UnsupportedFormatError
from hyperpar.formats.files import Stream, check_metadata_size, truncated
from hyperpar.layout import Shape
from hyperpar.reshard.tiling import MAX_DIMS
from hyperpar.storage import RangeReader

PACKED_INT4 = "Int4"
"""What MindSpore calls `qint4x2`. It has two values in an element, so it is not the `int4` of other frameworks."""

TYPE_NAMES = {
    name: name.capitalize().replace("Uint", "UInt").replace("Bfloat", "BFloat")
    for name, info in dtypes.DTYPES.items()
    if (info.in_numpy or name == "bfloat16") and not name.startswith("complex")
} | {"qint4x2": PACKED_INT4}
"""What MindSpore calls each dtype that it reads from a file."""

CRC_MARK = b"crc_num"
CRC_BYTES = 10
MAX_TEXT_BYTES = 16 << 20

_READ_AHEAD_BYTES = 256  # enough for nearly any header

# A key is a field's number and its wire type, in one byte.
_VALUE = b"\x0a"
_TAG = b"\x0a"
_TENSOR = b"\x12"
_MAP_TENSOR = b"\x1a"
_DIM = b"\x08"
_TYPE = b"\x12"
_CONTENT = b"\x1a"
_INDEX = b"\x7a"  # field 15, where MindSpore has only field 1

_MORE = 0x80  # set in every byte of a number but its last


class Value(NamedTuple):
    tag: str
    dims: Shape
    type_name: str
    offset: int
    """Of its content, in the file."""
    length: int


def starts_with_value(head: bytes) -> bool:
    """Whether a file starts with a Value's key, a length, and a tag's key."""
    from_last_byte_of_length = head[1:].lstrip(bytes(range(_MORE, 0x100)))
    return head.startswith(_VALUE) and from_last_byte_of_length[1:2] == _TAG


def value_header(tag: str, dims: Shape, type_name: str, content_bytes: int) -> bytes:
    """All of a Value but its content, which is to follow."""
    tensor = b"".join(_DIM + _varint(dim) for dim in dims)
    tensor += _field(_TYPE, type_name.encode())
    tensor += _field(_CONTENT, b"", content_bytes)
    value = _field(_TAG, tag.encode()) + _field(_TENSOR, tensor, content_bytes)
    return _field(_VALUE, value, content_bytes)


def index_field(index: bytes) -> bytes:
    return _field(_INDEX, index)


class ValueParser:
    """Goes through a file's Values without reading their contents.

    Attributes:
        index: The offset and the length of an export's index, once that has been passed.
    """

    def __init__(self, file: RangeReader, end: int) -> None:
        self._file = file
        self._end = end
        self.index: tuple[int, int] | None = None
        self._stream = io.BufferedReader(Stream(file, 0, end), _READ_AHEAD_BYTES)

    def values(self) -> Iterator[Value]:
        while self._stream.tell() < self._end:
            if self._next_key() == _INDEX:
                self._pass_index()
                continue
            self._field_length(_VALUE)
            tag = self._text(_TAG)
            if self._next_key() == _MAP_TENSOR:
                path = self._file.path
                raise UnsupportedFormatError(f"{tag!r} in {path} is a MapParameter, which has no fixed shape")
            self._field_length(_TENSOR)
            dims: list[int] = []
            while self._next_key() == _DIM and len(dims) <= MAX_DIMS:
                self._stream.read(1)
                dims.append(self._number())
            type_name = self._text(_TYPE)
            length = self._field_length(_CONTENT)
            yield Value(tag, tuple(dims), type_name, self._stream.tell(), length)
            self._stream.seek(length, io.SEEK_CUR)

    def _pass_index(self) -> None:
        length = self._field_length(_INDEX)
        check_metadata_size(length, self._file.path)
        self.index = (self._stream.tell(), length)
        self._stream.seek(length, io.SEEK_CUR)

    def _next_key(self) -> bytes:
        return self._stream.peek(1)[:1]

    def _field_length(self, key: bytes) -> int:
        if self._number() != key[0]:
            raise DamagedError(f"{self._file.path} is damaged: unexpected field at byte {self._stream.tell()}")
        length = self._number()
        if self._stream.tell() + length > self._end:
            raise truncated(self._file)
        return length

    def _text(self, key: bytes) -> str:
        length = self._field_length(key)
        return self._stream.read(min(length, MAX_TEXT_BYTES)).decode(errors="replace")

    def _number(self) -> int:
        number = 0
        for shift in range(0, 64, 7):
            byte = self._stream.read(1)
            if not byte:
                raise truncated(self._file)
            number |= (byte[0] % _MORE) << shift
            if byte[0] < _MORE:
                return number
        raise DamagedError(f"{self._file.path} is damaged: endless number at byte {self._stream.tell()}")


def _field(key: bytes, data: bytes, following_bytes: int = 0) -> bytes:
    return key + _varint(len(data) + following_bytes) + data


def _varint(number: int) -> bytes:
    rest, low_bits = divmod(number, _MORE)
    return bytes([low_bits | _MORE]) + _varint(rest) if rest else bytes([low_bits])
