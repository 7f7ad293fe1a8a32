"""Writes either of MindSpore's two kinds of file, with its CRC."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from zlib_ng import zlib_ng

from hyperpar import dtypes
from hyperpar.formats.blocks import bytes_of
from hyperpar.formats.crcs import with_zeros
from hyperpar.formats.mindspore.index import INDEX_KEY
from hyperpar.formats.mindspore.protobuf import CRC_BYTES, CRC_MARK, PACKED_INT4, TYPE_NAMES, index_field, value_header
from hyperpar.formats.mindspore_export.entries import Entry, Stored
from hyperpar.formats.safetensors_crc import CRC_KEY
from hyperpar.formats.safetensors_file import DTYPE_CODES, METADATA_KEY
from hyperpar.formats.safetensors_header import encode_header
from hyperpar.formats.tiles import SLAB_BYTES, slabs_of
from hyperpar.layout import Box

HEADER_KEYS = (METADATA_KEY, "format", CRC_KEY, INDEX_KEY)
"""MindSpore takes a header's note for the dtype of the tensor that has its key."""

_CRC_DIGITS = 10
_MAX_ZEROS = 1 << 30


def write_ckpt(entries: Sequence[Entry], index: bytes, path: Path) -> None:
    crc = 0
    with open(path, "xb") as file:
        for data in _protobuf(entries, index):
            file.write(data)
            crc = zlib_ng.crc32(data, crc)
        file.write(CRC_MARK + crc.to_bytes(CRC_BYTES, "big"))


def _protobuf(entries: Sequence[Entry], index: bytes) -> Iterator[bytes | memoryview]:
    for entry in entries:
        if isinstance(entry.data, str):
            text = np.array(entry.data).tobytes()
            yield value_header(entry.name, (0,), "str", len(text)) + text
            continue
        type_name = TYPE_NAMES[entry.tensor.dtype]
        if not entry.tensor.nbytes:
            yield value_header(entry.name, entry.tensor.shape, type_name, 0)
        for slab in _slabs(entry):
            yield value_header(entry.name, entry.tensor.shape, type_name, len(slab))
            yield slab
    if index:
        yield index_field(index)


def write_safetensors(entries: Sequence[Entry], index: bytes, path: Path) -> None:
    """The header holds the CRC, so it is written last. The CRC covers each name and its data, sorted by name."""
    widest_first = sorted(entries, key=lambda entry: -dtypes.itemsize(entry.tensor.dtype))  # keeps every one aligned
    # MindSpore calls `bytes` on each array, and for a 0-d integer, Python gives that many zeros, or fails.
    zero_counts = {entry.name: int(entry.array()) for entry in entries if _is_integer_scalar(entry)}
    has_crc = all(0 <= count <= _MAX_ZEROS for count in zero_counts.values())
    covered: dict[str, tuple[int, int]] = {}
    with open(path, "xb") as file:
        file.seek(len(_header(widest_first, index, 0 if has_crc else None)))
        for entry in widest_first:
            crc = 0
            for slab in _slabs(entry):
                file.write(slab)
                crc = zlib_ng.crc32(slab, crc)
            covered[entry.name] = (crc, entry.tensor.nbytes)
        file.seek(0)
        file.write(_header(widest_first, index, _total_crc(covered, zero_counts) if has_crc else None))


def _is_integer_scalar(entry: Entry) -> bool:
    return not entry.tensor.shape and entry.tensor.dtype.startswith(("int", "uint", "qint"))


def _total_crc(covered: Mapping[str, tuple[int, int]], zero_counts: Mapping[str, int]) -> int:
    total = 0
    for name, (crc, length) in sorted(covered.items()):
        total = zlib_ng.crc32(name.encode(), total)
        if name in zero_counts:
            total = with_zeros(total, zero_counts[name])
        else:
            total = zlib_ng.crc32_combine(total, crc, length)
    return total


def _header(entries: Sequence[Entry], index: bytes, crc: int | None) -> bytes:
    notes = {"format": "ms"}
    if crc is not None:
        notes[CRC_KEY] = f"{crc:0{_CRC_DIGITS}}"
    if index:
        notes[INDEX_KEY] = index.decode()
    header: dict[str, object] = {METADATA_KEY: notes}
    start = 0
    for entry in entries:
        shape, dtype = entry.tensor
        if dtype == "qint4x2":
            notes[entry.name] = PACKED_INT4
        end = start + entry.tensor.nbytes
        code = DTYPE_CODES["int8" if dtype == "qint4x2" else dtype]
        header[entry.name] = {"dtype": code, "shape": shape, "data_offsets": (start, end)}
        start = end
    return encode_header(header)


def _slabs(entry: Entry) -> Iterator[memoryview]:
    if isinstance(entry.data, Stored):
        yield from (bytes_of(slab) for _, slab in slabs_of(*entry.data))
    elif entry.tensor.nbytes:
        whole = Box.whole(entry.tensor.shape)
        array = np.broadcast_to(dtypes.as_raw(np.asarray(entry.data)), whole.size)
        for slab in whole.slabs(SLAB_BYTES // array.itemsize):
            yield memoryview(array[slab.slices(whole)].tobytes())
