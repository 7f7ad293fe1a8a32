"""Grows a fresh object's contents into the structure that the checkpoint has for them.

A fresh object's `state_dict` may lack what a running one has, such as a list of past losses, and the other way round.
"""

from collections import defaultdict, deque
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec

from hyperpar.metadata import Metadata
from hyperpar.platform.dispatch import Dispatcher
from hyperpar.platform.reviving import Reviver, lacking_class_note
from hyperpar.state.containers import NAMESPACES, container_kind, expand_container, has_fixed_fields, is_vacant
from hyperpar.state.holdings import Holdings, holdings_of
from hyperpar.state.names import NamePredicate, some_names
from hyperpar.state.new_containers import (
    DICT_CLASS_NAMES,
    PLAIN_CLASSES,
    Build,
    builder_like,
    builder_of_stored_class,
    plain_builder,
)
from hyperpar.state.new_tensors import TensorMaker
from hyperpar.state.nodes import ContainerNode, KeptNode, Node, OpenNode, TensorNode, ValueNode
from hyperpar.state.paths import Position, key_text
from hyperpar.state.stored_structure import StoredNode, StoredStructure
from hyperpar.state.walker import Walker

RESIZED = "it held tensors already, and now has as many items as the checkpoint's"
_ADDED_SINCE = "the checkpoint has no such attribute, so the namespace keeps its own"


class Freedom(NamedTuple):
    """What a load may do to the tensors of one place. Plain values always follow the checkpoint."""

    makes_tensors: bool = True
    drops_tensors: bool = False
    any_shape: bool = False
    """Whether a tensor may take the stored shape. Otherwise only an empty one may."""
    any_dtype: bool = False
    """Whether a tensor that may take the stored shape also takes the stored dtype, where only that differs."""


