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
from hyperpar.formats.features import PACKED_RECORDS, features_of_dtypes, features_of_json
from hyperpar.formats.packing import Pack, Packed, is_whole, try_pack, whole_array
from hyperpar.formats.reader import Part, Reader, read_box
from hyperpar.formats.unpacking import can_unpack_into, stacks_of, unpack
from hyperpar.layout import Box
from hyperpar.metadata import Container, Metadata, Origin, StoredTensor
from hyperpar.platform import Parts, Sharded, TensorView, codec
from hyperpar.platform.dispatch import Dispatcher
from hyperpar.platform.numpy_platform import ArrayView
from hyperpar.platform.sharded import ShardedView
from hyperpar.reshard.ties import find_ties
from hyperpar.reshard.tiling import Count
from hyperpar.state.capture import Captured, capture, saved_leaves
from hyperpar.state.walker import TakesWhole

RECORD_KEY = "value"
"""A record holds a state with this one key."""

_IGNORED_WHOLE = "\nA PerRank is ignored whole or not at all, so to leave out a part of it, move that part out first"
_LENGTH_BYTES = 8
_PADDING_BYTES = 256  # a length that does not change with every digit keeps the save's plan reusable
_DECODING_ERRORS = (msgspec.DecodeError, ValueError, TypeError, LookupError, OverflowError, RecursionError)


class _Header(msgspec.Struct, forbid_unknown_fields=True):
    values: dict[str, Any]
    origins: dict[str, Origin]
    tensors: dict[str, tuple[tuple[Count, ...], str]]
    containers: dict[str, list[Container]] = {}
    ties: dict[str, str] = {}
    """For each alias, its tensor's first name. Unlike in a manifest, an alias has its data too."""
    packs: dict[str, Pack] | msgspec.UnsetType = msgspec.UNSET
    requires: list[str] | msgspec.UnsetType = msgspec.UNSET
    """The features of the format that it uses. The first release refuses this field and `packs`, even if empty."""


class _Requirements(msgspec.Struct):
    requires: list[str] = []


def capture_record(value: Any, takes_whole: TakesWhole | None = None) -> Captured:
    """A record's whole structure is stored, so that a load restores it whatever the target's."""
    return capture({RECORD_KEY: value}, grows=True, takes_whole=takes_whole)


def pack_record(name: str, value: Any, *, packs_containers: bool = True) -> bytes:
    """The record of the `PerRank` with this name and value."""
    try:
        captured, packed = _capture_with_packs(value) if packs_containers else (capture_record(value), {})
        leaves = saved_leaves(captured)
        if leaves.per_rank:
            raise InvalidValueError("one PerRank is inside another; remove the inner one")
        plain = {**leaves.values, **{leaf: found.values for leaf, found in packed.items()}}
        values = {leaf: codec.encode(item) for leaf, item in plain.items()}
        arrays = [_whole_array(view).tobytes() for view in leaves.tensors.values()]
    except HyperparError as error:
        raise InvalidValueError(f"{name}: {error}{_IGNORED_WHOLE if 'ignore=' in str(error) else ''}") from None
    tensors = {leaf: (view.shape, view.dtype) for leaf, view in leaves.tensors.items()}
    containers = {place: list(own) for place, own in leaves.containers.items()}
    packs = {leaf: found.pack for leaf, found in packed.items()} or msgspec.UNSET
    header = _encode_header(
        _Header(values, dict(leaves.origins), tensors, containers, find_ties(leaves.tensors), packs)
    )
    parts = [len(header).to_bytes(_LENGTH_BYTES, "little"), header, *arrays]
    for found in packed.values():
        parts += [stack.tobytes() for stack in found.stacks]
    return b"".join([*parts, bytes(-sum(map(len, parts)) % _PADDING_BYTES)])


def record_features(record: bytes) -> list[str]:
    """The features of the format that a reader of the record must know."""
    header_end = _LENGTH_BYTES + int.from_bytes(record[:_LENGTH_BYTES], "little")
    return msgspec.json.decode(memoryview(record)[_LENGTH_BYTES:header_end], type=_Requirements).requires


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
        packs: Its long containers of small tensors. The metadata shows each as a list of its plain values.
    """

    def __init__(self, data: bytes | memoryview, location: str) -> None:
        self.arrays: dict[str, Array] = {}
        self._stacks: dict[str, list[Array]] = {}
        position = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")
        try:
            header = msgspec.json.decode(data[_LENGTH_BYTES:position], type=_Header)
            values = {name: codec.decode(value) for name, value in header.values.items()}
            tensors = {name: StoredTensor(*tensor) for name, tensor in header.tensors.items()}
            for name, tensor in tensors.items():
                self.arrays[name] = np.ndarray(tensor.shape, dtypes.raw_dtype(tensor.dtype), data, position)
                position += tensor.nbytes
            self.packs = header.packs or {}
            for name, pack in self.packs.items():
                _check_pack(pack, values[name])
                self._stacks[name] = stacks_of(pack, data, position)
                position += sum(stack.nbytes for stack in self._stacks[name])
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

    def capture_target(self, value: Any) -> Captured:
        """Captures what the record is to be loaded into. A container that is to take a pack stays whole."""
        dispatcher = Dispatcher()

        def takes_whole(name: str, own: Any) -> bool:
            pack = self.packs.get(name)
            return pack is not None and can_unpack_into(own, pack, self.metadata.values[name], dispatcher)

        return capture_record(value, takes_whole if self.packs else None)

    def unpack(self, name: str, values: Sequence[Any], own: Any, *, as_numpy: bool) -> Any:
        """Builds a pack's container from its loaded plain values, and fills those tensors of `own` that fit."""
        try:
            return unpack(self.packs[name], values, self._stacks[name], own, as_numpy=as_numpy)
        except HyperparError:
            raise
        except _DECODING_ERRORS as error:
            raise DamagedError(f"{self.metadata.location} is not a valid record: {error}") from None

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


def _capture_with_packs(value: Any) -> tuple[Captured, dict[str, Packed]]:
    dispatcher = Dispatcher()
    packed: dict[str, Packed] = {}

    def takes_whole(name: str, container: Any) -> bool:
        found = try_pack(container, dispatcher)
        if found is not None:
            packed[name] = found
        return found is not None

    try:
        captured = capture_record(value, takes_whole)
        if not (packed and captured.leaves.optimizers):
            return captured, packed
    except InvalidValueError:
        if not packed:
            raise
    # An optimizer's slots are named after its parameters, which therefore need names of their own.
    return capture_record(value), {}


def _check_pack(pack: Pack, values: Any) -> None:
    kind, detail, _ = pack.layout
    if kind == "dict" and type(values[detail]) is not tuple:
        raise ValueError("a packed dict has no keys")
    if max(pack.tensors, default=0) >= len(pack.types):
        raise ValueError("a packed tensor has no type")


def _encode_header(header: _Header) -> bytes:
    text = msgspec.json.encode(header)
    features = features_of_json(text) | features_of_dtypes({dtype for _, dtype in header.tensors.values()})
    for pack in (header.packs or {}).values():
        features |= {PACKED_RECORDS, *features_of_dtypes({tensor_type.dtype for tensor_type in pack.types})}
    return msgspec.json.encode(msgspec.structs.replace(header, requires=sorted(features))) if features else text


def _whole_array(view: TensorView) -> Array:
    if not is_whole(view):
        raise InvalidValueError("a PerRank holds a tensor that is sharded over ranks; move it out of the PerRank")
    return whole_array(view)
