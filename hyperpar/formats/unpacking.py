"""Undoes `packing`. The target's own tensors are filled where they fit, and the others are made."""

from collections import Counter, deque
from collections.abc import Hashable, Sequence
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from hyperpar import dtypes
from hyperpar.dtypes import Array
from hyperpar.errors import HyperparError
from hyperpar.formats.packing import CONTAINER_NAMES, Pack, TensorType, group_alike, is_whole, owner_of
from hyperpar.layout import Box
from hyperpar.platform import Platform, TensorView, codec, get_platform
from hyperpar.platform.dispatch import Dispatcher
from hyperpar.state.containers import is_plain
from hyperpar.state.holdings import trains


def stacks_of(pack: Pack, data: bytes | memoryview, position: int) -> list[Array]:
    """For each type, its tensors as the rows of an array over the record, where the first starts at that position."""
    counts = Counter(pack.tensors)
    stacks = []
    for number, tensor_type in enumerate(pack.types):
        shape = (counts[number], *tensor_type.shape)
        stacks.append(np.ndarray(shape, dtypes.raw_dtype(tensor_type.dtype), data, position))
        position += stacks[-1].nbytes
    return stacks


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
            return all(map(is_replaceable, items, repeat(depth + 1)))
        if is_plain(value, depth):
            return True
        if owner_of(value, dispatcher) is None:
            return False
        tensor_classes.add(type(value))
        return not trains(value)

    return is_replaceable(own, depth=0)


def unpack(pack: Pack, values: Sequence[Any], stacks: Sequence[Array], own: Any, *, as_numpy: bool) -> Any:
    """Builds the container anew.

    Args:
        pack: Its description.
        values: Its plain values.
        stacks: What `stacks_of` gave.
        own: What the target has in its place.
        as_numpy: Whether new tensors are to be NumPy's, whoever saved them.
    """
    in_places: list[Any] = [None] * len(pack.tensors)
    _find_places(pack.layout, own, values, in_places)
    loader = _TensorLoader(pack, stacks, in_places, as_numpy)
    tensors = loader.load(fills_in_place=True)
    if not loader.filled_tensors_are_intact():  # some of them share memory, so that filling one has changed another
        tensors = loader.load(fills_in_place=False)
    # In a layout, a negative number stands for a plain value, and here it counts from the end.
    return _build(pack.layout, [*tensors, *reversed(values)])


def _find_places(layout: Any, own: Any, values: Sequence[Any], in_places: list[Any]) -> None:
    """Notes what the target has in the place of each stored tensor."""
    kind, detail, children = layout
    if kind == "dict":
        own_children = map(own.get, values[detail]) if type(own) is dict else iter(())
    else:
        own_children = iter(own if type(own) in (list, tuple, deque) else ())
    for child, own_child in zip(children, own_children, strict=False):
        if type(child) is not int:
            _find_places(child, own_child, values, in_places)
        elif child >= 0:
            in_places[child] = own_child


def _build(layout: Any, leaves: Sequence[Any]) -> Any:
    kind, detail, children = layout
    items = [leaves[child] if type(child) is int else _build(child, leaves) for child in children]
    if kind == "dict":
        return dict(zip(leaves[~detail], items, strict=True))
    if kind == "deque":
        return deque(items, leaves[~detail])
    return items if kind == "list" else tuple(items)


class _ViewLoad(NamedTuple):
    """Takes the place of a tensor that has still to be loaded through its view."""

    view: TensorView
    stored: Array

    def run(self) -> Any:
        def fill(box: Box, out: Array) -> None:
            dtypes.as_raw(out)[...] = self.stored[box.slices()]

        return self.view.load(fill)


