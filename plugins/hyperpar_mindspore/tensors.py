"""Tensors and parameters as boxes."""

from collections.abc import Callable
from typing import Any

import mindspore as ms
import numpy as np

from hyperpar import dtypes
from hyperpar.dtypes import Array
from hyperpar.errors import InvalidValueError
from hyperpar.layout import Box, MeshLayout
from hyperpar.platform import Fill, TensorView
from hyperpar_mindspore import internals, memory, sharding
from hyperpar_mindspore.sharding import Placement

_SLAB_BYTES = 64 << 20
_aliases = memory.Aliases()


def view_of(tensor: Any, get_rank: Callable[[], int]) -> "MindSporeView":
    layout = getattr(tensor, "layout", None)
    if layout is not None:
        local = tensor.to_local() if hasattr(tensor, "to_local") else tensor  # a DTensor reports its global shape
        return MindSporeView(local, sharding.from_layout(layout, local.shape, get_rank()), tensor)
    shape = tensor.shape
    if isinstance(tensor, ms.Parameter) and tensor.sliced and internals.declared_shape(tensor) != shape:
        raise InvalidValueError(
            f"parameter {tensor.name!r} was sliced from {list(internals.declared_shape(tensor))} to {list(shape)}, "
            "but nothing here says which slice it is. Pass the compiled Cell, which has the parameter_layout_dict, "
            "or set the parameter's layout"
        )
    return MindSporeView(tensor, sharding.whole(shape))


class MindSporeView(TensorView):
    def __init__(self, tensor: Any, placement: Placement, owner: Any = None) -> None:
        self._tensor, self._placement = tensor, placement
        self._owner = tensor if owner is None else owner
        self.shape, self.boxes = placement.shape, placement.boxes
        self.dtype = dtypes.canonical(str(tensor.dtype))
        # A tie is one object under two names. Tensors that only share memory are separated by a load.
        self.identity = ("mindspore", id(self._owner))
        self.on_host = tensor.has_init or tensor.is_meta or tensor.device == "CPU"
        _aliases.reset()  # a new walk has begun, and tensors may have changed since the last

    def mesh_layout(self) -> MeshLayout | None:
        return self._placement.mesh

    def alike(self, other: Any) -> "MindSporeView | None":
        """`other` cut as this tensor is, if it is as large."""
        local = other.to_local() if hasattr(other, "to_local") else other
        return MindSporeView(local, self._placement, other) if local.shape == self._tensor.shape else None

    def check_readable(self) -> None:
        self._check_format()
        if self.boxes and self._tensor.is_meta:
            raise InvalidValueError("a meta tensor has no data to save; initialise it, or load into it first")
        if self.boxes and self._tensor.has_init and self._placement.local_boxes != (Box.whole(self.shape),):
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
        local = self._placement.localise(box)
        if not self.on_host:
            return memory.copy_from_device(tensor, self.dtype, local)
        array = memory.host_array(tensor, self.dtype)
        return array if local.size == array.shape else array[local.slices()]

    def load(self, fill: Fill) -> Any:
        tensor = self._tensor
        if not self.boxes:
            return self._owner
        if tensor.has_init or tensor.is_meta:
            self._load_into_new_memory(fill)
        elif 0 in tensor.shape:
            pass
        elif _repeats_elements(tensor) or _aliases.leave(tensor):
            self._load_into_new_memory(fill)
            internals.forget_compiled_graphs()
        elif self.on_host:  # in place, because that is the only write that compiled graphs see
            self._fill_host(tensor, fill)
        else:
            self._fill_device(fill)
        return self._owner

    def _load_into_new_memory(self, fill: Fill) -> None:
        fresh = memory.allocate(self._tensor.shape, self.dtype)
        self._fill_host(fresh, fill)
        self._tensor.assign_value(fresh)
        internals.drop_initializer(self._tensor)

    def _fill_host(self, tensor: Any, fill: Fill) -> None:
        array = memory.host_array(tensor, self.dtype)
        for box, local in zip(self.boxes, self._placement.local_boxes, strict=True):
            fill(box, array if local.size == array.shape else array[local.slices()])

    def _fill_device(self, fill: Fill) -> None:
        for box in self.boxes:
            for slab in box.slabs(_SLAB_BYTES // dtypes.itemsize(self.dtype)):
                values = np.empty(slab.size, dtypes.raw_dtype(self.dtype))
                fill(slab, values)
                memory.copy_to_device(self._tensor, self.dtype, self._placement.localise(slab), values)

    def _check_format(self) -> None:
        if not self.on_host and isinstance(self._tensor, ms.Parameter) and internals.storage_format(self._tensor):
            raise InvalidValueError(
                f"a parameter in the device format {internals.storage_format(self._tensor)} cannot be copied in "
                "parts; create it without storage_format"
            )


def _repeats_elements(tensor: Any) -> bool:
    return not tensor.is_contiguous() and any(
        step == 0 and length > 1 for step, length in zip(tensor.stride(), tensor.shape, strict=True)
    )
