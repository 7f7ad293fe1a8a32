"""Makes the nodes for what an optimizer holds, once a save or a load has chosen its slots."""

from collections.abc import Mapping, Sequence
from typing import Any

from hyperpar.platform import Kept
from hyperpar.state.nodes import Node, OptimizerNode, SlottedOptimizerNode, ValueNode
from hyperpar.state.optimizers.record import SHARED
from hyperpar.state.optimizers.sites import OptimizerSite, Slot
from hyperpar.state.paths import Position
from hyperpar.state.walker import Walker


def walk_slots(
    walker: Walker, node: OptimizerNode, site: OptimizerSite, slots: Sequence[Slot], extras: Mapping[str, Any]
) -> SlottedOptimizerNode:
    """Gives an optimizer a node for each of these slots and extras, and one for the state that its parameters share."""
    own_position = Position(node.position.name, node.position.path)
    slot_nodes: list[tuple[Slot, Node]] = []
    links = {}
    for slot in slots:
        position = _position(site, own_position, f"{slot.key}.{slot.place.name}")
        slot_nodes.append((slot, _slot_node(walker, slot, position)))
        if slot.form != "nest":
            links[position.name] = slot.place.link(site.prefix(slot.key))
    shared = dict(site.view.shared)
    shared_node = walker.walk(shared, own_position.child("dict", SHARED)) if shared else None
    extra_nodes = {name: _extra_node(walker, own, _position(site, own_position, name)) for name, own in extras.items()}
    return SlottedOptimizerNode(node.original, slot_nodes, shared_node, extra_nodes, links)


def _position(site: OptimizerSite, optimizer: Position, inner_name: str) -> Position:
    return Position(site.child_name(inner_name), (*optimizer.path, *(("dict", key) for key in inner_name.split("."))))


def _extra_node(walker: Walker, value: Any, position: Position) -> Node:
    return walker.walk(value, position) if isinstance(value, Kept) else walker.walk_open(value, position)


def _slot_node(walker: Walker, slot: Slot, position: Position) -> Node:
    if slot.form == "nest":
        return walker.walk_open(slot.value, position)
    if slot.form == "value":
        return ValueNode(position.name, slot.value, position.value_origin())
    return walker.walk(slot.value, position)
