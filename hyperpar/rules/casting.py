"""Converts values to another dtype. Floats are rounded; nothing wraps, saturates, overflows or is truncated."""

import numpy as np

from hyperpar import dtypes
from hyperpar.dtypes import Array
from hyperpar.errors import MismatchError
from hyperpar.layout import Box

SLAB_ELEMENTS = 1 << 20
"""How many elements a caller should cast at once, since a cast makes a copy."""

# The checks make several temporary arrays. At this size, they stay in the processor's cache.
_ELEMENTS_CHECKED_AT_ONCE = 1 << 16

# These dtypes have neither an infinity nor a NaN, so a cast saturates. From this magnitude on, that is no rounding.
_SATURATES_FROM = {"float4_e2m1fn": 7.0}


def family(dtype: str) -> str:
    """The family of a canonical dtype: `float`, `int`, `complex` or `bool`."""
    return next(name for name in ("float", "int", "complex", "bool") if name in dtype)


def is_rounding(source: str, target: str) -> bool:
    """Whether a cast between two dtypes may round a value. Every other cast must be exact."""
    return family(source) == family(target) and family(source) in ("float", "complex")


def cast(raw: Array, source: str, target: str, name: str) -> Array:
    """Converts an array, and checks that no value is lost.

    Args:
        raw: The bits of the values, in any dtype of the right width.
        source: The values' canonical dtype.
        target: The canonical dtype to convert them to.
        name: The tensor's name, for errors.

    Returns:
        A new array, of the raw dtype for `target`.

    Raises:
        MismatchError: A value does not fit `target`, only one of the dtypes is complex, or one is packed.
    """
    for dtype in (source, target):
        if dtype in dtypes.PACKED and source != target:
            raise MismatchError(
                f"{name} cannot be cast from {source} to {target}, since an element of {dtype} holds two values; "
                f"keep it as {source}"
            )
    if source == target:
        return dtypes.as_raw(raw).copy()
    source_is_complex = family(source) == "complex"
    target_is_complex = family(target) == "complex"
    if source_is_complex != target_is_complex:
        raise MismatchError(f"{name} cannot be cast from {source} to {target}; both must be complex, or neither")
    result = np.empty(raw.shape, dtypes.raw_dtype(target))
    for slab in Box.whole(raw.shape).slabs(_ELEMENTS_CHECKED_AT_ONCE):
        slices = slab.slices()
        result[slices] = _cast_slab(np.asarray(raw[slices]), source, target, name)
    return result


def _cast_slab(raw: Array, source: str, target: str, name: str) -> Array:
    # NumPy would warn about the very overflows that are looked for here.
    with np.errstate(all="ignore"):
        before = _in_numpy_dtype(raw.view(dtypes.numpy_dtype(source)), source)
        result = before.astype(dtypes.numpy_dtype(target))
        after = _in_numpy_dtype(result, target)
        compare = _is_only_rounded if is_rounding(source, target) else _is_unchanged
        fits = compare(before, after)
        if target in _SATURATES_FROM:
            fits = fits & (np.abs(before) < _SATURATES_FROM[target])
    if not fits.all():
        misfit = before[~fits].flat[0]
        raise MismatchError(f"{name} holds the {source} value {misfit}, which does not fit {target}; use a wider dtype")
    return dtypes.as_raw(result)


def _in_numpy_dtype(array: Array, dtype: str) -> Array:
    """The same values in a dtype that NumPy can compute with. float32 holds every value of the dtypes that it lacks."""
    if dtypes.DTYPES[dtype].in_numpy:
        return array
    return array.astype(np.float32)


def _is_only_rounded(before: Array, after: Array) -> Array:
    """For each element, whether the cast neither made nor lost a NaN or an infinity."""
    same_nan = np.isnan(before) == np.isnan(after)
    same_infinity = np.isinf(before) == np.isinf(after)
    return np.asarray(same_nan & same_infinity)


def _is_unchanged(before: Array, after: Array) -> Array:
    """For each element, whether the cast kept its exact value."""
    survives_round_trip = after.astype(before.dtype) == before
    # A round trip alone proves nothing, since wrapping or saturating twice can restore a value.
    in_range_both_ways = _is_in_range(before, after.dtype) & _is_in_range(after, before.dtype)
    return np.asarray(survives_round_trip & in_range_both_ways)


def _is_in_range(values: Array, dtype: np.dtype[np.generic]) -> Array:
    """For each element, whether it lies within the limits of `dtype`. Only an integer dtype has limits here."""
    is_integer_dtype = dtype.kind in "iu"
    if not is_integer_dtype or values.dtype.kind == "b":
        return np.ones(values.shape, bool)
    limits = np.iinfo(dtype.name)
    if values.dtype.kind == "f":
        # A float64 cannot hold the largest int64, but it does hold the power of two that follows.
        wide = values.astype(np.float64)
        return np.asarray((wide >= float(limits.min)) & (wide < float(limits.max + 1)))
    # The bounds get the values' own dtype, so that NumPy does not compare them as floats.
    own_limits = np.iinfo(values.dtype)
    lowest = values.dtype.type(max(limits.min, own_limits.min))
    highest = values.dtype.type(min(limits.max, own_limits.max))
    return np.asarray((values >= lowest) & (values <= highest))
