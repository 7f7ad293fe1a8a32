"""Grows a fresh object's contents into the structure that the checkpoint has for them.

A fresh object's `state_dict` may lack what a running one has, such as a list of past losses, and the other way round.
"""

import copy
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from hyperpar.layout import Box
from hyperpar.metadata import Metadata
from hyperpar.platform import Kept, TensorView, get_platform
from hyperpar.platform.dispatch import Dispatcher
from hyperpar.state.containers import is_plain
from hyperpar.state.names import NamePredicate
from hyperpar.state.paths import Position, key_text
from hyperpar.state.stored_structure import StoredNode, StoredStructure
from hyperpar.state.trees import as_sequence
from hyperpar.state.walker import STORED_VALUE

_ABSENT = object()
_DICTS = (dict, OrderedDict, defaultdict, Counter)


class Grower:
    """Makes new containers and new tensors where the checkpoint has more. The program's own are never changed.

    Args:
        metadata: The checkpoint, under the state's names.
        structure: Its structure.
        dispatcher: Recognises the state's tensors.
        ignore: Names that stay as they are.
        adopts_shapes: Whether any tensor may take the stored shape. Otherwise only an empty one may.
    """

    def __init__(
        self,
        metadata: Metadata,
        structure: StoredStructure,
        dispatcher: Dispatcher,
        ignore: NamePredicate,
        adopts_shapes: bool,
    ) -> None:
        self._metadata = metadata
        self._structure = structure
        self._dispatcher = dispatcher
        self._ignore = ignore
        self._always_adopts_shapes = adopts_shapes
        self._adopts_shapes = adopts_shapes
        """Whether the tensors of the place that is being grown do."""
        self._scalars_by_identity: dict[Hashable, dict[str, Any]] = {}
        """For each scalar of the state, the tensor that takes each stored one that is meant for it."""

    def grown(self, own: Any, position: Position, *, any_shape: bool = False) -> Any:
        """`own` with a place for everything that is stored at its position; `own` itself if it needs none."""
        name = position.name
        if name and self._ignore(name):
            return own
        if name in self._metadata.values and is_plain(own):
            return STORED_VALUE if position.in_object else own
        self._adopts_shapes = any_shape or self._always_adopts_shapes
        if name in self._metadata.tensors and position.in_object:
            return self._leaf(own, name)
        # Outside an object, the program says where it wants tensors, and on which device.
        stored = self._structure.under(name, with_tensors=position.in_object)
        if not stored.children:
            return own
        return self._merge(own, stored, name, is_outermost=True)

    def _merge(self, own: Any, stored: StoredNode, name: str, *, is_outermost: bool = False) -> Any:
        if stored.leaf_name is not None:
            return self._leaf(own, stored.leaf_name)

        stored = _ordered_like(own, _keyed_like(own, stored))
        own_children: dict[Any, Any] = {}
        if type(own) in (list, tuple) and stored.kind != "dict":
            own_children = dict(enumerate(own))
        elif type(own) in _DICTS and stored.kind == "dict":
            own_children = own
        elif own is not _ABSENT and not is_plain(own):
            return own

        merged = {}
        for key, stored_child in stored.children.items():
            child = self._merge(own_children.get(key, _ABSENT), stored_child, _child_name(name, key))
            if child is not _ABSENT:
                merged[key] = child
        # What only the state has stays, to be reported as missing, unless it is just part of a nested plain value.
        for key, child in own_children.items():
            if key in stored.children:
                continue
            if is_outermost or not is_plain(child) or self._holds_ignored(child, _child_name(name, key)):
                merged[key] = child

        if stored.kind == "dict":
            rebuilt = copy.copy(own_children)  # keeps the subclass and its attributes
            rebuilt.clear()
            rebuilt.update(merged)
            return rebuilt
        sequence = as_sequence(stored.kind, merged)
        return own if sequence is None else sequence

    def _holds_ignored(self, own: Any, name: str) -> bool:
        """A save may have left out a plain value on request. That does not mean that the object had dropped it."""
        children = own.items() if type(own) in _DICTS else ()
        return self._ignore(name) or any(self._holds_ignored(child, _child_name(name, key)) for key, child in children)

    def _leaf(self, own: Any, name: str) -> Any:
        if self._ignore(name):
            return own
        if isinstance(own, Kept):
            return self._first_tensor(own, name)
        is_tensor_or_object = own is not _ABSENT and not is_plain(own)
        if is_tensor_or_object:
            return self._fitting_tensor(own, name)
        if name in self._metadata.values:
            return STORED_VALUE
        return self._new_tensor(own, name)

    def _first_tensor(self, place: Kept, name: str) -> Any:
        """A tensor like the stored one, for a place that holds none yet; `place` itself if none can be made."""
        view = self._dispatcher.view_tensor(place.value)
        if view is None or name not in self._metadata.tensors:
            return place
        tensor = self._replacement(place.value, view, name)
        return place if tensor is place.value else tensor

    def _new_tensor(self, own: Any, name: str) -> Any:
        """A tensor like the stored one; `own` if the checkpoint does not say how to make one."""
        origin = self._metadata.origins.get(name)
        # Only the state can say how a sharded tensor is to be cut.
        if origin is None or name in self._metadata.sharded:
            return own
        imported = {platform.name: platform for platform in self._dispatcher.platforms}
        platform = imported.get(origin.platform or "") or get_platform("numpy")
        return platform.new_tensor(*self._metadata.tensors[name])

    def _fitting_tensor(self, own: Any, name: str) -> Any:
        """`own`, unless a new tensor has to take its place."""
        view = self._dispatcher.view_tensor(own)
        stored = self._metadata.tensors.get(name)
        if view is None or stored is None:
            return own
        if view.shape != stored.shape:
            # A fresh object may hold an empty tensor where a running one has collected something.
            may_adopt_shape = self._adopts_shapes or 0 in view.shape
            return self._replacement(own, view, name) if may_adopt_shape else own

        # A fresh object may also hold one zero in two places, where a running one has two numbers.
        may_be_shared_scalar = not view.shape and view.identity is not None and not view.immutable
        if not may_be_shared_scalar or view.dtype != stored.dtype:
            return own
        stored_name = self._metadata.ties.get(name, name)
        scalars = self._scalars_by_identity.setdefault(view.identity, {stored_name: own})
        if stored_name not in scalars:
            scalars[stored_name] = self._replacement(own, view, name)
        return scalars[stored_name]

    def _replacement(self, own: Any, view: TensorView, name: str) -> Any:
        """A tensor like the stored one, on the device of `own`; `own` itself if either is sharded."""
        platform = self._dispatcher.owner(own)
        is_whole = 0 in view.shape or view.boxes == (Box.whole(view.shape),)
        if platform is None or not is_whole or name in self._metadata.sharded:
            return own
        shape, dtype = self._metadata.tensors[name]
        return platform.new_tensor_beside(own, shape, dtype)


