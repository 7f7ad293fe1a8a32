"""Completes the target of a load from the checkpoint's metadata: fills its open places, and gives optimizers slots."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import msgspec

from hyperpar.errors import HyperparError
from hyperpar.metadata import Metadata
from hyperpar.platform.reviving import Reviver
from hyperpar.state.capture import Captured, as_plain_optimizer, is_left_out, site_of
from hyperpar.state.growing import Freedom, Grower
from hyperpar.state.leaves import Leaves, leaves_of
from hyperpar.state.names import NO_NAMES, NamePredicate
from hyperpar.state.nodes import Node, OpenNode, OptimizerNode, rewrite
from hyperpar.state.optimizers.planning import OptimizerPlan, plan_optimizer
from hyperpar.state.optimizers.schedules import Regrouping, check_needs_no_regrouping, plan_regroupings
from hyperpar.state.optimizers.sites import OptimizerSite
from hyperpar.state.optimizers.stored import is_stored_by_parameter
from hyperpar.state.paths import Position
from hyperpar.state.resizing import Resizer
from hyperpar.state.slot_nodes import walk_slots
from hyperpar.state.stored_structure import StoredStructure
from hyperpar.state.target_classes import classes_in
from hyperpar.state.walker import Walker

_STORED_WHOLE = (
    "the checkpoint has its own state_dict, which knows the parameters by position, so they must be in the order that "
    "they had at the save. Whatever that leaves out, such as an inner optimizer, is as it was"
)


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
    with Walker(captured.dispatcher, ignore) as walker:
        completer = _Completer(captured, metadata, ignore, walker, adopts_shapes, spare)
        root = rewrite(completer.resized(captured.root), completer.add_slots, completer.grow)
    leaves = captured.leaves if root is captured.root else leaves_of(root)
    return Completed(root, leaves, completer.plans, completer.structure, completer.reviver, completer.notes())


class _Completer:
    """Completes one node at a time, and leaves its problems with the walker."""

    def __init__(
        self,
        captured: Captured,
        metadata: Metadata,
        ignore: NamePredicate,
        walker: Walker,
        adopts_shapes: bool,
        spare: Collection[str] | None,
    ) -> None:
        self.structure = StoredStructure(metadata)
        self.reviver = Reviver(lambda: classes_in(captured.root))
        self.plans: list[OptimizerPlan] = []
        self._notes: list[str] = []
        self._captured = captured
        self._metadata = metadata
        self._ignore = ignore
        self._walker = walker
        self._freedom = Freedom(drops_tensors=adopts_shapes or spare is not None, any_shape=adopts_shapes)

        parameters = _parameter_names(captured)
        self._grower = Grower(metadata, self.structure, walker, captured.dispatcher, self.reviver, ignore, parameters)
        self._resizer = None if spare is None else Resizer(metadata, self.structure, self._grower, self.reviver, spare)
        self._regroupings: dict[str, Regrouping] = {}
        for site in captured.sites.values():
            with self._noting_problems(site.name):
                self._regroupings |= plan_regroupings(site, metadata, ignore)

    def notes(self) -> list[str]:
        return [*self._notes, *self._grower.notes()]

    def resized(self, root: Node) -> Node:
        return root if self._resizer is None else self._resizer.resized(root, Position())

    def grow(self, node: OpenNode) -> OpenNode:
        if self._resizer is not None and self._resizer.has_fitted(node):
            return node
        freedom = self._freedom._replace(any_shape=True, any_dtype=True) if node.any_shape else self._freedom
        with self._noting_problems(node.position.name):
            return self._grower.grown(self._regrouped(node), freedom)
        return node

    def add_slots(self, node: OptimizerNode) -> Node:
        if is_left_out(self._captured, node):
            return node
        whole = self._as_stored_whole(node)
        if whole is not None:
            self._notes.append(f"{node.position.name or 'the optimizer'}: {_STORED_WHOLE}")
            return whole
        with self._noting_problems(node.position.name):
            site = site_of(self._captured, node)
            plan = plan_optimizer(site, self._metadata, self.structure, self._ignore)
            plan = replace(plan, are_schedulers_regrouped=self._are_schedulers_regrouped(site))
            self.plans.append(plan)
            slotted = walk_slots(self._walker, node, site, plan.all_slots(), plan.extras)
            return msgspec.structs.replace(slotted, plan=plan)
        return node

    def _regrouped(self, node: OpenNode) -> OpenNode:
        """A scheduler's `state_dict` takes the stored lists, and is then given those for the groups of today."""
        name = node.position.name
        regrouping = self._regroupings.get(name)
        if regrouping is None and not self._ignore(name):
            check_needs_no_regrouping(name, self._metadata)
        if regrouping is None or node.original is not regrouping.scheduler.state:
            return node
        inner = self._walker.walk(regrouping.target(self._metadata), node.position)
        return msgspec.structs.replace(node, inner=inner, adjust=regrouping.apply)

    def _as_stored_whole(self, node: OptimizerNode) -> Node | None:
        """The optimizer as an object with a `state_dict`, if that is what the checkpoint has of it."""
        site = self._captured.sites.get(node.position.name)
        if site is None or not site.view.has_own_state_dict:
            return None
        stored_names = self.structure.names_under(site.name)
        if not stored_names or is_stored_by_parameter(site, stored_names):
            return None
        return as_plain_optimizer(self._captured, site.name)

    def _are_schedulers_regrouped(self, site: OptimizerSite) -> bool:
        regroupings = [self._regroupings.get(scheduler.name) for scheduler in site.schedulers]
        return bool(regroupings) and all(own is not None and own.is_complete for own in regroupings)

    @contextmanager
    def _noting_problems(self, name: str) -> Iterator[None]:
        try:
            yield
        except HyperparError as error:
            self._walker.note_problem(name, error)


def _parameter_names(captured: Captured) -> set[str]:
    places = (place for site in captured.sites.values() for own_places in site.places for place in own_places)
    return {place.model_prefix + place.name for place in places}
