"""Applies rules to the leaves of a state, without touching any data."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from hyperpar.checkpoint.rules.leaves import Kind, Leaf, Route
from hyperpar.checkpoint.rules.reading import Rules
from hyperpar.checkpoint.state.companions import Companion
from hyperpar.checkpoint.state.flatten import FlatState
from hyperpar.errors import InvalidValueError, bullet_list
from hyperpar.layout import Shape

Usage = dict[str, bool]
"""For each rule's label, whether it matched anything."""


class Target(NamedTuple):
    """A stored leaf, and one way in which a leaf of the program contributes to it."""

    leaf: Leaf
    route: Route


def map_state(flat: FlatState, rules: Rules) -> tuple[list[Leaf], Usage]:
    """The leaves as they are stored."""
    leaves, usage = apply_rules(program_leaves(flat), rules)
    first: dict[str, Leaf] = {}
    if problems := [
        f"{first[leaf.name].routes[0].origin} and {leaf.routes[0].origin} would both be stored as {leaf.name}"
        for leaf in leaves
        if first.setdefault(leaf.name, leaf) is not leaf
    ]:
        raise InvalidValueError(f"the rules give several leaves one name; narrow a pattern:{bullet_list(problems)}")
    return leaves, usage


def apply_rules(unmapped: Iterable[Leaf], rules: Rules) -> tuple[list[Leaf], Usage]:
    leaves = list(unmapped)
    usage: Usage = {}
    for rule in rules:
        changed = rule._apply(leaves)
        usage[rule._label()] = usage.get(rule._label(), False) or changed is not None
        leaves = leaves if changed is None else changed
    return leaves, usage


def targets_by_origin(leaves: Iterable[Leaf]) -> dict[str, list[Target]]:
    targets: dict[str, list[Target]] = {}
    for leaf in leaves:
        for route in leaf.routes:
            targets.setdefault(route.origin, []).append(Target(leaf, route))
    return targets


def idle_rule_notes(usage_by_rank: Iterable[Mapping[str, bool]]) -> list[str]:
    """A line for each rule that matched nothing on any rank, which is usually a typo."""
    matched: Usage = {}
    for usage in usage_by_rank:
        matched |= {label: matched.get(label, False) or found for label, found in usage.items()}
    return [f"the rule {label} matches nothing in the state" for label, found in matched.items() if not found]


def tensor_leaf(name: str, shape: Shape, dtype: str, companion: Companion | None) -> Leaf:
    kind = Kind.TENSOR
    if companion is not None and shape != (parameter_shape := tuple(companion.parameter_shape)):
        kind, shape = (Kind.ODD_SLOT, shape) if shape else (Kind.SCALAR_SLOT, parameter_shape)
    return Leaf(name, kind, (Route(name, shape),), shape, dtype, companion)


def value_leaf(name: str, companion: Companion | None) -> Leaf:
    shape = None if companion is None else tuple(companion.parameter_shape)
    return Leaf(name, Kind.VALUE, (Route(name, shape or ()),), shape, companion=companion)


def name_leaf(name: str) -> Leaf:
    """A leaf that only renaming rules affect."""
    return Leaf(name, Kind.PER_RANK, (Route(name),))


def program_leaves(flat: FlatState) -> Iterator[Leaf]:
    for name, view in flat.tensors.items():
        yield tensor_leaf(name, tuple(view.shape), view.dtype, flat.companions.get(name))
    for name in flat.values:
        yield value_leaf(name, flat.companions.get(name))
    yield from map(name_leaf, flat.per_rank)
