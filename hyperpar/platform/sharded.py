"""Sharding that the user states, for tensors that do not know they are part of a larger one."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

from hyperpar.dtypes import Array
from hyperpar.errors import InvalidValueError
from hyperpar.layout import Box, Shape
from hyperpar.platform.views import Fill, TensorView


@dataclass(frozen=True, eq=False)
class Sharded:
    """A plain tensor that is one box of a larger one. For several boxes, give a list of tensors and of offsets."""

    local: Any
    global_shape: Sequence[int]
    offset: Sequence[int] | Sequence[Sequence[int]]


class ShardedView(TensorView):
    def __init__(self, sharded: Sharded, view_of: Callable[[Any], TensorView | None]) -> None:
        self._sharded = sharded
        self._several = isinstance(sharded.local, list | tuple)
        tensors: Sequence[Any] = sharded.local if self._several else [sharded.local]
        offsets: Sequence[Any] = sharded.offset if self._several else [sharded.offset]
        if not tensors or len(tensors) != len(offsets):
            raise InvalidValueError(
                f"Sharded needs at least one tensor, and one offset for each; found {len(tensors)} and {len(offsets)}"
            )
        self.shape = _indices(sharded.global_shape, "global_shape")
        self._parts = [_plain_view(tensor, view_of) for tensor in tensors]
        self.boxes = tuple(
            Box(_indices(offset, "offset"), part.shape) for offset, part in zip(offsets, self._parts, strict=True)
        )
        self.dtype = self._parts[0].dtype
        self.on_host = all(part.on_host for part in self._parts)
        self.immutable = all(part.immutable for part in self._parts)
        self.stable = all(part.stable for part in self._parts)
        self.allocate_pinned = self._parts[0].allocate_pinned
        identities = tuple(part.identity for part in self._parts)
        self.identity = None if None in identities else (identities, self.boxes)
        self._check_boxes()

    def _check_boxes(self) -> None:
        for box, part in zip(self.boxes, self._parts, strict=True):
            if part.dtype != self.dtype:
                raise InvalidValueError(f"a Sharded has tensors of both {self.dtype} and {part.dtype}; use one dtype")
            if not len(box.offset) == len(box.size) == len(self.shape):
                raise InvalidValueError(
                    f"a Sharded's local shape {list(box.size)}, offset {list(box.offset)} and global_shape "
                    f"{list(self.shape)} must have the same number of dims"
                )
            if box.volume and not Box.whole(self.shape).contains(box):
                raise InvalidValueError(
                    f"a Sharded's offset {list(box.offset)} + local shape {list(box.size)} = {list(box.end)}, which "
                    f"is beyond its global_shape {list(self.shape)}"
                )
        for first, second in combinations(self.boxes, 2):
            if first.intersect(second) is not None:
                raise InvalidValueError(f"a Sharded's boxes {first} and {second} overlap; correct their offsets")

    def check_readable(self) -> None:
        for part in self._parts:
            part.check_readable()

    def check_loadable(self) -> None:
        for part in self._parts:
            part.check_loadable()

    def prepare_read(self) -> None:
        for part in self._parts:
            part.prepare_read()

    def read(self, box: Box) -> Array:
        part, local = self._locate(box)
        return part.read(local)

    def start_copy(self, box: Box, out: Array) -> Callable[[], object]:
        part, local = self._locate(box)
        return part.start_copy(local, out)

    def _locate(self, box: Box) -> tuple[TensorView, Box]:
        held, part = next(pair for pair in zip(self.boxes, self._parts, strict=True) if pair[0].contains(box))
        return part, box.relative_to(held)

    def load(self, fill: Fill) -> Sharded:
        def shifted(held: Box) -> Fill:
            return lambda box, out: fill(Box(tuple(map(operator.add, box.offset, held.offset)), box.size), out)

        loaded = [part.load(shifted(held)) for held, part in zip(self.boxes, self._parts, strict=True)]
        if all(map(operator.is_, loaded, self._sharded.local if self._several else [self._sharded.local])):
            return self._sharded
        return replace(self._sharded, local=type(self._sharded.local)(loaded) if self._several else loaded[0])


def _plain_view(tensor: Any, view_of: Callable[[Any], TensorView | None]) -> TensorView:
    view = view_of(tensor)
    if view is None:
        raise InvalidValueError(f"Sharded expects a tensor, found a {type(tensor).__name__}")
    if sum(box.volume for box in view.boxes) != Box.whole(view.shape).volume:
        raise InvalidValueError("Sharded expects a plain tensor, found one that is already sharded; pass it unwrapped")
    return view


def _indices(values: Any, what: str) -> Shape:
    try:
        indices = tuple(map(operator.index, values))
    except TypeError:
        indices = (-1,)
    if min(indices, default=0) < 0:
        raise InvalidValueError(f"a Sharded's {what} must be a sequence of integers, 0 or more; found {values!r}")
    return indices
