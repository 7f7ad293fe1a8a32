"""Writes what `torch.load(weights_only=True)` reads, streaming each tensor, which `torch.save` cannot do."""

import pickle
import struct
import zipfile
from collections.abc import Callable, Iterable
from math import prod
from typing import IO, Any, NamedTuple

import numpy as np

from hyperpar import dtypes
from hyperpar.checkpoint.blocks import bytes_of
from hyperpar.dtypes import Array
from hyperpar.errors import UnsupportedFormatError
from hyperpar.formats.pytorch.saved import STORAGE_TYPES
from hyperpar.layout import Shape
from hyperpar.layout.cover import row_major_strides

_STORAGE_NAMES = {dtype: name for name, dtype in reversed(STORAGE_TYPES.items())}
_ALIGNMENT = 64
_ZIP64_HEADER_BYTES = 30 + 20


class Name(NamedTuple):
    dotted: str


class Call(NamedTuple):
    dotted: str
    arguments: tuple[Any, ...] = ()
    state: Any = None
    is_bare: bool = False
    """Whether to make the object without calling its constructor."""


class Tensor(NamedTuple):
    key: str
    """Equal for tensors that share their storage."""
    shape: Shape
    dtype: str
    slabs: Callable[[], Iterable[Array]]


class Pickler:
    """`pickle` would import each name to check it."""

    def __init__(self) -> None:
        self.tensors: dict[str, tuple[int, Tensor]] = {}

    def dumps(self, value: Any) -> bytes:
        return pickle.PROTO + b"\x02" + self._encode(value) + pickle.STOP

    def _encode(self, value: Any) -> bytes:
        if isinstance(value, Name):
            return pickle.GLOBAL + "{}\n{}\n".format(*value.dotted.rsplit(".", 1)).encode()
        if isinstance(value, Call):
            made = self._encode(Name(value.dotted)) + self._encode(value.arguments)
            made += pickle.NEWOBJ if value.is_bare else pickle.REDUCE
            return made if value.state is None else made + self._encode(value.state) + pickle.BUILD
        if isinstance(value, Tensor):
            return self._tensor(value)
        if isinstance(value, dict):
            return pickle.EMPTY_DICT + self._marked(part for item in value.items() for part in item) + pickle.SETITEMS
        if isinstance(value, list):
            return pickle.EMPTY_LIST + self._marked(value) + pickle.APPENDS
        if isinstance(value, tuple):
            return self._marked(value) + pickle.TUPLE
        return self._scalar(value.item() if isinstance(value, np.generic) else value)

    def _scalar(self, value: Any) -> bytes:
        if isinstance(value, str):
            data = value.encode(errors="surrogatepass")
            return pickle.BINUNICODE + struct.pack("<I", len(data)) + data
        if isinstance(value, bytes):
            return self._encode(Call("_codecs.encode", (value.decode("latin1"), "latin1")))
        if isinstance(value, complex):
            return self._encode(Call("builtins.complex", (value.real, value.imag)))
        if value is None or isinstance(value, bool | int | float):
            return pickle.dumps(value, 2)[2:-1]
        raise UnsupportedFormatError(f"torch.load would not read a {type(value).__name__}")

    def _marked(self, items: Iterable[Any]) -> bytes:
        return pickle.MARK + b"".join(map(self._encode, items))

    def _tensor(self, tensor: Tensor) -> bytes:
        number, _ = self.tensors.setdefault(tensor.key, (len(self.tensors), tensor))
        typed = _STORAGE_NAMES.get(tensor.dtype)
        count = prod(tensor.shape) * (1 if typed else dtypes.itemsize(tensor.dtype))
        storage = ("storage", Name(typed or "torch.storage.UntypedStorage"), str(number), "cpu", count)
        rest = [0, tensor.shape, row_major_strides(tensor.shape), False, Call("collections.OrderedDict")]
        rest += [] if typed else [Name(f"torch.{tensor.dtype}")]
        rebuild = self._encode(Name(f"torch._utils._rebuild_tensor_v{2 if typed else 3}"))
        arguments = pickle.MARK + self._encode(storage) + pickle.BINPERSID + b"".join(map(self._encode, rest))
        return rebuild + arguments + pickle.TUPLE + pickle.REDUCE


def torch_save(value: Any, file: IO[bytes]) -> None:
    """`file` is seekable, and empty."""
    pickler = Pickler()
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in {"data.pkl": pickler.dumps(value), "byteorder": b"little", "version": b"3\n"}.items():
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data)
        for number, tensor in pickler.tensors.values():
            member = zipfile.ZipInfo(f"archive/data/{number}")
            # `torch.load(mmap=True)` uses the data where it lies.
            padding = -(file.tell() + _ZIP64_HEADER_BYTES + len(member.filename) + 4) % _ALIGNMENT
            member.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
            with archive.open(member, "w", force_zip64=True) as storage:
                for slab in tensor.slabs():
                    storage.write(bytes_of(slab))
