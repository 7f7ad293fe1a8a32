"""The index at the end of a data file, which says where each tile is and what its blocks' checksums are."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_digest, xxh3_64_intdigest, xxh3_128_digest

from hyperpar.dtypes import Array
from hyperpar.errors import DamagedError, InvalidValueError
from hyperpar.formats.blocks import BlockChecksums
from hyperpar.formats.hashing import CHECKSUM_BYTES
from hyperpar.formats.native.manifest import checksum
from hyperpar.formats.native.schema import FileEntry
from hyperpar.storage import RangeReader

_WORD = np.dtype("<u8")
_COLUMNS = 3
ROW_BYTES = _COLUMNS * _WORD.itemsize


class Row(NamedTuple):
    key: int
    offset: int
    first_checksum: int


def tile_key(name: str, tile_number: int) -> int:
    """A tile's key in version 2. It does not depend on the other tensors, so a file can serve in a later step."""
    # The number must not be passed as the seed: for short names, a change of seed can undo a change of one letter.
    return xxh3_64_intdigest(name.encode() + tile_number.to_bytes(4, "little"))


def tile_key_of_version_1(tensor_number: int, tile_number: int) -> int:
    return tensor_number << 32 | tile_number


def encode_rows(rows: Sequence[Row]) -> bytes:
    """The start of an index. The checksums follow it."""
    if len({row.key for row in rows}) < len(rows):
        raise InvalidValueError("two tensors' names have the same 64-bit hash; rename one")
    return np.array(sorted(rows), _WORD).reshape(-1, _COLUMNS).T.tobytes()


class FileIndex:
    """Finds a tile in a data file without parsing the entries of the others."""

    def __init__(self, file: RangeReader, entry: FileEntry, block_bytes: int, version: int) -> None:
        self._path = file.path
        self._data_end = entry.index_offset
        self._block_bytes = block_bytes
        data = file.read(entry.index_offset, entry.size - entry.index_offset)
        table_bytes = entry.tiles * ROW_BYTES
        if checksum(data) != entry.index_checksum or len(data) % _WORD.itemsize or len(data) < table_bytes:
            raise DamagedError(f"the index at the end of {file.path} fails its checksum")

        table = np.frombuffer(data, _WORD, entry.tiles * _COLUMNS).astype(np.uint64).reshape(_COLUMNS, -1)
        self._keys, self._offsets, self._first_checksums = table
        self.digest: Callable[[memoryview], bytes]
        if version == 1:
            # It stores 64-bit checksums as little-endian numbers, and a digest is big-endian.
            self.digest = xxh3_64_digest
            self._checksum_bytes = _WORD.itemsize
            self._checksums = np.frombuffer(data[table_bytes:], _WORD).byteswap().tobytes()
        else:
            self.digest = xxh3_128_digest
            self._checksum_bytes = CHECKSUM_BYTES
            self._checksums = bytes(data[table_bytes:])

    def locate(self, key: int, nbytes: int) -> tuple[int, BlockChecksums]:
        """A tile's offset in the file, and the checksums of its blocks."""
        row = bisect_left(self._keys.data, key)
        if row == len(self._keys) or self._keys.data[row] != key:
            raise self._lacks_tile()
        offset = self._offsets.data[row]
        start = self._first_checksums.data[row] * self._checksum_bytes
        end = start + -(-nbytes // self._block_bytes) * self._checksum_bytes
        if offset + nbytes > self._data_end or end > len(self._checksums):
            raise self._lacks_tile()
        return offset, BlockChecksums(self.digest, self._checksums[start:end])

    def locate_blocks(self, keys: Iterable[int], nbytes: int) -> tuple[Array, Array]:
        """As `locate`, for many tiles of one block each: an array of their offsets, and one of their checksums."""
        wanted = np.fromiter(keys, np.uint64)
        rows = np.searchsorted(self._keys, wanted)
        if rows.max() >= len(self._keys) or not np.array_equal(self._keys[rows], wanted):
            raise self._lacks_tile()
        checksum_count = len(self._checksums) // self._checksum_bytes
        offsets = self._offsets[rows]
        positions = self._first_checksums[rows]
        if int(offsets.max()) + nbytes > self._data_end or int(positions.max()) >= checksum_count:
            raise self._lacks_tile()
        checksums = np.frombuffer(self._checksums, f"V{self._checksum_bytes}", checksum_count)
        return offsets.astype(np.int64), checksums[positions]

    def _lacks_tile(self) -> DamagedError:
        return DamagedError(f"{self._path} lacks a tile that the manifest places in it")
