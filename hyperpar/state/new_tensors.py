"""Makes the tensors that a checkpoint has and the target of a load lacks."""

from collections.abc import Hashable
from typing import Any

from hyperpar.layout import Box
from hyperpar.metadata import Metadata
from hyperpar.platform import Platform, TensorView, get_platform
from hyperpar.platform.dispatch import Dispatcher, main_platform_name


class TensorMaker:
    """Each method returns None where no tensor can be made. Only a state can say how a sharded one is to be cut.

    Attributes:
        guessed: The platform of each tensor that was made without the checkpoint's word on whose it was.
    """

    def __init__(self, metadata: Metadata, dispatcher: Dispatcher) -> None:
        self._metadata = metadata
        self._dispatcher = dispatcher
        self._imported = {platform.name: platform for platform in dispatcher.platforms}
        self._main_platform = main_platform_name(dispatcher.owner_names())
        self.guessed: dict[str, str] = {}
        self._scalars_by_identity: dict[Hashable, dict[str, Any]] = {}
        """For each scalar of the state, the tensor that takes each stored one that is meant for it."""

    def can_make(self, name: str) -> bool:
        metadata = self._metadata
        if name in metadata.sharded or name in metadata.per_rank:
            return False
        return name in metadata.origins or bool(metadata.containers) or metadata.tensor_platform is not None

    def new(self, name: str, sibling: Any = None) -> Any:
        """A tensor like the stored one. It is on the device of `sibling`, if that is a tensor of its framework."""
        if not self.can_make(name):
            return None
        platform = self._platform(name)
        shape, dtype = self._metadata.tensors[name]
        view = None if sibling is None else self._dispatcher.view_tensor(sibling)
        if view is not None and _is_whole(view) and self._dispatcher.owner(sibling) is platform:
            return platform.new_tensor_beside(sibling, shape, dtype)
        return platform.new_tensor(shape, dtype)

    def in_place_of(self, own: Any, view: TensorView, name: str) -> Any:
        """A tensor like the stored one, of the framework of `own` and on its device."""
        platform = self._dispatcher.owner(own)
        if platform is None or not _is_whole(view) or name in self._metadata.sharded:
            return None
        shape, dtype = self._metadata.tensors[name]
        return platform.new_tensor_beside(own, shape, dtype)

    def untied(self, own: Any, view: TensorView, name: str) -> Any:
        """A fresh object may hold one zero in two places, where a running one has two numbers."""
        may_be_shared_scalar = not view.shape and view.identity is not None and not view.immutable
        if not may_be_shared_scalar or view.dtype != self._metadata.tensors[name].dtype:
            return None
        stored_name = self._metadata.ties.get(name, name)
        scalars = self._scalars_by_identity.setdefault(view.identity, {stored_name: own})
        if stored_name not in scalars:
            scalars[stored_name] = self.in_place_of(own, view, name)
        return scalars[stored_name]

    def _platform(self, name: str) -> Platform:
        origin = self._metadata.origins.get(name)
        if origin is not None:
            return self._imported.get(origin.platform or "") or get_platform("numpy")
        if self._metadata.tensor_platform in self._imported:
            return self._imported[self._metadata.tensor_platform]
        platform = self._imported.get(self._main_platform or "") or get_platform("numpy")
        self.guessed[name] = platform.name
        return platform


def _is_whole(view: TensorView) -> bool:
    return 0 in view.shape or view.boxes == (Box.whole(view.shape),)
