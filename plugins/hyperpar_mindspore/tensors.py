"""Views of tensors and parameters."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mindspore as ms
import numpy as np

from hyperpar import dtypes
from hyperpar.dtypes import Array
from hyperpar.errors import InvalidValueError
from hyperpar.layout import Box, MeshLayout
from hyperpar.platform import Fill, Parts, TensorView
from hyperpar_mindspore import internals, layouts, memory, placements
from hyperpar_mindspore.aliases import ALIASES
from hyperpar_mindspore.placements import Placement

_SLAB_BYTES = 64 << 20

StartedLoad = tuple[Parts, Callable[[], Any]]


def view_of(tensor: Any, get_rank: Callable[[], int]) -> "MindSporeView":
    """Makes a view of a tensor that is whole, or that has a `layout` attribute.

    Args:
        tensor: A tensor or a parameter.
        get_rank: Returns this process's rank. It is called only for a tensor with a layout.

    Returns:
        The view.

    Raises:
        InvalidValueError: If the layout cannot be read, or the tensor is a slice that has none.
    """
    ALIASES.forget()
    layout = getattr(tensor, "layout", None)
    if layout is not None:
        local = _local_part(tensor)
        return MindSporeView(local, layouts.placement_of(layout, local.shape, get_rank()), tensor)
    shape = tensor.shape
    if isinstance(tensor, ms.Parameter) and tensor.sliced and internals.declared_shape(tensor) != shape:
        raise InvalidValueError(
            f"parameter {tensor.name!r} was sliced from {list(internals.declared_shape(tensor))} to {list(shape)}, "
            "but nothing here says which slice it is. Pass the compiled Cell, which has the parameter_layout_dict, "
            "or set the parameter's layout"
        )
    return MindSporeView(tensor, placements.whole(shape))


class MindSporeView(TensorView):
    """A view that loads in place wherever it can, because that is the only write that compiled graphs see.

    Args:
        tensor: This rank's data.
        placement: The shards that `tensor` holds.
        native: The object that the program holds, and that a load returns, if it is not `tensor` itself.
    """

    def __init__(self, tensor: Any, placement: Placement, native: Any = None) -> None:
        self._tensor = tensor
        self._placement = placement
        self._native = tensor if native is None else native
        self.shape = placement.shape
        self.boxes = placement.boxes
        self.dtype = memory.dtype_name(tensor.dtype)
        # A tie is one object under two names. Tensors that only share their memory are separated by a load.
        self.identity = ("mindspore", id(self._native))
        if isinstance(self._native, ms.Parameter):
            self.native_name = self._native.name
        self.on_host = _lacks_memory(tensor) or tensor.device == "CPU"

    def mesh_layout(self) -> MeshLayout | None:
        return self._placement.mesh

    def alike(self, other: Any) -> "MindSporeView | None":
        """A view of `other` with this tensor's shards; None if their local shapes differ."""
        local = _local_part(other)
        if local.shape != self._tensor.shape:
            return None
        return MindSporeView(local, self._placement, other)

    def check_readable(self) -> None:
        self._check_format()
        if not self.boxes:
            return
        if self._tensor.is_meta:
            raise InvalidValueError("a meta tensor has no data to save; initialise it, or load into it first")
        if self._tensor.has_init and self._placement.local_boxes != (Box.whole(self.shape),):
            raise InvalidValueError(
                "a sharded parameter has not been initialised, so it has no data to save; "
                "call the Cell's init_parameters_data() first"
            )

    def check_loadable(self) -> None:
        self._check_format()

    def read(self, box: Box) -> Array:
        tensor = self._tensor
        if tensor.has_init:
            tensor.init_data()
        local_box = self._placement.locate(box)
        if not self.on_host:
            return memory.copy_from_device(tensor, self.dtype, local_box)
        return _select(memory.host_array(tensor, self.dtype), local_box)

    def load(self, fill: Fill) -> Any:
        started = self.start_load()
        if started is None:
            self._load_in_slabs(fill)
            return self._native
        parts, finish = started
        for box, out in parts:
            if out.size:
                fill(box, out)
        return finish()

    def start_load(self) -> StartedLoad | None:
        tensor = self._tensor
        if not self.boxes:
            return [], self._get_native
        if _lacks_memory(tensor):
            return self._start_load_into_new_memory(graphs_hold_old_memory=False)
        if 0 in tensor.shape:
            return self._host_parts(tensor), self._get_native
        if _repeats_elements(tensor) or ALIASES.leave(tensor):
            return self._start_load_into_new_memory(graphs_hold_old_memory=True)
        if self.on_host:
            return self._host_parts(tensor), self._get_native
        return self._start_load_through_copies()

    def _start_load_into_new_memory(self, *, graphs_hold_old_memory: bool) -> StartedLoad:
        fresh = memory.allocate(self._tensor.shape, self.dtype)

        def finish() -> Any:
            self._tensor.assign_value(fresh)
            internals.drop_initializer(self._tensor)
            if graphs_hold_old_memory:
                internals.forget_compiled_graphs()
            return self._native

        return self._host_parts(fresh), finish

    def _start_load_through_copies(self) -> StartedLoad | None:
        """Offers spare host memory for a tensor on a device, unless it is larger than a slab."""
        volume = sum(box.volume for box in self.boxes)
        if volume * dtypes.itemsize(self.dtype) > _SLAB_BYTES:
            return None
        parts = [(box, np.empty(box.size, dtypes.raw_dtype(self.dtype))) for box in self.boxes]
        return parts, partial(self._copy_to_device, parts)

    def _load_in_slabs(self, fill: Fill) -> None:
        max_volume = _SLAB_BYTES // dtypes.itemsize(self.dtype)
        for box in self.boxes:
            for slab in box.slabs(max_volume):
                values = np.empty(slab.size, dtypes.raw_dtype(self.dtype))
                fill(slab, values)
                self._copy_to_device([(slab, values)])

    def _copy_to_device(self, parts: Parts) -> Any:
        for box, values in parts:
            memory.copy_to_device(self._tensor, self.dtype, self._placement.locate(box), values)
        return self._native

    def _host_parts(self, tensor: Any) -> Parts:
        """Each shard, with a writable view of its place in `tensor`."""
        array = memory.host_array(tensor, self.dtype)
        parts = []
        for box, local_box in zip(self.boxes, self._placement.local_boxes, strict=True):
            parts.append((box, _select(array, local_box)))
        return parts

    def _get_native(self) -> Any:
        return self._native

    def _check_format(self) -> None:
        if self.on_host or not isinstance(self._tensor, ms.Parameter):
            return
        storage_format = internals.storage_format(self._tensor)
        if storage_format:
            raise InvalidValueError(
                f"a parameter in the device format {storage_format} cannot be copied in parts; "
                "create it without storage_format"
            )


def _local_part(tensor: Any) -> Any:
    """A DTensor reports its global shape. Any other tensor is its own local part."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _lacks_memory(tensor: Any) -> bool:
    """Whether it is a meta tensor, or its lazy initializer has not run yet."""
    return bool(tensor.has_init or tensor.is_meta)


def _repeats_elements(tensor: Any) -> bool:
    """Whether several of its elements are one in memory, as after `broadcast_to`."""
    if tensor.is_contiguous():
        return False
    return any(step == 0 and length > 1 for step, length in zip(tensor.stride(), tensor.shape, strict=True))


def _select(array: Array, box: Box) -> Array:
    return array if box.size == array.shape else array[box.slices()]
