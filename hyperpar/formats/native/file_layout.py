"""How a data file is laid out: as safetensors, whose last entry is the index of the tiles before it."""

from collections.abc import Sequence
from dataclasses import dataclass

from hyperpar import dtypes
from hyperpar.formats.hashing import CHECKSUM_BYTES
from hyperpar.formats.native.index import ROW_BYTES, Row, encode_rows, tile_key
from hyperpar.formats.native.manifest import checksum
from hyperpar.formats.native.schema import FileEntry
from hyperpar.formats.safetensors_header import encode_header
from hyperpar.layout import Shape
from hyperpar.reshard.write_plan import OwnTile

INDEX_KEY = "__hyperpar_index__"


@dataclass(frozen=True)
class FileLayout:
    """Everything about a data file that is known before its data is."""

    header: bytes
    index_rows: bytes
    index_offset: int
    size: int

    def entry(self, name: str, rank: int, index: bytes) -> FileEntry:
        return FileEntry(
            name=name,
            size=self.size,
            header_bytes=len(self.header),
            header_checksum=checksum(self.header),
            index_offset=self.index_offset,
            index_checksum=checksum(index),
            tiles=len(self.index_rows) // ROW_BYTES,
            rank=rank,
        )


def lay_out(tiles: Sequence[OwnTile], block_bytes: int) -> FileLayout:
    """Packs the tiles in order, since safetensors allows no gaps."""
    entries: dict[str, object] = {"__metadata__": {"format": "hyperpar"}, INDEX_KEY: None}
    rows = []
    data_bytes = 0
    block_count = 0
    for tile in tiles:
        key = tile.name if tile.box.size == tile.shape else f"{tile.name}{tile.box}"
        while key in entries:
            key += "_"
        entries[key] = _header_entry(tile.dtype, tile.box.size, data_bytes, tile.nbytes)
        rows.append(Row(tile_key(tile.name, tile.number), data_bytes, block_count))
        data_bytes += tile.nbytes
        block_count += -(-tile.nbytes // block_bytes)

    index_bytes = len(rows) * ROW_BYTES + block_count * CHECKSUM_BYTES
    entries[INDEX_KEY] = _header_entry("uint8", (index_bytes,), data_bytes, index_bytes)
    header = encode_header(entries)
    index_rows = encode_rows([Row(key, len(header) + offset, first) for key, offset, first in rows])
    index_offset = len(header) + data_bytes
    return FileLayout(header, index_rows, index_offset, index_offset + index_bytes)


def _header_entry(dtype: str, shape: Shape, offset: int, nbytes: int) -> dict[str, object]:
    code = dtypes.DTYPES[dtype].safetensors
    if code is None:  # a dtype that safetensors cannot name is given as bytes, with one more dim
        code = "U8"
        shape = (*shape, dtypes.itemsize(dtype))
    return {"dtype": code, "shape": shape, "data_offsets": (offset, offset + nbytes)}
