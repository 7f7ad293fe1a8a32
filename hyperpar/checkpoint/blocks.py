"""Reads part of a row-major array out of a file, block by block, checking each block while it is in cache."""

import mmap
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from hyperpar.checkpoint.workers import spread
from hyperpar.dtypes import Array
from hyperpar.errors import DamagedError
from hyperpar.layout import Box, Shape
from hyperpar.layout.cover import flat_range_boxes, flat_span
from hyperpar.platform import Parts
from hyperpar.storage import RangeReader

_scratch = threading.local()
_slices = lru_cache(1024)(Box.slices)


def bytes_of(array: Array) -> memoryview:
    """The bytes of a C-contiguous array of a raw dtype, without copying."""
    return array.data.cast("B") if array.size else memoryview(b"")


class StoredArray(NamedTuple):
    file: RangeReader
    offset: int
    shape: Shape
    nbytes: int
    block_bytes: int
    checksums: Sequence[int] | None

    def read_into(self, region: Box, out: Array) -> None:
        """`out` has a raw dtype. Whole blocks go straight into it when their bytes are contiguous there."""
        whole = out.nbytes == self.nbytes
        if self.nbytes <= self.block_bytes:
            if whole and out.flags.c_contiguous:
                self.read_block(0, bytes_of(out))
            else:
                self._read_small([(region, out)])
            return
        first, end = (0, out.size) if whole else flat_span(self.shape, region)
        if end - first == out.size and out.flags.c_contiguous:
            start = first * out.itemsize
            blocks = self._blocks(start, end * out.itemsize)
            self._run(blocks, lambda share: self._read_contiguous(share, start, bytes_of(out)))
        else:
            self._read_columns([(region, out)])

    def read_together(self, parts: Parts) -> None:
        """As `read_into` for each part, but parts that lie side by side share one reading of their rows."""
        if len(parts) > 1 and self.nbytes <= self.block_bytes:
            self._read_small(parts)
            return
        by_rows: dict[tuple[Shape, Shape], list[tuple[Box, Array]]] = {}
        for region, out in parts:
            by_rows.setdefault((region.offset[:1], region.size[:1]), []).append((region, out))
        for neighbours in by_rows.values():
            if len(neighbours) == 1:
                self.read_into(*neighbours[0])
            else:
                self._read_columns(neighbours)

    def spans(self, region: Box) -> Iterator[tuple[int, int]]:
        """The file offset and length of each block that `read_into` reads for a region, in order."""
        volume = prod(self.shape)
        itemsize = self.nbytes // volume
        first, end = flat_span(self.shape, region)
        for block in self._blocks(first * itemsize, end * itemsize):
            if end - first == region.volume or any(part.intersect(region) for part in self._boxes(block, itemsize)):
                start = block * self.block_bytes
                yield self.offset + start, min(self.block_bytes, self.nbytes - start)

    def read_block(self, block: int, buffer: memoryview | None = None) -> memoryview:
        """Reads into `buffer`, or into scratch space that this thread's next read will reuse."""
        start = block * self.block_bytes
        if buffer is None:
            buffer = _scratch_bytes(min(self.block_bytes, self.nbytes - start))
        self.file.read_into(self.offset + start, buffer)
        if self.checksums is not None and xxh3_64_intdigest(buffer) != self.checksums[block]:
            first = self.offset + start
            raise DamagedError(f"bytes {first} to {first + len(buffer)} of {self.file.path} fail their checksum")
        return buffer

    def _blocks(self, start: int, stop: int) -> range:
        return range(start // self.block_bytes, -(-stop // self.block_bytes))

    def _blocks_under(self, parts: Parts) -> range:
        firsts, ends = zip(*[flat_span(self.shape, region) for region, _ in parts], strict=True)
        itemsize = parts[0][1].itemsize
        return self._blocks(min(firsts) * itemsize, max(ends) * itemsize)

    def _run(self, items: range, work: Callable[[range], None]) -> None:
        if self.file.remote:  # its blocks are fetched ahead of the reader, which must therefore not jump about
            work(items)
        else:
            spread(items, work)

    def _read_small(self, parts: Parts) -> None:
        stored = np.ndarray(self.shape, parts[0][1].dtype, self.read_block(0))
        for region, out in parts:
            out[...] = stored[_slices(region)]

    def _read_columns(self, parts: Parts) -> None:
        """The parts have the same range in the first dim."""
        blocks = self._blocks_under(parts)
        if self.nbytes // self.shape[0] <= self.block_bytes:
            bands = range(min(len(blocks), parts[0][0].size[0]))
            self._run(bands, lambda share: self._read_rows([_band(*part, share, len(bands)) for part in parts]))
        else:
            self._run(blocks, lambda share: self._read_strided(share, parts))

    def _boxes(self, block: int, itemsize: int) -> list[Box]:
        start = block * self.block_bytes
        return flat_range_boxes(self.shape, start // itemsize, min(start + self.block_bytes, self.nbytes) // itemsize)

    def _read_contiguous(self, blocks: Iterable[int], start: int, out: memoryview) -> None:
        for block in blocks:
            low = block * self.block_bytes - start
            high = min(low + self.block_bytes, self.nbytes - start)
            if low >= 0 and high <= len(out):
                self.read_block(block, out[low:high])
            else:
                begin, end = max(low, 0), min(high, len(out))
                out[begin:end] = self.read_block(block)[begin - low : end - low]

    def _read_rows(self, parts: Parts) -> None:
        """For rows no longer than a block. The row that a block ends in waits in scratch space for the next block."""
        row_bytes, (top, *_), (height, *_) = self.nbytes // self.shape[0], *parts[0][0]
        blocks = self._blocks_under(parts)
        capacity = self.block_bytes // row_bytes + 2
        scratch = _scratch_bytes(capacity * row_bytes)
        rows = np.ndarray((capacity, *self.shape[1:]), parts[0][1].dtype, scratch)
        copies = [(rows[(slice(None), *_slices(region)[1:])], out) for region, out in parts]
        row, filled = divmod(blocks.start * self.block_bytes, row_bytes)
        for block in blocks:
            length = min(self.block_bytes, self.nbytes - block * self.block_bytes)
            self.read_block(block, scratch[filled : filled + length])
            count, filled = divmod(filled + length, row_bytes)
            low, high = max(row, top), min(row + count + (block == blocks[-1]), top + height)
            if low < high:
                for columns, out in copies:
                    out[low - top : high - top] = columns[low - row : high - row]
            scratch[:filled] = scratch[count * row_bytes : count * row_bytes + filled]
            row += count

    def _read_strided(self, blocks: Iterable[int], parts: Parts) -> None:
        for block in blocks:
            data, position = None, 0
            for held in self._boxes(block, parts[0][1].itemsize):
                for region, out in parts:
                    if (wanted := held.intersect(region)) is not None:
                        data = self.read_block(block) if data is None else data
                        elements = np.ndarray(held.size, out.dtype, data, position * out.itemsize)
                        out[wanted.slices(region)] = elements[wanted.slices(held)]
                position += held.volume


def _scratch_bytes(length: int) -> memoryview:
    if len(getattr(_scratch, "buffer", b"")) < length:
        # Whole pages: on some AMD processors, a read to just past its source's alignment is several times slower.
        _scratch.buffer = memoryview(mmap.mmap(-1, length, mmap.MAP_PRIVATE))
    buffer: memoryview = _scratch.buffer[:length]
    return buffer


def _band(region: Box, out: Array, share: range, count: int) -> tuple[Box, Array]:
    """Some of `count` equal bands of a region's rows, and their place in `out`."""
    start, stop = (region.size[0] * edge // count for edge in (share.start, share.stop))
    return region.along(0, region.offset[0] + start, stop - start), out[start:stop]
