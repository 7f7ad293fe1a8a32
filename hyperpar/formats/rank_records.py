"""A rank's `PerRank` value as one record of bytes.

The records of all ranks form one sharded tensor, so they are written, checked and read like any other data, and no rank
receives another's.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from hyperpar import dtypes
from hyperpar.dtypes import Array
from hyperpar.errors import DamagedError, HyperparError, InvalidValueError
from hyperpar.formats.reader import Part, Reader, read_box
from hyperpar.layout import Box
from hyperpar.metadata import Container, Metadata, Origin, StoredTensor
from hyperpar.platform import Parts, Sharded, TensorView, codec
from hyperpar.platform.numpy_platform import ArrayView
from hyperpar.platform.sharded import ShardedView
from hyperpar.reshard.ties import find_ties
from hyperpar.reshard.tiling import Count
from hyperpar.state.capture import Captured, capture, saved_leaves

RECORD_KEY = "value"
"""A record holds a state with this one key."""

_LENGTH_BYTES = 8
_PADDING_BYTES = 256  # a length that does not change with every digit keeps the save's plan reusable
_DECODING_ERRORS = (msgspec.DecodeError, ValueError, TypeError, KeyError, OverflowError, RecursionError)


class _Header(msgspec.Struct, forbid_unknown_fields=True):
    values: dict[str, Any]
    origins: dict[str, Origin]
    tensors: dict[str, tuple[tuple[Count, ...], str]]
    containers: dict[str, list[Container]] = {}
    ties: dict[str, str] = {}
    """For each alias, its tensor's first name. Unlike in a manifest, an alias has its data too."""


def capture_record(value: Any) -> Captured:
    """A record's whole structure is stored, so that a load restores it whatever the target's."""
    return capture({RECORD_KEY: value}, grows=True)


def pack_record(name: str, value: Any) -> bytes:
    """The record of the `PerRank` with this name and value."""
    try:
        leaves = saved_leaves(capture_record(value))
        if leaves.per_rank:
            raise InvalidValueError("one PerRank is inside another; remove the inner one")
        values = {leaf: codec.encode(item) for leaf, item in leaves.values.items()}
        arrays = [_whole_array(view).tobytes() for view in leaves.tensors.values()]
    except HyperparError as error:
        raise InvalidValueError(f"{name}: {error}") from None
    tensors = {leaf: (view.shape, view.dtype) for leaf, view in leaves.tensors.items()}
    containers = {place: list(own) for place, own in leaves.containers.items()}
    header = msgspec.json.encode(_Header(values, dict(leaves.origins), tensors, containers, find_ties(leaves.tensors)))
    record = b"".join([len(header).to_bytes(_LENGTH_BYTES, "little"), header, *arrays])
    return record + bytes(-len(record) % _PADDING_BYTES)


def record_view(record: bytes, lengths: Sequence[int], rank: int) -> TensorView:
    """A rank's record as its shard of the tensor that holds all the ranks' records."""
    shard = Sharded(np.frombuffer(record, np.uint8), (sum(lengths),), (sum(lengths[:rank]),))
    view = ShardedView(shard, ArrayView)
    view.identity = None
    return view


def read_record(reader: Reader, name: str, rank: int) -> "RecordReader | None":
    """A rank's record of a `PerRank`; None if that rank had none."""
    lengths = reader.metadata.per_rank[name]
    if rank >= len(lengths) or not lengths[rank]:
        return None
    data = read_box(reader, name, Box((sum(lengths[:rank]),), (lengths[rank],)))
    return RecordReader(data.data, f"{reader.metadata.location} ({name} of rank {rank})")


class RecordReader(Reader):
    """A record as a small checkpoint of its own.

    Attributes:
        arrays: Its tensors, with opaque dtypes.
    """

    def __init__(self, data: bytes | memoryview, location: str) -> None:
        self.arrays: dict[str, Array] = {}
        position = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")
        try:
            header = msgspec.json.decode(data[_LENGTH_BYTES:position], type=_Header)
            values = {name: codec.decode(value) for name, value in header.values.items()}
            tensors = {name: StoredTensor(*tensor) for name, tensor in header.tensors.items()}
            for name, tensor in tensors.items():
                self.arrays[name] = np.ndarray(tensor.shape, dtypes.raw_dtype(tensor.dtype), data, position)
                position += tensor.nbytes
        except _DECODING_ERRORS as error:
            raise DamagedError(f"{location} is not a valid record: {error}") from None
        self.metadata = Metadata(
            format="record",
            location=location,
            tensors=tensors,
            ties=header.ties,
            values=values,
            origins=header.origins,
            containers=header.containers,
        )

    def metadata_for_numpy(self) -> Metadata:
        """The metadata with no platforms in it, so that a load makes NumPy arrays of the tensors."""
        origins = {name: Origin(origin.path) for name, origin in self.metadata.origins.items()}
        return replace(self.metadata, origins=origins)

    def read(self, name: str, parts: Parts) -> None:
        for box, out in parts:
            out[...] = self.arrays[name][box.slices()]

    def tiles(self, name: str) -> Iterable[Part]:
        return [Part(Box.whole(self.metadata.tensors[name].shape), self.metadata.location)]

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
