"""Writes an OCDBT database whose values are files that exist already.

OCDBT is TensorStore's key-value store, in which Orbax keeps its arrays. A value may lie in any file of the directory,
but TensorStore has no call that points to one, and would copy it. This module writes the simplest form of the
database: one version, whose B-tree is one leaf, with no compression.
"""

import time
import uuid
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from hyperpar.formats.orbax.arrays import tensorstore
from hyperpar.formats.orbax.tree_metadata import INDEX_FILE, MANIFEST

_MANIFEST_MAGIC = bytes.fromhex("0cdb3a2a")
_NODE_MAGIC = bytes.fromhex("0cdb20de")
_FRAME_BYTES = 18  # a magic number, a length, the format's version, the compression and a checksum
_INDIRECT = 1  # a value that lies in a file, rather than in the node
# These are Orbax's settings, apart from the compression, in the order in which a manifest stores them.
_CONFIG = {
    "manifest_kind": 0,  # a single file
    "max_inline_value_bytes": 1024,
    "max_decoded_node_bytes": 100_000_000,
    "version_tree_arity_log2": 4,
    "compression": 0,  # none
}


def write_database(directory: Path, values: Mapping[str, Path | bytes]) -> None:
    """Each value is a file within the directory, or else the bytes themselves."""
    keys = sorted(values)
    files = [INDEX_FILE]
    own_bytes = bytearray()
    places = []
    for key in keys:
        value = values[key]
        if isinstance(value, Path):
            places.append((len(files), 0, value.stat().st_size))
            files.append(value.relative_to(directory).as_posix())
        else:
            places.append((0, len(own_bytes), len(value)))
            own_bytes += value

    node = _framed(_NODE_MAGIC, _leaf(keys, files, places))
    (directory / INDEX_FILE).write_bytes(own_bytes + node)
    value_bytes = sum(length for _, _, length in places)
    version = {
        "generation": 1,
        "root_height": 0,
        "root_file_number": 0,
        "root_offset": len(own_bytes),
        "root_length": len(node),
        "key_count": len(keys),
        "node_bytes": len(node),
        "value_bytes": value_bytes,
    }
    (directory / MANIFEST).write_bytes(_framed(_MANIFEST_MAGIC, _manifest(_varints(version.values()))))


def _leaf(keys: Sequence[str], files: Sequence[str], places: Sequence[tuple[int, int, int]]) -> bytes:
    """Each place is a file's number, an offset and a length."""
    height = b"\0"
    key_lengths, key_bytes = _texts(keys)
    file_numbers, offsets, lengths = zip(*places, strict=True)
    columns = _varints([*lengths, *[_INDIRECT] * len(keys), *file_numbers, *offsets])
    return height + _file_table(files) + key_lengths + key_bytes + columns


def _manifest(version: bytes) -> bytes:
    config = uuid.uuid4().bytes + _varints(_CONFIG.values())
    version_count = _varints([1])
    commit_time = time.time_ns().to_bytes(8, "little")
    earlier_versions = _varints([0])
    return config + _file_table([INDEX_FILE]) + version_count + version + commit_time + earlier_versions


def _file_table(files: Sequence[str]) -> bytes:
    lengths, paths = _texts(files)
    base_path_lengths = _varints([0] * len(files))
    return lengths + base_path_lengths + paths


def _texts(texts: Sequence[str]) -> tuple[bytes, bytes]:
    """Their number and lengths, and then their bytes. None shares a prefix with the one before it."""
    encoded = [text.encode() for text in texts]
    return _varints([len(texts), *[0] * (len(texts) - 1), *map(len, encoded)]), b"".join(encoded)


def _varints(numbers: Iterable[int]) -> bytes:
    encoded = bytearray()
    for number in numbers:
        shifts = range(0, max(number.bit_length(), 1), 7)
        encoded += bytes(number >> shift & 0x7F | (0x80 if shift != shifts[-1] else 0) for shift in shifts)
    return bytes(encoded)


def _framed(magic: bytes, body: bytes) -> bytes:
    version_and_compression = _varints([0, 0])
    return _with_crc32c(magic + (len(body) + _FRAME_BYTES).to_bytes(8, "little") + version_and_compression + body)


def _with_crc32c(data: bytes) -> bytes:
    """TensorStore offers this checksum only as a codec, which appends it to a chunk."""
    grid = {"name": "regular", "configuration": {"chunk_shape": [len(data)]}}
    metadata = {"shape": [len(data)], "data_type": "uint8", "chunk_grid": grid, "codecs": ["bytes", "crc32c"]}
    array = tensorstore().open({"driver": "zarr3", "kvstore": "memory://", "metadata": metadata}, create=True).result()
    array.write(np.frombuffer(data, "uint8")).result()
    return bytes(array.kvstore["c/0"])
