"""One safetensors file. It is parsed here because the library reads only local files, and no float8 into NumPy."""

from functools import partial
from math import prod
from typing import Any

import msgspec

from hyperpar import dtypes
from hyperpar.errors import DamagedError, UnsupportedFormatError
from hyperpar.formats.dropped_names import WHOLE_TIES, add_dropped_names
from hyperpar.formats.file_arrays import FileArray
from hyperpar.formats.files import Files, check_metadata_size, decode_json, truncated
from hyperpar.formats.optimizers import ALL_CONVENTIONS
from hyperpar.formats.safetensors_crc import CRC_KEY, has_crc, with_crc
from hyperpar.formats.safetensors_header import LENGTH_BYTES
from hyperpar.formats.single_pass import read_once
from hyperpar.formats.tiles import TiledReader, TileTable
from hyperpar.layout import Shape
from hyperpar.metadata import StoredTensor
from hyperpar.reshard.tiling import Count

DTYPE_CODES = {name: info.safetensors for name, info in dtypes.DTYPES.items() if info.safetensors} | {
    "complex64": "C64",
    "float8_e8m0fnu": "F8_E8M0",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float4_e2m1fn_x2": "F4",
}
METADATA_KEY = "__metadata__"
_DTYPES_BY_CODE = {code: name for name, code in DTYPE_CODES.items()}
# hyperpar's shapes count the bytes of a packed dtype, as PyTorch's do. A header counts the values of these.
_COUNTED_IN_VALUES = ("float4_e2m1fn_x2",)
# MindSpore writes a qint4x2 tensor as int8, with this note under its name.
_MINDSPORE_PACKED_INT4 = "Int4"
_UNCHECKED = "safetensors has no checksums, so a changed value would not be noticed"


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[Count, ...]
    data_offsets: tuple[Count, Count]


def is_safetensors(files: Files, name: str) -> bool:
    """Such a file starts with the length of its header, which is below 4 GiB, and then with JSON."""
    return files.head(name, LENGTH_BYTES + 1)[4:] == b"\0\0\0\0{"


def open_safetensors(files: Files, name: str) -> TiledReader | None:
    if not is_safetensors(files, name):
        return None
    file = files.open(name)
    data_start = LENGTH_BYTES + int.from_bytes(files.head(name, LENGTH_BYTES), "little")
    check_metadata_size(data_start, file.path)
    if data_start > file.size:
        raise truncated(file)
    header = decode_json(read_once(file, LENGTH_BYTES, data_start - LENGTH_BYTES), dict[str, msgspec.Raw], file.path)
    notes = msgspec.json.decode(header.pop(METADATA_KEY, b"null"))
    entries = {key: decode_json(bytes(raw), _Entry, file.path) for key, raw in header.items()}

    table = TileTable(file.path)
    arrays = {}
    data_bytes = 0
    for key, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        dtype = _DTYPES_BY_CODE.get(entry.dtype)
        if dtype is None:
            raise UnsupportedFormatError(f"{key!r} in {file.path} has the dtype {entry.dtype}, which hyperpar lacks")
        if dtype == "int8" and isinstance(notes, dict) and notes.get(key) == _MINDSPORE_PACKED_INT4:
            dtype = "qint4x2"
        shape = _in_bytes(entry.shape, key, file.path) if dtype in _COUNTED_IN_VALUES else entry.shape
        nbytes = prod(shape) * dtypes.itemsize(dtype)
        if entry.data_offsets != (data_bytes, data_bytes + nbytes):
            raise DamagedError(f"{file.path} is damaged: the offsets of {key!r} do not fit its shape and neighbours")
        arrays[key] = FileArray(partial(files.open, name), data_start + data_bytes, shape, dtype)
        data_bytes += nbytes

    expected_size = data_start + data_bytes
    if expected_size > file.size:
        raise truncated(file, expected_size)
    if expected_size < file.size:
        raise DamagedError(f"{file.path} is damaged: expected {expected_size} bytes, found {file.size}")
    is_checked = has_crc(notes, name)
    for key, array in (with_crc(arrays, notes) if is_checked else arrays).items():
        table.add_array(key, array, name)
    if isinstance(notes, dict):
        add_dropped_names(table, notes, name)
        table.annotations = _annotations(notes, table)
    unchecked = None if is_checked else _UNCHECKED
    return TiledReader(table, format="hf", optimizer_conventions=ALL_CONVENTIONS, unchecked=unchecked)


def _annotations(notes: dict[str, Any], table: TileTable) -> dict[str, str]:
    """A header's notes, apart from those that only say how to read this one file."""
    packed = {key for key, note in notes.items() if note == _MINDSPORE_PACKED_INT4 and key in table.tensors}
    about_file = {"format", CRC_KEY, *WHOLE_TIES, *table.ties, *packed}
    return {
        key: note if isinstance(note, str) else msgspec.json.encode(note).decode()
        for key, note in notes.items()
        if key not in about_file
    }


def header_shape(name: str, tensor: StoredTensor) -> Shape:
    """The shape that a header gives a tensor. Raises an `UnsupportedFormatError` if it cannot describe the tensor."""
    if tensor.dtype not in _COUNTED_IN_VALUES:
        return tensor.shape
    if not tensor.shape:
        raise UnsupportedFormatError(f"safetensors cannot hold a {tensor.dtype} scalar, as {name} is; leave it out")
    return (*tensor.shape[:-1], 2 * tensor.shape[-1])


def _in_bytes(shape: Shape, key: str, path: str) -> Shape:
    if not shape or shape[-1] % 2:
        raise UnsupportedFormatError(f"{key!r} in {path} has 4-bit rows that are not whole bytes: {list(shape)}")
    return (*shape[:-1], shape[-1] // 2)
