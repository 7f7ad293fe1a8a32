"""A captured state is a tree of these nodes. Each remembers an object of the program, and how to put it back.

They are msgspec structs because a state has thousands of them, and those are the quickest frozen values to make.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import msgspec

from hyperpar.metadata import Origin
from hyperpar.platform import OptimizerView, TensorView
from hyperpar.platform.encodings import Encoding
from hyperpar.state.links import ParameterLink
from hyperpar.state.optimizers.planning import OptimizerPlan
from hyperpar.state.optimizers.sites import Slot
from hyperpar.state.paths import Position
from hyperpar.state.per_rank import PerRank


class TensorNode(msgspec.Struct, frozen=True):
    name: str
    original: Any
    view: TensorView
    origin: Origin | None = None


class ValueNode(msgspec.Struct, frozen=True):
    name: str
    original: Any
    origin: Origin | None = None


class PerRankNode(msgspec.Struct, frozen=True):
    name: str
    original: PerRank


class KeptNode(msgspec.Struct, frozen=True):
    """Something that is never saved, and that a load leaves as it is."""

    name: str
    original: Any
    warning: str | Callable[[], str | None] | None


class EncodingNode(msgspec.Struct, frozen=True):
    """Says how its siblings make up one tensor, whose name is that of their parent."""

    name: str
    original: Encoding


class ParentNode(msgspec.Struct, frozen=True):
    name: str
    original: Any
    children: dict[Any, "Node"]
    rebuild: Callable[[dict[Any, Any]], Any]
    is_settled: bool
    """Whether no open place and no optimizer is beneath it, so that later steps need not look inside."""


class ObjectNode(ParentNode, frozen=True):
    """An object that a kind of state has taken apart."""

    static: dict[str, str] = {}


class ContainerNode(ParentNode, frozen=True):
    """One of Python's own containers."""

    may_change: bool
    """False within a `state_dict`, which belongs to its object."""


class OpenNode(msgspec.Struct, frozen=True):
    """A place whose structure a load takes from the checkpoint: a `state_dict`, None, or a plain container."""

    position: Position
    original: Any
    inner: "Node"
    any_shape: bool = False
    """Whether its tensors take the stored shape."""
    adjust: Callable[[Any], Any] | None = None
    """Changes what was loaded for a `state_dict`, before its object gets it."""
    is_contents: bool = False
    """Whether it is all that an object holds, and so has the object's own name."""


class OptimizerNode(msgspec.Struct, frozen=True):
    """An optimizer before its slots are chosen. A save takes those that it has, and a load the stored ones."""

    position: Position
    original: Any
    view: OptimizerView


class SlottedOptimizerNode(msgspec.Struct, frozen=True):
    """An optimizer with a node for each slot."""

    original: Any
    slots: list[tuple[Slot, "Node"]]
    shared: "Node | None"
    extras: Mapping[str, "Node"]
    """By their names within the optimizer's."""
    links: Mapping[str, ParameterLink]
    plan: OptimizerPlan | None = None
    """How a load restores it."""


class PlainOptimizerNode(msgspec.Struct, frozen=True):
    """An optimizer that is treated as the container that it is. Rules on its parameters still apply to its slots."""

    inner: "Node"
    links: Mapping[str, ParameterLink]


Node: TypeAlias = (
    TensorNode
    | ValueNode
    | PerRankNode
    | KeptNode
    | EncodingNode
    | ParentNode
    | OpenNode
    | OptimizerNode
    | SlottedOptimizerNode
    | PlainOptimizerNode
)


def rewrite(
    node: Node,
    on_optimizer: Callable[[OptimizerNode], Node],
    on_open: Callable[[OpenNode], OpenNode] = lambda node: node,
) -> Node:
    """A tree with its optimizers and open places replaced. Whatever is settled is shared with the old tree."""
    if isinstance(node, OptimizerNode):
        node = on_optimizer(node)
    elif isinstance(node, OpenNode):
        node = on_open(node)

    # What was put in may itself hold optimizers and open places.
    if isinstance(node, SlottedOptimizerNode):
        slots = [(slot, rewrite(child, on_optimizer, on_open)) for slot, child in node.slots]
        shared = None if node.shared is None else rewrite(node.shared, on_optimizer, on_open)
        extras = {name: rewrite(child, on_optimizer, on_open) for name, child in node.extras.items()}
        return msgspec.structs.replace(node, slots=slots, shared=shared, extras=extras)
    if isinstance(node, OpenNode | PlainOptimizerNode):
        return msgspec.structs.replace(node, inner=rewrite(node.inner, on_optimizer, on_open))
    if isinstance(node, ParentNode) and not node.is_settled:
        children = {key: rewrite(child, on_optimizer, on_open) for key, child in node.children.items()}
        return msgspec.structs.replace(node, children=children)
    return node
