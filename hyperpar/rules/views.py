"""Stored tensors as views of the state's tensors, for saving."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hyperpar import dtypes
from hyperpar.dtypes import Array
from hyperpar.errors import MismatchError, PlatformError
from hyperpar.layout import Box
from hyperpar.platform import Fill, TensorView
from hyperpar.rules.casting import cast
from hyperpar.rules.routes import LeafKind, MappedLeaf, Route


class RoutedView(TensorView):
    """A stored tensor whose data comes from one or more of the state's tensors.

    Args:
        leaf: The stored tensor, with its routes.
        tensors: The state's tensors.
        prepared: The names of those whose `prepare_read` has been called. The views of one state share this set,
            since several may read the same tensor.
    """

    def __init__(self, leaf: MappedLeaf, tensors: Mapping[str, TensorView], prepared: set[str]) -> None:
        self._name = leaf.name
        self._prepared = prepared
        self._views = {route.state_name: tensors[route.state_name] for route in leaf.routes}
        # A scalar slot is not rearranged with its parameter. It is copied, and copies that meet must be equal.
        self._is_scalar_slot = leaf.kind is LeafKind.SCALAR_SLOT
        routes = [Route(name) for name in self._views] if self._is_scalar_slot else leaf.routes
        self._routes_by_box: dict[Box, Route] = {}
        for route in routes:
            for shard in self._views[route.state_name].boxes:
                self._routes_by_box |= dict.fromkeys(route.project(shard), route)

        views = self._views.values()
        self.shape = () if self._is_scalar_slot else leaf.shape or ()
        self.dtype = leaf.dtype
        self.boxes = tuple(sorted(self._routes_by_box))
        # A cast makes a copy, so it asks to be read a slab at a time.
        self.on_host = all(view.on_host and view.dtype == leaf.dtype for view in views)
        self.stable = all(view.stable for view in views)
        if all(view.identity is not None for view in views):
            keys = {name: (view.identity, view.shape, view.dtype, view.boxes) for name, view in self._views.items()}
            self.identity = tuple((keys[route.state_name], route.transforms) for route in routes)

    def check_readable(self) -> None:
        for view in self._views.values():
            view.check_readable()

    def prepare_read(self) -> None:
        for name, view in self._views.items():
            if name not in self._prepared:
                self._prepared.add(name)
                view.prepare_read()

    def read(self, box: Box) -> Array:
        route = self._routes_by_box.get(box)
        if route is None:
            route = next(route for held, route in self._routes_by_box.items() if held.contains(box))
        array = self._read(route, box)
        if self._is_scalar_slot:
            self._check_copies_agree(route, box, array)
        return array

    def load(self, fill: Fill) -> Any:
        raise PlatformError(f"{self._name} is a view for saving; load into the program's own tensors")

    def _check_copies_agree(self, route: Route, box: Box, expected: Array) -> None:
        for name, view in self._views.items():
            if view.boxes and self._read(Route(name), box).tobytes() != expected.tobytes():
                raise MismatchError(f"{name} and {route.state_name} differ, so they cannot both be {self._name}")

    def _read(self, route: Route, box: Box) -> Array:
        view = self._views[route.state_name]
        trace = route.trace(box)
        state_box = trace[0]
        array = view.read(state_box)
        if array.shape != state_box.size or array.itemsize != dtypes.itemsize(view.dtype):
            raise PlatformError(
                f"asked for {view.dtype}{list(state_box.size)} of {route.state_name}, the backend gave "
                f"{array.dtype}{list(array.shape)}; this is a fault in its plugin"
            )
        array = route.arrange(dtypes.as_raw(np.asarray(array)), trace)
        if view.dtype == self.dtype:
            return array
        return cast(array, view.dtype, self.dtype, route.state_name)
