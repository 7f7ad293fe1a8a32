"""NumPy's arrays and scalars, whose bytes lie within the pickle itself."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from hyperpar import dtypes
from hyperpar.dtypes import Array
from hyperpar.formats.blocks import bytes_of
from hyperpar.formats.file_arrays import FileArray
from hyperpar.layout import Box
from hyperpar.storage import RangeReader

DTYPE = "numpy.dtype"

_CORES = ("numpy.core", "numpy._core")  # before NumPy 2, and since
_NUMBER_CODES = {np.dtype(name).str[1:]: name for name, info in dtypes.DTYPES.items() if info.in_numpy}


class _Memory(RangeReader):
    path = "a pickled array"

    def __init__(self, array: Array) -> None:
        self._bytes = bytes_of(dtypes.as_raw(array))
        self.size = array.nbytes

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = self._bytes[offset : offset + len(buffer)]


@dataclass(frozen=True, kw_only=True)
class PickledArray(FileArray):
    """An array that came into memory with the pickle. It is a tensor like any other."""

    platform: str | None = None
    """The framework whose tensor it was, if it was not NumPy's own."""

    def to_numpy(self) -> Array:
        array = np.empty(self.shape, dtypes.numpy_dtype(self.dtype))
        self.read_into(Box.whole(self.shape), dtypes.as_raw(array))
        return array


def pickled_array(array: Array, platform: str | None = None) -> PickledArray:
    memory = _Memory(np.ascontiguousarray(array).reshape(-1))
    return PickledArray(lambda: memory, 0, array.shape, dtypes.canonical(array.dtype), platform=platform)


def dtype_from(arguments: tuple[Any, ...], state: Any) -> Any:
    """Those that are no numbers stay inert: objects, text, times and structures."""
    code = arguments[0]
    if isinstance(code, str):
        name = _NUMBER_CODES.get(code)
    else:  # ml_dtypes gives its class
        module, _, name = code.name.rpartition(".")
        name = name if module == "ml_dtypes" and name in dtypes.DTYPES else None
    if name is None:
        return NotImplemented
    is_big_endian = state is not None and state[1] == ">"
    return dtypes.numpy_dtype(name).newbyteorder(">") if is_big_endian else dtypes.numpy_dtype(name)


def from_state(state: Any) -> Any:
    """An array of protocols up to 4, and under protocol 5 one that was not contiguous."""
    shape, dtype, is_fortran, data = state[-4:]
    return _from_buffer(data, dtype, shape, "F" if is_fortran else "C")


def _from_buffer(data: Any, dtype: Any, shape: Any, order: str, axis_order: Any = None) -> Any:
    if not isinstance(dtype, np.dtype) or not isinstance(data, bytes | bytearray):
        return NotImplemented
    if min(shape, default=0) < 0 or prod(shape) * dtype.itemsize != len(data):
        raise ValueError("an array's bytes do not fit its shape")
    flat = np.frombuffer(data, dtype)
    if dtype.byteorder == ">":
        flat = flat.astype(dtype.newbyteorder("="))
    if axis_order is not None:  # since NumPy 2.3, for a transposed array of three or more dims
        return pickled_array(flat.reshape(shape).transpose(axis_order))
    return pickled_array(flat.reshape(shape, order="F" if order == "F" else "C"))


def _scalar(dtype: Any, data: Any = None) -> Any:
    if isinstance(dtype, np.dtype):
        (number,) = np.frombuffer(data, dtype)
        return number
    code = dtype.arguments[0]
    is_text = isinstance(code, str) and code.startswith("U")
    return data.decode("utf-32-be" if dtype.state[1] == ">" else "utf-32-le") if is_text else NotImplemented


BUILDERS: dict[str, Callable[..., Any]] = {
    **{f"{core}.multiarray.scalar": _scalar for core in _CORES},
    **{f"{core}.numeric._frombuffer": _from_buffer for core in _CORES},
}
RECONSTRUCT = frozenset(f"{core}.multiarray._reconstruct" for core in _CORES)
