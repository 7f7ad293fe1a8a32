"""Stored tensors as views of the program's tensors, for saving."""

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
    """`prepared` is shared by the views of one state, since several may read the same tensor."""

    def __init__(self, leaf: MappedLeaf, tensors: Mapping[str, TensorView], prepared: set[str]) -> None:
        self._name, self._prepared = leaf.name, prepared
        self._views = views = {route.state_name: tensors[route.state_name] for route in leaf.routes}
        self._is_copy = leaf.kind is LeafKind.SCALAR_SLOT
        routes = [Route(origin) for origin in views] if self._is_copy else leaf.routes
        self._routes = {
            box: route for route in routes for held in views[route.state_name].boxes for box in route.project(held)
        }
        self.shape, self.dtype = () if self._is_copy else leaf.shape or (), leaf.dtype
        self.boxes = tuple(sorted(self._routes))
        # A cast makes a copy, so it asks to be read a slab at a time.
        self.on_host = all(view.on_host and view.dtype == leaf.dtype for view in views.values())
        self.stable = all(view.stable for view in views.values())
        if all(view.identity is not None for view in views.values()):
            keys = {origin: (view.identity, view.shape, view.dtype, view.boxes) for origin, view in views.items()}
            self.identity = tuple((keys[route.state_name], route.transforms) for route in routes)

    def check_readable(self) -> None:
        for view in self._views.values():
            view.check_readable()

    def prepare_read(self) -> None:
        for origin, view in self._views.items():
            if origin not in self._prepared:
                self._prepared.add(origin)
                view.prepare_read()

    def read(self, box: Box) -> Array:
        route = self._routes.get(box) or next(route for held, route in self._routes.items() if held.contains(box))
        array = self._read(route, box)
        for origin, view in self._views.items() if self._is_copy else ():
            if view.boxes and self._read(Route(origin), box).tobytes() != array.tobytes():
                raise MismatchError(f"{origin} and {route.state_name} differ, so they cannot both be {self._name}")
        return array

    def load(self, fill: Fill) -> Any:
        raise PlatformError(f"{self._name} is a view for saving; load into the program's own tensors")

    def _read(self, route: Route, box: Box) -> Array:
        view, trace = self._views[route.state_name], route.trace(box)
        array = view.read(trace[0])
        if array.shape != trace[0].size or array.itemsize != dtypes.itemsize(view.dtype):
            raise PlatformError(
                f"asked for {view.dtype}{list(trace[0].size)} of {route.state_name}, the backend gave "
                f"{array.dtype}{list(array.shape)}; this is a fault in its plugin"
            )
        array = route.arrange(dtypes.as_raw(np.asarray(array)), trace)
        return array if view.dtype == self.dtype else cast(array, view.dtype, self.dtype, route.state_name)
