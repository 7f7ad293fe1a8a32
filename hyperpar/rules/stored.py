"""A state under the names, shapes and dtypes that it is stored with."""

from typing import Any, NamedTuple

from hyperpar.checkpoint.format.manifest import Origin
from hyperpar.checkpoint.state.flatten import FlatState
from hyperpar.checkpoint.state.per_rank import PerRank
from hyperpar.errors import MismatchError
from hyperpar.platform import TensorView, codec
from hyperpar.rules.mapping import Usage, map_state
from hyperpar.rules.parsing import Rules
from hyperpar.rules.routes import LeafKind, MappedLeaf
from hyperpar.rules.views import RoutedView


class StoredState(NamedTuple):
    tensors: dict[str, TensorView]
    values: dict[str, Any]
    origins: dict[str, Origin]
    per_rank: dict[str, PerRank]
    usage: Usage
    """For `idle_rule_notes`."""


def stored_state(flat: FlatState, rules: Rules) -> StoredState:
    """Reads no data and uses no collective."""
    if not rules:
        return StoredState(flat.tensors, flat.values, flat.origins, flat.per_rank, {})
    leaves, usage = map_state(flat, rules)
    stored, prepared = StoredState({}, {}, {}, {}, usage), set[str]()
    for leaf in leaves:
        first = leaf.routes[0]
        if leaf.kind is LeafKind.PER_RANK:
            stored.per_rank[leaf.name] = flat.per_rank[first.state_name]
        elif leaf.kind is LeafKind.VALUE:
            stored.values[leaf.name] = _agreed_value(flat, leaf)
        elif not first.transforms and leaf.dtype == flat.tensors[first.state_name].dtype:
            stored.tensors[leaf.name] = flat.tensors[first.state_name]
        else:
            stored.tensors[leaf.name] = RoutedView(leaf, flat.tensors, prepared)
        if first.state_name in flat.origins:
            stored.origins[leaf.name] = flat.origins[first.state_name]
    return stored


def same_value(first: Any, second: Any) -> bool:
    """Of the same type too, and NaN is the same as itself."""
    return codec.dumps(first) == codec.dumps(second)


def _agreed_value(flat: FlatState, leaf: MappedLeaf) -> Any:
    first, *others = (route.state_name for route in leaf.routes)
    for other in others:
        if not same_value(flat.values[first], flat.values[other]):
            raise MismatchError(
                f"{first} is {flat.values[first]!r:.80} and {other} is {flat.values[other]!r:.80}, but the rules store "
                f"both as {leaf.name}; make them equal, or store the parts separately"
            )
    return flat.values[first]
