"""Orbax's arrays: Zarr, in a directory or in an OCDBT database."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

import numpy as np

from hyperpar import dtypes
from hyperpar.dtypes import Array
from hyperpar.errors import DamagedError, HyperparError, UnsupportedFormatError
from hyperpar.layout import Box


def tensorstore() -> Any:
    try:
        import tensorstore
    except ImportError:
        raise UnsupportedFormatError("Orbax checkpoints need TensorStore; install hyperpar[orbax]") from None
    return tensorstore


def array_spec(directory: str, name: str, ocdbt: bool = False, zarr3: bool = False) -> dict[str, Any]:
    if name.startswith("/") or ".." in name.split("/"):
        raise DamagedError(f"the array name {name!r} points outside {directory}")
    store: dict[str, Any] = {"driver": "file", "path": f"{directory}/{name}/"}
    if ocdbt:
        database = {"driver": "file", "path": f"{directory}/"}
        store = {"driver": "ocdbt", "base": database, "path": f"{name}/"}
    return {"driver": "zarr3" if zarr3 else "zarr", "kvstore": store}


@contextmanager
def reading(subject: str) -> Iterator[None]:
    """Turns TensorStore's errors into hyperpar's."""
    try:
        yield
    except HyperparError:
        raise
    except (ValueError, OSError) as error:
        raise DamagedError(f"{subject} is missing, truncated or damaged: {reason_of(error):.400}") from None


def reason_of(error: Exception) -> str:
    """TensorStore's message, without the long lists in brackets that follow it."""
    return str(error).partition(" [")[0]


class ChunkCache:
    """A chunk is decompressed whole, so those that the last read used only a part of are kept for the next."""

    def __init__(self) -> None:
        self._chunks: dict[tuple[str, Box], Array] = {}

    def read_into(self, name: str, store: Any, region: Box, out: Array) -> None:
        chunks = _chunks_under(store, region)
        self._chunks = {(name, chunk): self._chunks[name, chunk] for chunk in chunks if (name, chunk) in self._chunks}
        for chunk in chunks:
            array = self._chunks.get((name, chunk))
            if array is None:
                with reading("a chunk"):
                    array = dtypes.as_raw(np.asarray(store[chunk.slices()].read().result()))
            if not region.contains(chunk):
                self._chunks[name, chunk] = array
            overlap = chunk.intersect(region) or chunk
            out[overlap.slices(region)] = array[overlap.slices(chunk)]


def _chunks_under(store: Any, region: Box) -> list[Box]:
    """Zarr's chunks form a regular grid, and those at the far edges are cut short."""
    chunk_shape = tuple(store.chunk_layout.read_chunk.shape or ())
    starts_by_dim = [
        range(start - start % chunk_length, start + length, chunk_length)
        for start, length, chunk_length in zip(*region, chunk_shape, strict=True)
    ]
    whole = Box.whole(store.shape)
    chunks = (Box(offset, chunk_shape).intersect(whole) for offset in product(*starts_by_dim))
    return [chunk for chunk in chunks if chunk is not None]