def _child_name(name: str, key: Any) -> str:
    return f"{name}.{key_text(key)}" if name else key_text(key)


def _ordered_like(own: Any, stored: StoredNode) -> StoredNode:
    """If the checkpoint does not say how tensors and plain values alternated, the object's own order is the best guide.

    It must agree with what the checkpoint does say, which is the order of the values, and that of the tensors.
    """
    if stored.is_ordered or type(own) not in _DICTS or own.keys() != stored.children.keys():
        return stored
    values_first = sorted(own, key=lambda key: not stored.children[key].holds_values)
    if values_first != list(stored.children):
        return stored
    return replace(stored, children={key: stored.children[key] for key in own})


def _keyed_like(own: Any, stored: StoredNode) -> StoredNode:
    """Other tools store every key as text, and do not tell a tuple from a list, or a list from a numbered dict."""
    if type(own) not in (list, tuple, *_DICTS) or not own:
        return stored
    stored_keys = {key_text(key): key for key in stored.children}
    if len(stored_keys) < len(stored.children):  # such as 1 and "1", which only their types tell apart
        return stored

    keys = list(own) if isinstance(own, dict) else list(range(len(own)))
    own_keys = {key_text(key): key for key in keys}
    is_numbered = all(type(key) is int for key in keys)
    if is_numbered and all(text.removeprefix("-").isdecimal() for text in stored_keys):
        own_keys |= {text: int(text) for text in stored_keys}
    elif not isinstance(own, dict) or own_keys.keys().isdisjoint(stored_keys):
        return stored

    kind = "dict" if isinstance(own, dict) else type(own).__name__
    children = {own_keys.get(text, key): stored.children[key] for text, key in stored_keys.items()}
    return replace(stored, kind=kind, children=children)
