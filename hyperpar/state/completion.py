"""Completes the target of a load from the checkpoint's metadata: fills its open places, and gives optimizers slots."""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from hyperpar.errors import HyperparError
from hyperpar.metadata import Metadata
from hyperpar.state.capture import Captured, is_left_out, site_of
from hyperpar.state.growing import Grower
from hyperpar.state.leaves import Leaves, leaves_of
from hyperpar.state.names import NO_NAMES, NamePredicate
from hyperpar.state.nodes import Node, OpenNode, OptimizerNode, rewrite
from hyperpar.state.optimizers.planning import OptimizerPlan, plan_optimizer
from hyperpar.state.slot_nodes import walk_slots
from hyperpar.state.stored_structure import StoredStructure
from hyperpar.state.walker import Walker


@dataclass(frozen=True)
class Completed:
    """The target of a load, with a leaf for everything that it will take from the checkpoint."""

    root: Node
    leaves: Leaves
    optimizer_plans: Sequence[OptimizerPlan]
    structure: StoredStructure
    """The checkpoint's structure, under the state's names."""


def complete(
    captured: Captured, metadata: Metadata, ignore: NamePredicate = NO_NAMES, *, adopts_shapes: bool = False
) -> Completed:
    """Completes a captured state. The program's objects are not changed, and no data is read.

    Args:
        captured: The target of the load.
        metadata: The checkpoint, under the state's names.
        ignore: Names that stay as they are.
        adopts_shapes: Whether any tensor in an open place may take the stored shape.

    Raises:
        InvalidValueError: If an optimizer cannot take what is stored for it.
    """
    structure = StoredStructure(metadata)
    grower = Grower(metadata, structure, captured.dispatcher, ignore, adopts_shapes)
    plans: list[OptimizerPlan] = []

    def grow(node: OpenNode) -> OpenNode:
        try:
            grown = grower.grown(node.original, node.position, any_shape=node.any_shape)
            return node if grown is node.original else walker.walk_completed(grown, node)
        except HyperparError as error:
            walker.note_problem(node.position.name, error)
            return node

    def add_slots(node: OptimizerNode) -> Node:
        if is_left_out(captured, node):
            return node
        try:
            plan = plan_optimizer(site_of(captured, node), metadata, structure, ignore)
        except HyperparError as error:
            walker.note_problem(node.position.name, error)
            return node
        plans.append(plan)
        slots = [slot for parameter in plan.parameters for slot in parameter.slots]
        return msgspec.structs.replace(walk_slots(walker, node, plan.site, slots), plan=plan)

    with Walker(captured.dispatcher, ignore) as walker:
        root = rewrite(captured.root, add_slots, grow)
    leaves = captured.leaves if root is captured.root else leaves_of(root)
    return Completed(root, leaves, plans, structure)
