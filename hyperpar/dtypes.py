"""Canonical dtype names, and how each framework and file format spells them."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from hyperpar.errors import InvalidValueError

Array = npt.NDArray[Any]


class DType(NamedTuple):
    itemsize: int
    safetensors: str | None  # None: not every supported safetensors release has a name for it
    in_numpy: bool = True


DTYPES = {
    "bool": DType(1, "BOOL"),
    "uint8": DType(1, "U8"),
    "uint16": DType(2, "U16"),
    "uint32": DType(4, "U32"),
    "uint64": DType(8, "U64"),
    "int8": DType(1, "I8"),
    "int16": DType(2, "I16"),
    "int32": DType(4, "I32"),
    "int64": DType(8, "I64"),
    "float16": DType(2, "F16"),
    "float32": DType(4, "F32"),
    "float64": DType(8, "F64"),
    "complex64": DType(8, None),
    "complex128": DType(16, None),
    "bfloat16": DType(2, "BF16", in_numpy=False),
    "float8_e4m3fn": DType(1, "F8_E4M3", in_numpy=False),
    "float8_e5m2": DType(1, "F8_E5M2", in_numpy=False),
    "float8_e4m3fnuz": DType(1, None, in_numpy=False),
    "float8_e5m2fnuz": DType(1, None, in_numpy=False),
    "float8_e8m0fnu": DType(1, None, in_numpy=False),
}

_BY_SPELLING = {name.replace("_", ""): name for name in DTYPES}
_RAW: dict[int, np.dtype[Any]] = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)} | {16: np.dtype("V16")}


@lru_cache(maxsize=256)
def canonical(dtype: object) -> str:
    """`float32` for `torch.float32`, `Float32`, `np.dtype("f4")` or their text."""
    text = dtype.name if isinstance(dtype, np.dtype) else str(dtype)
    name = _BY_SPELLING.get(text.rpartition(".")[2].lower().replace("_", ""))
    if name is None:
        raise InvalidValueError(f"dtype {text} is not supported; convert to one of: {', '.join(DTYPES)}")
    return name


def itemsize(name: str) -> int:
    return DTYPES[name].itemsize


def numpy_dtype(name: str) -> np.dtype[Any]:
    """The dtype to compute with. Imports ml_dtypes, which is slow, only for the types that NumPy lacks."""
    if DTYPES[name].in_numpy:
        return np.dtype(name)
    import ml_dtypes

    scalar_type: type[np.generic] = getattr(ml_dtypes, name)
    return np.dtype(scalar_type)


def raw_dtype(name: str) -> np.dtype[Any]:
    """An opaque dtype of the same width, for moving bits without interpreting them."""
    return _RAW[DTYPES[name].itemsize]


def as_raw(array: Array) -> Array:
    """A view of `array`, contiguous or not, in which equal elements have equal bits."""
    return array.view(_RAW[array.itemsize])
