"""What `torch.save` writes: a zip of one pickle and raw storages, or, before PyTorch 1.6, those one after another."""

import io
import struct
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from hyperpar import dtypes
from hyperpar.errors import DamagedError, HyperparError, UnsupportedFormatError
from hyperpar.formats.file_arrays import FileArray
from hyperpar.formats.files import Stream, check_metadata_size, crc_check, truncated
from hyperpar.formats.pytorch.names import DTYPES, STORAGE_DTYPES, UNTYPED_STORAGE
from hyperpar.formats.pytorch.unpickling import Recorded, unpickle
from hyperpar.platform import codec
from hyperpar.storage import RangeReader

ZIP_MAGIC = b"PK\x03\x04"
LEGACY_MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"

_STORAGES = STORAGE_DTYPES | {UNTYPED_STORAGE: "uint8"}
_MAPPINGS = ("collections.OrderedDict", "collections.Counter", "collections.defaultdict")
_TENSORS = ("torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3")
_PARAMETERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
_PLAIN_VALUES: dict[str, Callable[..., Any]] = {
    "torch.Size": tuple,
    "torch.device": lambda *parts: ":".join(map(str, parts)),
    "builtins.set": set,
    "builtins.complex": complex,
    "builtins.bytes": lambda: b"",
    "_codecs.encode": lambda text, _: text.encode("latin1"),
}
_ALLOWED = {*_STORAGES, *DTYPES, *_MAPPINGS, *_TENSORS, *_PARAMETERS, *_PLAIN_VALUES, "builtins.dict"}
_ZIP_LOCAL_HEADER = struct.Struct("<26xHH")  # it ends with the lengths of the name and of the extra field
_LEGACY_PREAMBLE_PICKLES = 3  # the magic number, the protocol's version, and facts about the machine
_MAX_ITEMS = 2_000_000


@dataclass(frozen=True)
class _Bytes:
    """A storage, or another member of the zip."""

    offset: int
    nbytes: int
    check: Callable[[], None] | None = None


