"""Fills a tensor from the stored tensors that rules relate it to."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from hyperpar.checkpoint.loading.binding import Binding, bind, check_stored, filled_slabs, same_data
from hyperpar.checkpoint.source import Source, StoredTensor
from hyperpar.dtypes import Array
from hyperpar.errors import MismatchError
from hyperpar.layout import Box
from hyperpar.platform import TensorView
from hyperpar.rules.casting import SLAB_ELEMENTS, cast, is_rounding
from hyperpar.rules.mapping import Target
from hyperpar.rules.routes import LeafKind, Route


class RoutedBinding(Binding):
    def __init__(self, source: Source, targets: Sequence[Target], view: TensorView) -> None:
        self._source, self._dtype = source, view.dtype
        for leaf, route in targets:
            if (found := source.tensors.get(leaf.name)) is None:
                raise MismatchError(f"the rules expect a tensor as {leaf.name}, the checkpoint has a plain value")
            expected = StoredTensor(leaf.shape or (), found.dtype if route.any_dtype else leaf.dtype)
            check_stored(found, expected, f"the rules expect {leaf.name} to be")
        self.stored = tuple(dict.fromkeys(leaf.name for leaf, _ in targets))
        self._routes = [(leaf.name, route) for leaf, route in targets if not route.is_padding]
        if any(route.transforms for _, route in targets):
            self.arrangement = tuple((self.stored.index(name), route.transforms) for name, route in self._routes)
        casts = sorted({source.tensors[name].dtype for name in self.stored} - {view.dtype})
        self.cast_from = ", ".join(casts) or None
        if not all(is_rounding(dtype, view.dtype) for dtype in casts):
            deque(filled_slabs(self, view), maxlen=0)  # finds a value that does not fit before anything is changed

    def reads(self, box: Box) -> Iterable[tuple[str, Box]]:
        return [(name, stored) for name, _, stored in self._parts(box)]

    def fill(self, box: Box, out: Array) -> None:
        parts = self._parts(box)
        if sum(stored.volume for _, _, stored in parts) < box.volume:  # the rest is padding
            out[...] = np.zeros((), out.dtype)
        for name, route, stored in parts:
            trace = route.trace(stored)
            self._read(name, stored, route.arrange(out[trace[0].slices(box)], trace))

    def _parts(self, box: Box) -> list[tuple[str, Route, Box]]:
        return [(name, route, stored) for name, route in self._routes for stored in route.project(box)]

    def _read(self, name: str, box: Box, out: Array) -> None:
        dtype = self._source.tensors[name].dtype
        if dtype == self._dtype:
            self._source.read_into(name, box, out)
            return
        for slab in box.slabs(SLAB_ELEMENTS):
            out[slab.slices(box)] = cast(self._source.read_box(name, slab), dtype, self._dtype, name)


def bind_targets(source: Source, targets: Sequence[Target], spellings: Mapping[str, str], view: TensorView) -> Binding:
    targets = [Target(leaf._replace(name=spellings.get(leaf.name, leaf.name)), route) for leaf, route in targets]
    if not targets or targets[0].leaf.kind is not LeafKind.SCALAR_SLOT:
        return _bind_parts(source, targets, view)
    first, *others = (
        _bind_parts(source, [Target(leaf._replace(shape=()), route._replace(transforms=()))], view)
        for leaf, route in targets
    )
    for other in others:
        if not same_data(first, other, view):
            raise MismatchError(f"its parts must agree, but {first.stored[0]} and {other.stored[0]} differ")
    return first


def _bind_parts(source: Source, targets: Sequence[Target], view: TensorView) -> Binding:
    if len(targets) == 1 and not targets[0].route.transforms:
        leaf, route = targets[0]
        if leaf.name in source.values or (leaf.dtype == view.dtype and not route.any_dtype):
            return bind(source, leaf.name, view)
    return RoutedBinding(source, targets, view)