class Grower:
    """Makes nodes for what only the checkpoint has, and leaves out what it no longer has. No object is changed.

    Args:
        metadata: The checkpoint, under the state's names.
        structure: Its structure.
        walker: Makes the nodes of new tensors.
        dispatcher: Recognises the state's tensors.
        reviver: Knows the target's classes.
        ignore: Names that stay as they are.
        parameters: The names of the tensors that the target's optimizers update.
    """

    def __init__(
        self,
        metadata: Metadata,
        structure: StoredStructure,
        walker: Walker,
        dispatcher: Dispatcher,
        reviver: Reviver,
        ignore: NamePredicate,
        parameters: Collection[str],
    ) -> None:
        self._metadata = metadata
        self._structure = structure
        self._walker = walker
        self._dispatcher = dispatcher
        self._reviver = reviver
        self._ignore = ignore
        self._parameters = parameters
        self.tensor_maker = TensorMaker(metadata, dispatcher)
        self._notes: dict[str, str] = {}

    def grown(self, node: OpenNode, freedom: Freedom) -> OpenNode:
        """An open place with a node for everything that is stored there; `node` itself if it needs no change."""
        position = node.position
        name = position.name
        if name and self._ignore(name):
            return node
        is_deque = isinstance(node.original, deque)
        if not position.in_object and not is_deque:
            # Outside an object, None or an empty container may stand for another rank's tensors.
            freedom = Freedom(makes_tensors=False)

        if name in self._metadata:
            stored = StoredNode(name, holds_values=name in self._metadata.values)
        else:
            sees_tensors = freedom.makes_tensors or isinstance(node.original, NAMESPACES)
            stored = self._structure.under(name, with_tensors=sees_tensors)
            if not stored.children and not self._structure.is_hollow(name):
                return node
            if node.is_contents and stored.is_object:  # the object is there already, and needs no making
                stored = replace(stored, class_name=self._structure.contents_class_name(name), is_object=False)
        inner = self.merge(node.inner, stored, position, freedom, is_outermost=True)
        return node if inner is node.inner or inner is None else msgspec.structs.replace(node, inner=inner)

    def merge(
        self,
        own: Node | None,
        stored: StoredNode,
        position: Position,
        freedom: Freedom,
        *,
        is_outermost: bool = False,
        sibling: Any = None,
    ) -> Node | None:
        """The node for one place, given what the state has there, if anything. None if it stays absent.

        Args:
            own: What the state has there.
            stored: What the checkpoint has there.
            position: The place.
            freedom: What may happen to its tensors.
            is_outermost: Whether it is the whole of an open place, whose keys say what kind of object this is.
            sibling: One of the state's tensors, on whose device new ones are made.
        """
        if isinstance(own, OpenNode) and not own.position.in_object:
            inner = self.merge(own.inner, stored, position, freedom, sibling=sibling)
            return own if inner is own.inner else inner
        if stored.leaf_name is not None:
            return self._leaf(own, Position(stored.leaf_name, position.path, position.in_object), freedom, sibling)
        if own is not None and not isinstance(own, ContainerNode | ValueNode):
            return own
        return self._container(own, stored, position, freedom, is_outermost, sibling)

    def note(self, name: str, text: str) -> None:
        self._notes[name or "the state"] = text

    def notes(self) -> list[str]:
        """A line for each distinct thing that was guessed, or could not be restored as it was."""
        for name, platform in self.tensor_maker.guessed.items():
            self.note(name, f"made as a tensor of {platform}, since the checkpoint names no framework that is imported")
        return grouped_notes(self._notes.items())

    def holdings(self, node: Node) -> Holdings:
        return holdings_of(node, self._ignore, self._parameters)

    def _leaf(self, own: Node | None, position: Position, freedom: Freedom, sibling: Any) -> Node | None:
        name = position.name
        if self._ignore(name):
            return own
        if name in self._metadata.values:
            return self._value(own, position, freedom)
        if not freedom.makes_tensors:
            return own
        if isinstance(own, TensorNode | KeptNode):
            tensor = self._fitting_tensor(own, name, freedom)
            if tensor is own.original:
                return own
        elif own is None or self.holdings(own).are_values:
            tensor = self.tensor_maker.new(name, sibling)
        else:
            return own
        return own if tensor is None else self._walker.walk(tensor, position)

    def _value(self, own: Node | None, position: Position, freedom: Freedom) -> Node | None:
        """The node keeps the state's own value, which says what classes the stored one is to have."""
        name = position.name
        if own is None:
            return ValueNode(name, None, position.value_origin())
        if not isinstance(own, ContainerNode | TensorNode):
            return own
        holdings = self.holdings(own)
        if holdings.are_values:
            return ValueNode(name, own.original, position.value_origin())

        was_unset = isinstance(own, TensorNode) and self._metadata.values[name] is None
        was_emptier = isinstance(own, ContainerNode) and _is_collection(own.original)
        if not (was_unset or was_emptier) or not self._may_drop(holdings, own.original, freedom):
            return own
        if not isinstance(own.original, deque):
            self.note(name, "the checkpoint has no tensors there, so the state's own were dropped")
        return ValueNode(name, None, position.value_origin())

    def _fitting_tensor(self, own: TensorNode | KeptNode, name: str, freedom: Freedom) -> Any:
        """A new tensor, if one has to take the place of the state's own."""
        if isinstance(own, KeptNode):  # it holds the place of a tensor that the object does not have yet
            view = self._dispatcher.view_tensor(own.original)
            return None if view is None else self.tensor_maker.in_place_of(own.original, view, name)
        stored = self._metadata.tensors[name]
        adopts_dtype = freedom.any_dtype and own.view.dtype != stored.dtype
        if own.view.shape == stored.shape and not adopts_dtype:
            return self.tensor_maker.untied(own.original, own.view, name)
        # A fresh object may hold an empty tensor where a running one has collected something.
        may_adopt_shape = freedom.any_shape or 0 in own.view.shape
        if not may_adopt_shape or self.holdings(own).are_fixed:
            return None
        return self.tensor_maker.in_place_of(own.original, own.view, name)

    def _container(
        self,
        own: ContainerNode | ValueNode | None,
        stored: StoredNode,
        position: Position,
        freedom: Freedom,
        is_outermost: bool,
        sibling: Any,
    ) -> Node | None:
        holder = None if own is None else own.original
        own_children = self._own_children(own, position)
        stored = _ordered_like(own_children, _keyed_like(holder, own_children, stored))
        if not _can_hold(holder, stored):
            if own is not None and not self.holdings(own).are_values:
                return own
            holder = None
            own_children = {}

        freedom = self._freedom_of_items(holder, own_children, stored, position.name, freedom)
        sibling = next((child.original for child in own_children.values() if type(child) is TensorNode), sibling)
        children = self._stored_children(holder, own_children, stored, position, freedom, sibling)
        if stored.children and not children:
            return own
        for key, child in own_children.items():
            if key not in children:
                staying = self._unstored_child(holder, key, child, freedom, is_outermost)
                children |= {} if staying is None else {key: staying}

        if stored.kind != "dict":
            if children.keys() != set(range(len(children))):
                return own
            children = {index: children[index] for index in range(len(children))}
        original = None if own is None else own.original
        build = self._builder(holder, stored, children, position.name)
        return ContainerNode(position.name, original, children, build, is_settled=False, may_change=False)

    def _freedom_of_items(
        self, holder: Any, own_children: Mapping[Any, Node], stored: StoredNode, name: str, freedom: Freedom
    ) -> Freedom:
        """The items of a deque, or of a list of another length, are not those that were saved, and may differ."""
        if isinstance(holder, deque) and freedom.makes_tensors:
            return Freedom(drops_tensors=True, any_shape=True)
        is_resized = isinstance(holder, list) and len(own_children) != len(stored.children)
        if not is_resized or not freedom.drops_tensors or freedom.any_shape:
            return freedom
        if not all(self.holdings(child).are_values for child in own_children.values()):
            self.note(name, RESIZED)
        return freedom._replace(any_shape=True)

    def _own_children(self, own: ContainerNode | ValueNode | None, position: Position) -> Mapping[Any, Node]:
        if isinstance(own, ContainerNode):
            return own.children
        branch = None if own is None else expand_container(own.original)
        if own is None or branch is None:
            return {}
        kind = container_kind(own.original)
        return {key: self._walker.walk(item, position.child(kind, key)) for key, item in branch.children.items()}

    def _stored_children(
        self,
        holder: Any,
        own_children: Mapping[Any, Node],
        stored: StoredNode,
        position: Position,
        freedom: Freedom,
        sibling: Any,
    ) -> dict[Any, Node]:
        children = {}
        own_key = next(iter(own_children), None)
        for key, stored_child in stored.children.items():
            own = own_children.get(key)
            has_no_such_field = own is None and has_fixed_fields(type(holder))
            if not has_no_such_field and (freedom.makes_tensors or not stored_child.holds_tensors):
                own = self.merge(own, stored_child, position.child(stored.kind, key), freedom, sibling=sibling)
            if own is not None:
                children[self._reviver.revive(key, own_key, lambda text: self.note(position.name, text))] = own
        return children

    def _unstored_child(self, holder: Any, key: Any, child: Node, freedom: Freedom, is_outermost: bool) -> Node | None:
        """What becomes of a child that only the state has. One that stays as it is will be reported as missing."""
        holdings = self.holdings(child)
        if isinstance(holder, NAMESPACES) and holdings.are_values:
            return KeptNode(holdings.name, vars(holder)[key], _ADDED_SINCE)
        if _is_collection(holder) and self._may_drop(holdings, holder, freedom):
            if not holdings.are_values and not isinstance(holder, deque):
                self.note(holdings.name, "dropped, since the checkpoint's list or dict has no such item")
            return None
        keys_are_fixed = container_kind(holder) == "dict" and (is_outermost or has_fixed_fields(type(holder)))
        return None if holdings.are_values and not keys_are_fixed else child

    def _may_drop(self, holdings: Holdings, holder: Any, freedom: Freedom) -> bool:
        may_lose_tensors = freedom.drops_tensors or isinstance(holder, deque)
        return holdings.are_values or (may_lose_tensors and not holdings.are_fixed)

    def _builder(self, holder: Any, stored: StoredNode, keys: Collection[Any], name: str) -> Build:
        says_nothing = holder is None or (type(holder) in PLAIN_CLASSES.values() and not holder)
        if not says_nothing:
            return builder_like(holder, stored, keys)
        if holder is not None and stored.class_name in DICT_CLASS_NAMES:  # the state's own dict is as good
            return dict
        build = builder_of_stored_class(stored, keys, self._reviver)
        if build is None:
            self.note(name, lacking_class_note(stored.class_name or "", PLAIN_CLASSES[stored.kind]))
        return build or plain_builder(stored.kind)


