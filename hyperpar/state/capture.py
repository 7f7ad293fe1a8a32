"""Captures a state: asks each of its objects for its contents, once, and keeps the answers as a value."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hyperpar.errors import HyperparError, InvalidValueError
from hyperpar.platform.dispatch import Dispatcher
from hyperpar.state.leaves import Leaves, leaves_of
from hyperpar.state.links import ParameterLink
from hyperpar.state.names import NO_NAMES, NamePredicate
from hyperpar.state.nodes import Node, OptimizerNode, PlainOptimizerNode, rewrite
from hyperpar.state.optimizers.extras import named_extras
from hyperpar.state.optimizers.places import ParameterFinder
from hyperpar.state.optimizers.saving import outline_slots, saved_slots
from hyperpar.state.optimizers.sites import OptimizerSite, Scheduler, Slot
from hyperpar.state.paths import Position
from hyperpar.state.slot_nodes import walk_slots
from hyperpar.state.walker import TakesWhole, Walker


@dataclass(frozen=True)
class Captured:
    """A state as a tree of nodes. Its optimizers have been found, but have no leaves yet."""

    state: Any
    root: Node
    leaves: Leaves
    sites: Mapping[str, OptimizerSite]
    """Each optimizer with the places of its parameters, by name. Ignored optimizers are left out."""
    dispatcher: Dispatcher
    ignore: NamePredicate = NO_NAMES

    def platform_name(self) -> str | None:
        """The platforms that own the tensors, such as `numpy+torch`."""
        return "+".join(self.dispatcher.owner_names()) or None


def capture(
    state: Any, ignore: NamePredicate = NO_NAMES, *, grows: bool = False, takes_whole: TakesWhole | None = None
) -> Captured:
    """Captures a state. No tensor's data is read.

    Args:
        state: What the program passed.
        ignore: Names that are left out. They need not be saveable, nor need an optimizer's parameters be in the state.
        grows: Treat the whole state as an object's `state_dict`, so that every tensor's path is recorded, and a
            load takes the structure from the checkpoint.
        takes_whole: Chooses containers that are not to be taken apart.

    Raises:
        InvalidValueError: If the state holds anything that cannot be saved. The error lists all such things.
    """
    dispatcher = Dispatcher()
    with Walker(dispatcher, ignore, takes_whole=takes_whole) as walker:
        root = walker.walk_open(state, Position()) if grows else walker.walk(state, Position())
    leaves = leaves_of(root)

    finder = _SiteFinder(leaves, dispatcher)
    sites = {}
    with Walker(dispatcher) as walker:
        for node in leaves.optimizers:
            name = node.position.name
            try:
                if not ignore(name):
                    sites[name] = finder.site(node)
                    _check_trains_nothing_kept(sites[name], leaves, ignore)
            except HyperparError as error:
                walker.note_problem(name, error)
    return Captured(state, root, leaves, sites, dispatcher, ignore)


def _check_trains_nothing_kept(site: OptimizerSite, leaves: Leaves, ignore: NamePredicate) -> None:
    """Where a backend can only guess what trains, an optimizer that has state for a kept parameter proves it wrong."""
    pairs = zip(site.view.parameters, site.places, strict=True)
    first_places = [places[0] for state, places in pairs if state.parameter is None]
    absent = {place.name for place in first_places if place.model_prefix + place.name not in leaves.tensors}
    for node in leaves.kept if absent else ():
        parts = node.name.split(".")
        endings = {".".join(parts[start:]) for start in range(len(parts))}
        if endings & absent and not ignore(node.name):
            raise InvalidValueError(
                f"the optimizer trains {node.name}, which hyperpar.Trainable takes for frozen and would not store. Put "
                "the whole model in the state, and leave the frozen weights out with ignore="
            )


def saved_leaves(captured: Captured) -> Leaves:
    """The leaves that a save stores, with every optimizer's slots."""
    return _with_slots(captured, saved_slots)


