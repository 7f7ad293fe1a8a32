"""Holds the data of an asynchronous save still, in staging memory that the next one reuses."""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from itertools import chain

import numpy as np

from hyperpar import dtypes
from hyperpar.checkpoint.collection import collection_paused
from hyperpar.checkpoint.format.data_file import Piece
from hyperpar.checkpoint.saving.streams import COPIES_IN_FLIGHT, allocate, array_chunks, host_array, slabs_of
from hyperpar.checkpoint.saving.writer import Chunks
from hyperpar.checkpoint.workers import spread
from hyperpar.dtypes import Array
from hyperpar.layout import Box
from hyperpar.platform import TensorView

_BLOCK_BYTES = 256 << 20  # a power of two, since allocators of pinned memory round up to one
_ALIGNMENT = 64
_BATCH_BYTES = 4 << 20


class Staging:
    """Serves one snapshot at a time, and keeps no more memory than the last one needed."""

    def __init__(self) -> None:
        self._blocks: defaultdict[object, list[Array]] = defaultdict(list)

    def reserve(self, slabs: Sequence[tuple[TensorView, Box]]) -> list[Array]:
        spare, self._blocks = self._blocks, defaultdict(list)
        sizes = [-(-box.volume * dtypes.itemsize(view.dtype) // _ALIGNMENT) * _ALIGNMENT for view, box in slabs]
        used: dict[object, int] = {}
        remaining, arrays = sum(sizes), []
        for (view, box), size in zip(slabs, sizes, strict=True):
            kind = view.allocate_pinned
            blocks = self._blocks[kind]
            if not blocks or used[kind] + size > blocks[-1].size:
                wanted = min(_BLOCK_BYTES, remaining)
                if spare[kind] and not wanted <= spare[kind][0].size <= 2 * wanted:
                    spare[kind].clear()
                blocks.append(spare[kind].pop(0) if spare[kind] else allocate(view, wanted))
                used[kind] = 0
            arrays.append(np.ndarray(box.size, dtypes.raw_dtype(view.dtype), blocks[-1].data, used[kind]))
            used[kind] += size
            remaining -= size
        return arrays


def is_free_to_keep(view: TensorView) -> bool:
    return view.on_host and view.stable


@collection_paused()
def take_snapshot(views: Mapping[str, TensorView], pieces: Sequence[Piece], staging: Staging) -> Chunks:
    """Once this returns, the tensors may change, or be donated."""
    cuts = [[] if is_free_to_keep(views[piece.name]) else slabs_of(piece) for piece in pieces]
    wanted = [(views[piece.name], slab) for piece, slabs in zip(pieces, cuts, strict=True) for slab in slabs]
    reserved = iter(staging.reserve(wanted))
    held: list[list[Array]] = []
    host_copies: list[tuple[Array, Array]] = []
    device_copies: deque[Callable[[], object]] = deque()
    try:
        for piece, slabs in zip(pieces, cuts, strict=True):
            view, staged = views[piece.name], [next(reserved) for _ in slabs]
            if view.on_host:
                array = host_array(view, piece)
                parts = [array] if len(slabs) < 2 else [array[slab.slices(piece.box)] for slab in slabs]
                host_copies += zip(staged, parts, strict=False)
                held.append(staged or [array])
                continue
            held.append(staged)
            for slab, out in zip(slabs, staged, strict=True):
                device_copies.append(view.start_copy(slab, out))
                if len(device_copies) > COPIES_IN_FLIGHT:
                    device_copies.popleft()()
        _copy_all(host_copies)
    finally:
        for wait in device_copies:
            wait()
    return (chain.from_iterable(map(array_chunks, arrays)) for arrays in held)


def _copy_all(copies: list[tuple[Array, Array]]) -> None:
    batches: list[list[tuple[Array, Array]]] = []
    filled = _BATCH_BYTES
    for pair in copies:
        if filled >= _BATCH_BYTES:
            batches.append([])
            filled = 0
        batches[-1].append(pair)
        filled += pair[0].nbytes

    def copy(share: range) -> None:
        for number in share:
            for out, source in batches[number]:
                out[...] = source

    spread(range(len(batches)), copy)
