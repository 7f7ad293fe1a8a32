"""The dtypes that hyperpar supports, under one canonical name each, such as `float32`."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from hyperpar.errors import InvalidValueError

Array = npt.NDArray[Any]
"""A NumPy array of any dtype."""


class DType(NamedTuple):
    """What hyperpar knows of one dtype.

    Attributes:
        itemsize: The number of bytes in an element. An element of fewer than eight bits takes a whole byte.
        safetensors: Its name in a safetensors file, or `None` unless every supported release of safetensors has one.
        in_numpy: Whether NumPy has it. If not, it comes from ml_dtypes, unless it is one of `PACKED`.
    """

    itemsize: int
    safetensors: str | None
    in_numpy: bool = True

    # This is no field, because programs unpack the tuple.
    @property
    def feature(self) -> str | None:
        """What a checkpoint that holds this dtype requires of its reader, or `None` if every release reads it."""
        return None


class _NarrowDType(DType):
    """A dtype of one byte or less that the first release did not have."""

    @property
    def feature(self) -> str | None:
        return "narrow_dtypes"


_NARROW = _NarrowDType(1, None, in_numpy=False)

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
    "float8_e3m4": _NARROW,
    "float8_e4m3": _NARROW,
    "float8_e4m3b11fnuz": _NARROW,
    "float4_e2m1fn": _NARROW,
    "int4": _NARROW,
    "uint4": _NARROW,
    "int2": _NARROW,
    "uint2": _NARROW,
    "float4_e2m1fn_x2": _NARROW,
    "qint4x2": _NARROW,
}
"""Every supported dtype, by its canonical name."""

PACKED = frozenset({"float4_e2m1fn_x2", "qint4x2"})
"""The dtypes of which an element is a byte that holds two values. A shape counts the bytes."""

_NAMES_WITHOUT_UNDERSCORES = {name.replace("_", ""): name for name in DTYPES}

_RAW_DTYPES_BY_ITEMSIZE: dict[int, np.dtype[Any]] = {
    1: np.dtype("uint8"),
    2: np.dtype("uint16"),
    4: np.dtype("uint32"),
    8: np.dtype("uint64"),
    16: np.dtype("V16"),
}


@lru_cache(maxsize=256)
def canonical(dtype: object) -> str:
    """Finds a dtype's canonical name.

    Args:
        dtype: NumPy's or a framework's dtype, or its text. A module's prefix, case and underscores make no difference.

    Returns:
        A key of `DTYPES`.

    Raises:
        InvalidValueError: The dtype is not supported.

    Examples:
        >>> canonical(np.dtype("f4")), canonical("toy.BFloat16")
        ('float32', 'bfloat16')
    """
    text = _name_of_numpy_dtype(dtype) if isinstance(dtype, np.dtype) else str(dtype)
    _, _, without_module = text.rpartition(".")
    name = _NAMES_WITHOUT_UNDERSCORES.get(without_module.lower().replace("_", ""))
    if name is None:
        raise InvalidValueError(f"dtype {text} is not supported; convert to one of: {', '.join(DTYPES)}")
    return name


def _name_of_numpy_dtype(dtype: np.dtype[Any]) -> str:
    for name in PACKED:
        if dtype.names == (name,) and dtype == numpy_dtype(name):
            return name
    return dtype.name


def itemsize(name: str) -> int:
    """Says how wide a dtype is.

    Args:
        name: A canonical name.

    Returns:
        The number of bytes in an element.
    """
    return DTYPES[name].itemsize


def numpy_dtype(name: str) -> np.dtype[Any]:
    """Finds the dtype with which NumPy can compute.

    Args:
        name: A canonical name.

    Returns:
        NumPy's own dtype, or else that of ml_dtypes. Neither has a packed dtype. That is a structure of one byte,
        whose field has the dtype's name, so that an array of it is never taken for numbers.
    """
    if DTYPES[name].in_numpy:
        return np.dtype(name)
    if name in PACKED:
        return np.dtype([(name, np.uint8)])

    import ml_dtypes  # This import is slow.

    scalar_type: type[np.generic] = getattr(ml_dtypes, name)
    return np.dtype(scalar_type)


def raw_dtype(name: str) -> np.dtype[Any]:
    """Finds a dtype for moving bits without interpreting them.

    Args:
        name: A canonical name.

    Returns:
        An opaque dtype of the same width.
    """
    return _RAW_DTYPES_BY_ITEMSIZE[DTYPES[name].itemsize]


def as_raw(array: Array) -> Array:
    """Views an array as bits, so that copying it converts nothing and comparing it compares bits.

    Args:
        array: An array of a supported dtype, with any strides.

    Returns:
        A view of the same memory, with an opaque dtype of the same width.

    Examples:
        >>> as_raw(np.array([0.0, -0.0], np.float16)).tolist()
        [0, 32768]
    """
    return array.view(_RAW_DTYPES_BY_ITEMSIZE[array.itemsize])