def outline_leaves(captured: Captured) -> Leaves:
    """As `saved_leaves`, but without asking optimizers for data, which the target of a load may not have."""
    return _with_slots(captured, outline_slots)


def as_plain_optimizer(captured: Captured, name: str) -> PlainOptimizerNode | None:
    """An optimizer as the container that it is, such as a pytree; None if it is no container."""
    node = next(node for node in captured.leaves.optimizers if node.position.name == name)
    try:
        with Walker(captured.dispatcher, finds_optimizers=False) as walker:
            inner = walker.walk(node.original, node.position)
        tensors = leaves_of(inner).tensors
    except InvalidValueError:
        return None
    return PlainOptimizerNode(inner, _links_by_name(captured.sites[name], list(tensors)))


def with_plain_optimizers(captured: Captured, plain: Mapping[str, PlainOptimizerNode]) -> Captured:
    """The same state, in which the named optimizers are treated as containers."""
    if not plain:
        return captured
    root = rewrite(captured.root, lambda node: plain.get(node.position.name, node))
    sites = {name: site for name, site in captured.sites.items() if name not in plain}
    return replace(captured, root=root, leaves=leaves_of(root), sites=sites)


def site_of(captured: Captured, node: OptimizerNode) -> OptimizerSite:
    """An optimizer inside another's slots comes to light only after the capture, and is placed then."""
    name = node.position.name
    if name in captured.sites:
        return captured.sites[name]
    return _SiteFinder(captured.leaves, captured.dispatcher).site(node)


def is_left_out(captured: Captured, node: OptimizerNode) -> bool:
    """Whether the capture was told to ignore this optimizer."""
    if node.position.name in captured.sites:
        return False
    return any(node is found for found in captured.leaves.optimizers)


def _with_slots(captured: Captured, choose_slots: Callable[[OptimizerSite], Sequence[Slot]]) -> Leaves:
    if not captured.sites:
        return captured.leaves

    def add_slots(node: OptimizerNode) -> Node:
        if is_left_out(captured, node):
            return node
        try:
            site = site_of(captured, node)
            return walk_slots(walker, node, site, choose_slots(site), named_extras(site.view))
        except HyperparError as error:
            walker.note_problem(node.position.name, error)
            return node

    with Walker(captured.dispatcher, captured.ignore) as walker:
        root = rewrite(captured.root, add_slots)
    group_counts = {own.name: site.view.group_count for site in captured.sites.values() for own in site.schedulers}
    return replace(leaves_of(root), group_counts=group_counts)


class _SiteFinder:
    """Finds what belongs to an optimizer among a state's other objects."""

    def __init__(self, leaves: Leaves, dispatcher: Dispatcher) -> None:
        kept = {node.name: node.original for node in leaves.kept}
        self._parameters = ParameterFinder(leaves.possible_parameters(), leaves.originals, kept, dispatcher)
        self._stateful = leaves.stateful
        self._dispatcher = dispatcher

    def site(self, node: OptimizerNode) -> OptimizerSite:
        name = node.position.name
        places = self._parameters.places(name, node.view)
        is_beside_weights = self._parameters.finds_weights()
        return OptimizerSite(name, node.view, places, self._dispatcher, is_beside_weights, self._schedulers(node))

    def _schedulers(self, optimizer: OptimizerNode) -> list[Scheduler]:
        schedulers = []
        for owner, contents in self._stateful if optimizer.view.parameters else ():
            view = optimizer.view.view_scheduler(owner)
            if view is not None:
                schedulers.append(Scheduler(contents.position.name, view, contents.original))
        return schedulers


def _links_by_name(site: OptimizerSite, leaf_names: Sequence[str]) -> dict[str, ParameterLink]:
    """A leaf whose name ends with a parameter's name is a slot of that parameter. The longest such ending counts."""
    places = {places[0].name: places[0] for places in site.places}
    links = {}
    for name in leaf_names:
        ending = name.removeprefix(site.name)
        while ending and ending not in places:
            ending = ending.partition(".")[2]
        if ending:
            links[name] = places[ending].link(name.removesuffix(ending))
    return links
