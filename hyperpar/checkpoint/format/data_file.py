"""A data file: safetensors, whose last entry is an index of the tiles before it and their checksums."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from hyperpar import dtypes
from hyperpar.checkpoint.format.manifest import FileEntry, checksum
from hyperpar.errors import DamagedError
from hyperpar.layout import Box, Shape
from hyperpar.storage import RangeReader

INDEX_KEY = "__hyperpar_index__"
BLOCK_BYTES = 256 << 10  # a block is read, hashed and copied without leaving a core's own cache
_WORD = np.dtype("<u8")
_DATA_ALIGNMENT = 64
_COLUMNS = 3  # key, byte offset, position of the first checksum


class Piece(NamedTuple):
    """One tile of one tensor."""

    name: str
    key: int
    box: Box
    shape: Shape
    dtype: str
    nbytes: int


def tile_key(tensor_number: int, tile_number: int) -> int:
    return tensor_number << 32 | tile_number


class FileLayout:
    """Everything about a data file that is known before its data is."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        # Widest elements first, so that every tile is aligned although safetensors allows no gaps.
        self.pieces = sorted(pieces, key=lambda piece: -dtypes.itemsize(piece.dtype))
        self.keys = frozenset(piece.key for piece in pieces)
        header: dict[str, object] = {"__metadata__": {"format": "hyperpar"}, INDEX_KEY: None}
        rows, self.data_bytes, blocks = [], 0, 0
        for piece in self.pieces:
            key = piece.name if piece.box.size == piece.shape else f"{piece.name}{piece.box}"
            while key in header:
                key += "_"
            header[key] = safetensors_entry(piece.dtype, piece.box.size, self.data_bytes, piece.nbytes)
            rows.append((piece.key, self.data_bytes, blocks))
            self.data_bytes += piece.nbytes
            blocks += -(-piece.nbytes // BLOCK_BYTES)
        index_bytes = (len(rows) * _COLUMNS + blocks) * _WORD.itemsize
        header[INDEX_KEY] = safetensors_entry("uint8", (index_bytes,), self.data_bytes, index_bytes)
        self.header = safetensors_header(header)
        self.size = len(self.header) + self.data_bytes + index_bytes
        table = np.array(sorted(rows), _WORD).reshape(-1, _COLUMNS)
        table[:, 1] += np.uint64(len(self.header))
        self._table = table.T.tobytes()

    def index(self, checksums: Sequence[int]) -> bytes:
        return self._table + np.array(checksums, _WORD).tobytes()

    def entry(self, name: str, index: bytes) -> FileEntry:
        return FileEntry(
            name=name,
            size=self.size,
            header_bytes=len(self.header),
            header_checksum=checksum(self.header),
            index_offset=self.size - len(index),
            index_checksum=checksum(index),
            tiles=len(self.pieces),
        )


def safetensors_entry(dtype: str, shape: Shape, offset: int, nbytes: int) -> dict[str, object]:
    """A dtype that safetensors cannot name is given as bytes, with one more dim."""
    code = dtypes.DTYPES[dtype].safetensors
    return {
        "dtype": code or "U8",
        "shape": shape if code else (*shape, dtypes.itemsize(dtype)),
        "data_offsets": (offset, offset + nbytes),
    }


def safetensors_header(entries: dict[str, object]) -> bytes:
    """Written here because the library's writers want every tensor in memory at once."""
    text = msgspec.json.encode(entries)
    text += b" " * (-(len(text) + _WORD.itemsize) % _DATA_ALIGNMENT)
    return len(text).to_bytes(_WORD.itemsize, "little") + text


class FileIndex:
    """Finds a tile in a data file without parsing the entries of the others."""

    def __init__(self, file: RangeReader, entry: FileEntry, block_bytes: int) -> None:
        self._path, self._entry, self._block_bytes = file.path, entry, block_bytes
        data = file.read(entry.index_offset, entry.size - entry.index_offset)
        table_words = entry.tiles * _COLUMNS
        if checksum(data) != entry.index_checksum or len(data) % _WORD.itemsize or len(data) < table_words * 8:
            raise DamagedError(f"the index at the end of {file.path} fails its checksum")
        words = np.frombuffer(data, _WORD).astype(np.uint64, copy=False)
        self._keys, self._offsets, self._firsts = (row.data for row in words[:table_words].reshape(_COLUMNS, -1))
        self._checksums = words[table_words:].data

    def locate(self, key: int, nbytes: int) -> tuple[int, Sequence[int]]:
        """A tile's byte offset, and the checksums of its blocks."""
        row = bisect_left(self._keys, key)
        if row < len(self._keys) and self._keys[row] == key:
            offset, first = self._offsets[row], self._firsts[row]
            last = first + -(-nbytes // self._block_bytes)
            if offset + nbytes <= self._entry.index_offset and last <= len(self._checksums):
                return offset, self._checksums[first:last]
        raise DamagedError(f"{self._path} lacks a tile that the manifest places in it")
