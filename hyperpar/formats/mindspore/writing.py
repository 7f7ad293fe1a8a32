"""Writes a `.ckpt`, with a CRC."""

import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from hyperpar import dtypes
from hyperpar.formats.blocks import bytes_of
from hyperpar.formats.export_dtypes import check_dtypes
from hyperpar.formats.mindspore.protobuf import CRC_BYTES, CRC_MARK, PACKED_INT4, value_header
from hyperpar.formats.reader import Reader
from hyperpar.formats.registry import Export
from hyperpar.formats.source import Source
from hyperpar.formats.tiles import slabs_of

_TYPE_NAMES = {
    name: name.capitalize().replace("Uint", "UInt").replace("Bfloat", "BFloat")
    for name, info in dtypes.DTYPES.items()
    if (info.in_numpy or name == "bfloat16") and not name.startswith("complex")
} | {"qint4x2": PACKED_INT4}


def cannot_store(source: Source) -> list[str]:
    return [name for name, value in source.values.items() if not _is_storable(value)]


def write(export: Export) -> None:
    reader = export.reader
    check_dtypes(reader.metadata, lambda dtype: dtype in _TYPE_NAMES, "a .ckpt cannot hold")
    crc = 0
    with open(export.path, "xb") as file:
        for data in _encode(reader):
            file.write(data)
            crc = zlib.crc32(data, crc)
        file.write(CRC_MARK + crc.to_bytes(CRC_BYTES, "big"))


def _encode(reader: Reader) -> Iterator[bytes | memoryview]:
    for name, tensor in reader.metadata.tensors.items():
        type_name = _TYPE_NAMES[tensor.dtype]
        if not tensor.nbytes:
            yield value_header(name, tensor.shape, type_name, 0)
        for _, slab in slabs_of(reader, name):
            yield value_header(name, tensor.shape, type_name, slab.nbytes)
            yield bytes_of(slab)

    for name, value in reader.metadata.values.items():
        array = np.array(value)
        if isinstance(value, str):
            yield value_header(name, (0,), "str", array.nbytes)
        else:
            yield value_header(name, (), _TYPE_NAMES[array.dtype.name], array.nbytes)
        yield array.tobytes()


def _is_storable(value: Any) -> bool:
    if isinstance(value, str):
        return True
    return isinstance(value, bool | int | float | np.generic) and np.array(value).dtype.name in _TYPE_NAMES
