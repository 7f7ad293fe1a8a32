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
    store = {"driver": "file", "path": f"{directory}/" + ("" if ocdbt else f"{name}/")}
    if ocdbt:
        return {
            "driver": "zarr3" if zarr3 else "zarr",
            "kvstore": {"driver": "ocdbt", "base": store, "path": f"{name}/"},
        }
    return {"driver": "zarr3" if zarr3 else "zarr", "kvstore": store}


@contextmanager
def reading(subject: str) -> Iterator[None]:
    try:
        yield
    except HyperparError:
        raise
    except (ValueError, OSError) as error:
        reason = str(error).partition(" [")[0]
        raise DamagedError(f"{subject} is missing, truncated or damaged: {reason:.400}") from None


class ChunkCache:
    """A chunk is decompressed whole, so those that the last read used only a part of are kept for the next."""

    def __init__(self) -> None:
        self._chunks: dict[tuple[str, Box], Array] = {}

    def read_into(self, name: str, store: Any, region: Box, out: Array) -> None:
        whole, lengths = Box.whole(store.shape), store.chunk_layout.read_chunk.shape or ()
        starts = [range(at - at % step, at + size, step) for at, size, step in zip(*region, lengths, strict=True)]
        chunks = [chunk for offset in product(*starts) if (chunk := Box(offset, tuple(lengths)).intersect(whole))]
        self._chunks = {(name, chunk): self._chunks[name, chunk] for chunk in chunks if (name, chunk) in self._chunks}
        for chunk in chunks:
            if (array := self._chunks.get((name, chunk))) is None:
                with reading("a chunk"):
                    array = dtypes.as_raw(np.asarray(store[chunk.slices()].read().result()))
            if not region.contains(chunk):
                self._chunks[name, chunk] = array
            overlap = chunk.intersect(region) or chunk
            out[overlap.slices(region)] = array[overlap.slices(chunk)]
