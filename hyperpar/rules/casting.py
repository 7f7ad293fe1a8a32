"""Converts values to another dtype. Floats are rounded; nothing wraps, saturates, overflows or is truncated."""

import numpy as np

from hyperpar import dtypes
from hyperpar.dtypes import Array
from hyperpar.errors import MismatchError
from hyperpar.layout import Box

SLAB_ELEMENTS = 1 << 20
_CHECKED_AT_ONCE = 1 << 16


def family(dtype: str) -> str:
    """`float`, `int`, `complex` or `bool`."""
    return next(name for name in ("float", "int", "complex", "bool") if name in dtype)


def is_rounding(source: str, target: str) -> bool:
    return family(source) == family(target) and family(source) in ("float", "complex")


def cast(raw: Array, source: str, target: str, name: str) -> Array:
    """A new array of a raw dtype. `name` is for errors."""
    if (family(source) == "complex") != (family(target) == "complex"):
        raise MismatchError(f"{name} cannot be cast from {source} to {target}; both must be complex, or neither")
    out = np.empty(raw.shape, dtypes.raw_dtype(target))
    for slab in Box.whole(raw.shape).slabs(_CHECKED_AT_ONCE):  # the checks' temporaries stay in cache
        out[slab.slices()] = _checked_cast(np.asarray(raw[slab.slices()]), source, target, name)
    return out


def _checked_cast(raw: Array, source: str, target: str, name: str) -> Array:
    with np.errstate(all="ignore"):
        values = _computable(raw.view(dtypes.numpy_dtype(source)), source)
        result = values.astype(dtypes.numpy_dtype(target))
        changed = _computable(result, target)
        if is_rounding(source, target):
            fits = (np.isnan(values) == np.isnan(changed)) & (np.isinf(values) == np.isinf(changed))
        else:
            fits = _in_range(values, changed.dtype) & _in_range(changed, values.dtype)
            fits &= changed.astype(values.dtype) == values
    if not fits.all():
        raise MismatchError(
            f"{name} holds the {source} value {values[~fits].flat[0]}, which does not fit {target}; use a wider dtype"
        )
    return dtypes.as_raw(result)


def _computable(array: Array, dtype: str) -> Array:
    """float32 holds every value of the types that NumPy lacks."""
    return array if dtypes.DTYPES[dtype].in_numpy else array.astype(np.float32)


def _in_range(values: Array, dtype: np.dtype[np.generic]) -> Array:
    """A round trip does not show this, since wrapping or saturating twice can restore a value."""
    if dtype.kind not in "iu" or values.dtype.kind == "b":
        return np.ones(values.shape, bool)
    limits = np.iinfo(dtype.name)
    if values.dtype.kind == "f":
        wide = values.astype(np.float64)
        return np.asarray((wide >= float(limits.min)) & (wide < float(limits.max + 1)))
    own, scalar = np.iinfo(values.dtype), values.dtype.type
    return np.asarray((values >= scalar(max(limits.min, own.min))) & (values <= scalar(min(limits.max, own.max))))
