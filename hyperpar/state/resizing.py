"""Fits a state's own containers to the checkpoint, outside the objects whose contents grow.

There, None or an empty container may stand for another rank's tensors, and a dict may hold a model's parameters. So
this takes only what no rank has asked for, and only where the container is no model.
"""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

import msgspec

from hyperpar.metadata import Metadata, enclosing_names
from hyperpar.platform.reviving import Reviver
from hyperpar.state.containers import NAMESPACES, container_kind, has_fixed_fields, is_model, is_vacant
from hyperpar.state.growing import RESIZED, Freedom, Grower
from hyperpar.state.leaves import leaves_of
from hyperpar.state.new_containers import can_make_classes
from hyperpar.state.nodes import ContainerNode, Node, OpenNode, ParentNode, TensorNode, ValueNode
from hyperpar.state.paths import Position, key_text
from hyperpar.state.stored_structure import StoredNode, StoredStructure

_ANY_ITEMS = Freedom(drops_tensors=True)


class Resizer:
    """Grows and shrinks containers.

    Args:
        metadata: The checkpoint, under the state's names.
        structure: Its structure.
        grower: Makes the nodes.
        reviver: Knows the target's classes.
        spare: The stored names that no rank has asked for.
    """

    def __init__(
        self, metadata: Metadata, structure: StoredStructure, grower: Grower, reviver: Reviver, spare: Collection[str]
    ) -> None:
        self._metadata = metadata
        self._structure = structure
        self._grower = grower
        self._reviver = reviver
        self._spare = spare
        self._has_spare = {place for name in spare for place in enclosing_names(name)}
        self._fitted_names: set[str] = set()

    def resized(self, node: Node, position: Position) -> Node:
        """The node with its containers fitted; `node` itself if none needs that."""
        is_open = isinstance(node, OpenNode) and not node.position.in_object
        inner = node.inner if isinstance(node, OpenNode) and is_open else node
        if not isinstance(inner, ValueNode | ParentNode) or is_model(inner.original):
            return node

        fitted = self._as_a_whole(inner, position)
        if fitted is not None and fitted is not inner:
            self._fitted_names.add(position.name)
            # An open place puts the result into the program's own container, where that can take it.
            return OpenNode(position, inner.original, fitted)
        fitted = self._with_resized_children(inner, position) if isinstance(inner, ParentNode) else inner
        if fitted is inner:
            return node
        return OpenNode(position, inner.original, fitted) if is_open else fitted

    def has_fitted(self, node: OpenNode) -> bool:
        """Whether `resized` has made this place, which then needs to grow no further."""
        return not node.position.in_object and node.position.name in self._fitted_names

    def _with_resized_children(self, node: ParentNode, position: Position) -> Node:
        is_container = isinstance(node, ContainerNode)
        kind = container_kind(node.original) if is_container else "dict"
        # The root is the whole state, where a parameter may well sit beside a best result that is still None.
        has_gaps = is_container and bool(position.path) and self._is_part_of_a_model(node)
        children = {}
        for key, child in node.children.items():
            child_position = position if key == "" and not is_container else position.child(kind, key)
            if isinstance(child, TensorNode) and is_container:
                children[key] = self._tensor(child, child_position, node.original)
            elif has_gaps and _is_vacancy(child):
                children[key] = child
            else:
                children[key] = self.resized(child, child_position)
        is_unchanged = all(children[key] is child for key, child in node.children.items())
        return node if is_unchanged else msgspec.structs.replace(node, children=children, is_settled=False)

    def _is_part_of_a_model(self, node: ParentNode) -> bool:
        """Whether it holds parameters, or numbered layers. Then an empty place is a part that the model lacks here."""
        if not any(map(_is_vacancy, node.children.values())):
            return False
        is_numbered = not isinstance(node.original, tuple) and all(key_text(key).isdecimal() for key in node.children)
        for child in node.children.values():
            holdings = self._grower.holdings(child)
            is_parameter = isinstance(child, TensorNode) and holdings.are_fixed and bool(holdings.name)
            is_layer = is_numbered and isinstance(child, ParentNode) and not holdings.are_values
            if is_parameter or is_layer:
                return True
        return False

    def _tensor(self, node: TensorNode, position: Position, holder: Any) -> Node:
        has_collected = 0 in node.view.shape and node.name in self._metadata.tensors
        may_have_been_unset = node.name in self._metadata.values and _may_be_unset(holder)
        if not has_collected and not may_have_been_unset:
            return node
        return self._grower.merge(node, StoredNode(node.name), position, _ANY_ITEMS) or node

    def _as_a_whole(self, node: ValueNode | ParentNode, position: Position) -> Node | None:
        """The node after the pattern of the checkpoint; None if it has to keep its own."""
        name = position.name
        is_root = not position.path
        if not self._is_free(node) or (is_root and not is_vacant(node.original)):
            return None
        if name in self._metadata.values:
            return self._grower.merge(node, StoredNode(name), position, _ANY_ITEMS)
        if name in self._metadata.tensors:
            return self._tensor_for_none(node, position) if node.original is None and name in self._spare else None

        stored = self._structure.under(name, with_tensors=True)
        if not self._differs(node, stored, name) or not self._may_take(node, stored):
            return None
        fitted = self._grower.merge(node, stored, position, _ANY_ITEMS, is_outermost=True)
        if isinstance(node, ContainerNode) and not self._grower.holdings(node).are_values and fitted is not node:
            self._grower.note(name, RESIZED)
        return fitted

    def _tensor_for_none(self, node: Node, position: Position) -> Node | None:
        """None may also stand for a weight that a model shares, which a new tensor would no longer be tied to."""
        name = position.name
        made = self._grower.merge(node, StoredNode(name), position, _ANY_ITEMS)
        ties = self._metadata.ties
        holder = ties.get(name, name)
        tied = [holder, *(alias for alias in ties if ties[alias] == holder)]
        other = next((other for other in tied if other not in self._spare), None)
        if made is not node and other is not None and self._metadata.tensors[name].shape:
            self._grower.note(name, f"it was saved tied to {other}, and is now a copy; to keep None, use ignore=")
        return made

    def _is_free(self, node: ValueNode | ParentNode) -> bool:
        """Whether it is a value or a container, and nothing suggests that it holds a model's parameters."""
        if not isinstance(node, ContainerNode):
            return isinstance(node, ValueNode)
        children = list(node.children.values())
        holdings = [self._grower.holdings(child) for child in children]
        if all(own.are_values for own in holdings):
            return True
        if any(own.are_fixed for own in holdings):
            return False
        # A list of layers has its tensors a level further down.
        with_tensors = [child for own, child in zip(holdings, children, strict=True) if not own.are_values]
        is_flat = all(isinstance(child, TensorNode) for child in with_tensors)
        return isinstance(node.original, defaultdict) or (isinstance(node.original, list) and is_flat)

    def _differs(self, node: ValueNode | ParentNode, stored: StoredNode, name: str) -> bool:
        """Whether the container's own keys have to change. What lies deeper is looked at in its turn."""
        if not stored.children and not self._structure.is_hollow(name):
            return False
        if not isinstance(node, ParentNode) or not node.children:
            return name in self._has_spare or not stored.children
        own_keys = set(map(key_text, node.children))
        stored_keys = set(map(key_text, stored.children))
        if has_fixed_fields(type(node.original)):
            return False
        # A dict that lacks some keys and has others is likelier to have had them renamed than to have grown.
        may_lose_keys = container_kind(node.original) != "dict" or isinstance(node.original, (defaultdict, *NAMESPACES))
        return own_keys != stored_keys if may_lose_keys else own_keys < stored_keys

    def _may_take(self, node: ValueNode | ParentNode, stored: StoredNode) -> bool:
        """Whether every tensor that the state would gain is spare, and can be made along with its containers."""
        if not stored.holds_tensors:
            return True
        own_names = leaves_of(node).tensors
        stored_names = self._structure.names_under(node.name)
        gained = [name for name in stored_names if name in self._metadata.tensors and name not in own_names]
        if not all(name in self._spare and self._grower.tensor_maker.can_make(name) for name in gained):
            return False
        says_nothing = isinstance(node, ValueNode) or is_vacant(node.original)
        made = [stored] if says_nothing else stored.children.values()
        return not gained or all(can_make_classes(container, self._reviver) for container in made)


def _is_vacancy(node: Node) -> bool:
    return isinstance(node, OpenNode) and not node.position.in_object and is_vacant(node.original)


def _may_be_unset(holder: Any) -> bool:
    """Whether a tensor in this container may give way to a stored None. One in a dict may be a model's bias."""
    return isinstance(holder, NAMESPACES) or (has_fixed_fields(type(holder)) and not isinstance(holder, tuple))
