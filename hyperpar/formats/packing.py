"""Stores a long container of small tensors in a rank's record as one leaf, with no name or view for each tensor.

Its plain values and its dicts' keys go into one list, which is stored as the leaf's value. Its tensors are
copied in stacks, each of which has all those of one shape and dtype.
"""

from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Sequence
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np

from hyperpar import dtypes
from hyperpar.dtypes import Array
from hyperpar.layout import Box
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
    stacks: list[Array]
    """For each type, its tensors as rows."""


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


def group_alike(tensors: Sequence[Any]) -> list[list[int]]:
    """The tensors' positions, in groups that each have one class, one shape and one dtype."""
    groups: defaultdict[Hashable, list[int]] = defaultdict(list)
    try:
        for position, key in enumerate(map(attrgetter("__class__", "shape", "dtype"), tensors)):
            groups[key].append(position)
    except (AttributeError, TypeError):  # a framework need not have those attributes
        return [[position] for position in range(len(tensors))]
    return list(groups.values())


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
        self._tensors_by_id: dict[int, Any] = {}
        self._numbers_by_id: dict[int, int] = {}
        self._values: list[Any] = []
        self._numbers_by_keys: dict[Hashable, int] = {}

    def pack(self, value: Any) -> Packed:
        layout = self._layout(value, depth=0)
        tensors = list(self._tensors_by_id.values())
        type_numbers = np.empty(len(tensors), int)
        types = []
        stacks = []
        for type_number, numbers in enumerate(group_alike(tensors)):
            tensor_type, stack = self._stack([tensors[number] for number in numbers])
            type_numbers[numbers] = type_number
            types.append(tensor_type)
            stacks.append(stack)
        return Packed(Pack(layout, types, type_numbers.tolist()), self._values, stacks)

    def _layout(self, value: Any, depth: int) -> Any:
        value_class = type(value)
        if value_class in self._owners:
            return self._numbers([value])[0]
        is_container = value_class in CONTAINER_NAMES and not (value_class is deque and is_taught(value))
        if is_container and depth < codec.MAX_DEPTH:
            items = value.values() if value_class is dict else value
            return [CONTAINER_NAMES[value_class], self._detail(value), self._layouts(items, depth + 1)]
        if is_plain(value, depth):
            return ~self._value(value)
        owner = owner_of(value, self._dispatcher)
        if owner is None:
            raise _NotPackable
        self._owners[value_class] = owner
        return self._numbers([value])[0]

    def _layouts(self, items: Collection[Any], depth: int) -> list[Any]:
        """The first item shows whether its class is one of tensors. If the rest are too, they take a shortcut."""
        if len(items) < MIN_ITEMS:
            return [self._layout(item, depth) for item in items]
        first, *rest = items
        layouts = [self._layout(first, depth)]
        if self._owners.keys() >= set(map(type, rest)):
            return layouts + self._numbers(rest)
        return layouts + [self._layout(item, depth) for item in rest]

    def _numbers(self, tensors: Sequence[Any]) -> list[int]:
        """A tensor that appears twice is stored once."""
        ids = list(map(id, tensors))
        self._tensors_by_id.update(zip(ids, tensors, strict=True))
        numbers = self._numbers_by_id
        return [numbers.setdefault(tensor_id, len(numbers)) for tensor_id in ids]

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

    def _stack(self, tensors: Sequence[Any]) -> tuple[TensorType, Array]:
        owner = self._owners[type(tensors[0])]
        first = self._view(tensors[0])
        first.check_readable()
        stack = owner.stack_tensors(tensors)
        if stack is None:
            views = list(map(self._view, tensors))
            if any((view.shape, view.dtype) != (first.shape, first.dtype) for view in views):
                raise _NotPackable
            stack = np.stack(list(map(whole_array, views)))
        return TensorType(owner.name, first.shape, first.dtype), stack

    def _view(self, tensor: Any) -> TensorView:
        view = self._dispatcher.view_tensor(tensor)
        if view is None or not is_whole(view):
            raise _NotPackable
        return view
