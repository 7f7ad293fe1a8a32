"""Hashes tiles block by block, on their way to a file."""

from collections.abc import Callable, Iterable

from xxhash import xxh3_128, xxh3_128_digest

from hyperpar.reshard.write_plan import OwnTile

BLOCK_BYTES = 256 << 10  # a block is read, hashed and copied without leaving a core's own cache
CHECKSUM_BYTES = 16

Chunks = Iterable[Iterable[memoryview]]
"""For each of some tiles in turn, its bytes in order. Each chunk must be used before the next is asked for."""

Checksums = dict[tuple[str, int], bytes]
"""The checksums of each tile's blocks, joined, by the tensor's name and the tile's number."""


def hash_tiles(
    tiles: Iterable[OwnTile], chunks: Chunks, write: Callable[[memoryview], object] | None = None
) -> Checksums:
    """Hashes the tiles. If `write` is given, it gets each block while that is still in cache."""
    return {
        (tile.name, tile.number): _hash_blocks(own_chunks, write)
        for tile, own_chunks in zip(tiles, chunks, strict=True)
    }


def _hash_blocks(chunks: Iterable[memoryview], write: Callable[[memoryview], object] | None) -> bytes:
    checksums = []
    # A chunk may end within a block, which the next chunk then continues.
    unfinished = xxh3_128()
    unfinished_bytes = 0
    for chunk in chunks:
        while chunk:
            piece = chunk[: BLOCK_BYTES - unfinished_bytes]
            chunk = chunk[len(piece) :]
            if len(piece) == BLOCK_BYTES:
                checksums.append(xxh3_128_digest(piece))
            else:
                unfinished.update(piece)
                unfinished_bytes += len(piece)
            if unfinished_bytes == BLOCK_BYTES:
                checksums.append(unfinished.digest())
                unfinished.reset()
                unfinished_bytes = 0
            if write is not None:
                write(piece)
    if unfinished_bytes:
        checksums.append(unfinished.digest())
    return b"".join(checksums)
