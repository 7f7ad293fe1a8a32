"""Puts the leaves of a msgpack file into a checkpoint's table."""

from typing import Any

from hyperpar.errors import DamagedError
from hyperpar.formats.file_arrays import FileArray
from hyperpar.formats.flat_ranges import flat_tiles
from hyperpar.formats.flax.msgpack_file import ChunkedArray, Extension
from hyperpar.formats.tiles import TileTable
from hyperpar.metadata import StoredTensor

# Flax once kept the arrays that were spread over several hosts in a folder beside the file.
_STORED_ELSEWHERE = "//GDAPlaceholder:"


def add_leaf(table: TileTable, name: str, value: Any, file: str) -> None:
    if isinstance(value, FileArray):
        table.add_array(name, value, file)
    elif isinstance(value, ChunkedArray):
        _add_chunked(table, name, value, file)
    elif isinstance(value, Extension):
        table.unread.append(f"{name} (of an unknown type)")
    elif isinstance(value, str) and value.startswith(_STORED_ELSEWHERE):
        table.unread.append(f"{name} (in {file}_gda)")
    elif name in table.tensors or name in table.values:
        raise DamagedError(f"{table.location} has {name!r} twice")
    else:
        table.values[name] = value


def _add_chunked(table: TileTable, name: str, array: ChunkedArray, file: str) -> None:
    tiles = []
    start = 0
    for chunk in array.chunks:
        tiles += flat_tiles(array.shape, start, chunk, file)
        start += chunk.shape[0]
    table.add(name, StoredTensor(array.shape, array.chunks[0].dtype), tiles)
