"""What `torch.save` writes: a zip of one pickle and raw storages, or, before PyTorch 1.6, those one after another."""

import io
import struct
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from hyperpar import dtypes
from hyperpar.checkpoint.format.manifest import Origin
from hyperpar.checkpoint.source import Source
from hyperpar.checkpoint.state.flatten import FlatState
from hyperpar.errors import DamagedError, HyperparError, UnsupportedFormatError
from hyperpar.formats.chunks import ChunkedSource, FileArray
from hyperpar.formats.files import Files, Stream, check_metadata_size, crc_check, truncated
from hyperpar.formats.pytorch.unpickling import Recorded, unpickle
from hyperpar.layout import Box
from hyperpar.platform import Fill, TensorView, codec
from hyperpar.storage import RangeReader, Storage

STORAGE_TYPES = {
    f"torch.{kind}Storage": dtype
    for kind, dtype in {
        "Float": "float32", "Double": "float64", "Half": "float16", "BFloat16": "bfloat16", "Long": "int64",
        "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8", "Bool": "bool",
        "ComplexFloat": "complex64", "ComplexDouble": "complex128",
    }.items()
} | {"torch.storage.UntypedStorage": "uint8"}  # fmt: skip
DTYPE_NAMES = {f"torch.{name}": name for name in dtypes.DTYPES}
_MAPPINGS = ("collections.OrderedDict", "collections.Counter", "collections.defaultdict")
_TENSORS = ("torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3")
_PARAMETERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
_PLAIN: dict[str, Callable[..., Any]] = {
    "torch.Size": tuple,
    "torch.device": lambda *parts: ":".join(map(str, parts)),
    "builtins.set": set,
    "builtins.complex": complex,
    "builtins.bytes": lambda: b"",
    "_codecs.encode": lambda text, _: text.encode("latin1"),
}
_ALLOWED = {*STORAGE_TYPES, *DTYPE_NAMES, *_MAPPINGS, *_TENSORS, *_PARAMETERS, *_PLAIN, "builtins.dict"}
_ZIP, _LEGACY = b"PK\x03\x04", b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
_LOCAL_HEADER = struct.Struct("<26xHH")
_MAX_ITEMS = 2_000_000


@dataclass(frozen=True)
class _Storage:
    offset: int
    nbytes: int
    check: Callable[[], None] | None = None


