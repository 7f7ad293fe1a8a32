"""Holds the data of a background save still, in memory that the next save reuses."""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Literal

import numpy as np

from hyperpar import dtypes
from hyperpar.checkpoint.saving import streams
from hyperpar.checkpoint.saving.streams import Allocator, array_chunks, host_array
from hyperpar.dtypes import Array
from hyperpar.formats.hashing import Chunks
from hyperpar.platform import TensorView
from hyperpar.reshard.write_plan import OwnTile
from hyperpar.workers import spread

_BUFFER_BYTES = 256 << 20  # a power of two, since allocators of pinned memory round up to one
_ALIGNMENT = 64
_SMALL_TILE_BYTES = 256 << 10  # smaller ones are not worth handing to another thread
_BATCH_BYTES = 4 << 20

_Memory = Allocator | Literal["kept"] | None
"""Where a tile is staged: in pinned memory from an allocator, nowhere, or in ordinary memory."""


def can_be_kept(view: TensorView) -> bool:
    """Whether holding on to a tensor's memory is as good as copying it."""
    return view.on_host and view.stable


class Staging:
    """Serves one save at a time, and keeps no more memory than the last one needed."""

    def __init__(self) -> None:
        self._buffers: defaultdict[Allocator | None, list[Array]] = defaultdict(list)
        self._tiles: Sequence[OwnTile] = ()
        self._memories: list[_Memory] = []
        self._slabs: list[Sequence[Array]] = []
        """For each of those tiles, the arrays that hold its slabs."""

    def stage(self, views: Mapping[str, TensorView], tiles: Sequence[OwnTile]) -> Chunks:
        """Copies the tiles aside. Once this returns, the tensors may change, or be donated."""
        tile_views = [views[tile.name] for tile in tiles]
        memories: list[_Memory] = ["kept" if can_be_kept(view) else view.allocate_pinned for view in tile_views]
        # A plan that is reused has the same tiles, so their places can be reused too.
        if tiles is not self._tiles or memories != self._memories:
            self._lay_out(tiles, memories)

        staged = list(self._slabs)
        copier = _Copier()
        try:
            for position, (tile, view, slabs) in enumerate(zip(tiles, tile_views, self._slabs, strict=True)):
                if len(slabs) == 1 and view.on_host and tile.nbytes <= _SMALL_TILE_BYTES:
                    slabs[0][...] = host_array(view, tile)
                elif not slabs:
                    staged[position] = [host_array(view, tile)]
                else:
                    copier.add(view, tile, slabs)
            copier.copy_host_slabs()
        finally:
            copier.wait_for_devices()
        return (chain.from_iterable(map(array_chunks, arrays)) for arrays in staged)

    def _lay_out(self, tiles: Sequence[OwnTile], memories: list[_Memory]) -> None:
        self._tiles = ()  # in case an allocation fails
        self._slabs = []
        wanted = []
        for position, (tile, memory) in enumerate(zip(tiles, memories, strict=True)):
            if memory != "kept":
                dtype = dtypes.raw_dtype(tile.dtype)
                wanted += [(position, memory, slab, dtype) for slab in streams.slabs_of(tile)]

        spare = self._buffers
        self._buffers = defaultdict(list)
        sizes = [-(-slab.volume * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT for _, _, slab, dtype in wanted]
        remaining_bytes = sum(sizes)
        used_bytes: dict[Allocator | None, int] = {}
        slabs: list[list[Array]] = [[] for _ in tiles]
        for (position, allocator, slab, dtype), size in zip(wanted, sizes, strict=True):
            buffers = self._buffers[allocator]
            if not buffers or used_bytes[allocator] + size > buffers[-1].size:
                buffers.append(_buffer(spare[allocator], allocator, min(_BUFFER_BYTES, remaining_bytes)))
                used_bytes[allocator] = 0
            slabs[position].append(np.ndarray(slab.size, dtype, buffers[-1].data, used_bytes[allocator]))
            used_bytes[allocator] += size
            remaining_bytes -= size
        self._tiles = tiles
        self._memories = memories
        self._slabs = list(slabs)


def _buffer(spare: list[Array], allocator: Allocator | None, nbytes: int) -> Array:
    """A spare buffer if the next is about the right size. Otherwise they are all freed before another is made."""
    if spare and nbytes <= spare[0].size <= 2 * nbytes:
        return spare.pop(0)
    spare.clear()
    return streams.allocate(allocator, nbytes)


class _Copier:
    """Starts copies from devices at once, and gathers those from the host to spread them over threads."""

    def __init__(self) -> None:
        self._device_waits: deque[Callable[[], object]] = deque()
        self._host_batches: list[list[tuple[Array, Array]]] = []
        self._last_batch_bytes = 0

    def add(self, view: TensorView, tile: OwnTile, outs: Sequence[Array]) -> None:
        slabs = zip(streams.slabs_of(tile), outs, strict=True)
        if view.on_host:
            array = host_array(view, tile)
            for slab, out in slabs:
                self._add_host_slab(out, array[slab.slices(tile.box)])
            return
        for slab, out in slabs:
            self._device_waits.append(view.start_copy(slab, out))
            if len(self._device_waits) > streams.COPIES_IN_FLIGHT:
                self._device_waits.popleft()()

    def copy_host_slabs(self) -> None:
        def copy(share: range) -> None:
            for number in share:
                for out, array in self._host_batches[number]:
                    out[...] = array

        spread(range(len(self._host_batches)), copy)

    def wait_for_devices(self) -> None:
        while self._device_waits:
            self._device_waits.popleft()()

    def _add_host_slab(self, out: Array, array: Array) -> None:
        if not self._host_batches or self._last_batch_bytes >= _BATCH_BYTES:
            self._host_batches.append([])
            self._last_batch_bytes = 0
        self._host_batches[-1].append((out, array))
        self._last_batch_bytes += out.nbytes