class SavedFile:
    """Parses the output of `torch.save`, which may be a part of a larger file.

    Attributes:
        value: What was saved, with a `FileArray` for each tensor.
        has_checksums: Whether every storage has a CRC.
    """

    def __init__(self, open_file: Callable[[], RangeReader], start: int, length: int) -> None:
        self._open = open_file
        self._file = open_file()
        self._start = start
        self._length = length
        self._storages: dict[str, _Bytes] = {}
        self._item_count = 0
        with as_damage(self._file.path):
            is_zip = self._file.read(start, len(ZIP_MAGIC)) == ZIP_MAGIC
            unpickled = self._read_zip() if is_zip else self._read_legacy()
            self.value = self._plain(unpickled, 0)
        self.has_checksums = all(storage.check or not storage.nbytes for storage in self._storages.values())

    def _stream(self) -> io.BufferedReader:
        return io.BufferedReader(Stream(self._file, self._start, self._length))

    def _read_zip(self) -> Any:
        path = self._file.path
        try:
            archive = zipfile.ZipFile(self._stream())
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
        return unpickle(io.BytesIO(self._read_member(members["data.pkl"])), _ALLOWED, path, tuple)

    def _locate(self, member: zipfile.ZipInfo) -> _Bytes:
        if member.compress_type != zipfile.ZIP_STORED:
            raise UnsupportedFormatError(f"{self._file.path} was compressed after it was saved; save it again")
        header = self._start + member.header_offset
        name_bytes, extra_bytes = _ZIP_LOCAL_HEADER.unpack(self._file.read(header, _ZIP_LOCAL_HEADER.size))
        offset = header + _ZIP_LOCAL_HEADER.size + name_bytes + extra_bytes
        if offset + member.file_size > self._start + self._length:
            raise truncated(self._file)
        # PyTorch can be told to leave the CRCs at zero.
        check = crc_check(self._open, offset, member.file_size, member.CRC) if member.CRC else None
        return _Bytes(offset, member.file_size, check)

    def _read_member(self, member: zipfile.ZipInfo) -> bytes:
        check_metadata_size(member.file_size, self._file.path)
        located = self._locate(member)
        if located.check is not None:
            located.check()
        return bytes(self._file.read(located.offset, located.nbytes))

    def _read_legacy(self) -> Any:
        path = self._file.path
        itemsizes = {}

        def note_storage(identifier: Any) -> Any:
            _, storage_type, key, _, _, view = identifier
            if view is not None:
                raise UnsupportedFormatError(f"{path} is from before PyTorch 0.4; load and save it there")
            itemsizes[key] = dtypes.itemsize(_STORAGES[storage_type.name])
            return identifier

        stream = self._stream()
        for _ in range(_LEGACY_PREAMBLE_PICKLES):
            unpickle(stream, _ALLOWED, path, note_storage)
        value = unpickle(stream, _ALLOWED, path, note_storage)
        storage_keys = unpickle(stream, _ALLOWED, path, note_storage)
        for key in storage_keys:
            nbytes = int.from_bytes(stream.read(8), "little") * itemsizes[key]
            if stream.tell() + nbytes > self._length:
                raise truncated(self._file)
            self._storages[key] = _Bytes(self._start + stream.tell(), nbytes)
            stream.seek(nbytes, io.SEEK_CUR)
        return value

    def _plain(self, value: Any, depth: int) -> Any:
        """The unpickled value, with each recorded call replaced by what it stands for."""
        self._item_count += 1
        if depth > codec.MAX_DEPTH or self._item_count > _MAX_ITEMS:
            raise DamagedError(f"{self._file.path} has more than {codec.MAX_DEPTH} levels or {_MAX_ITEMS} items")
        if isinstance(value, dict):
            return {self._plain(key, depth + 1): self._plain(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple | set | frozenset):
            return type(value)(self._plain(item, depth + 1) for item in value)
        if isinstance(value, type):  # a name that was not called, such as a dtype's
            return value.name  # type: ignore[attr-defined]
        if not isinstance(value, Recorded):
            return value

        if value.name in _TENSORS:
            # The fifth and sixth arguments are `requires_grad` and the backward hooks.
            return self._tensor(*value.arguments[:4], *value.arguments[6:])
        if value.name in _PARAMETERS:
            return self._plain(value.arguments[0], depth + 1)
        if value.name in _MAPPINGS:
            given = [argument for argument in value.arguments if isinstance(argument, dict | list)]
            return self._plain(dict(*given) | value.items, depth)
        return _PLAIN_VALUES[value.name](*self._plain(value.arguments, depth + 1))

    def _tensor(self, identifier: Any, first: int, shape: Any, strides: Any, *extras: Any) -> FileArray:
        storage = self._storages[identifier[2]]
        dtype = _STORAGES[identifier[1].name]
        for extra in extras:
            if isinstance(extra, type):  # an untyped storage comes with a dtype
                dtype = DTYPES[extra.name]  # type: ignore[attr-defined]
            elif extra:
                raise UnsupportedFormatError(f"{self._file.path} has a lazily negated or conjugated tensor; resolve it")
        if not all(type(number) is int and number >= 0 for number in (first, *shape, *strides)):
            raise ValueError("a tensor's shape is not made of counts")
        itemsize = dtypes.itemsize(dtype)
        last = first + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
        if 0 not in shape and (last + 1) * itemsize > storage.nbytes:
            raise ValueError("a tensor reaches beyond its storage")
        offset = storage.offset + first * itemsize
        return FileArray(self._open, offset, tuple(shape), dtype, tuple(strides), storage.check)


@contextmanager
def as_damage(path: str) -> Iterator[None]:
    """An unpickled value can have any structure at all, so an error in taking it apart means that the file is bad."""
    try:
        yield
    except HyperparError:
        raise
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError, struct.error) as error:
        raise DamagedError(f"{path} is damaged: {type(error).__name__}: {error!s:.200}") from None