class _TensorLoader:
    """Gives a tensor for each stored one.

    Args:
        pack: The description.
        stacks: The data.
        in_places: For each stored tensor, whatever the target has in its place.
        as_numpy: As for `unpack`.
    """

    def __init__(self, pack: Pack, stacks: Sequence[Array], in_places: Sequence[Any], as_numpy: bool) -> None:
        self._pack = pack
        self._stacks = stacks
        self._dispatcher = Dispatcher()
        self._imported = {} if as_numpy else {platform.name: platform for platform in self._dispatcher.platforms}
        self._siblings: dict[Platform, tuple[Any, TensorView]] = {}
        """One of the target's tensors for each platform. New ones are made on its device."""
        self._own_tensors = self._distinct_tensors(in_places)
        self._identities: set[Hashable] = set()
        self._filled: list[tuple[Platform, Sequence[Any], Array]] = []

    def load(self, *, fills_in_place: bool) -> list[Any]:
        """The tensors, by their numbers."""
        numbers_by_type: list[list[int]] = [[] for _ in self._pack.types]
        for number, type_number in enumerate(self._pack.tensors):
            numbers_by_type[type_number].append(number)

        tensors: list[Any] = [None] * len(self._pack.tensors)
        for tensor_type, stack, numbers in zip(self._pack.types, self._stacks, numbers_by_type, strict=True):
            own = [self._own_tensors[number] for number in numbers] if fills_in_place else []
            loaded = self._fill_own(tensor_type, stack, own)
            rows = [row for row in range(len(stack)) if row not in loaded]
            if rows:
                loaded.update(zip(rows, self._new_tensors(tensor_type, _some_rows(stack, rows)), strict=True))
            for row, tensor in loaded.items():
                tensors[numbers[row]] = tensor
        # A backend may count on all views being made before any is loaded, as they are in any other load.
        return [tensor.run() if type(tensor) is _ViewLoad else tensor for tensor in tensors]

    def filled_tensors_are_intact(self) -> bool:
        for owner, tensors, stack in self._filled:
            found = owner.stack_tensors(tensors)
            if found is None or found.tobytes() != stack.tobytes():
                return False
        return True

    def _distinct_tensors(self, in_places: Sequence[Any]) -> list[Any]:
        """The same list, with None for whatever is no tensor, or is one that came before."""
        tensor_classes = set()
        for own_class, own in dict(zip(map(type, in_places), in_places, strict=True)).items():
            owner = None if own is None else owner_of(own, self._dispatcher)
            view = None if owner is None else self._dispatcher.view_tensor(own)
            if owner is not None and view is not None and is_whole(view):
                tensor_classes.add(own_class)
                self._siblings[owner] = (own, view)
        tensors = [own if type(own) in tensor_classes else None for own in in_places]
        if not tensor_classes or len(set(map(id, tensors))) == len(tensors):
            return tensors
        first_positions: dict[int, int] = {}
        return [own if first_positions.setdefault(id(own), n) == n else None for n, own in enumerate(tensors)]

    def _fill_own(self, tensor_type: TensorType, stack: Array, own: Sequence[Any]) -> dict[int, Any]:
        """Loads each row of a stack into the target's tensor for it, if that fits. Returns those, by row."""
        own_rows = [row for row, tensor in enumerate(own) if tensor is not None]
        loaded: dict[int, Any] = {}
        for positions in group_alike([own[row] for row in own_rows]):
            rows = [own_rows[position] for position in positions]
            tensors = [own[row] for row in rows]
            owner = self._dispatcher.owner(tensors[0])
            if owner is None or self._fitting_view(tensors[0], tensor_type) is None:
                continue
            data = _some_rows(stack, rows)
            if owner.unstack_tensors(data, tensor_type.dtype, tensors) is not None:
                self._filled.append((owner, tensors, data))
                loaded.update(zip(rows, tensors, strict=True))
                continue
            for row in rows:
                view = self._fitting_view(own[row], tensor_type)
                if view is not None and self._is_first_of_its_memory(view):
                    loaded[row] = _ViewLoad(view, stack[row, ...])
        return loaded

    def _fitting_view(self, tensor: Any, tensor_type: TensorType) -> TensorView | None:
        view = self._dispatcher.view_tensor(tensor)
        if view is None or (view.shape, view.dtype) != (tensor_type.shape, tensor_type.dtype) or not is_whole(view):
            return None
        try:
            view.check_loadable()
        except HyperparError:
            return None
        return view

    def _is_first_of_its_memory(self, view: TensorView) -> bool:
        is_first = view.identity is None or view.identity not in self._identities
        self._identities.add(view.identity)
        return is_first

    def _new_tensors(self, tensor_type: TensorType, stack: Array) -> Sequence[Any]:
        """They are of the framework that saved them, unless the target's own tensors are all another's."""
        platform = self._imported.get(tensor_type.platform) or get_platform("numpy")
        if self._siblings and platform not in self._siblings:
            platform = next(iter(self._siblings))
        sibling, sibling_view = self._siblings.get(platform, (None, None))
        is_on_host = sibling_view is None or sibling_view.on_host
        tensors = platform.unstack_tensors(stack, tensor_type.dtype) if is_on_host else None
        if tensors is not None:
            return tensors

        make = platform.new_tensor if sibling is None else partial(platform.new_tensor_beside, sibling)
        views = (platform.view_tensor(make(tensor_type.shape, tensor_type.dtype)) for _ in range(len(stack)))
        return [_ViewLoad(view, stack[row, ...]) for row, view in enumerate(views) if view is not None]


def _some_rows(stack: Array, rows: Sequence[int]) -> Array:
    """The rows are in order, so as many as there are must be all."""
    return stack if len(rows) == len(stack) else stack[rows]
