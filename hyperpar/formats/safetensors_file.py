"""One safetensors file. Parsed here because the library reads only local files, and no float8 into NumPy."""

from functools import partial
from math import prod

import msgspec

from hyperpar import dtypes
from hyperpar.checkpoint.format.tiling import Count
from hyperpar.errors import DamagedError, UnsupportedFormatError
from hyperpar.formats.chunks import ChunkedSource, FileArray
from hyperpar.formats.files import Files, check_metadata_size, decode_json, truncated

DTYPE_CODES = {name: info.safetensors for name, info in dtypes.DTYPES.items() if info.safetensors} | {
    "complex64": "C64",
    "float8_e8m0fnu": "F8_E8M0",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
}
UNCHECKED = "safetensors has no checksums, so a changed value would not be noticed"
_DTYPES = {code: name for name, code in DTYPE_CODES.items()}
_METADATA = "__metadata__"
_LENGTH_BYTES = 8


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[Count, ...]
    data_offsets: tuple[Count, Count]


def open_safetensors(files: Files, name: str) -> ChunkedSource | None:
    head, file = files.head(name, _LENGTH_BYTES + 1), files.open(name)
    if head[4:] != b"\0\0\0\0{":
        return None
    start = _LENGTH_BYTES + int.from_bytes(head[:_LENGTH_BYTES], "little")
    check_metadata_size(start, file.path)
    if start > file.size:
        raise truncated(file)
    header = decode_json(file.read(_LENGTH_BYTES, start - _LENGTH_BYTES), dict[str, msgspec.Raw], file.path)
    metadata = msgspec.json.decode(header.pop(_METADATA, b"null"))
    entries = {key: decode_json(bytes(raw), _Entry, file.path) for key, raw in header.items()}
    source, end = ChunkedSource("hf", file.path, UNCHECKED), 0
    for key, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        if (dtype := _DTYPES.get(entry.dtype)) is None:
            raise UnsupportedFormatError(f"{key!r} in {file.path} has the dtype {entry.dtype}, which hyperpar lacks")
        if entry.data_offsets != (end, end + prod(entry.shape) * dtypes.itemsize(dtype)):
            raise DamagedError(f"{file.path} is damaged: the offsets of {key!r} do not fit its shape and neighbours")
        source.add_array(key, FileArray(partial(files.open, name), start + end, entry.shape, dtype), name)
        end = entry.data_offsets[1]
    if start + end > file.size:
        raise truncated(file, start + end)
    if start + end < file.size:
        raise DamagedError(f"{file.path} is damaged: expected {start + end} bytes, found {file.size}")
    # `safetensors.torch.save_model` notes each name that it dropped, and the one that it kept.
    for alias, kept in metadata.items() if isinstance(metadata, dict) else ():
        if isinstance(kept, str) and kept in entries and alias not in entries and _is_named_like(alias, kept):
            source.add_tie(alias, kept)
    return source


def _is_named_like(alias: str, kept: str) -> bool:
    """Other metadata may mention a tensor, and a dropped name may have been a view of only a part."""
    return alias.endswith((".weight", f".{kept.rpartition('.')[2]}"))
