"""Asks the imported frameworks what an object is."""

from typing import Any

from hyperpar.platform.optimizers import OptimizerView
from hyperpar.platform.protocol import Platform
from hyperpar.platform.registry import imported_platforms
from hyperpar.platform.sharded import Sharded, ShardedView
from hyperpar.platform.views import Branch, TensorView


class Dispatcher:
    """Make one for each walk over a state: a framework may have been imported since the last."""

    def __init__(self) -> None:
        self.platforms = imported_platforms()
        self._owners: dict[type, Platform] = {}

    def view_tensor(self, value: Any) -> TensorView | None:
        owner = self._owners.get(type(value))
        if owner is not None:
            return owner.view_tensor(value)
        if isinstance(value, TensorView):
            return value
        if isinstance(value, Sharded):
            return ShardedView(value, self.view_tensor)
        for platform in self.platforms:
            view = platform.view_tensor(value)
            if view is not None:
                self._owners[type(value)] = platform
                return view
        return None

    def owner(self, tensor: Any) -> Platform | None:
        """The platform of a tensor that `view_tensor` has seen."""
        return self._owners.get(type(tensor))

    def owner_names(self) -> list[str]:
        return sorted({platform.name for platform in self._owners.values()})

    def view_optimizer(self, value: Any) -> OptimizerView | None:
        return next((view for platform in self.platforms if (view := platform.view_optimizer(value)) is not None), None)

    def expand(self, value: Any) -> Branch | None:
        return next((branch for platform in self.platforms if (branch := platform.expand(value)) is not None), None)