def grouped_notes(notes: Collection[tuple[str, str]]) -> list[str]:
    """Takes pairs of a name and a text, and gives one line for each distinct text."""
    names_by_text: dict[str, dict[str, None]] = {}
    for name, text in notes:
        names_by_text.setdefault(text, {})[name] = None
    return [f"{some_names(list(names))}: {text}" for text, names in names_by_text.items()]


def _is_collection(holder: Any) -> bool:
    """Whether a container is one whose items come and go. The keys of a plain dict may be a model's parameters."""
    return isinstance(holder, list | deque | defaultdict)


def _can_hold(holder: Any, stored: StoredNode) -> bool:
    if expand_container(holder) is None:
        return False
    own_kind = container_kind(holder)
    if is_vacant(holder):
        return own_kind == stored.kind
    return (own_kind == "dict") == (stored.kind == "dict")


def _ordered_like(own_children: Mapping[Any, Node], stored: StoredNode) -> StoredNode:
    """If the checkpoint does not say how tensors and plain values alternated, the object's own order is the best guide.

    It must agree with what the checkpoint does say, which is the order of the values, and that of the tensors.
    """
    if stored.is_ordered or own_children.keys() != stored.children.keys():
        return stored
    values_first = sorted(own_children, key=lambda key: not stored.children[key].holds_values)
    if values_first != list(stored.children):
        return stored
    return replace(stored, children={key: stored.children[key] for key in own_children})


def _keyed_like(holder: Any, own_children: Mapping[Any, Node], stored: StoredNode) -> StoredNode:
    """Other tools store every key as text, and do not tell a tuple from a list, or a list from a numbered dict."""
    kind = container_kind(holder)
    is_special_sequence = kind != "dict" and type(holder) not in (list, tuple)
    if not own_children and not is_special_sequence:
        return stored
    stored_keys = {key_text(key): key for key in stored.children}
    if len(stored_keys) < len(stored.children):  # such as 1 and "1", which only their types tell apart
        return stored

    own_keys = {key_text(key): key for key in own_children}
    is_numbered = all(type(key) is int for key in own_children)
    if is_numbered and all(text.removeprefix("-").isdecimal() for text in stored_keys):
        own_keys |= {text: int(text) for text in stored_keys}
    elif kind != "dict" or own_keys.keys().isdisjoint(stored_keys):
        return stored
    children = {own_keys.get(text, key): stored.children[key] for text, key in stored_keys.items()}
    return replace(stored, kind=kind, children=children)
