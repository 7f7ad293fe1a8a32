"""Turns entries into what the pickler writes."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from hyperpar import dtypes
from hyperpar.dtypes import Array
from hyperpar.errors import UnsupportedFormatError
from hyperpar.formats.pytorch.exports.contents import Entry, Stored, Zeros
from hyperpar.formats.pytorch.names import DTYPES
from hyperpar.formats.pytorch.pickling import Call, Items, Name, Pickler, Tensor
from hyperpar.formats.reader import read_tensor
from hyperpar.formats.tiles import slabs_of
from hyperpar.metadata import Metadata
from hyperpar.platform.stand_ins import StoredNative
from hyperpar.state.names import some_names
from hyperpar.state.paths import Position
from hyperpar.state.trees import stored_tree

MAX_PICKLED_BYTES = 16 << 20
"""A NumPy array lies within the pickle, and so cannot be streamed. A larger one becomes a tensor."""


def is_storable(entry: Entry) -> bool:
    try:
        return entry.tensor is not None or bool(Pickler().dumps(as_pickled(entry.content)))
    except UnsupportedFormatError:
        return False


def stays_numpy(entry: Entry) -> bool:
    tensor = entry.tensor
    is_small = tensor is not None and dtypes.DTYPES[tensor.dtype].in_numpy and tensor.nbytes <= MAX_PICKLED_BYTES
    return entry.is_numpy and is_small


def pickled_entry(entry: Entry) -> Any:
    """A tensor is not read until it is written."""
    return _numpy_array(entry.content) if stays_numpy(entry) else as_pickled(entry.content)


def pickled_tree(entries: Mapping[str, Entry]) -> Any:
    """The containers that hold some entries, from the start of their paths.

    Raises:
        InvalidValueError: If one name is both a leaf and a container.
    """
    values = {name: pickled_entry(entry) for name, entry in entries.items()}
    origins = {name: Position(name, entry.path).origin() for name, entry in entries.items()}
    metadata = Metadata(format="", location="the export", tensors={}, values=values, origins=origins)
    return stored_tree(metadata, entries, values.__getitem__)


def as_pickled(value: Any) -> Any:
    if isinstance(value, Stored):
        return Tensor(value.identity, value.tensor.shape, value.tensor.dtype, _slabs(value))
    if isinstance(value, Zeros):
        zero = np.zeros(1, dtypes.raw_dtype(value.tensor.dtype))
        return Tensor(f"zero {value.tensor.dtype}", value.tensor.shape, value.tensor.dtype, [zero], is_repeated=True)
    if isinstance(value, np.ndarray) and dtypes.canonical(value.dtype) in DTYPES.values():
        data = dtypes.as_raw(np.ascontiguousarray(value))
        return Tensor(f"array {id(value)}", value.shape, dtypes.canonical(value.dtype), [data])
    if isinstance(value, StoredNative):
        return _torch_constant(value)
    return _pickled_container(value)


def numpy_notes(entries: Iterable[Entry]) -> list[str]:
    """By default, `torch.load` refuses NumPy's scalars."""
    names = [entry.source for entry in entries if entry.source is not None and _has_numpy_scalar(entry.content)]
    return [f"PyTorch gets Python's numbers in place of NumPy's in {some_names(names)}"] if names else []


def _has_numpy_scalar(value: Any) -> bool:
    if isinstance(value, dict):
        return _has_numpy_scalar(list(value.items()))
    if isinstance(value, list | tuple | set):
        return any(map(_has_numpy_scalar, value))
    return isinstance(value, np.generic)


def _pickled_container(value: Any) -> Any:
    value_type = type(value)
    if value_type in (list, tuple):
        return value_type(map(as_pickled, value))
    if value_type is set:
        return Call("builtins.set", (list(map(as_pickled, value)),))
    if value_type not in (dict, Counter, OrderedDict):
        return value
    items = Items([(as_pickled(key), as_pickled(item)) for key, item in value.items()])
    return items if value_type is dict else Call(f"collections.{value_type.__name__}", (items,))


def _torch_constant(value: StoredNative) -> Any:
    """The text is from a file, so only a name that is known to be a dtype's may get into the pickle."""
    if (value.platform, value.kind) == ("torch", "dtype") and f"torch.{value.text}" in DTYPES:
        return Name(f"torch.{value.text}")
    return Call("torch.device", (value.text,)) if (value.platform, value.kind) == ("torch", "device") else value


def _slabs(stored: Stored) -> Iterator[Array]:
    for _, slab in slabs_of(stored.reader, stored.name):
        yield slab


def _numpy_array(stored: Stored) -> Call:
    """What NumPy itself pickles. NumPy 2 still reads the name that NumPy 1 gave the function."""
    array = read_tensor(stored.reader, stored.name)
    byte_order, code = array.dtype.str[0], array.dtype.str[1:]
    dtype = Call("numpy.dtype", (code, False, True), state=(3, byte_order, None, None, None, -1, -1, 0))
    is_column_major = False
    state = (1, array.shape, dtype, is_column_major, array.tobytes())
    return Call("numpy.core.multiarray._reconstruct", (Name("numpy.ndarray"), (0,), b"b"), state)
