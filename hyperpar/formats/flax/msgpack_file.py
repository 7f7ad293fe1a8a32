"""Lists the leaves of a file that `flax.serialization` wrote, without reading its arrays.

The file is one msgpack value, in which an array is an extension that holds its shape, its dtype and its bytes. msgpack
libraries give an extension only as a copy in memory, so this walks the file itself, and steps over those bytes.
"""

import struct
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from hyperpar import dtypes
from hyperpar.errors import DamagedError, HyperparError
from hyperpar.formats.file_arrays import FileArray
from hyperpar.formats.files import MAX_METADATA_BYTES, truncated
from hyperpar.formats.single_pass import read_ahead, read_once
from hyperpar.layout import Shape
from hyperpar.metadata import ContainerKind
from hyperpar.storage import RangeReader

MAX_ITEMS = 2_000_000
MAX_DEPTH = 64

_BLOCK_BYTES = 1 << 10
_CHUNKED = "__msgpack_chunked_array__"
_ARRAY, _COMPLEX, _SCALAR, _TUPLE = 1, 2, 3, 4  # the extensions' codes; only Orbax writes the last

_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBER_FORMATS = dict(zip(range(0xCA, 0xD4), "fdBHIQbhiq", strict=True))
# For each first byte, the type that follows and the format of its length.
_LONG_FORMS = {
    **{0xC4 + index: ("bin", length) for index, length in enumerate("BHI")},
    **{0xC7 + index: ("ext", length) for index, length in enumerate("BHI")},
    **{0xD9 + index: ("str", length) for index, length in enumerate("BHI")},
    **{0xDC + index: ("array", length) for index, length in enumerate("HI")},
    **{0xDE + index: ("map", length) for index, length in enumerate("HI")},
}
# For each first byte, the type that follows and its length.
_SHORT_FORMS = {
    **{0x80 + length: ("map", length) for length in range(16)},
    **{0x90 + length: ("array", length) for length in range(16)},
    **{0xA0 + length: ("str", length) for length in range(32)},
    **{0xD4 + power: ("ext", 1 << power) for power in range(5)},
}

Path = Sequence[tuple[ContainerKind, Any]]


class ChunkedArray(NamedTuple):
    """An array of over 1 GiB, which Flax flattens and cuts up."""

    shape: Shape
    chunks: Sequence[FileArray]


class Extension(NamedTuple):
    """A value of a type that Flax does not define."""

    code: int


EMPTY = object()
"""Stands for a node without leaves, such as Optax's `EmptyState`."""


def is_msgpack_tree(file: RangeReader) -> bool:
    """Whether a file starts as a dict with text for its first key does."""
    head = read_ahead(file, 0, min(file.size, 6))
    if len(head) < 2:
        return False
    key_position = 1 if 0x81 <= head[0] <= 0x8F else {0xDE: 3, 0xDF: 5}.get(head[0], len(head))
    return key_position < len(head) and (0xA1 <= head[key_position] <= 0xBF or head[key_position] == 0xD9)


def read_leaves(file: RangeReader) -> list[tuple[Path, Any]]:
    """Each leaf with its path. An array is a `FileArray` or a `ChunkedArray`, and an empty node is `EMPTY`."""
    parser = _Parser(file)
    tree = parser.value(0)
    if parser.position != file.size:
        raise parser.damaged(f"its contents end at byte {parser.position} of {file.size}")
    return list(_leaves(tree, ()))


