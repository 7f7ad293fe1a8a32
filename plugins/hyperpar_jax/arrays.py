"""Views of `jax.Array`, and of `ShapeDtypeStruct` as a place to load into."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import jax
import numpy as np

from hyperpar import dtypes
from hyperpar.dtypes import Array
from hyperpar.errors import InvalidValueError
from hyperpar.layout import Box, MeshLayout
from hyperpar.platform import Fill, Parts, TensorView
from hyperpar_jax import buffers, internals
from hyperpar_jax.shardings import concrete_sharding, default_sharding, mesh_layout_of, placement_of

_ARRAY_TYPES = (jax.ShapeDtypeStruct, jax.Array)
_DTYPES_THAT_NEED_X64 = frozenset({"int64", "uint64", "float64", "complex128"})


def view_array(value: Any, cell: Hashable | None = None) -> "ArrayView | None":
    """Makes a view of an array or a `ShapeDtypeStruct`.

    Args:
        value: Any object.
        cell: Identifies the mutable object that holds the array, if there is one. See `ArrayView`.

    Returns:
        The view. None if `value` is no array, or is a typed PRNG key, which is stored as a container.

    Raises:
        InvalidValueError: If `value` is a tracer, or its dtype or sharding is not supported.
    """
    if not is_array(value):
        return None
    if isinstance(value, jax.core.Tracer):
        raise InvalidValueError(
            "found a JAX tracer, which has no data; save and load outside jax.jit, jax.grad and other transformations"
        )
    if is_key(value):
        return None
    return ArrayView(value, cell)


def is_array(value: Any) -> bool:
    """Whether `value` is an array, or a `ShapeDtypeStruct` that stands for one."""
    return isinstance(value, _ARRAY_TYPES)


def is_key(array: Any) -> bool:
    """Whether an array is a typed PRNG key."""
    dtype = array.dtype
    return not isinstance(dtype, np.dtype) and jax.numpy.issubdtype(dtype, jax.dtypes.prng_key)


class ArrayView(TensorView):
    """This process's shards of an array. A load builds a new array that is like it in every other way.

    Args:
        array: A `jax.Array` or a `ShapeDtypeStruct`.
        cell: Identifies the NNX variable or `jax.Ref` that holds the array, which a load changes in place. A cell in
            two places can take only one value. A bare array in two places is stored once too, but each place is loaded
            on its own.
    """

    # JAX adopts aligned host memory that it is given, and its owner can still change that. Nothing tells such an array
    # from one whose memory is JAX's own, so a background save has to copy them all.
    stable = False

    def __init__(self, array: Any, cell: Hashable | None = None) -> None:
        self._array = array
        self._is_abstract = isinstance(array, jax.ShapeDtypeStruct)
        given_sharding = concrete_sharding(array) if self._is_abstract else array.sharding
        self._has_given_sharding = given_sharding is not None
        self._sharding = default_sharding() if given_sharding is None else given_sharding

        self.identity = id(array) if cell is None else cell
        self.immutable = cell is None
        self.shape = array.shape
        self.dtype = dtypes.canonical(array.dtype)
        self._placement = placement_of(self._sharding, self.shape)
        self.boxes = self._placement.boxes
        self.on_host = self._placement.on_host

    def check_readable(self) -> None:
        if self._is_abstract:
            raise InvalidValueError("a ShapeDtypeStruct has no data to save; it can only be loaded into")
        if self._array.is_deleted():
            raise InvalidValueError(
                "the array has been deleted, probably donated to a jitted function; save what that function returned"
            )

    def check_loadable(self) -> None:
        if self.dtype not in _DTYPES_THAT_NEED_X64:
            return
        if jax.dtypes.canonicalize_dtype(self._array.dtype) != self._array.dtype:
            raise InvalidValueError(
                f"JAX would narrow {self.dtype} values, because 64-bit types are off; "
                "set JAX_ENABLE_X64=1, or load into a NumPy array"
            )

    def read(self, box: Box) -> Array:
        if not self.on_host:
            return np.asarray(jax.device_get(self._part(box)))
        shard = self._shard_around(box)
        values: Array
        if not self._placement.on_cpu:
            values = jax.device_get(self._part(shard))
        elif shard.size == self.shape:
            values = np.asarray(self._array)
        else:
            values = np.asarray(self._device_array(shard))
        if box == shard:
            return values
        return values[box.slices(shard)]

    def start_copy(self, box: Box, out: Array) -> Callable[[], object]:
        part = self._part(box)
        with jax.transfer_guard("allow"):
            part.copy_to_host_async()

        def finish() -> None:
            np.copyto(out, dtypes.as_raw(jax.device_get(part)))

        return finish

    def load(self, fill: Fill) -> Any:
        parts, finish = self.start_load()
        for box, out in parts:
            fill(box, out)
        return finish()

    def load_together(self, fill: Callable[[Parts], None]) -> Any:
        parts, finish = self.start_load()
        fill(parts)
        return finish()

    def start_load(self) -> tuple[Parts, Callable[[], Any]]:
        self.check_loadable()
        dtype = self._array.dtype
        shards = [buffers.allocate(box.size, dtype) for box in self.boxes]
        parts = list(zip(self.boxes, shards, strict=True))
        return parts, partial(self._build, shards)

    def mesh_layout(self) -> MeshLayout | None:
        return mesh_layout_of(self._sharding, len(self.shape))

    def _build(self, shards: list[Array]) -> Any:
        """Makes the loaded array from the data of each of `boxes`."""
        target = self._array
        placement = self._placement
        loaded = internals.assemble(
            self.shape,
            target.dtype,
            self._sharding,
            [shards[number] for number in placement.box_numbers],
            placement.devices,
            weak_type=target.weak_type,
            committed=self._has_given_sharding if self._is_abstract else target.committed,
        )
        if self._needs_other_layout(loaded):
            loaded = jax.device_put(loaded, target.format)
        if not placement.on_cpu:
            # Otherwise the host buffers of many arrays could pile up while they wait for their transfers.
            loaded.block_until_ready()
        return loaded

    def _needs_other_layout(self, loaded: Any) -> bool:
        """Whether the target orders its elements in device memory in another way than a new array does."""
        is_on_cpu_already = self._placement.on_cpu and not self._is_abstract
        if is_on_cpu_already or not self._has_given_sharding:
            return False
        wanted = self._array.format.layout
        return wanted is not None and wanted != loaded.format.layout

    def _shard_around(self, box: Box) -> Box:
        """The one of `boxes` that contains `box`."""
        if box in self._placement.device_numbers:
            return box
        for shard in self.boxes:
            if shard.contains(box):
                return shard
        raise InvalidValueError(f"this process does not hold {box}; it holds {', '.join(map(str, self.boxes))}")

    def _part(self, box: Box) -> Any:
        """A new single-device array of `box`.

        JAX keeps the host copy of an array for as long as the array object lives. So even a whole shard is fetched
        through a new object over the same device memory.
        """
        shard = self._shard_around(box)
        on_device = self._device_array(shard)
        if box == shard:
            return jax.make_array_from_single_device_arrays(on_device.shape, on_device.sharding, [on_device])
        return _slice_on_device(on_device, box.relative_to(shard))

    def _device_array(self, shard: Box) -> Any:
        """The single-device array that holds one of `boxes`."""
        if isinstance(self._sharding, jax.sharding.SingleDeviceSharding):
            return self._array
        number = self._placement.device_numbers[shard]
        device = self._placement.devices[number]
        # JAX keeps its shards in the order of the devices, but does not promise to.
        candidate = self._array.addressable_data(number)
        if device in candidate.sharding.device_set:
            return candidate
        return next(each.data for each in self._array.addressable_shards if each.device == device)


def _slice_on_device(array: jax.Array, box: Box) -> jax.Array:
    """The offsets are operands rather than constants, so that slabs of one size share a compiled program."""
    # A mesh that the program has set would refuse an array on only one of its devices.
    own_mesh = jax.sharding.Mesh(np.array([array.device]), ("device",))
    with jax.set_mesh(own_mesh), jax.transfer_guard("allow"):
        return jax.lax.dynamic_slice(array, box.offset, box.size)
