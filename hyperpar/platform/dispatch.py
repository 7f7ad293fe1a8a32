"""Asks the imported frameworks what an object is."""

from collections.abc import Sequence
from typing import Any

from hyperpar.platform.encodings import Encoding
from hyperpar.platform.optimizers import OptimizerView
from hyperpar.platform.protocol import Platform
from hyperpar.platform.registry import imported_platforms
from hyperpar.platform.sharded import Sharded, ShardedView
from hyperpar.platform.views import Branch, TensorView


class Dispatcher:
    """Passes each object of a state to the platform that recognises it.

    Make one for each walk over a state, because a framework may have been imported since the last.

    Attributes:
        platforms: The platforms that it asks, in order.

    Examples:
        >>> import numpy as np
        >>> view = Dispatcher().view_tensor(np.zeros((2, 3), np.float32))
        >>> view.shape, view.dtype
        ((2, 3), 'float32')
    """

    def __init__(self) -> None:
        self.platforms = imported_platforms()
        self._owner_by_class: dict[type, Platform] = {}

    def view_tensor(self, value: Any) -> TensorView | None:
        """Describes a tensor.

        Args:
            value: Any object of a state.

        Returns:
            A view of `value` if it is a tensor or a `Sharded`, `value` itself if it is a view, and otherwise `None`.

        Raises:
            InvalidValueError: It is a tensor that hyperpar cannot handle, for example because of its dtype.
        """
        owner = self._owner_by_class.get(type(value))
        if owner is not None:
            return owner.view_tensor(value)
        if isinstance(value, Sharded):
            return ShardedView(value, self.view_tensor)
        if isinstance(value, TensorView):
            return value

        for platform in self.platforms:
            view = platform.view_tensor(value)
            if view is not None:
                self._owner_by_class[type(value)] = platform
                return view
        return None

    def outline(self, value: Any) -> TensorView | None:
        """Describes a tensor's shape and shards, even if it is stored as several others, as a quantized weight is.

        Args:
            value: Any object of a state.

        Returns:
            A view of `value`, which may have no data to read, or `None` if it is no tensor.
        """
        view = self.view_tensor(value)
        branch = self.expand(value) if view is None else None
        if branch is None:
            return view
        return next((child.tensor for child in branch.children.values() if isinstance(child, Encoding)), None)

    def owner(self, tensor: Any) -> Platform | None:
        """Says which platform a tensor belongs to.

        Args:
            tensor: An object that `view_tensor` has seen.

        Returns:
            The platform that made its view, or `None` if no platform did.
        """
        return self._owner_by_class.get(type(tensor))

    def owner_names(self) -> list[str]:
        """Lists the platforms whose tensors `view_tensor` has seen.

        Returns:
            Their names, sorted.
        """
        return sorted({platform.name for platform in self._owner_by_class.values()})

    def view_optimizer(self, value: Any) -> OptimizerView | None:
        """Describes an optimizer.

        Args:
            value: Any object of a state.

        Returns:
            A view of `value`, or `None` if no platform takes it for an optimizer.
        """
        for platform in self.platforms:
            view = platform.view_optimizer(value)
            if view is not None:
                return view
        return None

    def expand(self, value: Any) -> Branch | None:
        """Takes a framework's container apart.

        Args:
            value: Any object of a state.

        Returns:
            The contents of `value`, or `None` if no platform takes it for one of its containers.
        """
        for platform in self.platforms:
            branch = platform.expand_state(value)
            if branch is not None:
                return branch
        return None


def main_platform_name(names: Sequence[str]) -> str | None:
    """Says whose most tensors probably are, in a state that has those of several platforms.

    Args:
        names: The platforms' names, sorted.

    Returns:
        The last that is a framework's, or NumPy's if that is the only one. `None` if there are no names.
    """
    frameworks = [name for name in names if name != "numpy"]
    return (frameworks or names)[-1] if names else None
