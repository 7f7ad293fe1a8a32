"""How a Zarr array, of version 2 or 3, is cut into chunks and encoded."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from math import prod
from typing import Any, Literal

import numpy as np

from hyperpar import dtypes
from hyperpar.dtypes import Array
from hyperpar.errors import DamagedError
from hyperpar.formats.orbax.arrays import memory_store, reading, tensorstore
from hyperpar.formats.orbax.stores import Store
from hyperpar.layout import Box, Shape
from hyperpar.storage.prefetch import Span

Encoding = Literal["raw", "zstd", "other"]
"""The first two hold the elements as they lie in memory. Only TensorStore can decode any other."""

_INDEX_ENTRY_BYTES = 16
_CRC_BYTES = 4


@dataclass(frozen=True)
class Layout:
    """What an array's metadata says. The arrays of a model's layers share one."""

    shape: Shape
    chunk_shape: Shape
    """A chunk at the array's far edge is stored with this shape too."""
    dtype: str
    encoding: Encoding
    trailer_bytes: int
    """The length of the index that ends a chunk in Zarr 3."""
    separator: str
    is_zarr3: bool
    has_key_prefix: bool
    metadata: bytes

    @property
    def chunk_bytes(self) -> int:
        return prod(self.chunk_shape) * dtypes.itemsize(self.dtype)

    def chunks_under(self, region: Box) -> Iterator[Box]:
        starts_by_dim = [
            range(start - start % chunk_length, start + length, chunk_length)
            for start, length, chunk_length in zip(*region, self.chunk_shape, strict=True)
        ]
        return (Box(offset, self.chunk_shape) for offset in product(*starts_by_dim))

    def key(self, chunk: Box) -> str:
        indices = [str(start // length) for start, length in zip(*chunk, strict=True)]
        return self.separator.join(["c", *indices] if self.has_key_prefix else indices or ["0"])


@dataclass(frozen=True, eq=False)
class ZarrArray:
    store: Store
    name: str
    layout: Layout
    may_lack_chunks: bool
    """Older releases of Orbax left out the chunks that were all zero."""

    def find(self, chunk: Box) -> Span | None:
        key = f"{self.name}/{self.layout.key(chunk)}"
        span = self.store.find(key)
        if span is None and not self.may_lack_chunks:
            raise DamagedError(f"{self.store.storage.path(key)} is missing; download or copy it again")
        return span


def open_array(store: Store, name: str, *, is_zarr3: bool, may_lack_chunks: bool) -> ZarrArray:
    metadata = store.metadata(f"{name}/{_metadata_name(is_zarr3)}")
    with reading(f"{name} in {store.storage.location}"):
        return ZarrArray(store, name, _layout(metadata, is_zarr3), may_lack_chunks)


def decode_whole(layout: Layout, chunk: Box, span: Span | None) -> Array:
    """Decodes a chunk with TensorStore. That takes up to four times the chunk's size in memory."""
    files = memory_store()
    key = layout.key(chunk)
    if span is not None:
        files[key] = span.file.read(span.offset, span.length)
    array = _opened(files, layout.metadata, layout.is_zarr3, cache_bytes=2 * layout.chunk_bytes + (1 << 20))
    inside = chunk.intersect(Box.whole(layout.shape)) or chunk
    with reading("a chunk"):
        # Reading one element puts the decoded chunk in TensorStore's cache, so the encoded one can go before the copy.
        array[chunk.offset].read().result()
        if layout.encoding != "other":
            del files[key]
        decoded = dtypes.as_raw(np.asarray(array[inside.slices()].read().result()))
    if inside == chunk:
        return decoded
    padded = np.zeros(chunk.size, decoded.dtype)
    padded[inside.slices(chunk)] = decoded
    return padded


def _metadata_name(is_zarr3: bool) -> str:
    return "zarr.json" if is_zarr3 else ".zarray"


def _opened(files: Any, metadata: bytes, is_zarr3: bool, cache_bytes: int = 0) -> Any:
    files[_metadata_name(is_zarr3)] = metadata
    spec = {
        "driver": "zarr3" if is_zarr3 else "zarr",
        "cache_pool": {"total_bytes_limit": cache_bytes},
        "recheck_cached_data": False,
    }
    return tensorstore().open(spec, kvstore=files, open=True, read=True).result()


@lru_cache(1024)
def _layout(metadata: bytes, is_zarr3: bool) -> Layout:
    array = _opened(memory_store(), metadata, is_zarr3)  # this checks the metadata, so that it can be trusted below
    described = json.loads(metadata)
    if is_zarr3:
        chunk_shape = described["chunk_grid"]["configuration"]["chunk_shape"]
        encoding, trailer_bytes = _zarr3_encoding(described["codecs"], chunk_shape)
        keys = described["chunk_key_encoding"]
        has_key_prefix = keys["name"] == "default"
        separator = keys.get("configuration", {}).get("separator", "/" if has_key_prefix else ".")
    else:
        chunk_shape = described["chunks"]
        encoding, trailer_bytes = _zarr2_encoding(described), 0
        has_key_prefix = False
        separator = described.get("dimension_separator", ".")
    return Layout(
        shape=tuple(array.shape),
        chunk_shape=tuple(map(int, chunk_shape)),
        dtype=dtypes.canonical(array.dtype.name),
        encoding=encoding,
        trailer_bytes=trailer_bytes,
        separator=separator,
        is_zarr3=is_zarr3,
        has_key_prefix=has_key_prefix,
        metadata=metadata,
    )


def _zarr2_encoding(described: Any) -> Encoding:
    is_as_in_memory = described["order"] == "C" and not str(described["dtype"]).startswith(">")
    compressor = described["compressor"]
    if is_as_in_memory and compressor is None:
        return "raw"
    return "zstd" if is_as_in_memory and compressor["id"] == "zstd" else "other"


def _zarr3_encoding(codecs: Any, chunk_shape: list[int]) -> tuple[Encoding, int]:
    """Orbax wraps each chunk in a shard of its own, which adds only an index. Also returns the length of that."""
    trailer_bytes = 0
    if _names(codecs) == ["sharding_indexed"]:
        shard = codecs[0]["configuration"]
        has_one_chunk = shard["chunk_shape"] == chunk_shape
        ends_with_index = shard.get("index_location", "end") == "end"
        if not (has_one_chunk and ends_with_index and _names(shard["index_codecs"]) == ["bytes", "crc32c"]):
            return "other", 0
        codecs = shard["codecs"]
        trailer_bytes = _INDEX_ENTRY_BYTES + _CRC_BYTES
    encodings: dict[tuple[str, ...], Encoding] = {("bytes",): "raw", ("bytes", "zstd"): "zstd"}
    encoding: Encoding = encodings.get(tuple(_names(codecs)), "other")
    if encoding == "other" or codecs[0].get("configuration", {}).get("endian") == "big":
        return "other", 0
    return encoding, trailer_bytes


def _names(codecs: Any) -> list[str]:
    return [codec["name"] if isinstance(codec, dict) else str(codec) for codec in codecs]
