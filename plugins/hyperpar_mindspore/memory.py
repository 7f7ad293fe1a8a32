"""Moves bits between tensors and NumPy, without the conversions that fail on NumPy 2 or for float8."""

from typing import Any

import mindspore as ms
import numpy as np

from hyperpar import dtypes
from hyperpar.dtypes import Array
from hyperpar.errors import InvalidValueError
from hyperpar.layout import Box, Shape
from hyperpar_mindspore import internals

_NATIVE_DTYPES = {name: getattr(ms, "bool_" if name == "bool" else name, None) for name in dtypes.DTYPES}

# Hashing or printing one of MindSpore's dtypes is slow. The table above keeps them alive, so their ids stay theirs.
_NAMES_BY_DTYPE_ID = {id(dtype): name for name, dtype in _NATIVE_DTYPES.items() if dtype is not None}

# For each dtype, one of the same width that both NumPy and MindSpore have.
_CARRIERS = {name: np.dtype(name if info.in_numpy else f"i{info.itemsize}") for name, info in dtypes.DTYPES.items()}
_CARRIER_CODES = {name: carrier.str for name, carrier in _CARRIERS.items()}


def native_dtype(name: str) -> Any:
    """MindSpore's dtype for a canonical name. Raises an `InvalidValueError` if it has none."""
    dtype = _NATIVE_DTYPES.get(name)
    if dtype is None:
        raise InvalidValueError(f"MindSpore has no dtype {name}; convert the tensor, or read it with hyperpar.read")
    return dtype


def dtype_name(dtype: Any) -> str:
    """The canonical name of one of MindSpore's dtypes. Raises an `InvalidValueError` if it has none."""
    name = _NAMES_BY_DTYPE_ID.get(id(dtype))
    if name is not None:
        return name
    # This one prints as `Int4`, though it has two values in an element.
    return "qint4x2" if dtype == ms.qint4x2 else dtypes.canonical(str(dtype))


def allocate(shape: Shape, dtype: str) -> Any:
    """A host tensor with memory of its own."""
    native = native_dtype(dtype)
    if dtypes.DTYPES[dtype].in_numpy:
        return ms.Tensor.from_numpy(np.zeros(shape, dtype))
    # This runs no operation, which matters because a process's first one fails on NumPy 2.
    return ms.Tensor(shape=tuple(shape), dtype=native)


class _HostMemory:
    """Shows NumPy a tensor's memory, and keeps that memory alive even if the tensor is given another."""

    __slots__ = ("__array_interface__", "_storage")

    def __init__(self, tensor: Any, shape: Shape, dtype: str) -> None:
        self._storage = tensor.untyped_storage()
        strides = None
        if not tensor.is_contiguous():
            strides = tuple(step * dtypes.itemsize(dtype) for step in tensor.stride())
        is_read_only = False
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), is_read_only),
            "shape": shape,
            "strides": strides,
            "typestr": _CARRIER_CODES[dtype],
        }


def host_array(tensor: Any, dtype: str) -> Array:
    """A writable view of a host tensor. `asnumpy` would silently copy one that is strided or offset."""
    shape = tensor.shape
    if 0 in shape:
        return np.empty(shape, _CARRIERS[dtype])
    # Queued operations may still be reading or writing the memory.
    internals.wait_for_queued_operations()
    return np.asarray(_HostMemory(tensor, shape, dtype))


def copy_from_device(tensor: Any, dtype: str, box: Box) -> Array:
    """A copy in host memory of a box of the tensor."""
    return np.asarray(_part(tensor, dtype, box).asnumpy())


def copy_to_device(tensor: Any, dtype: str, box: Box, values: Array) -> None:
    """Writes `values` into a box of the tensor."""
    source = ms.Tensor.from_numpy(values.view(_CARRIERS[dtype]))
    _part(tensor, dtype, box).copy_(source)
    # Waiting bounds the host memory that queued copies hold.
    internals.wait_for_queued_operations()


def _part(tensor: Any, dtype: str, box: Box) -> Any:
    try:
        return _narrowed(tensor, dtype, box)
    except SystemError:
        # On NumPy 2, a process's first operation fails in this way, and works when it is repeated.
        return _narrowed(tensor, dtype, box)


def _narrowed(tensor: Any, dtype: str, box: Box) -> Any:
    """A view of a box of the tensor, in a dtype that NumPy has."""
    if not dtypes.DTYPES[dtype].in_numpy:
        tensor = tensor.view(native_dtype(_CARRIERS[dtype].name))
    for dim, (start, length) in enumerate(zip(box.offset, box.size, strict=True)):
        if length != tensor.shape[dim]:
            tensor = ms.mint.narrow(tensor, dim, start, length)
    return tensor
