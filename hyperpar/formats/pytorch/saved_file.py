"""What `torch.save` writes: a zip of one pickle and raw storages, or, before PyTorch 1.6, those one after another."""

import io
import struct
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from hyperpar import dtypes
from hyperpar.errors import UnsupportedFormatError
from hyperpar.formats.crcs import Crc
from hyperpar.formats.file_arrays import FileArray
from hyperpar.formats.files import Stream, check_metadata_size, truncated
from hyperpar.formats.pytorch.inert import Inert
from hyperpar.formats.pytorch.names import STORAGE_DTYPES
from hyperpar.formats.pytorch.plain_values import as_damage, made_plain
from hyperpar.formats.pytorch.tensor_values import StorageRecord
from hyperpar.formats.pytorch.unpickling import recorded
from hyperpar.formats.single_pass import current_pass, read_ahead, read_once
from hyperpar.garbage_collection import garbage_collection_paused
from hyperpar.storage import RangeReader

__all__ = ["LEGACY_MAGIC", "NO_CRCS", "ZIP_MAGIC", "SavedFile", "as_damage"]

ZIP_MAGIC = b"PK\x03\x04"
LEGACY_MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
NO_CRCS = "it has no CRCs, so a changed value would not be noticed"
"""For `Metadata.unchecked`."""

_STORAGES = STORAGE_DTYPES | {"torch.UntypedStorage": "uint8", "torch._UntypedStorage": "uint8"}
_QUANTIZED_ITEMSIZES = {
    "torch.QInt8Storage": 1,
    "torch.QUInt8Storage": 1,
    "torch.QUInt4x2Storage": 1,
    "torch.QUInt2x4Storage": 1,
    "torch.QInt32Storage": 4,
}
_ZIP_LOCAL_HEADER = struct.Struct("<26xHH")  # it ends with the lengths of the name and of the extra field
_HEAD_BYTES = 4096  # all of a small archive, as DCP writes for each chunk, takes one request
_LEGACY_PREAMBLE_PICKLES = 3  # the magic number, the protocol's version, and facts about the machine


@dataclass(frozen=True)
class _Bytes:
    """A storage, or another member of the zip."""

    offset: int
    nbytes: int
    check: Crc | None = None


class SavedFile:
    """Parses the output of `torch.save`, which may be a part of a larger file.

    Attributes:
        value: What was saved, with a `FileArray` for each tensor or NumPy array, and an `Inert` for any other object.
        has_checksums: Whether every storage has a CRC.
        module_names: If what was saved is a module's `state_dict`, the names of its modules, with those of wrappers.
    """

    def __init__(self, open_file: Callable[[], RangeReader], start: int, length: int) -> None:
        self._open = open_file
        self._start = start
        self._length = length
        self._storages: dict[str, _Bytes] = {}
        self._storage_types: dict[str, str] = {}
        with as_damage(self._file.path), current_pass(), garbage_collection_paused():
            head = read_ahead(self._file, start, min(length, _HEAD_BYTES))
            is_zip = head.startswith(ZIP_MAGIC)
            unpickled = self._read_zip() if is_zip else self._read_legacy()
            self.module_names = _module_names(unpickled)
            self.value = made_plain(unpickled, self._file.path)
        self.has_checksums = all(storage.check or not storage.nbytes for storage in self._storages.values())

    @property
    def _file(self) -> RangeReader:
        """It is not held, so that a thousand of these do not keep a thousand files open."""
        return self._open()

    def _read_zip(self) -> Any:
        path = self._file.path
        try:
            archive = zipfile.ZipFile(Stream(self._file, self._start, self._length))
        except zipfile.BadZipFile:
            raise truncated(self._file) from None
        # Every member is in one folder, whose name does not matter.
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        is_torchscript = "constants.pkl" in members
        if "data.pkl" not in members or is_torchscript:
            raise UnsupportedFormatError(f"{path} is a zip, but not the tensors that torch.save writes")
        if "byteorder" in members and self._read_member(members["byteorder"]) != b"little":
            raise UnsupportedFormatError(f"{path} is big-endian; load and save it on a little-endian machine")
        for name, member in members.items():
            if name.startswith("data/"):
                self._storages[name.removeprefix("data/")] = self._locate(member)
        return recorded(io.BytesIO(self._read_member(members["data.pkl"])), path, self._storage)

    def _locate(self, member: zipfile.ZipInfo) -> _Bytes:
        if member.compress_type != zipfile.ZIP_STORED:
            raise UnsupportedFormatError(f"{self._file.path} was compressed after it was saved; save it again")
        if not 0 <= member.header_offset < self._length:
            raise ValueError(f"its zip directory places {member.filename!r:.80} outside the archive")
        header = self._start + member.header_offset
        name_bytes, extra_bytes = _ZIP_LOCAL_HEADER.unpack(read_once(self._file, header, _ZIP_LOCAL_HEADER.size))
        offset = header + _ZIP_LOCAL_HEADER.size + name_bytes + extra_bytes
        if offset + member.file_size > self._start + self._length:
            raise truncated(self._file)
        # PyTorch can be told to leave the CRCs at zero.
        check = Crc(self._open, offset, member.file_size, member.CRC) if member.CRC else None
        return _Bytes(offset, member.file_size, check)

    def _read_member(self, member: zipfile.ZipInfo) -> bytearray:
        check_metadata_size(member.file_size, self._file.path)
        located = self._locate(member)
        data = read_once(self._file, located.offset, located.nbytes, located.check)
        if located.check is not None:
            located.check.passes()
        return data

    def _read_legacy(self) -> Any:
        path = self._file.path
        stream = io.BufferedReader(Stream(self._file, self._start, self._length))
        for _ in range(_LEGACY_PREAMBLE_PICKLES):
            recorded(stream, path)
        value = recorded(stream, path, self._storage)
        for key in recorded(stream, path):
            class_name = self._storage_types[key]
            itemsize = _QUANTIZED_ITEMSIZES.get(class_name) or dtypes.itemsize(_STORAGES[class_name])
            nbytes = int.from_bytes(stream.read(8), "little") * itemsize
            if stream.tell() + nbytes > self._length:
                raise truncated(self._file)
            self._storages[key] = _Bytes(self._start + stream.tell(), nbytes)
            stream.seek(nbytes, io.SEEK_CUR)
        return value

    def _storage(self, identifier: Any) -> Any:
        """What a reference from the pickle stands for."""
        if identifier[0] == "module":  # the old format keeps the source of each module's class
            return identifier[1]
        _, storage_type, key, _, _, *view = identifier
        if any(view):
            raise UnsupportedFormatError(f"{self._file.path} is from before PyTorch 0.4; load and save it there")
        # Each device has had classes of its own, such as `torch.cuda.FloatStorage` and `torch_npu.npu.FloatStorage`.
        class_name = f"torch.{storage_type.name.rpartition('.')[2]}"
        self._storage_types[key] = class_name
        return StorageRecord(storage_type.name, _STORAGES.get(class_name), partial(self._bytes_of, key))

    def _bytes_of(self, key: str) -> FileArray:
        storage = self._storages[key]
        return FileArray(self._open, storage.offset, (storage.nbytes,), "uint8", None, storage.check)


def _module_names(unpickled: Any) -> list[str]:
    versions = unpickled.attributes.get("_metadata") if isinstance(unpickled, Inert) else None
    return [name for name in versions.items if isinstance(name, str)] if isinstance(versions, Inert) else []
