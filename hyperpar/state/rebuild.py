"""Puts loaded leaves back into the objects that they belong to."""

from collections.abc import Mapping
from typing import Any

from hyperpar.state.containers import refill, update_in_place
from hyperpar.state.nodes import (
    ContainerNode,
    Node,
    OpenNode,
    ParentNode,
    PerRankNode,
    PlainOptimizerNode,
    SlottedOptimizerNode,
    TensorNode,
    ValueNode,
)
from hyperpar.state.optimizers.extras import key_of
from hyperpar.state.optimizers.restoring import restore


def rebuild(root: Node, loaded: Mapping[str, Any]) -> Any:
    """The state with the loaded leaves in place of its own. This is where the program's objects are changed.

    Args:
        root: The completed state.
        loaded: Tensors and plain values by name, and for each `PerRank` a function that gives its value. A leaf that
            is absent stays as it is.
    """
    return _Rebuilder(loaded).rebuild(root)


class _Rebuilder:
    def __init__(self, loaded: Mapping[str, Any]) -> None:
        self._loaded = loaded
        # Counts new immutable tensors, so that a container can tell whether it holds any.
        self._replaced_count = 0
        # The ids of containers that were updated in place. One container may serve in two places of a state.
        self._changed: set[int] = set()

    def rebuild(self, node: Node) -> Any:
        if isinstance(node, TensorNode):
            self._replaced_count += node.view.immutable
            return self._loaded.get(node.name, node.original)
        if isinstance(node, ValueNode):
            return self._loaded.get(node.name, node.original)
        if isinstance(node, ContainerNode):
            return self._container(node)
        if isinstance(node, ParentNode | SlottedOptimizerNode):
            return self._object(node)
        if isinstance(node, OpenNode):
            rebuilt = self.rebuild(node.inner)
            if node.adjust is not None:
                rebuilt = node.adjust(rebuilt)
            return rebuilt if node.position.in_object else refill(node.original, rebuilt, self._changed)
        if isinstance(node, PlainOptimizerNode):
            return self.rebuild(node.inner)
        if isinstance(node, PerRankNode) and node.name in self._loaded:
            node.original.value = refill(node.original.value, self._loaded[node.name](), set())
        return node.original

    def _children(self, parent: ParentNode) -> dict[Any, Any]:
        return {key: self.rebuild(child) for key, child in parent.children.items()}

    def _container(self, node: ContainerNode) -> Any:
        replaced_before = self._replaced_count
        children = self._children(node)
        # Code that works with immutable arrays expects the containers around them to stay as they are too.
        holds_replaced_tensors = self._replaced_count != replaced_before
        may_change = node.may_change and not holds_replaced_tensors and id(node.original) not in self._changed
        if may_change and update_in_place(node.original, children):
            self._changed.add(id(node.original))
            return node.original
        return node.rebuild(children)

    def _object(self, node: ParentNode | SlottedOptimizerNode) -> Any:
        replaced_before = self._replaced_count
        if isinstance(node, ParentNode):
            rebuilt = node.rebuild(self._children(node))
        else:
            self._replaced_count += 1
            rebuilt = self._optimizer(node)
        # An object that takes new tensors into itself hides their replacement from the containers around it.
        if rebuilt is node.original:
            self._replaced_count = replaced_before
        return rebuilt

    def _optimizer(self, node: SlottedOptimizerNode) -> Any:
        if node.plan is None:
            return node.original
        slots = {}
        for slot, child in node.slots:
            needed = slot.nested_names or (node.plan.site.leaf_name(slot.key, slot.place),)
            if all(name in self._loaded for name in needed):
                slots[slot.key, slot.place.name] = self.rebuild(child)
        shared = {} if node.shared is None else self.rebuild(node.shared)
        extras = {key_of(name): self.rebuild(child) for name, child in node.extras.items()}
        return restore(node.plan, slots, {**shared, **extras})
