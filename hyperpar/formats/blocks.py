"""Reads part of a row-major array out of a file, block by block, checking each block while it is in cache."""

import mmap
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from hyperpar.dtypes import Array
from hyperpar.errors import DamagedError
from hyperpar.layout import Box, Shape
from hyperpar.layout.cover import flat_range_boxes, flat_span
from hyperpar.platform import Parts
from hyperpar.storage import RangeReader
from hyperpar.storage.local import LocalFile
from hyperpar.workers import spread

_BLOCKS_PER_READ = 2  # fewer reads cost less, as long as the blocks are still in cache when they are hashed
_MIN_MAPPED_BYTES = 1 << 20
_MAX_MAPPED_BYTES = 8 << 20  # for each thread; mapped pages count as the process's memory

_scratch = threading.local()
_slices = lru_cache(1024)(Box.slices)


def bytes_of(array: Array) -> memoryview:
    """The bytes of a C-contiguous array of a raw dtype, without copying."""
    return array.data.cast("B") if array.size else memoryview(b"")


def scratch_bytes(length: int) -> memoryview:
    """Memory that this thread's next call will reuse."""
    if len(getattr(_scratch, "buffer", b"")) < length:
        # Whole pages: on some AMD processors, a read to just past its source's alignment is several times slower.
        _scratch.buffer = memoryview(mmap.mmap(-1, length, mmap.MAP_PRIVATE))
    buffer: memoryview = _scratch.buffer[:length]
    return buffer


class BlockChecksums(NamedTuple):
    digest: Callable[[memoryview], bytes]
    expected: bytes
    """The digest of each block, one after another."""

    def match(self, block: int, data: memoryview) -> bool:
        found = self.digest(data)
        return self.expected.startswith(found, block * len(found))


