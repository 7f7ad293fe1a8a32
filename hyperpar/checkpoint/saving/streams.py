"""The bytes of pieces of live tensors: views of host memory, and copies from devices that run ahead of their use."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice

import numpy as np

from hyperpar import dtypes
from hyperpar.checkpoint.blocks import bytes_of
from hyperpar.checkpoint.format.data_file import BLOCK_BYTES, Piece
from hyperpar.checkpoint.saving.writer import Chunks
from hyperpar.dtypes import Array
from hyperpar.errors import PlatformError
from hyperpar.layout import Box
from hyperpar.platform import TensorView

SLAB_BYTES = 8 << 20
COPIES_IN_FLIGHT = 3


def live_chunks(views: Mapping[str, TensorView], pieces: Sequence[Piece]) -> Chunks:
    """Each chunk must be used before the next is asked for."""
    on_devices = [piece for piece in pieces if not views[piece.name].on_host]
    downloads = _download((views[piece.name], slab) for piece in on_devices for slab in slabs_of(piece))
    for piece in pieces:
        view = views[piece.name]
        if view.on_host:
            yield array_chunks(host_array(view, piece))
        else:
            yield map(bytes_of, islice(downloads, len(slabs_of(piece))))


def slabs_of(piece: Piece) -> list[Box]:
    return list(piece.box.slabs(SLAB_BYTES // dtypes.itemsize(piece.dtype)))


def host_array(view: TensorView, piece: Piece) -> Array:
    array = view.read(piece.box)
    if array.shape != piece.box.size or array.nbytes != piece.nbytes:
        raise PlatformError(
            f"asked for {piece.dtype}{list(piece.box.size)} of {piece.name}, the backend gave "
            f"{array.dtype}{list(array.shape)}; this is a fault in its plugin"
        )
    return dtypes.as_raw(array)


def array_chunks(array: Array) -> Iterable[memoryview]:
    """Contiguous memory is passed as it is; anything else goes through small copies."""
    if array.flags.c_contiguous:
        return (bytes_of(array),)
    slabs = Box.whole(array.shape).slabs(BLOCK_BYTES // array.itemsize)
    return (bytes_of(np.ascontiguousarray(array[slab.slices()])) for slab in slabs)


def allocate(view: TensorView, nbytes: int) -> Array:
    return view.allocate_pinned(nbytes) if view.allocate_pinned else np.empty(nbytes, np.uint8)


def _download(slabs: Iterable[tuple[TensorView, Box]]) -> Iterator[Array]:
    """The next slabs are on their way while one is being written."""
    buffers: dict[tuple[int, object], Array] = {}
    started: deque[tuple[Callable[[], object], Array]] = deque()

    def finish() -> Array:
        wait, out = started.popleft()
        wait()
        return out

    try:
        for number, (view, slab) in enumerate(slabs):
            turn = (number % COPIES_IN_FLIGHT, view.allocate_pinned)
            if turn not in buffers:
                buffers[turn] = allocate(view, SLAB_BYTES)
            out = np.ndarray(slab.size, dtypes.raw_dtype(view.dtype), buffers[turn].data)
            started.append((view.start_copy(slab, out), out))
            if len(started) == COPIES_IN_FLIGHT:
                yield finish()
        while started:
            yield finish()
    finally:
        while started:  # a device must not write into freed memory
            finish()
