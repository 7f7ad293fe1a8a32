"""Completes the target of a load from the checkpoint's metadata: fills its open places, and gives optimizers slots."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import msgspec

from hyperpar.errors import HyperparError
from hyperpar.metadata import Metadata
from hyperpar.platform.reviving import Reviver
from hyperpar.state.capture import Captured, is_left_out, site_of
from hyperpar.state.growing import Freedom, Grower
from hyperpar.state.leaves import Leaves, leaves_of
from hyperpar.state.names import NO_NAMES, NamePredicate
from hyperpar.state.nodes import Node, OpenNode, OptimizerNode, rewrite
from hyperpar.state.optimizers.planning import OptimizerPlan, plan_optimizer
from hyperpar.state.paths import Position
from hyperpar.state.resizing import Resizer
from hyperpar.state.slot_nodes import walk_slots
from hyperpar.state.stored_structure import StoredStructure
from hyperpar.state.target_classes import classes_in
from hyperpar.state.walker import Walker


@dataclass(frozen=True)
class Completed:
    """The target of a load, with a leaf for everything that it will take from the checkpoint."""

    root: Node
    leaves: Leaves
    optimizer_plans: Sequence[OptimizerPlan]
    structure: StoredStructure
    """The checkpoint's structure, under the state's names."""
    reviver: Reviver
    notes: Sequence[str] = ()


def complete(
    captured: Captured,
    metadata: Metadata,
    ignore: NamePredicate = NO_NAMES,
    *,
    adopts_shapes: bool = False,
    spare: Collection[str] | None = None,
) -> Completed:
    """Completes a captured state. The program's objects are not changed, and no data is read.

    Args:
        captured: The target of the load.
        metadata: The checkpoint, under the state's names.
        ignore: Names that stay as they are.
        adopts_shapes: Whether any tensor in an open place may take the stored shape, and any list the stored length.
        spare: For a second try at a load, the stored names that no rank asked for in the first. With them, lists take
            the stored lengths, and the state's own containers take those names where they can.

    Raises:
        InvalidValueError: If an optimizer cannot take what is stored for it.
    """
    structure = StoredStructure(metadata)
    walker = Walker(captured.dispatcher, ignore)
    reviver = Reviver(lambda: classes_in(captured.root))
    grower = Grower(metadata, structure, walker, captured.dispatcher, reviver, ignore, _parameter_names(captured))
    resizer = None if spare is None else Resizer(metadata, structure, grower, reviver, spare)
    plans: list[OptimizerPlan] = []

    def grow(node: OpenNode) -> OpenNode:
        if resizer is not None and resizer.has_fitted(node):
            return node
        try:
            drops_tensors = adopts_shapes or spare is not None
            return grower.grown(node, Freedom(drops_tensors=drops_tensors, any_shape=adopts_shapes or node.any_shape))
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

    with walker:
        root = captured.root if resizer is None else resizer.resized(captured.root, Position())
        root = rewrite(root, add_slots, grow)
    leaves = captured.leaves if root is captured.root else leaves_of(root)
    return Completed(root, leaves, plans, structure, reviver, grower.notes())


def _parameter_names(captured: Captured) -> set[str]:
    places = (place for site in captured.sites.values() for own_places in site.places for place in own_places)
    return {place.model_prefix + place.name for place in places}
