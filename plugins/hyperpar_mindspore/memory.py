"""Moves bits between tensors and NumPy, without the conversions that fail on NumPy 2 or for float8."""

import gc
from collections import defaultdict
from typing import Any

import mindspore as ms
import numpy as np

from hyperpar import dtypes
from hyperpar.dtypes import Array
from hyperpar.errors import InvalidValueError
from hyperpar.layout import Box, Shape
from hyperpar_mindspore import internals


def native_dtype(name: str) -> Any:
    dtype = getattr(ms, "bool_" if name == "bool" else name, None)
    if dtype is None:
        raise InvalidValueError(f"MindSpore has no dtype {name}; convert the tensor, or read it with hyperpar.read")
    return dtype


def allocate(shape: Shape, dtype: str) -> Any:
    """A host tensor with memory of its own."""
    native = native_dtype(dtype)
    if dtypes.DTYPES[dtype].in_numpy:
        return ms.Tensor.from_numpy(np.zeros(shape, dtype))
    return ms.Tensor(shape=tuple(shape), dtype=native)  # runs no operation, since the first one fails on NumPy 2


class _HostMemory:
    """Shows NumPy a tensor's memory, and keeps that alive even if the tensor is given other memory."""

    def __init__(self, tensor: Any, dtype: np.dtype[Any]) -> None:
        self._storage = tensor.untyped_storage()
        strides = None if tensor.is_contiguous() else tuple(step * dtype.itemsize for step in tensor.stride())
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "shape": tensor.shape,
            "strides": strides,
            "typestr": dtype.str,
        }


def host_array(tensor: Any, dtype: str) -> Array:
    """A writable view of a host tensor. `asnumpy` would silently copy one that is strided or offset."""
    if 0 in tensor.shape:
        return np.empty(tensor.shape, _carrier(dtype))
    internals.wait_for_queued_operations()  # they may still be reading or writing it
    return np.asarray(_HostMemory(tensor, _carrier(dtype)))


def copy_from_device(tensor: Any, dtype: str, box: Box) -> Array:
    return np.asarray(_part(tensor, dtype, box).asnumpy())


def copy_to_device(tensor: Any, dtype: str, box: Box, values: Array) -> None:
    _part(tensor, dtype, box).copy_(ms.Tensor.from_numpy(values.view(_carrier(dtype))))
    internals.wait_for_queued_operations()  # bounds the host memory that queued copies hold


class Aliases:
    """Finds tensors that share all their memory, as after `set_data`.

    MindSpore does not tell, so this looks through the live objects: once for a whole load, not for each tensor.
    """

    def __init__(self) -> None:
        self._holders: dict[tuple[int, Shape], set[int]] | None = None

    def reset(self) -> None:
        self._holders = None

    def leave(self, tensor: Any) -> bool:
        """Whether `tensor` has an alias. If so, the caller must give it other memory."""
        if self._holders is None:
            self._holders = _live_tensors()
        holders = self._holders.get((tensor.data_ptr(), tensor.shape), set())
        if not holders - {id(tensor)}:
            return False
        holders.discard(id(tensor))
        return True


def _live_tensors() -> dict[tuple[int, Shape], set[int]]:
    internals.wait_for_queued_operations()
    kinds, pending = set(), [ms.Tensor]
    while pending:
        kinds.add(kind := pending.pop())
        pending += kind.__subclasses__()
    holders = defaultdict(set)
    for tensor in [item for item in gc.get_objects() if type(item) in kinds]:
        try:
            if address := tensor.data_ptr():
                holders[address, tensor.shape].add(id(tensor))
        except (RuntimeError, TypeError, ValueError):  # the result of a failed operation, which has no memory
            continue
    return holders


def _carrier(dtype: str) -> np.dtype[Any]:
    """A dtype of the same width that both NumPy and MindSpore have."""
    return np.dtype(dtype if dtypes.DTYPES[dtype].in_numpy else f"i{dtypes.itemsize(dtype)}")


def _part(tensor: Any, dtype: str, box: Box) -> Any:
    try:
        return _narrowed(tensor, dtype, box)
    except SystemError:  # on NumPy 2, once in a process
        return _narrowed(tensor, dtype, box)


def _narrowed(tensor: Any, dtype: str, box: Box) -> Any:
    if not dtypes.DTYPES[dtype].in_numpy:
        tensor = tensor.view(native_dtype(_carrier(dtype).name))
    for dim, (start, length) in enumerate(zip(*box, strict=True)):
        if length != tensor.shape[dim]:
            tensor = ms.mint.narrow(tensor, dim, start, length)
    return tensor
