"""Views of `jax.Array`, and of `ShapeDtypeStruct` as a place to load into."""

import mmap
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

import jax
import numpy as np

from hyperpar import dtypes
from hyperpar.dtypes import Array
from hyperpar.errors import InvalidValueError
from hyperpar.layout import Box, MeshLayout
from hyperpar.platform import Fill, Parts, TensorView
from hyperpar_jax import internals
from hyperpar_jax.shardings import concrete_sharding, default_sharding, mesh_layout_of, placement_of

_ALIGNMENT = 64  # XLA's CPU client adopts a buffer with this alignment instead of copying it
_HUGE_PAGE_BYTES = 2 << 20
_NEED_X64 = frozenset({"int64", "uint64", "float64", "complex128"})


def view_array(value: Any, cell: Hashable | None = None) -> "ArrayView | None":
    if not is_array(value):
        return None
    if isinstance(value, jax.core.Tracer):
        raise InvalidValueError(
            "found a JAX tracer, which has no data; save and load outside jax.jit, jax.grad and other transformations"
        )
    return None if is_key(value) else ArrayView(value, cell)


def is_array(value: Any) -> bool:
    return isinstance(value, (jax.Array, jax.ShapeDtypeStruct))


def is_key(array: Any) -> bool:
    return not isinstance(array.dtype, np.dtype) and jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key)


class ArrayView(TensorView):
    """`cell` identifies the NNX variable or `jax.Ref` that holds the array, which a load changes in place.

    A bare array in two places is stored once, but each place is loaded on its own. A shared cell takes one value.
    """

    def __init__(self, array: Any, cell: Hashable | None = None) -> None:
        self._array = array
        self.identity, self.immutable = id(array) if cell is None else cell, cell is None
        self._abstract = isinstance(array, jax.ShapeDtypeStruct)
        self._given_sharding = concrete_sharding(array) if self._abstract else array.sharding
        self._sharding = self._given_sharding or default_sharding()
        self.shape, self.dtype = array.shape, dtypes.canonical(array.dtype)
        self._placement = placement_of(self._sharding, self.shape)
        self.boxes, self.on_host = self._placement.boxes, self._placement.on_host
        self.stable = True  # JAX does not donate a buffer while a NumPy view of it exists

    def check_readable(self) -> None:
        if self._abstract:
            raise InvalidValueError("a ShapeDtypeStruct has no data to save; it can only be loaded into")
        if self._array.is_deleted():
            raise InvalidValueError(
                "the array has been deleted, probably donated to a jitted function; save what that function returned"
            )

    def check_loadable(self) -> None:
        if self.dtype in _NEED_X64 and jax.dtypes.canonicalize_dtype(self._array.dtype) != self._array.dtype:
            raise InvalidValueError(
                f"JAX would narrow {self.dtype} values, because 64-bit types are off; "
                "set JAX_ENABLE_X64=1, or load into a NumPy array"
            )

    def read(self, box: Box) -> Array:
        held = box if box in self._placement.holders else self._box_around(box)
        if self._placement.on_cpu and self.on_host:
            whole = np.asarray(self._array if held.size == self.shape else self._shard(held))
        elif self.on_host:
            whole = jax.device_get(self._part(held))
        else:
            return np.asarray(jax.device_get(self._part(box)))
        return whole if box == held else whole[box.slices(held)]

    def start_copy(self, box: Box, out: Array) -> Callable[[], object]:
        part = self._part(box)
        with jax.transfer_guard("allow"):
            part.copy_to_host_async()
        return lambda: np.copyto(out, dtypes.as_raw(jax.device_get(part)))

    def load(self, fill: Fill) -> Any:
        def fill_each(parts: Parts) -> None:
            for box, out in parts:
                fill(box, out)

        return self.load_together(fill_each)

    def load_together(self, fill: Callable[[Parts], None]) -> Any:
        self.check_loadable()
        target, placement = self._array, self._placement
        filled = {box: _aligned_empty(box, target.dtype) for box in self.boxes}
        fill(list(filled.items()))
        loaded: Any = internals.assemble(
            self.shape,
            target.dtype,
            self._sharding,
            [filled[box] for box in placement.device_boxes],
            placement.devices,
            weak_type=target.weak_type,
            committed=self._given_sharding is not None if self._abstract else target.committed,
        )
        if placement.on_cpu and not self._abstract:
            return loaded
        if self._given_sharding is not None and target.format.layout not in (None, loaded.format.layout):
            loaded = jax.device_put(loaded, target.format)
        return loaded if placement.on_cpu else loaded.block_until_ready()  # so that host buffers do not pile up

    def mesh_layout(self) -> MeshLayout | None:
        return mesh_layout_of(self._sharding, len(self.shape))

    def _part(self, box: Box) -> Any:
        """JAX caches the host copy on the array object, so even a whole shard is fetched through an alias."""
        held = box if box in self._placement.holders else self._box_around(box)
        shard = self._shard(held)
        if box == held:
            return jax.make_array_from_single_device_arrays(shard.shape, shard.sharding, [shard])
        return _sliced(shard, box, held)

    def _box_around(self, box: Box) -> Box:
        for held in self.boxes:
            if held.contains(box):
                return held
        raise InvalidValueError(f"this process does not hold {box}; it holds {', '.join(map(str, self.boxes))}")

    def _shard(self, box: Box) -> Any:
        """The single-device array that holds `box`."""
        if isinstance(self._sharding, jax.sharding.SingleDeviceSharding):
            return self._array
        position = self._placement.holders[box]
        device = self._placement.devices[position]
        shard = self._array.addressable_data(position)
        if device in shard.sharding.device_set:  # JAX keeps shards in this order, but does not promise to
            return shard
        return next(shard.data for shard in self._array.addressable_shards if shard.device == device)


def _sliced(shard: jax.Array, box: Box, held: Box) -> jax.Array:
    """Slices on the device. The offsets are operands, so that slabs of one size share a program."""
    start = [at - base for at, base in zip(box.offset, held.offset, strict=True)]
    own_mesh = jax.sharding.Mesh(np.array([shard.device]), ("device",))  # the caller's mesh would refuse one shard
    with jax.set_mesh(own_mesh), jax.transfer_guard("allow"):
        return jax.lax.dynamic_slice(shard, start, box.size)


def _aligned_empty(box: Box, dtype: np.dtype[Any]) -> Array:
    nbytes = box.volume * dtype.itemsize
    if nbytes >= _HUGE_PAGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        pages = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
        with suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)  # faulting in small pages takes longer than reading into them
        return np.ndarray(box.size, dtype, pages)
    memory = np.empty(nbytes + _ALIGNMENT, np.uint8)
    return np.ndarray(box.size, dtype, memory, -memory.ctypes.data % _ALIGNMENT)
