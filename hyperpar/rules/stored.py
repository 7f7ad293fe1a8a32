"""A state's leaves under the names, shapes and dtypes that they are stored with."""

from collections.abc import Mapping, Sequence
from typing import Any

from hyperpar.errors import MismatchError
from hyperpar.metadata import (
    Container,
    enclosing_names,
    is_under,
    moved_containers,
    moved_hollows,
    moved_with_most_leaves,
)
from hyperpar.platform import TensorView, codec
from hyperpar.rules.mapping import Usage, map_leaves
from hyperpar.rules.parsing import Rules
from hyperpar.rules.routes import LeafKind, MappedLeaf
from hyperpar.rules.views import RoutedView
from hyperpar.state.leaves import Leaves
from hyperpar.state.optimizers.sites import Standing


def stored_leaves(leaves: Leaves, rules: Rules) -> tuple[Leaves, Usage]:
    """Applies the rules for a save. No data is read until a resulting view is."""
    if not rules:
        return leaves, {}
    mapped = map_leaves(leaves, rules)
    tensors: dict[str, TensorView] = {}
    values = {}
    per_rank = {}
    origins = {}
    standings = {}
    native_optimizers = {}
    prepared: set[str] = set()
    for leaf in mapped.leaves:
        state_name = leaf.routes[0].state_name
        if leaf.kind is LeafKind.PER_RANK:
            per_rank[leaf.name] = leaves.per_rank[state_name]
        elif leaf.kind is LeafKind.VALUE:
            values[leaf.name] = _agreed_value(leaves, leaf)
        else:
            view = leaves.tensors[state_name]
            is_only_renamed = not leaf.routes[0].transforms and leaf.dtype == view.dtype
            tensors[leaf.name] = view if is_only_renamed else RoutedView(leaf, leaves.tensors, prepared)
        if state_name in leaves.origins:
            origins[leaf.name] = leaves.origins[state_name]
        if state_name in leaves.native_optimizers:
            native_optimizers[leaf.name] = leaves.native_optimizers[state_name]
        if state_name in leaves.standings:
            standings[leaf.name] = max(leaves.standings.get(own.state_name, Standing.CURRENT) for own in leaf.routes)
    new_names = _new_names(mapped.leaves)
    stored = Leaves(
        tensors=tensors,
        values=values,
        per_rank=per_rank,
        origins=origins,
        containers=_stored_containers(leaves, mapped.leaves, new_names),
        outlines=_stored_outlines(leaves, new_names),
        configs=_stored_configs(leaves.configs, mapped.leaves),
        native_optimizers=native_optimizers,
        standings=standings,
        group_counts=leaves.group_counts,
    )
    return stored, mapped.usage


def same_value(first: Any, second: Any) -> bool:
    """Whether two plain values are equal and of the same types. NaN is the same as itself."""
    return codec.dumps(first) == codec.dumps(second)


def _new_names(mapped: Sequence[MappedLeaf]) -> dict[str, list[str]]:
    new_names: dict[str, list[str]] = {}
    for leaf in mapped:
        for state_name in dict.fromkeys(route.state_name for route in leaf.routes):
            new_names.setdefault(state_name, []).append(leaf.name)
    return new_names


def _stored_containers(
    leaves: Leaves, mapped: Sequence[MappedLeaf], new_names: Mapping[str, Sequence[str]]
) -> Mapping[str, Sequence[Container]]:
    """The containers that the rules leave whole.

    Any other name with leaves under it gets an empty list. That tells the other ranks of a save that their own record
    of it, if they have one, would lack this rank's keys.
    """
    if all(list(names) == [old_name] for old_name, names in new_names.items()):
        return leaves.containers

    parents = {leaf.name.rpartition(".")[0] for leaf in mapped}
    unknown: dict[str, Sequence[Container]] = {
        name: () for parent in sorted(parents) for name in enclosing_names(parent)
    }
    return unknown | moved_containers(leaves.containers, new_names) | moved_hollows(leaves.containers, new_names)


def _stored_outlines(leaves: Leaves, new_names: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """No rule can move the state as a whole, even if it renames every leaf."""
    of_state = {name: text for name, text in leaves.outlines.items() if not name}
    return of_state | moved_with_most_leaves(leaves.outlines, new_names)


def _stored_configs(
    configs: Mapping[str, Mapping[str, str]], mapped: Sequence[MappedLeaf]
) -> dict[str, Mapping[str, str]]:
    """A model whose leaves the rules rearrange is still a model, at its own name or the innermost around them."""
    stored: dict[str, Mapping[str, str]] = {}
    for model, files in configs.items():
        new_names = {
            route.state_name: [leaf.name]
            for leaf in mapped
            for route in leaf.routes
            if is_under(route.state_name, model)
        }
        moved = moved_containers({model: files}, new_names)
        # A prefix that the rules add within a model, such as a base model's, is a part of its names.
        has_moved_inward = any(place != model and is_under(place, model) for place in moved)
        if new_names and (has_moved_inward or not moved):
            names = [name for (name,) in new_names.values()]
            places = (model, *enclosing_names(names[0].rpartition(".")[0]))
            moved = {next(place for place in places if all(is_under(name, place) for name in names)): files}
        stored |= moved
    return stored


def _agreed_value(leaves: Leaves, leaf: MappedLeaf) -> Any:
    first, *others = (route.state_name for route in leaf.routes)
    value = leaves.values[first]
    for other in others:
        if not same_value(value, leaves.values[other]):
            raise MismatchError(
                f"{first} is {value!r:.80} and {other} is {leaves.values[other]!r:.80}, but the rules store "
                f"both as {leaf.name}; make them equal, or store the parts separately"
            )
    return value
