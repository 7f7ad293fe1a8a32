"""The values of Python's standard library and of NumPy that can be stored, each as a list of simpler values."""

import logging
from collections import deque
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PosixPath, PurePosixPath, PureWindowsPath, WindowsPath
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np

from hyperpar import dtypes
from hyperpar.errors import InvalidValueError

_PYTHON_TYPES = {cls.__name__: cls for cls in (bool, int, float, complex, str, bytes)}
_TEXT_AND_TIME_SCALARS = (np.str_, np.bytes_, np.datetime64, np.timedelta64)
_ANY_MOMENT = datetime(2000, 1, 1)
_log = logging.getLogger("hyperpar")


class StandardType(NamedTuple):
    name: str
    """What a checkpoint calls it."""
    take_apart: Callable[[Any], list[Any]]
    build: Callable[..., Any]
    """Takes the parts as its arguments."""


def standard_type_of(value: Any) -> StandardType | None:
    found = _TYPES_BY_CLASS.get(type(value))
    if found is not None:
        return found
    if isinstance(value, np.dtype):
        return _NUMPY_DTYPE
    if type(value) is type and value in _PYTHON_TYPES.values():
        return _PYTHON_TYPE
    if type(value) is type and issubclass(value, np.number | np.bool_):
        return _NUMPY_TYPE
    is_from_ml_dtypes = type(value) is type and issubclass(value, np.generic) and value.__name__ in dtypes.DTYPES
    return _NUMPY_TYPE if is_from_ml_dtypes else None


def build(name: str, parts: list[Any]) -> Any:
    """Undoes `take_apart` of the type with that name."""
    return _TYPES_BY_NAME[name].build(*parts)


def as_list(stored: Any) -> list[Any]:
    """Damage may put a range in a list's place, and a few bytes can describe one that never ends."""
    if type(stored) is not list:
        raise ValueError(f"expected a list, found a {type(stored).__name__}")
    return stored


def _build_deque(items: list[Any], maxlen: int | None) -> deque[Any]:
    return deque(as_list(items), maxlen)


def _build_fraction(numerator: int, denominator: int) -> Fraction:
    """`Fraction` itself would also take a text such as `1e999999999`, and work out all its digits."""
    return Fraction(numerator, denominator)


def _text(value: Any) -> list[Any]:
    return [str(value)]


def _bounds(value: range | slice) -> list[Any]:
    return [value.start, value.stop, value.step]


def _moment_parts(moment: datetime | time) -> list[Any]:
    zone = moment.tzinfo
    day = moment if isinstance(moment, datetime) else _ANY_MOMENT
    return [moment.replace(tzinfo=None).isoformat(), moment.fold, None if zone is None else _zone_parts(zone, day)]


def _moment_builder(moment_class: type[datetime] | type[time]) -> Callable[..., Any]:
    def build_moment(text: str, fold: int, zone: list[Any] | None) -> Any:
        built_zone = None if zone is None else _build_zone(*as_list(zone))
        return moment_class.fromisoformat(text).replace(fold=fold, tzinfo=built_zone)

    return build_moment


def _zone_parts(zone: tzinfo, moment: datetime = _ANY_MOMENT) -> list[Any]:
    """The offset at that moment, the name of a fixed offset that was given one, and the key of a `ZoneInfo`."""
    if type(zone) is ZoneInfo and zone.key is not None:
        return [zone.utcoffset(moment), None, zone.key]
    if type(zone) is not timezone:
        raise InvalidValueError(
            f"expected a time zone of datetime.timezone or zoneinfo.ZoneInfo(key), found {zone!r:.80}; convert the "
            "time with astimezone"
        )
    offset = zone.utcoffset(None)
    name = zone.tzname(None)
    return [offset, None if name == timezone(offset).tzname(None) else name, None]


def _build_zone(offset: timedelta, name: str | None, key: str | None) -> tzinfo:
    if key is None:
        return timezone(offset) if name is None else timezone(offset, name)
    try:
        return ZoneInfo(key)
    except (ZoneInfoNotFoundError, OSError):
        _log.warning("this machine lacks the time zone %s, so a stored time has its fixed offset; install tzdata", key)
        return timezone(offset, key)


def _dtype_parts(dtype: Any) -> list[Any]:
    """A canonical name where that says it all, and otherwise the description that a `.npy` file would have."""
    dtype = np.dtype(dtype)
    if dtype.name in dtypes.DTYPES and dtype == dtypes.numpy_dtype(dtype.name):
        return [dtype.name]
    description = dtype.str if dtype.names is None else dtype.descr
    if dtype.str.startswith("Str") or _build_dtype(description) != dtype:
        raise InvalidValueError(f"NumPy cannot describe the dtype {dtype} exactly; store its name")
    return [description]


def _build_dtype(description: Any) -> np.dtype[Any]:
    if isinstance(description, str) and description in dtypes.DTYPES:
        return dtypes.numpy_dtype(description)
    return np.lib.format.descr_to_dtype(description)


def _scalar_parts(scalar: np.generic) -> list[Any]:
    array = np.asarray(scalar)
    return [array.dtype.str, array.tobytes()]


def _build_scalar(dtype: str, data: bytes) -> Any:
    scalar = np.frombuffer(data, dtype)[0]
    if not isinstance(scalar, _TEXT_AND_TIME_SCALARS):
        raise ValueError(f"expected text or a time, found {dtype}")
    return scalar


_PATH = StandardType("path", _text, Path)
_ZONE = StandardType("zone", _zone_parts, _build_zone)
_PYTHON_TYPE = StandardType("type", lambda cls: [cls.__name__], _PYTHON_TYPES.__getitem__)
_NUMPY_DTYPE = StandardType("numpy_dtype", _dtype_parts, _build_dtype)
_NUMPY_TYPE = StandardType("numpy_type", _dtype_parts, lambda description: _build_dtype(description).type)
_NUMPY_SCALAR = StandardType("numpy_scalar", _scalar_parts, _build_scalar)

_TYPES_BY_CLASS: dict[type, StandardType] = {
    PosixPath: _PATH,
    WindowsPath: _PATH,
    PurePosixPath: StandardType("posix_path", _text, PurePosixPath),
    PureWindowsPath: StandardType("windows_path", _text, PureWindowsPath),
    date: StandardType("date", _text, date.fromisoformat),
    time: StandardType("time", _moment_parts, _moment_builder(time)),
    datetime: StandardType("datetime", _moment_parts, _moment_builder(datetime)),
    timedelta: StandardType("timedelta", lambda span: [span.days, span.seconds, span.microseconds], timedelta),
    timezone: _ZONE,
    ZoneInfo: _ZONE,
    range: StandardType("range", _bounds, range),
    slice: StandardType("slice", _bounds, slice),
    Decimal: StandardType("decimal", _text, Decimal),
    Fraction: StandardType("fraction", lambda fraction: [fraction.numerator, fraction.denominator], _build_fraction),
    UUID: StandardType("uuid", _text, UUID),
    deque: StandardType("deque", lambda queue: [list(queue), queue.maxlen], _build_deque),
    **dict.fromkeys(_TEXT_AND_TIME_SCALARS, _NUMPY_SCALAR),
}
_TYPES_BY_NAME = {found.name: found for found in (*_TYPES_BY_CLASS.values(), _PYTHON_TYPE, _NUMPY_DTYPE, _NUMPY_TYPE)}
