"""Reads a few bytes of what `torch.save` wrote, as a format must while it works out what a checkpoint holds."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from hyperpar import dtypes
from hyperpar.dtypes import Array
from hyperpar.formats.file_arrays import FileArray
from hyperpar.formats.files import Files, truncated
from hyperpar.formats.pytorch.saved_file import ZIP_MAGIC, SavedFile
from hyperpar.formats.single_pass import read_ahead
from hyperpar.layout import Box

_END_OF_ZIP = b"PK\x05\x06"
_END_OF_ZIP_BYTES = 22


def saved_file(files: Files, name: str) -> SavedFile:
    file = files.open(name)
    if file.size < _END_OF_ZIP_BYTES:
        raise truncated(file)
    return SavedFile(partial(files.open, name), 0, file.size)


def check_ending(files: Files, name: str) -> None:
    """Raises a `DamagedError` if a file is missing or has been cut short, without parsing it."""
    file = files.open(name)
    if file.size < _END_OF_ZIP_BYTES:
        raise truncated(file)
    has_ending = read_ahead(file, file.size - _END_OF_ZIP_BYTES, len(_END_OF_ZIP)) == _END_OF_ZIP
    if not has_ending and read_ahead(file, 0, len(ZIP_MAGIC)) == ZIP_MAGIC:
        raise truncated(file)


def whole_array(array: FileArray) -> Array:
    return _read(array, Box.whole(array.shape))


def first_elements(array: FileArray, count: int) -> Array:
    """At most so many elements from an array's start, flat. They are not checked, since a CRC covers all of it."""
    first_slab = next(Box.whole(array.shape).slabs(count)) if 0 not in array.shape else Box.whole(array.shape)
    return _read(replace(array, check=None), first_slab).reshape(-1)


def plain_number(value: Any) -> Any:
    """The number in a tensor that has one element, such as an optimizer's step. Anything else stays as it is."""
    holds_one = isinstance(value, FileArray) and all(length == 1 for length in value.shape)
    return whole_array(value).item() if holds_one else value


def _read(array: FileArray, box: Box) -> Array:
    out = np.empty(box.size, dtypes.raw_dtype(array.dtype))
    if out.size:
        array.read_into(box, out)
    return out.view(dtypes.numpy_dtype(array.dtype))
