"""A rank's `PerRank` value as one record of bytes.

The records of all ranks form one sharded tensor, so they are written, checked and read like any other data, and no rank
receives another's.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from hyperpar import dtypes
from hyperpar.checkpoint.format.manifest import Origin
from hyperpar.checkpoint.format.tiling import Count
from hyperpar.checkpoint.source import Part, Source, StoredTensor
from hyperpar.checkpoint.state.flatten import FlatState
from hyperpar.dtypes import Array
from hyperpar.errors import DamagedError, HyperparError, InvalidValueError
from hyperpar.layout import Box
from hyperpar.platform import Sharded, TensorView, codec
from hyperpar.platform.numpy_platform import ArrayView
from hyperpar.platform.sharded import ShardedView

_LENGTH_BYTES = 8
_PADDING_BYTES = 256  # a length that does not change with every digit keeps the save's plan reusable


class Holder:
    """Makes a value an object's state, whose structure a load restores whatever the template's."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def state_dict(self) -> dict[str, Any]:
        return {"value": self.value}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.value = state["value"]


class _Header(msgspec.Struct, forbid_unknown_fields=True):
    values: dict[str, Any]
    origins: dict[str, Origin]
    tensors: dict[str, tuple[tuple[Count, ...], str]]


def pack_record(name: str, value: Any) -> bytes:
    flat = FlatState()
    try:
        flat.flatten(Holder(value))
        if flat.per_rank:
            raise InvalidValueError("one PerRank is inside another; remove the inner one")
        values = {leaf: codec.encode(item) for leaf, item in flat.values.items()}
        arrays = [_whole_array(view).tobytes() for view in flat.tensors.values()]
    except HyperparError as error:
        raise InvalidValueError(f"{name}: {error}") from None
    tensors = {leaf: (view.shape, view.dtype) for leaf, view in flat.tensors.items()}
    header = msgspec.json.encode(_Header(values, flat.origins, tensors))
    parts = [len(header).to_bytes(_LENGTH_BYTES, "little"), header, *arrays]
    return b"".join([*parts, bytes(-sum(map(len, parts)) % _PADDING_BYTES)])


def record_lengths(messages: Sequence[bytes]) -> dict[str, list[int]]:
    """From each rank's encoded name -> length, every rank's length for each name."""
    lengths: dict[str, list[int]] = {}
    for rank, message in enumerate(messages):
        for name, length in msgspec.msgpack.decode(message).items():
            if name not in lengths:
                lengths[name] = [0] * len(messages)
            lengths[name][rank] = length
    return lengths


def record_view(record: bytes, lengths: Sequence[int], rank: int) -> TensorView:
    view = ShardedView(Sharded(np.frombuffer(record, np.uint8), (sum(lengths),), (sum(lengths[:rank]),)), ArrayView)
    view.identity = None
    return view


def read_record(source: Source, name: str, rank: int) -> "Record | None":
    lengths = source.per_rank[name]
    if rank >= len(lengths) or not lengths[rank]:
        return None
    data = source.read_box(name, Box((sum(lengths[:rank]),), (lengths[rank],)))
    return Record(data.data, f"{source.location} ({name} of rank {rank})")


class Record(Source):
    format = "record"

    def __init__(self, data: bytes | memoryview, location: str) -> None:
        self.location = location
        self._arrays: dict[str, Array] = {}
        position = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")
        try:
            header = msgspec.json.decode(data[_LENGTH_BYTES:position], type=_Header)
            self.origins = header.origins
            self.values = {name: codec.decode(value) for name, value in header.values.items()}
            self.tensors = {name: StoredTensor(*tensor) for name, tensor in header.tensors.items()}
            for name, tensor in self.tensors.items():
                self._arrays[name] = np.ndarray(tensor.shape, dtypes.raw_dtype(tensor.dtype), data, position)
                position += tensor.nbytes
        except (msgspec.DecodeError, ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
            raise DamagedError(f"{location} is not a valid record: {error}") from None

    def read_into(self, name: str, box: Box, out: Array) -> None:
        out[...] = self._arrays[name][box.slices()]

    def parts(self, name: str) -> Iterable[Part]:
        return [Part(Box.whole(self.tensors[name].shape), self.location)]

    def find_damage(self) -> Iterator[str]:
        """Its bytes were checked as they were read."""
        return iter(())


def _whole_array(view: TensorView) -> Array:
    view.check_readable()
    if sum(box.volume for box in view.boxes) != Box.whole(view.shape).volume:
        raise InvalidValueError("a PerRank holds a tensor that is sharded over ranks; move it out of the PerRank")
    view.prepare_read()
    array = np.empty(view.shape, dtypes.raw_dtype(view.dtype))
    for box in view.boxes:
        if box.volume:
            array[box.slices()] = dtypes.as_raw(view.read(box))
    return array