class SavedFile:
    """`value` is what was saved, with a `FileArray` for each tensor."""

    def __init__(self, open_file: Callable[[], RangeReader], start: int, length: int) -> None:
        self._open, self._file, self._start, self._length = open_file, open_file(), start, length
        self._storages: dict[str, _Storage] = {}
        self._items = 0
        with understanding(self._file.path):
            is_zip = self._file.read(start, len(_ZIP)) == _ZIP
            self.value = self._plain(self._read_zip() if is_zip else self._read_legacy(), 0)
        self.has_checksums = all(storage.check or not storage.nbytes for storage in self._storages.values())

    def _read_zip(self) -> Any:
        path = self._file.path
        try:
            archive = zipfile.ZipFile(io.BufferedReader(Stream(self._file, self._start, self._length)))
        except zipfile.BadZipFile:
            raise truncated(self._file) from None
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        if "data.pkl" not in members or "constants.pkl" in members:
            raise UnsupportedFormatError(f"{path} is a zip, but not the tensors that torch.save writes")
        if "byteorder" in members and self._read(members["byteorder"]) != b"little":
            raise UnsupportedFormatError(f"{path} is big-endian; load and save it on a little-endian machine")
        self._storages = {name[5:]: self._locate(member) for name, member in members.items() if name[:5] == "data/"}
        return unpickle(io.BytesIO(self._read(members["data.pkl"])), _ALLOWED, path, tuple)

    def _locate(self, member: zipfile.ZipInfo) -> _Storage:
        if member.compress_type != zipfile.ZIP_STORED:
            raise UnsupportedFormatError(f"{self._file.path} was compressed after it was saved; save it again")
        header = self._start + member.header_offset
        offset = header + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(self._file.read(header, _LOCAL_HEADER.size)))
        if offset + member.file_size > self._start + self._length:
            raise truncated(self._file)
        # PyTorch can be told to leave the CRCs at zero.
        check = crc_check(self._open, offset, member.file_size, member.CRC) if member.CRC else None
        return _Storage(offset, member.file_size, check)

    def _read(self, member: zipfile.ZipInfo) -> bytes:
        check_metadata_size(member.file_size, self._file.path)
        storage = self._locate(member)
        if storage.check is not None:
            storage.check()
        return bytes(self._file.read(storage.offset, storage.nbytes))

    def _read_legacy(self) -> Any:
        stream, widths = io.BufferedReader(Stream(self._file, self._start, self._length)), {}

        def persistent(identifier: Any) -> Any:
            _, kind, key, _, _, view = identifier
            if view is not None:
                raise UnsupportedFormatError(f"{self._file.path} is from before PyTorch 0.4; load and save it there")
            widths[key] = dtypes.itemsize(STORAGE_TYPES[kind.name])
            return identifier

        _, _, _, value, keys = (unpickle(stream, _ALLOWED, self._file.path, persistent) for _ in range(5))
        for key in keys:
            nbytes = int.from_bytes(stream.read(8), "little") * widths[key]
            self._storages[key] = _Storage(self._start + stream.tell(), nbytes)
            if stream.tell() + nbytes > self._length:
                raise truncated(self._file)
            stream.seek(nbytes, io.SEEK_CUR)
        return value

    def _plain(self, value: Any, depth: int) -> Any:
        self._items += 1
        if depth > codec.MAX_DEPTH or self._items > _MAX_ITEMS:
            raise DamagedError(f"{self._file.path} has more than {codec.MAX_DEPTH} levels or {_MAX_ITEMS} items")
        if isinstance(value, dict):
            return {self._plain(key, depth + 1): self._plain(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple | set | frozenset):
            return type(value)(self._plain(item, depth + 1) for item in value)
        if isinstance(value, type):
            return value.name  # type: ignore[attr-defined]
        if not isinstance(value, Recorded):
            return value
        if value.name in _TENSORS:
            return self._tensor(*value.arguments[:4], *value.arguments[6:])
        if value.name in _PARAMETERS:
            return self._plain(value.arguments[0], depth + 1)
        if value.name in _MAPPINGS:
            given = [argument for argument in value.arguments if isinstance(argument, dict | list)]
            return self._plain(dict(*given) | value.items, depth)
        return _PLAIN[value.name](*self._plain(value.arguments, depth + 1))

    def _tensor(self, identifier: Any, first: int, shape: Any, strides: Any, *extras: Any) -> FileArray:
        storage, dtype = self._storages[identifier[2]], STORAGE_TYPES[identifier[1].name]
        for extra in extras:
            if isinstance(extra, type):
                dtype = DTYPE_NAMES[extra.name]  # type: ignore[attr-defined]
            elif extra:
                raise UnsupportedFormatError(f"{self._file.path} has a lazily negated or conjugated tensor; resolve it")
        shape, strides, width = tuple(shape), tuple(strides), dtypes.itemsize(dtype)
        if not all(type(number) is int and number >= 0 for number in (first, *shape, *strides)):
            raise ValueError("a tensor's shape is not made of counts")
        last = first + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
        if 0 not in shape and (last + 1) * width > storage.nbytes:
            raise ValueError("a tensor reaches beyond its storage")
        return FileArray(self._open, storage.offset + first * width, shape, dtype, strides, storage.check)


@contextmanager
def understanding(path: str) -> Iterator[None]:
    """An unpickled value can have any structure at all."""
    try:
        yield
    except HyperparError:
        raise
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError, struct.error) as error:
        raise DamagedError(f"{path} is damaged: {type(error).__name__}: {error!s:.200}") from None


def open_torch_file(storage: Storage, file: str | None) -> Source | None:
    return None if file is None else open_saved(Files(storage), file)


def open_saved(files: Files, name: str) -> ChunkedSource | None:
    head, file = files.head(name, 32), files.open(name)
    if not head.startswith(_ZIP) and _LEGACY not in head:
        if head[:1] == b"\x80" and head[1:2] in b"\x02\x03\x04\x05":
            raise UnsupportedFormatError(f"{file.path} is a plain pickle, which could run code; use torch.save")
        return None
    saved = SavedFile(partial(files.open, name), 0, file.size)
    unchecked = None if saved.has_checksums else "it has no CRCs, so a changed value would not be noticed"
    source = ChunkedSource("torch", file.path, unchecked)
    add_nest(source, {"tensor": saved.value} if isinstance(saved.value, FileArray) else saved.value, name)
    return source


def add_nest(source: ChunkedSource, nest: Any, file: str) -> None:
    """Names the leaves as a save would."""
    flat, firsts = _Leaves(), dict[FileArray, str]()
    flat.flatten(nest)
    for name, array in flat.originals.items():
        if (first := firsts.setdefault(array, name)) != name and 0 not in array.shape:
            source.add_tie(name, first)
        else:
            source.add_array(name, array, file)
    source.values |= flat.values
    origins = {
        name: Origin(origin.path, "torch" if name in flat.tensors else None) for name, origin in flat.origins.items()
    }
    source.origins = {**source.origins, **origins}


class _Leaves(FlatState):
    def __init__(self) -> None:
        super().__init__()
        self._object_depth = 1  # so that every tensor's path is kept

    def _object(self, value: Any, name: str, path: Any) -> Any:
        return self._tensor(value, _Unread(), name, path) if isinstance(value, FileArray) else None


class _Unread(TensorView):
    def read(self, box: Box) -> Any:
        raise AssertionError("only its name is needed")

    def load(self, fill: Fill) -> Any:
        raise AssertionError("only its name is needed")
