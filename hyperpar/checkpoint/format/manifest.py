"""The manifest: the JSON file whose arrival makes a directory a checkpoint."""

import re
from math import prod
from typing import Annotated, Any, Literal

import msgspec
import xxhash

from hyperpar import dtypes
from hyperpar.checkpoint.format.tiling import Count, Positive, Tiling
from hyperpar.errors import DamagedError, InvalidValueError, UnsupportedFormatError
from hyperpar.storage import Storage

MANIFEST_NAME = "hyperpar-manifest.json"
FORMAT_NAME = "hyperpar"
FORMAT_VERSION = 1
MAX_MANIFEST_BYTES = 256 << 20
_PLAIN_FILE_NAME = re.compile(r"\w[\w.-]{0,254}", re.ASCII)


class _Record(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    pass


class FileEntry(_Record):
    name: str
    size: Count
    header_bytes: Count
    header_checksum: str
    index_offset: Count
    index_checksum: str
    tiles: Count


class TensorEntry(_Record, array_like=True):
    dtype: str
    tiling: Count


Step = tuple[Literal["dict", "list", "tuple"], Any]


class Origin(_Record):
    """Where a leaf sat, for putting it back when the state being loaded has no place for it yet."""

    path: list[Step]
    """A container's kind and the encoded key, for each level from the root."""
    platform: str | None = None


class Manifest(_Record):
    platform: str
    world_size: Positive
    block_bytes: Annotated[int, msgspec.Meta(ge=16, le=64 << 20, multiple_of=16)]
    files: list[FileEntry | None]
    """By the rank that wrote it."""
    tilings: list[Tiling]
    tensors: dict[str, TensorEntry]
    ties: dict[str, str] = {}
    values: dict[str, Any] = {}
    origins: dict[str, Origin] = {}
    per_rank: dict[str, list[Count]] = {}
    save_id: str = ""
    step: Count | None = None


class _Version(msgspec.Struct):
    format: str
    version: int


class _Envelope(_Version, forbid_unknown_fields=True):
    checksum: str
    body: msgspec.Raw


def checksum(data: bytes | bytearray | memoryview | msgspec.Raw) -> str:
    return xxhash.xxh3_64_hexdigest(memoryview(data))


def encode_manifest(manifest: Manifest) -> bytes:
    body = msgspec.json.encode(manifest)
    data = msgspec.json.encode(_Envelope(FORMAT_NAME, FORMAT_VERSION, checksum(body), msgspec.Raw(body)))
    if len(data) > MAX_MANIFEST_BYTES:
        raise InvalidValueError(
            f"the manifest would be {len(data)} bytes, and the limit is {MAX_MANIFEST_BYTES}; "
            "store large plain values as arrays"
        )
    return data


def read_manifest(storage: Storage) -> tuple[Manifest, str]:
    """The manifest, checked, and its checksum."""
    file = storage.open(MANIFEST_NAME)
    if file.size > MAX_MANIFEST_BYTES:
        raise DamagedError(f"{file.path} is {file.size} bytes, and a manifest is at most {MAX_MANIFEST_BYTES}")
    return decode_manifest(file.read(0, file.size), file.path)


def decode_manifest(data: bytes | bytearray, path: str) -> tuple[Manifest, str]:
    try:
        _check_version(msgspec.json.decode(data, type=_Version), path)
        envelope = msgspec.json.decode(data, type=_Envelope)
        if checksum(envelope.body) != envelope.checksum:
            raise _damaged(path, "its checksum does not match, so it was changed after it was written")
        manifest = msgspec.json.decode(envelope.body, type=Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise _damaged(path, str(error)) from None
    except RecursionError:
        raise _damaged(path, "it nests too deeply") from None
    if fault := _fault(manifest):
        raise _damaged(path, fault)
    return manifest, envelope.checksum


def _check_version(found: _Version, path: str) -> None:
    if found.format != FORMAT_NAME or found.version < 1:
        raise _damaged(path, f"expected format {FORMAT_NAME!r}, found {found.format!r} version {found.version}")
    if found.version > FORMAT_VERSION:
        raise UnsupportedFormatError(
            f"{path} has format version {found.version}, which is newer than this hyperpar reads "
            f"(up to {FORMAT_VERSION}); upgrade hyperpar"
        )


def _damaged(path: str, fault: str) -> DamagedError:
    return DamagedError(f"the manifest {path} is damaged: {fault}. Restore it from a copy, or use another checkpoint")


def _fault(manifest: Manifest) -> str | None:
    if len(manifest.files) != manifest.world_size:
        return f"it has {len(manifest.files)} file entries for {manifest.world_size} ranks"
    files = [file for file in manifest.files if file is not None]
    for file in files:
        if not _PLAIN_FILE_NAME.fullmatch(file.name):
            return f"the file name {file.name!r} could point outside the checkpoint's directory"
        if not file.header_bytes <= file.index_offset <= file.size:
            return f"the index of {file.name} lies outside the file"
    volumes: dict[int, int] = {}
    total = 0
    for name, tensor in manifest.tensors.items():
        if tensor.dtype not in dtypes.DTYPES or tensor.tiling >= len(manifest.tilings):
            return f"tensor {name!r} has an unknown dtype or tiling ({tensor.dtype!r}, {tensor.tiling})"
        if tensor.tiling not in volumes:
            tiling = manifest.tilings[tensor.tiling]
            if fault := tiling.fault(len(manifest.files)):
                return f"tensor {name!r} {fault}"
            if prod(filter(None, tiling.shape)) > 2**58:
                return f"tensor {name!r} has the impossible shape {list(tiling.shape)}"
            volumes[tensor.tiling] = prod(tiling.shape)
        total += volumes[tensor.tiling] * dtypes.itemsize(tensor.dtype)
    if total != (stored := sum(file.index_offset - file.header_bytes for file in files)):
        return f"its tensors add up to {total} bytes, but its files hold {stored}"
    for alias, name in manifest.ties.items():
        if name not in manifest.tensors or alias in manifest.tensors:
            return f"{alias!r} is tied to {name!r}, but exactly the second should be a stored tensor"
    for name, lengths in manifest.per_rank.items():
        entry = manifest.tensors.get(name)
        if entry is None or (entry.dtype, manifest.tilings[entry.tiling].shape) != ("uint8", (sum(lengths),)):
            return f"the ranks' records of {name!r} do not add up to a stored tensor of bytes"
    if both := manifest.values.keys() & (manifest.tensors.keys() | manifest.ties.keys()):
        return f"{min(both)!r} is both a value and a tensor"
    return None
