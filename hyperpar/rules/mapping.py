"""Applies rules to the leaves of a state, without touching any data."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from hyperpar.checkpoint.state.flatten import FlatState
from hyperpar.checkpoint.state.links import ParameterLink
from hyperpar.errors import InvalidValueError, bullet_list
from hyperpar.layout import Shape
from hyperpar.rules.parsing import Rules
from hyperpar.rules.routes import LeafKind, MappedLeaf, Route

Usage = dict[str, bool]
"""For each rule's label, whether it matched anything."""


class Target(NamedTuple):
    """A stored leaf, and one way in which a leaf of the program contributes to it."""

    leaf: MappedLeaf
    route: Route


def map_state(flat: FlatState, rules: Rules) -> tuple[list[MappedLeaf], Usage]:
    """The leaves as they are stored."""
    leaves, usage = apply_rules(program_leaves(flat), rules)
    first: dict[str, MappedLeaf] = {}
    if problems := [
        f"{first[leaf.name].routes[0].state_name} and {leaf.routes[0].state_name} would both be stored as {leaf.name}"
        for leaf in leaves
        if first.setdefault(leaf.name, leaf) is not leaf
    ]:
        raise InvalidValueError(f"the rules give several leaves one name; narrow a pattern:{bullet_list(problems)}")
    return leaves, usage


def apply_rules(unmapped: Iterable[MappedLeaf], rules: Rules) -> tuple[list[MappedLeaf], Usage]:
    leaves = list(unmapped)
    usage: Usage = {}
    for rule in rules:
        changed = rule._apply(leaves)
        usage[rule._label()] = usage.get(rule._label(), False) or changed is not None
        leaves = leaves if changed is None else changed
    return leaves, usage


def targets_by_origin(leaves: Iterable[MappedLeaf]) -> dict[str, list[Target]]:
    targets: dict[str, list[Target]] = {}
    for leaf in leaves:
        for route in leaf.routes:
            targets.setdefault(route.state_name, []).append(Target(leaf, route))
    return targets


def idle_rule_notes(usage_by_rank: Iterable[Mapping[str, bool]]) -> list[str]:
    """A line for each rule that matched nothing on any rank, which is usually a typo."""
    matched: Usage = {}
    for usage in usage_by_rank:
        matched |= {label: matched.get(label, False) or found for label, found in usage.items()}
    return [f"the rule {label} matches nothing in the state" for label, found in matched.items() if not found]


def tensor_leaf(name: str, shape: Shape, dtype: str, link: ParameterLink | None) -> MappedLeaf:
    kind = LeafKind.TENSOR
    if link is not None and shape != (parameter_shape := tuple(link.parameter_shape)):
        kind, shape = (LeafKind.ODD_SLOT, shape) if shape else (LeafKind.SCALAR_SLOT, parameter_shape)
    return MappedLeaf(name, kind, (Route(name, shape),), shape, dtype, link)


def value_leaf(name: str, link: ParameterLink | None) -> MappedLeaf:
    shape = None if link is None else tuple(link.parameter_shape)
    return MappedLeaf(name, LeafKind.VALUE, (Route(name, shape or ()),), shape, link=link)


def name_leaf(name: str) -> MappedLeaf:
    """A leaf that only renaming rules affect."""
    return MappedLeaf(name, LeafKind.PER_RANK, (Route(name),))


def program_leaves(flat: FlatState) -> Iterator[MappedLeaf]:
    for name, view in flat.tensors.items():
        yield tensor_leaf(name, tuple(view.shape), view.dtype, flat.links.get(name))
    for name in flat.values:
        yield value_leaf(name, flat.links.get(name))
    yield from map(name_leaf, flat.per_rank)