class StoredArray(NamedTuple):
    """A row-major array in a file. Arrays that it fills have a raw dtype."""

    file: RangeReader
    offset: int
    shape: Shape
    nbytes: int
    block_bytes: int
    checksums: BlockChecksums | None

    @property
    def blocks(self) -> range:
        return self._blocks_between(0, self.nbytes)

    def read_into(self, region: Box, out: Array) -> None:
        """Reads one region. Whole blocks go straight into `out` if their bytes are contiguous there."""
        is_whole = out.nbytes == self.nbytes
        if self.nbytes <= self.block_bytes:
            if is_whole and out.flags.c_contiguous:
                self.read_block(0, bytes_of(out))
            else:
                self._read_one_block([(region, out)])
            return

        first, end = (0, out.size) if is_whole else flat_span(self.shape, region)
        is_contiguous_in_file = end - first == out.size
        if is_contiguous_in_file and out.flags.c_contiguous:
            start = first * out.itemsize
            blocks = self._blocks_between(start, end * out.itemsize)
            self._run(blocks, lambda share: self._read_contiguous(share, start, bytes_of(out)))
        else:
            self._read_columns([(region, out)])

    def read_together(self, parts: Parts) -> None:
        """Reads several regions. Those that lie side by side share one reading of their rows."""
        if len(parts) > 1 and self.nbytes <= self.block_bytes:
            self._read_one_block(parts)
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
        itemsize = self.nbytes // prod(self.shape)
        first, end = flat_span(self.shape, region)
        is_contiguous_in_file = end - first == region.volume
        for block in self._blocks_between(first * itemsize, end * itemsize):
            if is_contiguous_in_file or any(box.intersect(region) for box in self._boxes_in(block, itemsize)):
                yield self.offset + block * self.block_bytes, self._length_of(block)

    def read_block(self, block: int, buffer: memoryview | None = None) -> memoryview:
        """Reads and checks a block, into `buffer` or else into scratch space."""
        if buffer is None:
            buffer = scratch_bytes(self._length_of(block))
        self.file.read_into(self.offset + block * self.block_bytes, buffer)
        self._check(block, buffer)
        return buffer

    def _check(self, block: int, data: memoryview) -> None:
        if self.checksums is not None and not self.checksums.match(block, data):
            start = self.offset + block * self.block_bytes
            raise DamagedError(f"bytes {start} to {start + len(data)} of {self.file.path} fail their checksum")

    def _length_of(self, block: int) -> int:
        return min(self.block_bytes, self.nbytes - block * self.block_bytes)

    def _blocks_between(self, start: int, stop: int) -> range:
        return range(start // self.block_bytes, -(-stop // self.block_bytes))

    def _blocks_under(self, parts: Parts) -> range:
        firsts, ends = zip(*[flat_span(self.shape, region) for region, _ in parts], strict=True)
        itemsize = parts[0][1].itemsize
        return self._blocks_between(min(firsts) * itemsize, max(ends) * itemsize)

    def _boxes_in(self, block: int, itemsize: int) -> list[Box]:
        start = block * self.block_bytes
        return flat_range_boxes(self.shape, start // itemsize, (start + self._length_of(block)) // itemsize)

    def _run(self, items: range, work: Callable[[range], None]) -> None:
        if self.file.remote:  # its blocks are fetched ahead of the reader, which must therefore not jump about
            work(items)
        else:
            spread(items, work)

    def _read_one_block(self, parts: Parts) -> None:
        stored = np.ndarray(self.shape, parts[0][1].dtype, self.read_block(0))
        for region, out in parts:
            out[...] = stored[_slices(region)]

    def _read_contiguous(self, blocks: range, out_start: int, out: memoryview) -> None:
        """`out` takes the array's bytes from `out_start` on. The first and last blocks may reach beyond it."""
        # A remote file is fetched ahead block by block, and must be read in the same way.
        run_length = 1 if self.file.remote else _BLOCKS_PER_READ
        while blocks:
            # These are the edges of the next blocks, within `out`.
            low = blocks.start * self.block_bytes - out_start
            run = blocks[:run_length]
            high = min(run.stop * self.block_bytes, self.nbytes) - out_start
            if low < 0 or high > len(out):
                run = blocks[:1]
                data = self.read_block(run.start)
                begin = max(low, 0)
                end = min(low + len(data), len(out))
                out[begin:end] = data[begin - low : end - low]
            else:
                self._read_blocks(run, out[low:high])
            blocks = blocks[len(run) :]

    def _read_blocks(self, blocks: range, buffer: memoryview) -> None:
        self.file.read_into(self.offset + blocks.start * self.block_bytes, buffer)
        for block, start in zip(blocks, range(0, len(buffer), self.block_bytes), strict=True):
            self._check(block, buffer[start : start + self.block_bytes])

    def _read_columns(self, parts: Parts) -> None:
        """The parts have the same range in the first dim."""
        blocks = self._blocks_under(parts)
        row_bytes = self.nbytes // self.shape[0]
        if row_bytes > self.block_bytes:
            self._run(blocks, lambda share: self._read_long_rows(share, parts))
            return
        row_count = parts[0][0].size[0]
        band_count = min(len(blocks), row_count)

        def read_bands(share: range) -> None:
            start = row_count * share.start // band_count
            stop = row_count * share.stop // band_count
            # Copying columns straight out of the page cache saves copying whole rows first.
            window_rows = max(1, _MAX_MAPPED_BYTES // row_bytes)
            while start < stop and self._copy_mapped_rows(_rows_of(parts, start, min(start + window_rows, stop))):
                start += window_rows
            if start < stop:
                self._read_short_rows(_rows_of(parts, start, stop))

        self._run(range(band_count), read_bands)

    def _copy_mapped_rows(self, parts: Parts) -> bool:
        """As `_read_short_rows`. Returns False, having done nothing, if the rows cannot be mapped."""
        first_region, first_out = parts[0]
        top = first_region.offset[0]
        row_count = first_region.size[0]
        row_bytes = self.nbytes // self.shape[0]
        if not isinstance(self.file, LocalFile) or row_count * row_bytes < _MIN_MAPPED_BYTES:
            return False
        blocks = self._blocks_under(parts)
        start = min(blocks.start * self.block_bytes, top * row_bytes)
        stop = max(min(blocks.stop * self.block_bytes, self.nbytes), (top + row_count) * row_bytes)
        mapped = self.file.map_if_cached(self.offset + start, stop - start)
        if mapped is None:
            return False

        rows = np.ndarray((row_count, *self.shape[1:]), first_out.dtype, mapped, top * row_bytes - start)
        copies = [(rows[(slice(None), *_slices(region)[1:])], out) for region, out in parts]
        copied_rows = 0
        for block in blocks:
            block_start = block * self.block_bytes
            block_stop = block_start + self._length_of(block)
            self._check(block, mapped[block_start - start : block_stop - start])
            checked_rows = row_count if block == blocks[-1] else block_stop // row_bytes - top
            for columns, out in copies:
                out[copied_rows:checked_rows] = columns[copied_rows:checked_rows]
            copied_rows = checked_rows
        return True

    def _read_short_rows(self, parts: Parts) -> None:
        """For rows no longer than a block. The row that a block ends in waits in scratch space for the next block."""
        row_bytes = self.nbytes // self.shape[0]
        first_region, first_out = parts[0]
        top = first_region.offset[0]
        bottom = top + first_region.size[0]
        capacity = self.block_bytes // row_bytes + 2
        scratch = scratch_bytes(capacity * row_bytes)
        scratch_rows = np.ndarray((capacity, *self.shape[1:]), first_out.dtype, scratch)
        copies = [(scratch_rows[(slice(None), *_slices(region)[1:])], out) for region, out in parts]

        blocks = self._blocks_under(parts)
        # Scratch space starts with this row, of which that many bytes come before the next block.
        row, waiting_bytes = divmod(blocks.start * self.block_bytes, row_bytes)
        for block in blocks:
            filled_bytes = waiting_bytes + self._length_of(block)
            self.read_block(block, scratch[waiting_bytes:filled_bytes])
            whole_rows, waiting_bytes = divmod(filled_bytes, row_bytes)
            # The last block may end within a row, but only after the columns that are wanted of it.
            usable_rows = whole_rows + 1 if block == blocks[-1] else whole_rows
            low = max(row, top)
            high = min(row + usable_rows, bottom)
            if low < high:
                for columns, out in copies:
                    out[low - top : high - top] = columns[low - row : high - row]
            if waiting_bytes:
                scratch[:waiting_bytes] = scratch[filled_bytes - waiting_bytes : filled_bytes]
            row += whole_rows

    def _read_long_rows(self, blocks: Iterable[int], parts: Parts) -> None:
        """A block that holds nothing of any part is not read."""
        itemsize = parts[0][1].itemsize
        for block in blocks:
            data = None
            position = 0
            for held in self._boxes_in(block, itemsize):
                for region, out in parts:
                    wanted = held.intersect(region)
                    if wanted is None:
                        continue
                    if data is None:
                        data = self.read_block(block)
                    elements = np.ndarray(held.size, out.dtype, data, position)
                    out[wanted.slices(region)] = elements[wanted.slices(held)]
                position += held.volume * itemsize


def _rows_of(parts: Parts, start: int, stop: int) -> Parts:
    """Some of the rows of each part, counted from its first."""
    return [(region.along(0, region.offset[0] + start, stop - start), out[start:stop]) for region, out in parts]
