"""Says what a part of a state holds, so that a load knows whether it may replace that part."""

from collections.abc import Collection
from typing import NamedTuple

from hyperpar.state.names import NamePredicate
from hyperpar.state.nodes import ContainerNode, Node, OpenNode, TensorNode, ValueNode


class Holdings(NamedTuple):
    name: str
    are_values: bool
    """Whether it holds nothing but plain values, in any containers, and none of them is ignored."""
    are_fixed: bool
    """Whether it holds something that a load never drops: a parameter, an object, or an ignored name."""


def holdings_of(node: Node, ignore: NamePredicate, parameters: Collection[str]) -> Holdings:
    """Takes the names that a load leaves out, and those of the tensors that optimizers update."""
    if isinstance(node, OpenNode) and not node.position.in_object:
        return holdings_of(node.inner, ignore, parameters)
    if not isinstance(node, ValueNode | TensorNode | ContainerNode) or ignore(node.name):
        return Holdings("", are_values=False, are_fixed=True)
    if isinstance(node, ValueNode):
        return Holdings(node.name, are_values=True, are_fixed=False)
    if isinstance(node, TensorNode):
        return Holdings(node.name, are_values=False, are_fixed=node.name in parameters or trains(node.original))
    parts = [holdings_of(child, ignore, parameters) for child in node.children.values()]
    return Holdings(node.name, all(part.are_values for part in parts), any(part.are_fixed for part in parts))


def trains(tensor: object) -> bool:
    """Whether a tensor is marked as a parameter. A loss that still has its graph has the mark too, but is no leaf."""
    return bool(getattr(tensor, "requires_grad", False)) and getattr(tensor, "grad_fn", None) is None
