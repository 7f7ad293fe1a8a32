"""A chunk's decoded bytes: as a stream that is read once from front to back, or in a temporary file."""

import importlib
import os
import tempfile
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from hyperpar.dtypes import Array
from hyperpar.errors import DamagedError, StorageError
from hyperpar.formats.blocks import bytes_of
from hyperpar.formats.orbax.zarr import Layout
from hyperpar.layout import Box, Shape
from hyperpar.layout.cover import flat_span, row_major_strides
from hyperpar.storage.prefetch import Prefetch, PrefetchedFile, Span

PIECE_BYTES = 1 << 20
_REMOTE_PIECE_BYTES = 4 << 20
_MAX_WASTED_BYTES = 64 << 10

ReadBytes = Callable[[int, memoryview], None]
"""Fills a buffer from an offset of a decoded chunk."""


@cache
def _zstd() -> Any:
    """Python's own module, or its backport. TensorStore cannot stream, so without either it decodes chunks whole."""
    for name in ("compression.zstd", "backports.zstd"):
        try:
            return importlib.import_module(name)
        except ImportError:
            continue
    return None


def can_stream(layout: Layout) -> bool:
    return layout.encoding == "raw" or (layout.encoding == "zstd" and _zstd() is not None)


def open_stream(layout: Layout, span: Span, *, reads_ahead: bool) -> ReadBytes:
    """The offsets that the result is given must never go back."""
    encoded = span._replace(length=max(0, span.length - layout.trailer_bytes))
    if layout.encoding == "zstd":
        return _ZstdStream(encoded, layout.chunk_bytes, reads_ahead).read_into
    if encoded.length != layout.chunk_bytes:
        raise _damaged(span, f"expected {layout.chunk_bytes} bytes, found {encoded.length}")
    return lambda offset, buffer: span.file.read_into(span.offset + offset, buffer)


class _ZstdStream:
    def __init__(self, span: Span, decoded_bytes: int, reads_ahead: bool) -> None:
        self._span = span
        self._decoded_bytes = decoded_bytes
        self._position = 0
        self._decompressor = _zstd().ZstdDecompressor()
        step = _REMOTE_PIECE_BYTES if span.file.remote else PIECE_BYTES
        pieces = [Span(span.file, start, min(step, span.end - start)) for start in range(span.offset, span.end, step)]
        self._pieces = iter(pieces)
        self._file = PrefetchedFile(span.file, Prefetch(pieces)) if reads_ahead and span.file.remote else span.file

    def read_into(self, offset: int, buffer: memoryview) -> None:
        while self._position < offset:
            self._take(offset - self._position)
        filled = 0
        while filled < len(buffer):
            data = self._take(len(buffer) - filled)
            buffer[filled : filled + len(data)] = data
            filled += len(data)
        while self._position == self._decoded_bytes and not self._decompressor.eof:
            if self._take(1):
                raise _damaged(self._span, f"it holds more than the expected {self._decoded_bytes} bytes")

    def _take(self, limit: int) -> bytes:
        """Decodes some more bytes, perhaps none."""
        if self._decompressor.eof:
            raise _damaged(self._span, f"expected {self._decoded_bytes} bytes, found {self._position}")
        encoded = self._next_piece() if self._decompressor.needs_input else b""
        try:
            data: bytes = self._decompressor.decompress(encoded, min(limit, PIECE_BYTES))
        except _zstd().ZstdError as error:
            raise _damaged(self._span, str(error)) from None
        self._position += len(data)
        return data

    def _next_piece(self) -> bytearray:
        piece = next(self._pieces, None)
        if piece is None:
            raise _damaged(self._span, "it ends too soon")
        return self._file.read(piece.offset, piece.length)


def _damaged(span: Span, reason: str) -> DamagedError:
    return DamagedError(f"the chunk at byte {span.offset} of {span.file.path} is truncated or damaged: {reason}")


class Spool:
    """A temporary file without a name, which goes when this object does. Threads may use distinct ranges at once."""

    def __init__(self) -> None:
        self._size = 0
        try:
            file = tempfile.TemporaryFile(prefix="hyperpar-")  # noqa: SIM115
        except OSError as error:
            raise _no_room(error) from None
        self._descriptor = file.fileno()
        weakref.finalize(self, file.close)

    def reserve(self, nbytes: int) -> int:
        """Returns the offset of a new range."""
        self._size += nbytes
        return self._size - nbytes

    def write(self, offset: int, data: memoryview) -> None:
        try:
            while data:
                written = os.pwrite(self._descriptor, data, offset)
                offset += written
                data = data[written:]
        except OSError as error:
            raise _no_room(error) from None

    def read_into(self, offset: int, buffer: memoryview) -> None:
        for start in range(0, len(buffer), PIECE_BYTES):
            piece = buffer[start : start + PIECE_BYTES]
            piece[:] = os.pread(self._descriptor, len(piece), offset + start)


def _no_room(error: OSError) -> StorageError:
    return StorageError(
        f"cannot keep one of Orbax's decompressed chunks in a temporary file: {error.strerror or error}. "
        "Set TMPDIR to a directory with more room"
    )


def read_region(read_bytes: ReadBytes, shape: Shape, region: Box, out: Array) -> None:
    """Reads a region of a row-major array, from front to back and a bounded amount at a time."""
    first, end = flat_span(shape, region)
    span_bytes = (end - first) * out.itemsize
    if span_bytes == out.nbytes and out.flags.c_contiguous:
        read_bytes(first * out.itemsize, bytes_of(out))
        return
    is_mostly_gaps = span_bytes > 2 * out.nbytes + _MAX_WASTED_BYTES
    if span_bytes > 2 * PIECE_BYTES or is_mostly_gaps:
        dim = next(dim for dim, length in enumerate(region.size) if length > 1)
        start = region.offset[dim]
        half = region.size[dim] // 2
        for part in (region.along(dim, start, half), region.along(dim, start + half, region.size[dim] - half)):
            read_region(read_bytes, shape, part, out[part.slices(region)])
        return
    data = bytearray(span_bytes)
    read_bytes(first * out.itemsize, memoryview(data))
    strides = [stride * out.itemsize for stride in row_major_strides(shape)]
    out[...] = np.ndarray(region.size, out.dtype, data, strides=strides)
