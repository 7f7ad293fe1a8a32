"""Writes one rank's data file from views of its tensors, hashing each block as it goes by."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from hyperpar import dtypes
from hyperpar.checkpoint.blocks import bytes_of
from hyperpar.checkpoint.format.data_file import BLOCK_BYTES, FileLayout, Piece
from hyperpar.checkpoint.format.manifest import FileEntry
from hyperpar.checkpoint.storage import Storage
from hyperpar.checkpoint.storage.base import Write
from hyperpar.dtypes import Array
from hyperpar.errors import PlatformError
from hyperpar.layout import Box
from hyperpar.platform import TensorView

_DEVICE_SLAB_BYTES = 16 << 20

Chunks = Callable[[Piece], Iterable[memoryview]]
"""A piece's bytes, in order."""
Checksums = dict[int, list[int]]
"""Each piece's block checksums, by its key."""


def write_file(storage: Storage, name: str, layout: FileLayout, chunks: Chunks) -> tuple[FileEntry | None, Checksums]:
    """A rank with nothing to write has no file."""
    if not layout.pieces:
        return None, {}
    with storage.create(name, layout.size) as write:
        write(layout.header)
        checksums = {piece.key: hash_blocks(chunks(piece), write) for piece in layout.pieces}
        index = layout.index([checksum for blocks in checksums.values() for checksum in blocks])
        write(index)
    return layout.entry(name, index), checksums


def hash_blocks(chunks: Iterable[memoryview], write: Write | None = None) -> list[int]:
    checksums: list[int] = []
    started, filled = None, 0
    for chunk in chunks:
        while chunk:
            block, chunk = chunk[: BLOCK_BYTES - filled], chunk[BLOCK_BYTES - filled :]
            if len(block) == BLOCK_BYTES:
                checksums.append(xxh3_64_intdigest(block))
            else:
                started = xxh3_64() if started is None else started
                started.update(block)
                filled = (filled + len(block)) % BLOCK_BYTES
                if not filled:
                    checksums.append(started.intdigest())
                    started = None
            if write is not None:
                write(block)
    return checksums if started is None else [*checksums, started.intdigest()]


def view_chunks(view: TensorView, piece: Piece) -> Iterator[memoryview]:
    """Contiguous host memory is passed as it is; anything else goes through small copies."""
    for array in view_slabs(view, piece):
        if array.flags.c_contiguous:
            yield bytes_of(array)
        else:
            for slab in Box.whole(array.shape).slabs(BLOCK_BYTES // array.itemsize):
                yield bytes_of(np.ascontiguousarray(array[slab.slices()]))


def view_slabs(view: TensorView, piece: Piece) -> Iterator[Array]:
    itemsize = dtypes.itemsize(piece.dtype)
    for box in (piece.box,) if view.on_host else piece.box.slabs(_DEVICE_SLAB_BYTES // itemsize):
        array = view.read(box)
        if array.shape != box.size or array.itemsize != itemsize:
            raise PlatformError(
                f"asked for {piece.dtype}{list(box.size)} of {piece.name}, the backend gave "
                f"{array.dtype}{list(array.shape)}; this is a fault in its plugin"
            )
        yield dtypes.as_raw(array)
