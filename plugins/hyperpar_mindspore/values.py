"""MindSpore's dtypes, as values that a state may hold."""

from functools import cache
from typing import Any

import mindspore as ms

from hyperpar.errors import InvalidValueError
from hyperpar_mindspore import memory


def describe(value: Any) -> tuple[str, str] | None:
    if isinstance(value, ms.dtype.Type) and _name(value) in _dtypes_by_name():
        return "dtype", _name(value)
    return None


def find(kind: str, text: str) -> Any:
    return _dtypes_by_name().get(text) if kind == "dtype" else None


@cache
def _dtypes_by_name() -> dict[str, Any]:
    return {_name(dtype): dtype for dtype in vars(ms.dtype).values() if isinstance(dtype, ms.dtype.Type)}


def _name(dtype: Any) -> str:
    try:
        return memory.dtype_name(dtype)
    except InvalidValueError:
        return str(dtype)
