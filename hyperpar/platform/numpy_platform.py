"""The built-in platform: NumPy arrays in one process."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from hyperpar import dtypes
from hyperpar.dtypes import Array
from hyperpar.errors import InvalidValueError, PlatformError
from hyperpar.groups import ProcessGroupConfig
from hyperpar.launchers import Launch
from hyperpar.layout import Box, Shape
from hyperpar.platform.nested import is_nested, nested_parameters
from hyperpar.platform.process_groups import Group, ProcessGroups
from hyperpar.platform.protocol import Platform
from hyperpar.platform.views import Branch, Fill, Parts, TensorView


class ArrayView(TensorView):
    """A view of a NumPy array, which this process holds whole.

    Args:
        array: An array of any strides and byte order, or an instance of a subclass.

    Raises:
        InvalidValueError: The array is masked, or its dtype is not supported.
    """

    def __init__(self, array: Array) -> None:
        self._original = array
        self._array = array if type(array) is np.ndarray else _as_base_class(array)
        self.shape = array.shape
        self.dtype = dtypes.canonical(array.dtype)
        self.boxes = _whole_boxes(self.shape)
        if array.size:
            address, _ = array.__array_interface__["data"]
            self.identity = (address, array.strides, array.dtype)

    def read(self, box: Box) -> Array:
        """Returns a view of the box, or a copy if the array's byte order is not this machine's."""
        part = self._array if box.size == self.shape else self._array[box.slices()]
        if part.dtype.isnative:
            return part
        return part.astype(part.dtype.newbyteorder("="))

    def load(self, fill: Fill) -> Array:
        """Fills the array and returns it. If it cannot be written, returns a new one."""
        array = self._array
        if _can_fill_directly(array):
            fill(self.boxes[0], array)
            return self._original

        fresh = np.empty(self.shape, array.dtype.newbyteorder("="))
        fill(self.boxes[0], fresh)
        if not array.flags.writeable or _is_broadcast(array):
            return fresh
        array[...] = fresh  # This swaps the bytes.
        return self._original

    def start_load(self) -> tuple[Parts, Callable[[], Array]] | None:
        """Offers the array's own memory, if `load` would do no more than fill that."""
        view_class = type(self)
        loads_its_own_way = (
            view_class.load is not ArrayView.load or view_class.load_together is not ArrayView.load_together
        )
        if loads_its_own_way or not _can_fill_directly(self._array):
            return None
        return [(self.boxes[0], self._array)], self._finish_load

    def _finish_load(self) -> Array:
        return self._original


class NumpyPlatform(Platform):
    """NumPy has no distributed runtime, so this platform refuses a job of several processes."""

    name = "numpy"

    def start(self, launch: Launch, timeout: float) -> None:
        """Checks that this process is alone. There is no runtime to start."""
        if launch.world_size > 1:
            raise PlatformError(
                f"the launcher ({launch.launcher}) made this process rank {launch.rank} of {launch.world_size}, but "
                "the numpy platform runs in one process. Start a framework's platform; it can save NumPy arrays too"
            )

    def may_fork(self) -> bool:
        """Returns `True`, since NumPy works in a forked process."""
        return True

    def stop(self) -> None:
        """Does nothing, since there is no runtime to stop."""

    def membership(self) -> tuple[int, int] | None:
        """Returns `None`, since there is no runtime."""
        return None

    def all_gather_bytes(self, data: bytes, group: Group | None) -> list[bytes]:
        """Returns this process's bytes alone."""
        return [data]

    def build_groups(self, config: ProcessGroupConfig) -> ProcessGroups:
        """Works out each group's ranks. The groups have no native form, and there is no mesh."""
        resolved = config.resolve(self.get_world_size())
        rank = self.get_rank()
        groups = {}
        for name in resolved.group_names():
            groups[name] = Group(name, tuple(resolved.group_of(name, rank)))
        return ProcessGroups(resolved, groups)

    def named_parameters(self, model: Any) -> Iterator[tuple[str, Any]]:
        """Lists the arrays of a model, which consists of nested dicts, lists and tuples."""
        if not is_nested(model):
            raise InvalidValueError(f"expected a dict, list or tuple of arrays, found a {type(model).__name__}")
        return nested_parameters(model)

    def view_tensor(self, value: Any) -> TensorView | None:
        """Returns a view of `value` if it is a NumPy array."""
        return ArrayView(value) if isinstance(value, np.ndarray) else None

    def expand(self, value: Any) -> Branch | None:
        """Returns `None`, since NumPy has no containers of its own."""
        return None

    def new_tensor(self, shape: Shape, dtype: str) -> Array:
        """Returns an uninitialised array."""
        return np.empty(shape, dtypes.numpy_dtype(dtype))

    def stack_tensors(self, tensors: Sequence[Any]) -> Array | None:
        """Returns the arrays as the rows of one, unless they are a subclass's or have their bytes swapped."""
        return np.array(tensors, tensors[0].dtype) if _is_ordinary(tensors[0]) else None

    def unstack_tensors(self, array: Array, dtype: str, into: Sequence[Any] | None = None) -> Sequence[Any] | None:
        """Returns a copy of each row, or `into` once it holds them."""
        rows = array.view(dtypes.numpy_dtype(dtype))
        if into is None:
            return list(map(np.array, rows))
        if not _is_ordinary(into[0]):
            return None
        try:
            for tensor, row in zip(into, rows, strict=True):
                tensor[...] = row
        except ValueError:  # one of them cannot be written
            return None
        return into

    def devices(self) -> list[str]:
        """Returns the CPU."""
        return ["cpu"]


class LonePlatform(NumpyPlatform):
    """The NumPy platform for work that a process does by itself, whatever job the launcher put it in."""

    def membership(self) -> tuple[int, int]:
        """Returns rank 0 of a world of one."""
        return 0, 1


@lru_cache(maxsize=1024)
def _whole_boxes(shape: Shape) -> tuple[Box, ...]:
    """A model has many tensors of few shapes, so their views share these."""
    return (Box.whole(shape),)


def _as_base_class(array: Array) -> Array:
    """Returns the memory of a subclass's instance as a plain array, which indexes in the usual way."""
    if isinstance(array, np.ma.MaskedArray):
        raise InvalidValueError("a masked array would lose its mask; store its .data and .mask as two arrays")
    return np.asarray(array)


def _is_ordinary(array: Array) -> bool:
    return type(array) is np.ndarray and array.dtype.isnative


def _can_fill_directly(array: Array) -> bool:
    if not array.flags.writeable or not array.dtype.isnative:
        return False
    return not _is_broadcast(array) or array.size == 0


def _is_broadcast(array: Array) -> bool:
    """Says whether several elements may lie at one address."""
    return 0 in array.strides
