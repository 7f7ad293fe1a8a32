"""Fills arrays with the data that a binding stands for."""

from collections.abc import Iterator

import numpy as np

from hyperpar import dtypes
from hyperpar.dtypes import Array
from hyperpar.formats.reader import Reader, read_box
from hyperpar.layout import Box
from hyperpar.platform import Parts, TensorView
from hyperpar.reshard.bindings import Binding, DirectBinding, NumberBinding, RoutedBinding
from hyperpar.rules.casting import SLAB_ELEMENTS, cast

_SLAB_BYTES = 16 << 20


def fill(reader: Reader, binding: Binding, parts: Parts) -> None:
    """Fills arrays that have a raw dtype, and are not empty."""
    if isinstance(binding, DirectBinding):
        reader.read(binding.stored_name, parts)
        return
    for box, out in parts:
        if isinstance(binding, NumberBinding):
            out[...] = dtypes.as_raw(binding.array)
        else:
            _fill_by_routes(reader, binding, box, out)


def filled_slabs(reader: Reader, binding: Binding, view: TensorView) -> Iterator[Array]:
    """The data that a load would give this rank, a bounded amount at a time. The tensor is not changed."""
    dtype = dtypes.raw_dtype(view.dtype)
    for shard in view.boxes:
        if not shard.volume:
            continue
        for slab in shard.slabs(_SLAB_BYTES // dtype.itemsize):
            array = np.empty(slab.size, dtype)
            fill(reader, binding, [(slab, array)])
            yield array


def _fill_by_routes(reader: Reader, binding: RoutedBinding, box: Box, out: Array) -> None:
    reads = [(name, route, stored_box) for name, route in binding.routes for stored_box in route.project(box)]
    has_padding = sum(stored_box.volume for _, _, stored_box in reads) < box.volume
    if has_padding:
        out[...] = np.zeros((), out.dtype)
    for name, route, stored_box in reads:
        trace = route.trace(stored_box)
        # This is a view of a part of `out` that is arranged as the stored box is, so reading into it rearranges.
        with route.arranged_for_writing(out[trace[0].slices(box)], trace) as arranged:
            _read_as(reader, name, stored_box, binding.dtype, arranged)


def _read_as(reader: Reader, name: str, box: Box, dtype: str, out: Array) -> None:
    stored_dtype = reader.metadata.tensors[name].dtype
    if stored_dtype == dtype:
        reader.read(name, [(box, out)])
        return
    for slab in box.slabs(SLAB_ELEMENTS):
        out[slab.slices(box)] = cast(read_box(reader, name, slab), stored_dtype, dtype, name)
