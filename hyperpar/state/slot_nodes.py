"""Makes the nodes for what an optimizer holds, once a save or a load has chosen its slots."""

from collections.abc import Sequence

from hyperpar.state.nodes import Node, OptimizerNode, SlottedOptimizerNode, ValueNode
from hyperpar.state.optimizers.record import SHARED
from hyperpar.state.optimizers.sites import OptimizerSite, Slot
from hyperpar.state.paths import Position
from hyperpar.state.walker import Walker


def walk_slots(walker: Walker, node: OptimizerNode, site: OptimizerSite, slots: Sequence[Slot]) -> SlottedOptimizerNode:
    """Gives an optimizer a node for each of these slots, and one for the state that its parameters share."""
    own_position = Position(node.position.name, node.position.path)
    slot_nodes: list[tuple[Slot, Node]] = []
    links = {}
    for slot in slots:
        name = site.leaf_name(slot.key, slot.place)
        keys = f"{slot.key}.{slot.place.name}".split(".")
        position = Position(name, (*own_position.path, *(("dict", key) for key in keys)))
        slot_nodes.append((slot, _slot_node(walker, slot, position)))
        if slot.form != "nest":
            links[name] = slot.place.link(site.prefix(slot.key))
    shared = dict(site.view.shared)
    shared_node = walker.walk(shared, own_position.child("dict", SHARED)) if shared else None
    return SlottedOptimizerNode(node.original, slot_nodes, shared_node, links)


def _slot_node(walker: Walker, slot: Slot, position: Position) -> Node:
    if slot.form == "nest":
        return walker.walk_open(slot.value, position)
    if slot.form == "value":
        return ValueNode(position.name, slot.value, position.value_origin())
    return walker.walk(slot.value, position)
