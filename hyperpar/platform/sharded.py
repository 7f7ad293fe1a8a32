"""Sharding that the user states, for tensors that do not know that they are part of a larger one."""

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import combinations
from typing import Any

from hyperpar.dtypes import Array
from hyperpar.errors import InvalidValueError
from hyperpar.layout import Box, Shape
from hyperpar.platform.views import Fill, Parts, TensorView


@dataclass(frozen=True, eq=False)
class Sharded:
    """A plain tensor that is one shard of a larger one. Put it in a state where the larger tensor belongs.

    It is checked when it is saved or loaded, not when it is made.

    Args:
        local: The shard that this rank holds, as a tensor of any framework. For several shards, give a list.
        global_shape: The shape of the larger tensor.
        offset: Where the shard begins, in each dim. For several shards, give a list with an offset for each.

    Examples:
        >>> import numpy as np
        >>> import hyperpar as hp
        >>> _ = hp.save("whole", {"weight": np.arange(6)})
        >>> last_half = hp.Sharded(np.zeros(3, int), global_shape=(6,), offset=(3,))
        >>> _ = hp.load("whole", {"weight": last_half})
        >>> last_half.local
        array([3, 4, 5])
    """

    local: Any
    global_shape: Sequence[int]
    offset: Sequence[int] | Sequence[Sequence[int]]


class ShardedView(TensorView):
    """A view of a `Sharded`. It shifts boxes between the larger tensor and the shards, whose own views do the rest.

    Args:
        sharded: What the user stated.
        view_of: Returns the view of a plain tensor, or `None` for anything else.

    Raises:
        InvalidValueError: The shards are not plain tensors of one dtype, overlap, or do not fit the global shape.
    """

    def __init__(self, sharded: Sharded, view_of: Callable[[Any], TensorView | None]) -> None:
        self._sharded = sharded
        self._has_list = isinstance(sharded.local, (list, tuple))
        self._tensors: Sequence[Any] = sharded.local if self._has_list else (sharded.local,)
        offsets: Sequence[Any] = sharded.offset if self._has_list else (sharded.offset,)
        if not self._tensors or len(self._tensors) != len(offsets):
            raise InvalidValueError(
                "Sharded needs at least one tensor, and one offset for each; "
                f"found {len(self._tensors)} and {len(offsets)}"
            )

        self.shape = _indices(sharded.global_shape, "global_shape")
        self._views: list[TensorView] = []
        placements = []
        for position, tensor in enumerate(self._tensors):
            view = _plain_view(tensor, view_of)
            self._views.append(view)
            placements.append((_indices(offsets[position], "offset"), tuple(view.shape)))
        self.boxes = _checked_boxes(self.shape, tuple(placements))
        self._adopt_traits()

    def _adopt_traits(self) -> None:
        """Takes on the dtype of the shards' views, and each promise that all of them make."""
        first, *others = self._views
        self.dtype = first.dtype
        self.allocate_pinned = first.allocate_pinned
        self.on_host = first.on_host
        self.immutable = first.immutable
        self.stable = first.stable
        identities: list[Hashable | None] = [first.identity]

        for view in others:
            if view.dtype != self.dtype:
                raise InvalidValueError(f"a Sharded has tensors of both {self.dtype} and {view.dtype}; use one dtype")
            self.on_host = self.on_host and view.on_host
            self.immutable = self.immutable and view.immutable
            self.stable = self.stable and view.stable
            identities.append(view.identity)

        if None not in identities:
            self.identity = (tuple(identities), self.boxes)

    def check_readable(self) -> None:
        """Raises if a shard has no data to save."""
        for view in self._views:
            view.check_readable()

    def check_loadable(self) -> None:
        """Raises if a shard could not be restored exactly."""
        for view in self._views:
            view.check_loadable()

    def prepare_read(self) -> None:
        """Prepares each shard."""
        for view in self._views:
            view.prepare_read()

    def read(self, box: Box) -> Array:
        """Reads the box from the shard that holds it."""
        view, local_box = self._locate(box)
        return view.read(local_box)

    def start_copy(self, box: Box, out: Array) -> Callable[[], object]:
        """Starts to copy the box from the shard that holds it."""
        view, local_box = self._locate(box)
        return view.start_copy(local_box, out)

    def load(self, fill: Fill) -> Sharded:
        """Loads each shard. Returns the same `Sharded`, or a new one if a shard had to be replaced."""
        loaded = []
        for shard, view in zip(self.boxes, self._views, strict=True):
            loaded.append(view.load(partial(_fill_shifted, fill, shard)))
        return self._holding(loaded)

    def start_load(self) -> tuple[Parts, Callable[[], Sharded]] | None:
        """Offers the memory that the shards' views offer, if each offers one array for its whole shard."""
        parts = []
        finishers = []
        for shard, view in zip(self.boxes, self._views, strict=True):
            offer = view.start_load() if len(view.boxes) == 1 else None
            if offer is None:
                return None
            local_parts, finish = offer
            if len(local_parts) != 1:
                return None
            _, out = local_parts[0]
            parts.append((shard, out))
            finishers.append(finish)

        def finish_all() -> Sharded:
            return self._holding([finish() for finish in finishers])

        return parts, finish_all

    def _locate(self, box: Box) -> tuple[TensorView, Box]:
        """Returns the view of the shard that holds a box, and the box in that shard's coordinates."""
        for position, shard in enumerate(self.boxes):
            if box == shard:
                return self._views[position], _whole_box(box.size)
            if shard.contains(box):
                return self._views[position], box.relative_to(shard)
        raise InvalidValueError(f"the box {box} is in none of a Sharded's shards: {', '.join(map(str, self.boxes))}")

    def _holding(self, tensors: list[Any]) -> Sharded:
        """Returns a `Sharded` like the user's, with these shards."""
        is_unchanged = all(map(operator.is_, tensors, self._tensors))
        if is_unchanged:
            return self._sharded
        if self._has_list:
            list_class = type(self._sharded.local)
            return replace(self._sharded, local=list_class(tensors))
        return replace(self._sharded, local=tensors[0])