def _leaves(node: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(node, dict) and list(node) == [str(index) for index in range(len(node))]:
        node = list(node.values())  # this is how Flax stores a list or a tuple
    if isinstance(node, list) and not node:
        yield path, EMPTY
    elif isinstance(node, dict):
        for key, child in node.items():
            yield from _leaves(child, (*path, ("dict", key)))
    elif isinstance(node, list):
        for index, child in enumerate(node):
            yield from _leaves(child, (*path, ("list", index)))
    else:
        yield path, node


class _PartlyKeptFile(RangeReader):
    """Keeps the blocks that the parser has read, since the start of an array lies in each."""

    def __init__(self, file: RangeReader) -> None:
        self.path = file.path
        self.size = file.size
        self.remote = file.remote
        self.kept_bytes = 0
        self._file = file
        self._starts: list[int] = []
        self._blocks: list[bytearray] = []

    def keep(self, offset: int, length: int) -> bytearray:
        """Reads a range that is after all the earlier ones."""
        kept_end = self._starts[-1] + len(self._blocks[-1]) if self._blocks else 0
        if offset + length > kept_end:
            start = max(offset, kept_end)
            end = min(self.size, max(offset + length, start + _BLOCK_BYTES))
            self._starts.append(start)
            self._blocks.append(read_once(self._file, start, end - start))
            self.kept_bytes += end - start
        within = offset - self._starts[-1]
        return self._blocks[-1][within : within + length] if within >= 0 else self.read(offset, length)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        while buffer:
            following = bisect_right(self._starts, offset)
            within = offset - self._starts[following - 1]
            kept = memoryview(self._blocks[following - 1])[within : within + len(buffer)]
            if kept:
                length = len(kept)
                buffer[:length] = kept
            else:
                is_last = following == len(self._starts)
                length = len(buffer) if is_last else min(len(buffer), self._starts[following] - offset)
                self._file.read_into(offset, buffer[:length])
            offset += length
            buffer = buffer[length:]


class _Parser:
    def __init__(self, file: RangeReader) -> None:
        self.position = 0
        self._file = _PartlyKeptFile(file)
        self._item_count = 0

    def damaged(self, reason: str) -> DamagedError:
        return DamagedError(f"{self._file.path} is no whole msgpack file of Flax's: {reason}")

    def value(self, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise self.damaged(f"it is nested more than {MAX_DEPTH} levels deep, which is the limit")
        kind, content = self._header()
        if kind == "value":
            return content
        if kind == "bin":
            return bytes(self._take(content))
        if kind == "str":
            return self._text(content)
        if kind == "ext":
            return self._extension(content, depth)
        self._item_count += content
        if self._item_count > MAX_ITEMS:
            raise self.damaged(f"it has more than {MAX_ITEMS} items, which is the limit")
        if kind == "array":
            return [self.value(depth + 1) for _ in range(content)]
        entries = {self._key(depth + 1): self.value(depth + 1) for _ in range(content)}
        return self._chunked(entries) if _CHUNKED in entries else entries

    def _header(self) -> tuple[str, Any]:
        """The next value's type and length; or `"value"` and the value itself."""
        (first,) = self._take(1)
        if first < 0x80 or first >= 0xE0:
            return "value", first if first < 0x80 else first - 0x100
        if first in _SHORT_FORMS:
            return _SHORT_FORMS[first]
        if first in _CONSTANTS:
            return "value", _CONSTANTS[first]
        if first in _NUMBER_FORMATS:
            return "value", self._number(_NUMBER_FORMATS[first])
        if first not in _LONG_FORMS:
            raise self.damaged(f"byte {self.position - 1} starts no value")
        kind, length_format = _LONG_FORMS[first]
        return kind, self._number(length_format)

    def _key(self, depth: int) -> str | int:
        key = self.value(depth)
        if not isinstance(key, str | int):
            raise self.damaged(f"expected text or a number as the key before byte {self.position}, found {key!r:.40}")
        return key

    def _extension(self, length: int, depth: int) -> Any:
        code = self._number("b")
        end = self.position + length
        if end > self._file.size:
            raise truncated(self._file, end)
        if code in (_ARRAY, _SCALAR):
            return self._array(end, depth, is_scalar=code == _SCALAR)
        if code not in (_COMPLEX, _TUPLE):
            self.position = end
            return Extension(code)
        items = self.value(depth + 1)
        is_pair = isinstance(items, list) and [type(item) for item in items] == [float, float]
        if self.position != end or (code == _COMPLEX and not is_pair):
            raise self.damaged(f"the value that ends at byte {end} is malformed")
        return complex(*items) if code == _COMPLEX else items

    def _array(self, end: int, depth: int, *, is_scalar: bool) -> Any:
        malformed = f"the array that ends at byte {end} is malformed"
        if self._header() != ("array", 3):
            raise self.damaged(malformed)
        shape = self.value(depth + 1)
        dtype_name = self.value(depth + 1)
        kind, nbytes = self._header()
        if not _is_shape(shape) or not isinstance(dtype_name, str) or kind != "bin" or self.position + nbytes != end:
            raise self.damaged(malformed)
        try:
            dtype = dtypes.canonical(dtype_name)
        except HyperparError:  # such as an array of text
            self.position = end
            return Extension(_ARRAY)
        if prod(shape) * dtypes.itemsize(dtype) != nbytes or (is_scalar and shape):
            raise self.damaged(malformed)
        if is_scalar:
            return np.frombuffer(self._take(nbytes), dtypes.numpy_dtype(dtype))[0]
        file = self._file
        array = FileArray(lambda: file, self.position, tuple(shape), dtype)
        self.position = end
        return array

    def _chunked(self, entries: dict[Any, Any]) -> ChunkedArray:
        shape, chunks = (_in_order(entries.get(key)) for key in ("shape", "chunks"))
        are_flat = bool(chunks) and all(isinstance(chunk, FileArray) and len(chunk.shape) == 1 for chunk in chunks)
        fit_together = are_flat and _is_shape(shape) and len({chunk.dtype for chunk in chunks}) == 1
        if not fit_together or sum(chunk.shape[0] for chunk in chunks) != prod(shape):
            raise self.damaged(f"the chunks that end at byte {self.position} do not make an array")
        return ChunkedArray(tuple(shape), chunks)

    def _text(self, length: int) -> str:
        try:
            return self._take(length).decode()
        except UnicodeDecodeError:
            raise self.damaged(f"the text that ends at byte {self.position} is not UTF-8") from None

    def _number(self, letter: str) -> Any:
        return struct.unpack(f">{letter}", self._take(struct.calcsize(f">{letter}")))[0]

    def _take(self, length: int) -> bytearray:
        if self.position + length > self._file.size:
            raise truncated(self._file)
        if self._file.kept_bytes + length > MAX_METADATA_BYTES:
            raise self.damaged(f"it has more than {MAX_METADATA_BYTES} bytes beside its arrays, which is the limit")
        self.position += length
        return self._file.keep(self.position - length, length)


def _is_shape(value: Any) -> bool:
    return isinstance(value, list) and len(value) <= MAX_DEPTH and all(type(n) is int and n >= 0 for n in value)


def _in_order(numbered: Any) -> list[Any]:
    return [numbered.get(str(index)) for index in range(len(numbered))] if isinstance(numbered, dict) else [None]
