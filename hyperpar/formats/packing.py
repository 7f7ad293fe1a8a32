"""Stores a long container of small tensors in a rank's record as one leaf, with no name or view for each tensor.

Its plain values and its dicts' keys go into one list, which is stored as the leaf's value.
"""

from collections import deque
from collections.abc import Hashable
from typing import Any

import msgspec
import numpy as np

from hyperpar import dtypes
from hyperpar.dtypes import Array
from hyperpar.layout import Box, Shape
from hyperpar.platform import Platform, TensorView, codec
from hyperpar.platform.dispatch import Dispatcher
from hyperpar.reshard.tiling import Count
from hyperpar.state.containers import is_plain
from hyperpar.state.kinds import is_taught, registered_kind

MIN_ITEMS = 256
"""A shorter container is stored as ordinary leaves, which every release reads."""

CONTAINER_NAMES: dict[type, str] = {list: "list", tuple: "tuple", dict: "dict", deque: "deque"}


class TensorType(msgspec.Struct, frozen=True, array_like=True):
    platform: str
    shape: tuple[Count, ...]
    dtype: str


class Pack(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    layout: Any
    """A tensor's number; or `~n` for the n-th plain value; or a container as `[kind, detail, children]`.

    The detail is the number of a plain value: a dict's keys, a deque's `maxlen`, or None for any other container.
    """
    types: list[TensorType]
    tensors: list[Count]
    """The number of each tensor's type."""


class Packed(msgspec.Struct, frozen=True):
    pack: Pack
    values: list[Any]
    data: list[bytes]


class _NotPackable(Exception):
    pass


def try_pack(value: Any, dispatcher: Dispatcher) -> Packed | None:
    """None unless the value is a long container of whole tensors, plain values and Python's own containers."""
    if type(value) not in CONTAINER_NAMES or len(value) < MIN_ITEMS or is_plain(value):
        return None
    try:
        return _Packer(dispatcher).pack(value)
    except _NotPackable:
        return None


def owner_of(value: Any, dispatcher: Dispatcher) -> Platform | None:
    """The platform of a tensor that has no other way to be stored; None for anything else."""
    if registered_kind(value) is not None or dispatcher.view_tensor(value) is None:
        return None
    return dispatcher.owner(value)


def is_whole(view: TensorView) -> bool:
    return sum(box.volume for box in view.boxes) == Box.whole(view.shape).volume


def whole_array(view: TensorView) -> Array:
    """A copy of a tensor that this rank holds whole, with an opaque dtype."""
    view.check_readable()
    view.prepare_read()
    array = np.empty(view.shape, dtypes.raw_dtype(view.dtype))
    for box in view.boxes:
        if box.volume:
            array[box.slices()] = dtypes.as_raw(view.read(box))
    return array


class _Packer:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._owners: dict[type, Platform] = {}
        self._type_numbers: dict[tuple[str, Shape, str], int] = {}
        self._tensors: list[int] = []
        self._data: list[bytes] = []
        self._numbers_by_id: dict[int, int] = {}
        self._values: list[Any] = []
        self._numbers_by_keys: dict[Hashable, int] = {}

    def pack(self, value: Any) -> Packed:
        layout = self._layout(value, depth=0)
        types = [TensorType(*key) for key in self._type_numbers]
        return Packed(Pack(layout, types, self._tensors), self._values, self._data)

    def _layout(self, value: Any, depth: int) -> Any:
        value_class = type(value)
        if value_class in self._owners:
            return self._tensor(value, self._owners[value_class])
        if (
            value_class in CONTAINER_NAMES
            and depth < codec.MAX_DEPTH
            and not (value_class is deque and is_taught(value))
        ):
            items = value.values() if value_class is dict else value
            children = [self._layout(item, depth + 1) for item in items]
            return [CONTAINER_NAMES[value_class], self._detail(value), children]
        if is_plain(value, depth):
            return ~self._value(value)
        owner = owner_of(value, self._dispatcher)
        if owner is None:
            raise _NotPackable
        self._owners[value_class] = owner
        return self._tensor(value, owner)

    def _detail(self, container: Any) -> int | None:
        if type(container) is deque:
            return self._value(container.maxlen)
        if type(container) is not dict:
            return None
        keys = tuple(container)
        if not all(type(key) is str for key in keys):  # 1 and True are equal, but are not the same key
            return self._value(keys)
        if keys not in self._numbers_by_keys:
            self._numbers_by_keys[keys] = self._value(keys)
        return self._numbers_by_keys[keys]

    def _value(self, value: Any) -> int:
        self._values.append(value)
        return len(self._values) - 1

    def _tensor(self, tensor: Any, owner: Platform) -> int:
        """A tensor that appears twice is stored once."""
        number = self._numbers_by_id.setdefault(id(tensor), len(self._tensors))
        if number == len(self._tensors):
            array, dtype = owner.host_array(tensor) or self._copy(tensor)
            key = (owner.name, array.shape, dtype)
            self._tensors.append(self._type_numbers.setdefault(key, len(self._type_numbers)))
            self._data.append(array.tobytes())
        return number

    def _copy(self, tensor: Any) -> tuple[Array, str]:
        view = self._dispatcher.view_tensor(tensor)
        if view is None or not is_whole(view):
            raise _NotPackable
        return whole_array(view), view.dtype
