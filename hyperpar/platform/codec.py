"""Plain Python values as JSON that keeps their exact types. Decoding builds only the types listed here."""

import base64
import math
import struct
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from hyperpar import dtypes
from hyperpar.errors import InvalidValueError

MAX_DEPTH = 64
_EXACT_IN_JSON = 2**53
_COLLECTIONS: dict[type, str] = {tuple: "tuple", set: "set", frozenset: "frozenset"}
_MAPPINGS: dict[type, str] = {dict: "dict", OrderedDict: "ordered_dict", Counter: "counter"}
SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, bytearray})
CONTAINERS = frozenset({list, *_COLLECTIONS, *_MAPPINGS})


def encode(value: Any, depth: int = 0) -> Any:
    """JSON's own types stand for themselves; everything else is an object with one key, the type's tag."""
    if depth > MAX_DEPTH:
        raise InvalidValueError(f"a value nests more than {MAX_DEPTH} levels deep, or contains itself; flatten it")
    kind = type(value)
    if value is None or kind is bool:
        return value
    if kind is int:
        return value if abs(value) < _EXACT_IN_JSON else {"int": hex(value)}
    if kind is float:
        return value if math.isfinite(value) else {"float": struct.pack(">d", value).hex()}
    if kind is str:
        return value if is_unicode(value) else {"str": _text(value.encode("utf-8", "surrogatepass"))}
    if kind is list:
        return [encode(item, depth + 1) for item in value]
    if kind in _MAPPINGS:
        return {_MAPPINGS[kind]: [[encode(key, depth + 1), encode(item, depth + 1)] for key, item in value.items()]}
    if kind in _COLLECTIONS:
        items = [encode(item, depth + 1) for item in value]
        # A set's order differs between processes, and equal values must encode equally.
        return {_COLLECTIONS[kind]: items if kind is tuple else sorted(items, key=msgspec.json.encode)}
    if kind is bytes or kind is bytearray:
        return {kind.__name__: _text(value)}
    if kind is complex:
        return {"complex": [encode(value.real), encode(value.imag)]}
    if kind is np.ndarray or isinstance(value, np.generic):
        array = np.asarray(value)
        name = dtypes.canonical(array.dtype)
        data = _text(array.astype(dtypes.numpy_dtype(name), copy=False).tobytes())
        return {"array" if kind is np.ndarray else "scalar": [name, list(array.shape), data]}
    raise InvalidValueError(
        f"cannot encode a {kind.__module__}.{kind.__qualname__} without pickle; expected None, a number, a string, "
        "bytes, a NumPy array, or a list, tuple, set or dict of those. Convert it first"
    )


def decode(encoded: Any) -> Any:
    try:
        return _decode(encoded, 0)
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError, struct.error) as error:
        raise InvalidValueError(f"not a validly encoded value: {error}") from None


def dumps(value: Any) -> bytes:
    return msgspec.json.encode(encode(value))


def loads(data: bytes) -> Any:
    return decode(msgspec.json.decode(data))


def is_unicode(text: str) -> bool:
    """False for text with lone surrogates, which JSON cannot hold."""
    if text.isascii():
        return True
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _decode(encoded: Any, depth: int) -> Any:
    if depth > MAX_DEPTH + 1:
        raise ValueError(f"it nests more than {MAX_DEPTH} levels deep")
    if type(encoded) is list:
        return [_decode(item, depth + 1) for item in encoded]
    if type(encoded) is not dict:
        return encoded
    ((tag, body),) = encoded.items()
    if tag in _LEAF_DECODERS:
        return _LEAF_DECODERS[tag](body)
    kind = _CONTAINERS[tag]
    if kind in _MAPPINGS:
        return kind({_decode(key, depth + 1): _decode(item, depth + 1) for key, item in body})
    return kind(_decode(item, depth + 1) for item in body)


def _text(data: bytes | bytearray) -> str:
    return base64.b64encode(data).decode()


def _binary(text: str) -> bytes:
    return base64.b64decode(text, validate=True)


def _array(body: list[Any]) -> dtypes.Array:
    name, shape, data = body
    return np.frombuffer(bytearray(_binary(data)), dtypes.numpy_dtype(name)).reshape(shape)


_CONTAINERS = {tag: kind for kind, tag in (_COLLECTIONS | _MAPPINGS).items()}
_LEAF_DECODERS: dict[str, Callable[[Any], Any]] = {
    "int": lambda body: int(body, 16),
    "float": lambda body: struct.unpack(">d", bytes.fromhex(body))[0],
    "str": lambda body: _binary(body).decode("utf-8", "surrogatepass"),
    "bytes": _binary,
    "bytearray": lambda body: bytearray(_binary(body)),
    "complex": lambda body: complex(*_decode(body, MAX_DEPTH)),
    "array": _array,
    "scalar": lambda body: _array(body)[()],
}
