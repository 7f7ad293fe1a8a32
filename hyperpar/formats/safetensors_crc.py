"""The CRC that MindSpore notes in a safetensors file's header. It covers each name and its data, sorted by name."""

import re
from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import Any

from hyperpar import dtypes
from hyperpar.errors import DamagedError
from hyperpar.formats.crcs import CrcItem, ReorderedCrc
from hyperpar.formats.file_arrays import FileArray
from hyperpar.formats.single_pass import read_ahead

CRC_KEY = "crc_num"
# `unified_safetensors` copies the notes of one rank's file into its own, where that CRC means nothing.
_UNIFIED_PART = re.compile(r"part\d+\.safetensors")


def has_crc(notes: Any, file_name: str) -> bool:
    return isinstance(notes, dict) and CRC_KEY in notes and not _UNIFIED_PART.fullmatch(file_name)


def with_crc(arrays: Mapping[str, FileArray], notes: Mapping[str, Any]) -> dict[str, FileArray]:
    """The same arrays, which are now checked as they are read. They lie side by side, and in order."""
    if not arrays:
        return {}
    first, *_ = arrays.values()
    *_, last = arrays.values()
    text = str(notes[CRC_KEY])
    if not (text.isascii() and text.isdigit() and len(text) <= 10):
        raise DamagedError(f"{first.open().path} is damaged: its {CRC_KEY} is {text!r:.40}; download or copy it again")
    items = [item for name in sorted(arrays) for item in (name.encode(), _covered(arrays[name]))]
    crc = ReorderedCrc(first.open, range(first.offset, _range_of(last).stop), items, int(text))
    return {name: replace(array, check=crc) for name, array in arrays.items()}


def _covered(array: FileArray) -> CrcItem:
    """MindSpore calls `bytes` on each array, and for a 0-d integer, Python gives that many zeros."""
    data = _range_of(array)
    if array.shape or not array.dtype.startswith(("int", "uint", "qint")):
        return data
    return int.from_bytes(read_ahead(array.open(), data.start, len(data)), "little")


def _range_of(array: FileArray) -> range:
    return range(array.offset, array.offset + prod(array.shape) * dtypes.itemsize(array.dtype))