def _fill_shifted(fill: Fill, shard: Box, local_box: Box, out: Array) -> None:
    offset = tuple(map(operator.add, local_box.offset, shard.offset))
    fill(Box(offset, local_box.size), out)


@lru_cache(maxsize=1024)
def _whole_box(shape: Shape) -> Box:
    return Box.whole(shape)


@lru_cache(maxsize=1024)
def _checked_boxes(shape: Shape, placements: tuple[tuple[Shape, Shape], ...]) -> tuple[Box, ...]:
    """Makes a box of each offset and size. Many tensors of a model are cut alike, so each cut is checked once."""
    whole = Box.whole(shape)
    boxes = tuple(Box(offset, size) for offset, size in placements)
    for box in boxes:
        if not len(box.offset) == len(box.size) == len(shape):
            raise InvalidValueError(
                f"a Sharded's local shape {list(box.size)}, offset {list(box.offset)} and global_shape "
                f"{list(shape)} must have the same number of dims"
            )
        if box.volume and not whole.contains(box):
            raise InvalidValueError(
                f"a Sharded's offset {list(box.offset)} + local shape {list(box.size)} = {list(box.end)}, which "
                f"is beyond its global_shape {list(shape)}"
            )
    for first, second in combinations(boxes, 2):
        if first.intersect(second) is not None:
            raise InvalidValueError(f"a Sharded's boxes {first} and {second} overlap; correct their offsets")
    return boxes


def _plain_view(tensor: Any, view_of: Callable[[Any], TensorView | None]) -> TensorView:
    view = view_of(tensor)
    if view is None:
        raise InvalidValueError(f"Sharded expects a tensor, found a {type(tensor).__name__}")
    if not _is_held_whole(view):
        raise InvalidValueError("Sharded expects a plain tensor, found one that is already sharded; pass it unwrapped")
    return view


def _is_held_whole(view: TensorView) -> bool:
    if len(view.boxes) == 1 and view.boxes[0].size == view.shape:
        return True
    held_volume = sum(box.volume for box in view.boxes)
    return held_volume == Box.whole(view.shape).volume


def _indices(values: Any, argument_name: str) -> Shape:
    """Converts a shape or an offset to a tuple of Python's own integers."""
    try:
        indices = tuple(map(operator.index, values))
    except TypeError:
        indices = None
    if indices is None or (indices and min(indices) < 0):
        raise InvalidValueError(
            f"a Sharded's {argument_name} must be a sequence of integers, 0 or more; found {values!r}"
        )
    return indices
