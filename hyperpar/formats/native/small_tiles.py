"""Reads the same regions of many small tiles of one shape. Neighbours in the file share a read, and the Python work."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np

from hyperpar.dtypes import Array
from hyperpar.errors import DamagedError
from hyperpar.formats.blocks import scratch_bytes
from hyperpar.formats.native.index import FileIndex
from hyperpar.layout import Box, Shape
from hyperpar.storage import RangeReader

_RUN_BYTES = 256 << 10  # a run is read, hashed and copied without leaving a core's own cache


def read_small_tiles(
    file: RangeReader, index: FileIndex, keys: Sequence[int], shape: Shape, outs: Mapping[Box, Sequence[Array]]
) -> None:
    """Reads each tile once, and copies its regions out.

    Args:
        file: The data file that holds all the tiles.
        index: Its index.
        keys: The tiles' keys. Each tile is one block.
        shape: The shape of each tile.
        outs: For each region of a tile, an array for each of the tiles, in the order of `keys`. All have one raw dtype.

    Raises:
        DamagedError: If any tile is missing or fails its checksum. The error does not say which.
    """
    dtype = next(iter(outs.values()))[0].dtype
    tile_bytes = Box.whole(shape).volume * dtype.itemsize
    offsets, checksums = index.locate_blocks(keys, tile_bytes)
    copies = [((slice(None), *region.slices()), arrays) for region, arrays in outs.items()]
    digest = index.digest
    for start, stop in _runs(offsets, tile_bytes):
        data = scratch_bytes((stop - start) * tile_bytes)
        file.read_into(int(offsets[start]), data)
        found = [digest(data[at : at + tile_bytes]) for at in range(0, len(data), tile_bytes)]
        if b"".join(found) != checksums[start:stop].tobytes():
            raise DamagedError(f"a tile in {file.path} fails its checksum")
        tiles = np.ndarray((stop - start, *shape), dtype, data)
        for in_each_tile, arrays in copies:
            for out, stored in zip(arrays[start:stop], tiles[in_each_tile], strict=True):
                out[...] = stored


def _runs(offsets: Array, tile_bytes: int) -> Iterator[tuple[int, int]]:
    """The start and stop of each run of tiles that follow one another in the file."""
    after_gaps = np.flatnonzero(np.diff(offsets) != tile_bytes) + 1
    longest = max(1, _RUN_BYTES // tile_bytes)
    for first, end in pairwise([0, *after_gaps.tolist(), len(offsets)]):
        for start in range(first, end, longest):
            yield start, min(start + longest, end)
