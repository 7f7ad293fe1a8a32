"""The bytes of tiles of live tensors: views of host memory, and copies from devices that run ahead of their use."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice

import numpy as np

from hyperpar import dtypes
from hyperpar.dtypes import Array
from hyperpar.errors import PlatformError
from hyperpar.formats.blocks import bytes_of
from hyperpar.formats.hashing import BLOCK_BYTES, Chunks
from hyperpar.layout import Box
from hyperpar.platform import TensorView
from hyperpar.reshard.write_plan import OwnTile, WritePlan

SLAB_BYTES = 8 << 20
COPIES_IN_FLIGHT = 3

Allocator = Callable[[int], Array]


def prepare_reads(views: Mapping[str, TensorView], plan: WritePlan) -> None:
    """A view may communicate as it prepares, so all ranks go in the plan's order."""
    for name in plan.tensors:
        if name in views:
            views[name].prepare_read()


def live_chunks(views: Mapping[str, TensorView], tiles: Sequence[OwnTile]) -> Chunks:
    on_devices = [tile for tile in tiles if not views[tile.name].on_host]
    downloads = _download((views[tile.name], slab) for tile in on_devices for slab in slabs_of(tile))
    for tile in tiles:
        view = views[tile.name]
        if view.on_host:
            yield array_chunks(host_array(view, tile))
        else:
            yield map(bytes_of, islice(downloads, len(slabs_of(tile))))


def slabs_of(tile: OwnTile) -> list[Box]:
    return list(tile.box.slabs(SLAB_BYTES // dtypes.itemsize(tile.dtype)))


def host_array(view: TensorView, tile: OwnTile) -> Array:
    """A tile of a tensor that is in host memory, with a raw dtype."""
    array = view.read(tile.box)
    if array.shape != tile.box.size or array.nbytes != tile.nbytes:
        raise PlatformError(
            f"asked for {tile.dtype}{list(tile.box.size)} of {tile.name}, the backend gave "
            f"{array.dtype}{list(array.shape)}; this is a fault in its plugin"
        )
    return dtypes.as_raw(array)


def array_chunks(array: Array) -> Iterable[memoryview]:
    """Contiguous memory is passed as it is. Anything else goes through small copies."""
    if array.flags.c_contiguous:
        return (bytes_of(array),)
    slabs = Box.whole(array.shape).slabs(BLOCK_BYTES // array.itemsize)
    return (bytes_of(np.ascontiguousarray(array[slab.slices()])) for slab in slabs)


def allocate(pinned_allocator: Allocator | None, nbytes: int) -> Array:
    return np.empty(nbytes, np.uint8) if pinned_allocator is None else pinned_allocator(nbytes)


def _download(slabs: Iterable[tuple[TensorView, Box]]) -> Iterator[Array]:
    """The next slabs are on their way while one is being written. A few buffers take turns."""
    buffers: dict[tuple[int, Allocator | None], Array] = {}
    started: deque[tuple[Callable[[], object], Array]] = deque()

    def finish_oldest() -> Array:
        wait, out = started.popleft()
        wait()
        return out

    try:
        for number, (view, slab) in enumerate(slabs):
            turn = (number % COPIES_IN_FLIGHT, view.allocate_pinned)
            if turn not in buffers:
                buffers[turn] = allocate(view.allocate_pinned, SLAB_BYTES)
            out = np.ndarray(slab.size, dtypes.raw_dtype(view.dtype), buffers[turn].data)
            started.append((view.start_copy(slab, out), out))
            if len(started) == COPIES_IN_FLIGHT:
                yield finish_oldest()
        while started:
            yield finish_oldest()
    finally:
        while started:  # a device must not write into freed memory
            finish_oldest()
