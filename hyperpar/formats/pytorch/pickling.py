"""Writes what `torch.load(weights_only=True)` reads, streaming each tensor, which `torch.save` cannot do."""

import pickle
import struct
import zipfile
from collections.abc import Iterable, Sequence
from math import prod
from typing import IO, Any, NamedTuple

import numpy as np

from hyperpar import dtypes
from hyperpar.dtypes import Array
from hyperpar.errors import UnsupportedFormatError
from hyperpar.formats.blocks import bytes_of
from hyperpar.formats.pytorch.names import STORAGE_DTYPES, UNTYPED_STORAGE
from hyperpar.layout import Shape
from hyperpar.layout.cover import row_major_strides

_STORAGE_NAMES = {dtype: name for name, dtype in STORAGE_DTYPES.items()}
_PROTOCOL = 2
_ALIGNMENT = 64
_ZIP64_HEADER_BYTES = 30 + 20
_PADDING_HEADER = struct.Struct("<2sH")


class Name(NamedTuple):
    """A class or another global, which is not imported."""

    dotted: str


class Call(NamedTuple):
    """An object that unpickling is to make."""

    dotted: str
    arguments: tuple[Any, ...] = ()
    state: Any = None
    is_bare: bool = False
    """Whether to make the object without calling its constructor."""


class Items(NamedTuple):
    """A dict whose keys cannot be hashed until they are unpickled."""

    pairs: Sequence[tuple[Any, Any]]


class Tensor(NamedTuple):
    key: str
    """Equal for tensors that share their storage."""
    shape: Shape
    dtype: str
    slabs: Iterable[Array]
    """Its data, which is not read until the tensor is written."""
    is_repeated: bool = False
    """Whether the data is one element, which stands for all of them."""


class Pickler:
    """Python's own would import each name to check it."""

    def __init__(self) -> None:
        self.storages: dict[str, tuple[int, Tensor]] = {}
        """The number and the data of each storage that the pickle refers to."""

    def dumps(self, value: Any) -> bytes:
        return pickle.PROTO + bytes([_PROTOCOL]) + self._encode(value) + pickle.STOP

    def _encode(self, value: Any) -> bytes:
        if isinstance(value, Name):
            module, _, name = value.dotted.rpartition(".")
            return pickle.GLOBAL + f"{module}\n{name}\n".encode()
        if isinstance(value, Call):
            return self._call(value)
        if isinstance(value, Tensor):
            return self._tensor(value)
        if isinstance(value, Items | dict):
            pairs = value.pairs if isinstance(value, Items) else value.items()
            return pickle.EMPTY_DICT + self._marked(part for pair in pairs for part in pair) + pickle.SETITEMS
        if isinstance(value, list):
            return pickle.EMPTY_LIST + self._marked(value) + pickle.APPENDS
        if isinstance(value, tuple):
            return self._marked(value) + pickle.TUPLE
        # A time's `item` may be a bare count of its units.
        has_item = isinstance(value, np.generic) and not isinstance(value, np.datetime64 | np.timedelta64)
        return self._scalar(value.item() if has_item else value)

    def _call(self, call: Call) -> bytes:
        encoded = self._encode(Name(call.dotted)) + self._encode(call.arguments)
        encoded += pickle.NEWOBJ if call.is_bare else pickle.REDUCE
        if call.state is not None:
            encoded += self._encode(call.state) + pickle.BUILD
        return encoded

    def _scalar(self, value: Any) -> bytes:
        if isinstance(value, str):
            data = value.encode(errors="surrogatepass")
            return pickle.BINUNICODE + struct.pack("<I", len(data)) + data
        if isinstance(value, bytes):
            return self._call(Call("_codecs.encode", (value.decode("latin1"), "latin1")))
        if isinstance(value, complex):
            return self._call(Call("builtins.complex", (value.real, value.imag)))
        if value is None or isinstance(value, bool | int | float):
            return pickle.dumps(value, _PROTOCOL)[2:-1]  # without the protocol's opcode and the final STOP
        raise UnsupportedFormatError(f"torch.load would not read a {type(value).__name__}")

    def _marked(self, items: Iterable[Any]) -> bytes:
        return pickle.MARK + b"".join(map(self._encode, items))

    def _tensor(self, tensor: Tensor) -> bytes:
        number, _ = self.storages.setdefault(tensor.key, (len(self.storages), tensor))
        storage_offset = 0
        requires_grad = False
        hooks = Call("collections.OrderedDict")
        strides = (0,) * len(tensor.shape) if tensor.is_repeated else row_major_strides(tensor.shape)
        element_count = 1 if tensor.is_repeated else prod(tensor.shape)
        arguments = [storage_offset, tensor.shape, strides, requires_grad, hooks]
        if tensor.dtype in _STORAGE_NAMES:
            rebuild = "torch._utils._rebuild_tensor_v2"
            storage_type = _STORAGE_NAMES[tensor.dtype]
            storage_length = element_count
        else:  # newer dtypes have no storage type of their own
            rebuild = "torch._utils._rebuild_tensor_v3"
            storage_type = UNTYPED_STORAGE
            storage_length = element_count * dtypes.itemsize(tensor.dtype)
            arguments.append(Name(f"torch.{tensor.dtype}"))

        storage_id = ("storage", Name(storage_type), str(number), "cpu", storage_length)
        storage = self._encode(storage_id) + pickle.BINPERSID
        encoded_arguments = pickle.MARK + storage + b"".join(map(self._encode, arguments)) + pickle.TUPLE
        return self._encode(Name(rebuild)) + encoded_arguments + pickle.REDUCE


def torch_save(value: Any, file: IO[bytes]) -> None:
    """Writes a value into a file that is empty and seekable."""
    pickler = Pickler()
    members = {"data.pkl": pickler.dumps(value), "byteorder": b"little", "version": b"3\n"}
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data)
        for number, tensor in pickler.storages.values():
            member = zipfile.ZipInfo(f"archive/data/{number}")
            # `torch.load(mmap=True)` uses the data where it lies, so an extra field pads it to an aligned offset.
            unpadded_start = file.tell() + _ZIP64_HEADER_BYTES + len(member.filename) + _PADDING_HEADER.size
            padding = -unpadded_start % _ALIGNMENT
            member.extra = _PADDING_HEADER.pack(b"FB", padding) + bytes(padding)
            with archive.open(member, "w", force_zip64=True) as storage:
                for slab in tensor.slabs:
                    storage.write(bytes_of(slab))
