"""Writes one rank's data file from views of its tensors, hashing each block as it goes by."""

from collections.abc import Iterable

from xxhash import xxh3_64, xxh3_64_intdigest

from hyperpar.checkpoint.format.data_file import BLOCK_BYTES, FileLayout, Piece
from hyperpar.checkpoint.format.manifest import FileEntry
from hyperpar.storage import Storage
from hyperpar.storage.base import Write

Chunks = Iterable[Iterable[memoryview]]
"""For each of some pieces in turn, its bytes in order."""
Checksums = dict[int, list[int]]
"""Each piece's block checksums, by its key."""


def write_file(storage: Storage, name: str, layout: FileLayout, chunks: Chunks) -> tuple[FileEntry | None, Checksums]:
    """A rank with nothing to write has no file."""
    if not layout.pieces:
        return None, {}
    with storage.create(name, layout.size) as write:
        write(layout.header)
        checksums = hash_pieces(layout.pieces, chunks, write)
        index = layout.index([checksum for blocks in checksums.values() for checksum in blocks])
        write(index)
    return layout.entry(name, index), checksums


def hash_pieces(pieces: Iterable[Piece], chunks: Chunks, write: Write | None = None) -> Checksums:
    return {piece.key: _hash_blocks(own, write) for piece, own in zip(pieces, chunks, strict=True)}


def _hash_blocks(chunks: Iterable[memoryview], write: Write | None) -> list[int]:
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
