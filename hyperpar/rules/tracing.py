"""Follows tensors through the user's rules, so that a provider can see where they come from and where they go."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from hyperpar.errors import InvalidValueError
from hyperpar.metadata import Metadata, StoredTensor, enclosing_names
from hyperpar.platform import Sharded
from hyperpar.platform.registry import backends
from hyperpar.platform.trainable import Trainable
from hyperpar.rules.mapping import apply_rules, name_leaf, tensor_leaf
from hyperpar.rules.parsing import Rules
from hyperpar.rules.providers import TensorSource, Trial
from hyperpar.rules.routes import MappedLeaf
from hyperpar.state.leaves import Leaves


class _Followed(NamedTuple):
    leaves: list[MappedLeaf]
    rules_by_name: Mapping[str, Rules]
    """The rules that applied to each of the first leaves, by the name that it had."""


def trace_rules(tensors: Mapping[str, StoredTensor], proposed: Rules, later: Rules) -> dict[str, Trial]:
    """As `RuleRequest.trace_rules`, where `later` has the user's later rules."""
    fresh = [tensor_leaf(name, shape, dtype, None) for name, (shape, dtype) in tensors.items()]
    followed = _follow(apply_rules(fresh, proposed).leaves, later)
    stored: dict[str, dict[str, StoredTensor]] = {name: {} for name in tensors}
    for leaf in followed.leaves:
        for route in leaf.routes:
            stored[route.state_name][leaf.name] = StoredTensor(leaf.shape or (), leaf.dtype)
    return {name: Trial(stored[name], followed.rules_by_name.get(name, ())) for name in tensors}


def other_names(leaves: Leaves, earlier: Rules) -> frozenset[str]:
    """As `RuleRequest.other_names`. Whatever has a parameter is left under its own name, to spare the time."""
    optimizers = (node.position.name for node in leaves.optimizers)
    names = (name for name in (*leaves.values, *leaves.per_rank, *optimizers) if name not in leaves.links)
    renamed = (leaf.name for leaf in apply_rules(map(name_leaf, names), earlier).leaves)
    return frozenset((*renamed, *leaves.links))


class SourceFinder:
    """Answers `RuleRequest.source_of`.

    Args:
        leaves: The state's leaves.
        earlier: The rules that come before the provider's.
        checkpoint: The source of a conversion, whose leaves those are.
    """

    def __init__(self, leaves: Leaves, earlier: Rules, checkpoint: Metadata | None) -> None:
        self._leaves = leaves
        self._earlier = earlier
        self._checkpoint = checkpoint
        self._objects = dict(leaves.objects)
        self._owners = {module: backend.name for backend in backends().values() for module in backend.modules}

    def find(self, name: str) -> TensorSource:
        own_name = self._own_names[name]
        parent = own_name.rpartition(".")[0]
        holder_name = next((outer for outer in enclosing_names(parent) if outer in self._objects), None)
        holder = None if holder_name is None else (holder_name, self._objects[holder_name])
        return TensorSource(
            name=own_name,
            maker=self._maker(own_name, holder_name),
            holder=holder,
            class_names=self._class_names(parent),
            rules=self._followed.rules_by_name.get(own_name, ()),
        )

    @cached_property
    def _followed(self) -> _Followed:
        views = {name: view for name, view in self._leaves.tensors.items() if name not in self._leaves.links}
        leaves = [tensor_leaf(name, tuple(view.shape), view.dtype, None) for name, view in views.items()]
        return _follow(leaves, self._earlier)

    @cached_property
    def _own_names(self) -> dict[str, str]:
        return {leaf.name: leaf.routes[0].state_name for leaf in self._followed.leaves}

    def _maker(self, own_name: str, holder_name: str | None) -> str | None:
        """A backend may show a tensor as a view of its own, which has no platform. Then the object around it tells."""
        if self._checkpoint is None:
            around = [self._objects.get(name) for name in (own_name, holder_name) if name is not None]
            return next(filter(None, map(self._platform_of, [self._leaves.originals.get(own_name), *around])), None)
        origin = self._checkpoint.origins.get(own_name)
        platform = (origin and origin.platform) or self._owner_of(self._class_names(own_name))
        return platform or self._checkpoint.tensor_platform or self._checkpoint.format

    def _platform_of(self, value: object) -> str | None:
        if isinstance(value, Sharded):
            value = value.local[0] if isinstance(value.local, list | tuple) else value.local
        elif isinstance(value, Trainable):
            value = value.model
        return self._owner_of(str(base.__module__) for base in type(value).__mro__)

    def _owner_of(self, dotted_names: Iterable[str]) -> str | None:
        """The first backend whose framework has one of these classes or modules."""
        return next(filter(None, (self._owners.get(name.partition(".")[0]) for name in dotted_names)), None)

    def _class_names(self, name: str) -> list[str]:
        return [own.type_name for own in self._leaves.containers.get(name, ()) if own.type_name]


def _follow(leaves: list[MappedLeaf], rules: Rules) -> _Followed:
    rules_by_name: dict[str, Rules] = {}
    for rule in rules:
        # A rule of the user's may need the very shapes that a provider has yet to choose.
        with suppress(InvalidValueError):
            new_leaves = apply_rules(leaves, (rule,)).leaves
            for name in _first_names(_replaced(leaves, new_leaves)):
                rules_by_name[name] = (*rules_by_name.get(name, ()), rule)
            leaves = new_leaves
    return _Followed(leaves, rules_by_name)


def _replaced(leaves: Sequence[MappedLeaf], new_leaves: Sequence[MappedLeaf]) -> list[MappedLeaf]:
    """A rule hands back the very leaves that it does not match."""
    untouched = set(map(id, new_leaves))
    return [leaf for leaf in leaves if id(leaf) not in untouched]


def _first_names(leaves: Iterable[MappedLeaf]) -> set[str]:
    return {route.state_name for leaf in leaves for route in leaf.routes}
