"""Applies rules to the leaves of a state, without touching any data."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from hyperpar.errors import InvalidValueError, bullet_list
from hyperpar.layout import Shape
from hyperpar.rules.parsing import Rules
from hyperpar.rules.routes import LeafKind, MappedLeaf, Route
from hyperpar.state.leaves import Leaves
from hyperpar.state.links import ParameterLink

Usage = dict[str, bool]
"""For each rule's label, whether it matched anything."""


class Mapped(NamedTuple):
    leaves: list[MappedLeaf]
    """The leaves as they are stored."""
    usage: Usage


class Target(NamedTuple):
    """A stored leaf, and one way in which a leaf of the state contributes to it."""

    leaf: MappedLeaf
    route: Route


def map_leaves(leaves: Leaves, rules: Rules) -> Mapped:
    """Applies the rules to all of a state's leaves.

    Raises:
        InvalidValueError: If a rule does not fit a leaf that it matches, or two leaves would get one name.
    """
    mapped = apply_rules(unmapped_leaves(leaves), rules)
    first_by_name: dict[str, MappedLeaf] = {}
    problems = []
    for leaf in mapped.leaves:
        first = first_by_name.setdefault(leaf.name, leaf)
        if first is not leaf:
            names = f"{first.routes[0].state_name} and {leaf.routes[0].state_name}"
            problems.append(f"{names} would both be stored as {leaf.name}")
    if problems:
        raise InvalidValueError(f"the rules give several leaves one name; narrow a pattern:{bullet_list(problems)}")
    return mapped


def apply_rules(unmapped: Iterable[MappedLeaf], rules: Rules) -> Mapped:
    leaves = list(unmapped)
    usage: Usage = {}
    for rule in rules:
        changed = rule._apply(leaves)
        label = rule._label()
        usage[label] = usage.get(label, False) or changed is not None
        if changed is not None:
            leaves = changed
    return Mapped(leaves, usage)


def targets_by_state_name(leaves: Iterable[MappedLeaf]) -> dict[str, list[Target]]:
    targets: dict[str, list[Target]] = {}
    for leaf in leaves:
        for route in leaf.routes:
            targets.setdefault(route.state_name, []).append(Target(leaf, route))
    return targets


def idle_rule_notes(usage_by_rank: Iterable[Mapping[str, bool]]) -> list[str]:
    """A line for each rule that matched nothing on any rank, which is usually a typo."""
    matched: Usage = {}
    for usage in usage_by_rank:
        for label, has_matched in usage.items():
            matched[label] = matched.get(label, False) or has_matched
    return [f"the rule {label} matches nothing in the state" for label, found in matched.items() if not found]


def unmapped_leaves(leaves: Leaves) -> Iterator[MappedLeaf]:
    """A state's leaves in the form that rules take."""
    for name, view in leaves.tensors.items():
        yield tensor_leaf(name, tuple(view.shape), view.dtype, leaves.links.get(name))
    for name in leaves.values:
        yield value_leaf(name, leaves.links.get(name))
    for name in leaves.per_rank:
        yield name_leaf(name)


def tensor_leaf(name: str, shape: Shape, dtype: str, link: ParameterLink | None) -> MappedLeaf:
    if link is None or shape == tuple(link.parameter_shape):
        kind = LeafKind.TENSOR
    elif shape:
        kind = LeafKind.ODD_SLOT
    else:
        # Rules see a scalar slot with its parameter's shape, so that it goes wherever a part of the parameter goes.
        kind = LeafKind.SCALAR_SLOT
        shape = tuple(link.parameter_shape)
    return MappedLeaf(name, kind, (Route(name, shape),), shape, dtype, link)


def value_leaf(name: str, link: ParameterLink | None) -> MappedLeaf:
    shape = None if link is None else tuple(link.parameter_shape)
    return MappedLeaf(name, LeafKind.VALUE, (Route(name, shape or ()),), shape, link=link)


def name_leaf(name: str) -> MappedLeaf:
    """A leaf that only renaming rules affect."""
    return MappedLeaf(name, LeafKind.PER_RANK, (Route(name),))
