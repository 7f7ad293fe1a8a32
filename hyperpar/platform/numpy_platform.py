"""The built-in platform: NumPy arrays in one process."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from hyperpar import dtypes
from hyperpar.dtypes import Array
from hyperpar.errors import InvalidValueError, PlatformError
from hyperpar.groups import ProcessGroupConfig
from hyperpar.layout import Box, Shape
from hyperpar.platform.launchers import Launch
from hyperpar.platform.protocol import Group, Platform, ProcessGroups
from hyperpar.platform.sharded import Sharded
from hyperpar.platform.views import Branch, Fill, TensorView


class ArrayView(TensorView):
    def __init__(self, array: Array) -> None:
        if isinstance(array, np.ma.MaskedArray):
            raise InvalidValueError("a masked array would lose its mask; store its .data and .mask as two arrays")
        self._original, self._array = array, np.asarray(array)
        self.shape, self.dtype = array.shape, dtypes.canonical(array.dtype)
        self.boxes = (Box.whole(array.shape),)
        self.identity = (array.__array_interface__["data"][0], array.strides, array.dtype) if array.size else None

    def read(self, box: Box) -> Array:
        part = self._array if box.size == self.shape else self._array[box.slices()]
        return part if part.dtype.isnative else part.astype(part.dtype.newbyteorder("="))

    def load(self, fill: Fill) -> Array:
        array = self._array
        if array.flags.writeable and array.dtype.isnative and (not array.size or 0 not in array.strides):
            fill(self.boxes[0], array)
            return self._original
        fresh = np.empty(self.shape, array.dtype.newbyteorder("="))
        fill(self.boxes[0], fresh)
        if not array.flags.writeable or 0 in array.strides:
            return fresh
        array[...] = fresh
        return self._original


class NumpyPlatform(Platform):
    """NumPy has no distributed runtime, so this platform refuses a larger job."""

    name = "numpy"

    def start(self, launch: Launch, timeout: float) -> None:
        if launch.world_size > 1:
            raise PlatformError(
                f"the launcher ({launch.launcher}) made this process rank {launch.rank} of {launch.world_size}, but "
                "the numpy platform runs in one process. Start a framework's platform; it can save NumPy arrays too"
            )

    def may_fork(self) -> bool:
        return True

    def stop(self) -> None:
        """There is no runtime to stop."""

    def membership(self) -> tuple[int, int] | None:
        return None

    def all_gather_bytes(self, data: bytes, group: Group | None) -> list[bytes]:
        return [data]

    def build_groups(self, config: ProcessGroupConfig) -> ProcessGroups:
        resolved, rank = config.resolve(self.get_world_size()), self.get_rank()
        groups = {name: Group(name, tuple(resolved.group_of(name, rank))) for name in resolved.group_names()}
        return ProcessGroups(resolved, groups)

    def named_parameters(self, model: Any) -> Iterator[tuple[str, Any]]:
        """A model is a nest of dicts, lists and tuples of arrays."""
        if not isinstance(model, Mapping | list | tuple):
            raise InvalidValueError(f"expected a dict, list or tuple of arrays, found a {type(model).__name__}")
        seen: set[int] = set()
        for name, array in _named_arrays(model, ""):
            if id(array) not in seen:
                seen.add(id(array))
                yield name, array

    def view_tensor(self, value: Any) -> TensorView | None:
        return ArrayView(value) if isinstance(value, np.ndarray) else None

    def expand(self, value: Any) -> Branch | None:
        return None

    def new_tensor(self, shape: Shape, dtype: str) -> Array:
        return np.empty(shape, dtypes.numpy_dtype(dtype))

    def devices(self) -> list[str]:
        return ["cpu"]


def _named_arrays(container: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for key, item in container.items() if isinstance(container, Mapping) else enumerate(container):
        if isinstance(item, np.ndarray | Sharded):
            yield f"{prefix}{key}", item
        elif isinstance(item, Mapping | list | tuple):
            yield from _named_arrays(item, f"{prefix}{key}.")
