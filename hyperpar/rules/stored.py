"""A state's leaves under the names, shapes and dtypes that they are stored with."""

from typing import Any

from hyperpar.errors import MismatchError
from hyperpar.platform import TensorView, codec
from hyperpar.rules.mapping import Usage, map_leaves
from hyperpar.rules.parsing import Rules
from hyperpar.rules.routes import LeafKind, MappedLeaf
from hyperpar.rules.views import RoutedView
from hyperpar.state.leaves import Leaves


def stored_leaves(leaves: Leaves, rules: Rules) -> tuple[Leaves, Usage]:
    """Applies the rules for a save. No data is read until a resulting view is.

    The result has no record of containers, since those described the state before the rules.
    """
    if not rules:
        return leaves, {}
    mapped = map_leaves(leaves, rules)
    tensors: dict[str, TensorView] = {}
    values = {}
    per_rank = {}
    origins = {}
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
    return Leaves(tensors=tensors, values=values, per_rank=per_rank, origins=origins), mapped.usage


def same_value(first: Any, second: Any) -> bool:
    """Whether two plain values are equal and of the same types. NaN is the same as itself."""
    return codec.dumps(first) == codec.dumps(second)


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
