"""Undoes `packing`. The target's own tensors are filled where they fit, and the others are made."""

from collections import deque
from collections.abc import Hashable, Sequence
from itertools import accumulate, chain, repeat
from typing import Any

import numpy as np

from hyperpar import dtypes
from hyperpar.dtypes import Array
from hyperpar.errors import HyperparError
from hyperpar.formats.packing import CONTAINER_NAMES, Pack, TensorType, is_whole, owner_of
from hyperpar.layout import Box
from hyperpar.metadata import StoredTensor
from hyperpar.platform import Platform, TensorView, codec, get_platform
from hyperpar.platform.dispatch import Dispatcher
from hyperpar.state.containers import is_plain
from hyperpar.state.holdings import trains


def offsets_of(pack: Pack, start: int) -> list[int]:
    """Where each tensor's bytes start, and then where the last one's end."""
    sizes = [StoredTensor(tensor_type.shape, tensor_type.dtype).nbytes for tensor_type in pack.types]
    return list(accumulate(map(sizes.__getitem__, pack.tensors), initial=start))


def can_unpack_into(own: Any, pack: Pack, values: Sequence[Any], dispatcher: Dispatcher) -> bool:
    """Whether a container may be replaced whole. It may not if it holds parameters or objects, or has other keys."""
    if type(own) not in CONTAINER_NAMES:
        return False
    kind, detail, _ = pack.layout
    if type(own) is dict and own and (kind != "dict" or not set(values[detail]).issuperset(own)):
        return False
    tensor_classes: set[type] = set()

    def is_replaceable(value: Any, depth: int) -> bool:
        if type(value) in tensor_classes:
            return not trains(value)
        if type(value) in CONTAINER_NAMES and depth < codec.MAX_DEPTH:
            items = value.values() if type(value) is dict else value
            return all(is_replaceable(item, depth + 1) for item in items)
        if is_plain(value, depth):
            return True
        if owner_of(value, dispatcher) is None:
            return False
        tensor_classes.add(type(value))
        return not trains(value)

    return is_replaceable(own, depth=0)


def unpack(
    pack: Pack, values: Sequence[Any], data: bytes | memoryview, offsets: Sequence[int], own: Any, *, as_numpy: bool
) -> Any:
    """Builds the container anew.

    Args:
        pack: Its description.
        values: Its plain values.
        data: The record.
        offsets: What `offsets_of` gave.
        own: What the target has in its place.
        as_numpy: Whether new tensors are to be NumPy's, whoever saved them.
    """
    unpacker = _Unpacker(pack, values, data, offsets, as_numpy)
    container = unpacker.build(pack.layout, own)
    if unpacker.filled_tensors_are_intact():
        return container
    # Some of the target's tensors share memory, so that filling one has changed another.
    return _Unpacker(pack, values, data, offsets, as_numpy, fills_in_place=False).build(pack.layout, own)


class _Unpacker:
    def __init__(
        self,
        pack: Pack,
        values: Sequence[Any],
        data: bytes | memoryview,
        offsets: Sequence[int],
        as_numpy: bool,
        fills_in_place: bool = True,
    ) -> None:
        self._pack = pack
        self._values = values
        self._data = data
        self._offsets = offsets
        self._fills_in_place = fills_in_place
        self._dispatcher = Dispatcher()
        self._imported = {} if as_numpy else {platform.name: platform for platform in self._dispatcher.platforms}
        self._numpy = get_platform("numpy")
        self._owners: dict[type, Platform | None] = dict.fromkeys([*codec.SCALARS, *CONTAINER_NAMES])
        self._built: dict[int, Any] = {}
        self._taken: set[Hashable] = set()
        """The ids and identities of the target's tensors that have been filled."""
        self._filled: list[tuple[Array, int]] = []
        self._sibling: tuple[Platform, Any] | None = None
        """The latest of the target's tensors that is not in host memory. New ones are made on its device."""

    def build(self, layout: Any, own: Any) -> Any:
        if type(layout) is int:
            if layout < 0:
                return self._values[~layout]
            if layout not in self._built:
                self._built[layout] = self._tensor(layout, own)
            return self._built[layout]

        kind, detail, children = layout
        if kind == "dict":
            own_items = own if type(own) is dict else {}
            pairs = zip(self._values[detail], children, strict=True)
            return {key: self.build(child, own_items.get(key)) for key, child in pairs}
        guides = chain(own if type(own) in (list, tuple, deque) else (), repeat(None))
        items = list(map(self.build, children, guides))
        if kind == "deque":
            return deque(items, self._values[detail])
        return items if kind == "list" else tuple(items)

    def filled_tensors_are_intact(self) -> bool:
        offsets = self._offsets
        return all(array.tobytes() == self._data[offsets[n] : offsets[n + 1]] for array, n in self._filled)

    def _tensor(self, number: int, own: Any) -> Any:
        tensor_type = self._pack.types[self._pack.tensors[number]]
        if type(own) not in self._owners:
            self._owners[type(own)] = owner_of(own, self._dispatcher)
        owner = self._owners[type(own)]
        loaded = None if owner is None else self._fill_own(number, tensor_type, own, owner)
        if loaded is not None:
            return loaded

        platform = owner or self._imported.get(tensor_type.platform, self._numpy)
        if self._sibling is not None and self._sibling[0] is platform:
            tensor = platform.new_tensor_beside(self._sibling[1], tensor_type.shape, tensor_type.dtype)
        else:
            tensor = platform.new_tensor(tensor_type.shape, tensor_type.dtype)
        host = platform.host_array(tensor)
        if host is not None:
            self._copy_into(host[0], number)
            return tensor
        view = self._dispatcher.view_tensor(tensor)
        assert view is not None
        return self._load(view, number)

    def _fill_own(self, number: int, tensor_type: TensorType, own: Any, owner: Platform) -> Any:
        """None if the target's tensor cannot take the stored one."""
        may_fill = self._fills_in_place and id(own) not in self._taken
        self._taken.add(id(own))
        host = owner.host_array(own, will_write=True)
        if host is not None:
            array, dtype = host
            if not may_fill or array.shape != tensor_type.shape or dtype != tensor_type.dtype:
                return None
            self._copy_into(array, number)
            self._filled.append((array, number))
            return own

        view = self._dispatcher.view_tensor(own)
        if view is None or not is_whole(view):
            return None
        self._sibling = (owner, own)
        is_shared = view.identity is not None and view.identity in self._taken
        self._taken.add(view.identity)
        fits = (view.shape, view.dtype) == (tensor_type.shape, tensor_type.dtype) and _is_loadable(view)
        return self._load(view, number) if fits and (view.immutable or (may_fill and not is_shared)) else None

    def _copy_into(self, array: Array, number: int) -> None:
        array[...] = np.ndarray(array.shape, array.dtype, self._data, self._offsets[number])

    def _load(self, view: TensorView, number: int) -> Any:
        stored = np.ndarray(view.shape, dtypes.raw_dtype(view.dtype), self._data, self._offsets[number])

        def fill(box: Box, out: Array) -> None:
            dtypes.as_raw(out)[...] = stored[box.slices()]

        return view.load(fill)


def _is_loadable(view: TensorView) -> bool:
    try:
        view.check_loadable()
    except HyperparError:
        return False
    return True
