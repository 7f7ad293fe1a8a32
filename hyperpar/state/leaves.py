"""The named leaves of a captured state."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hyperpar.errors import InvalidValueError, bullet_list
from hyperpar.metadata import Container, NativeOptimizer, Origin
from hyperpar.platform import TensorView
from hyperpar.platform.encodings import Encoding
from hyperpar.platform.stand_ins import class_name
from hyperpar.state.containers import container_kind
from hyperpar.state.keyed import join_keyed
from hyperpar.state.links import ParameterLink
from hyperpar.state.nodes import (
    ContainerNode,
    EncodingNode,
    KeptNode,
    Node,
    ObjectNode,
    OpenNode,
    OptimizerNode,
    ParentNode,
    PerRankNode,
    PlainOptimizerNode,
    SlottedOptimizerNode,
    TensorNode,
    ValueNode,
)
from hyperpar.state.optimizers.sites import Standing
from hyperpar.state.paths import encode_key, key_text
from hyperpar.state.per_rank import PerRank


@dataclass(frozen=True)
class Leaves:
    """A state's tensors, plain values and `PerRank`s by name, with what is known about where they came from."""

    tensors: Mapping[str, TensorView] = field(default_factory=dict)
    values: Mapping[str, Any] = field(default_factory=dict)
    per_rank: Mapping[str, PerRank] = field(default_factory=dict)
    kept: Sequence[KeptNode] = ()
    """What is neither saved nor loaded."""
    encodings: Mapping[str, Encoding] = field(default_factory=dict)
    """For each tensor that is stored as several, by the name of the plain value that a load only compares."""
    originals: Mapping[str, Any] = field(default_factory=dict)
    """The framework's own object for each tensor."""
    links: Mapping[str, ParameterLink] = field(default_factory=dict)
    """The leaves that are an optimizer's state for one parameter."""
    origins: Mapping[str, Origin] = field(default_factory=dict)
    containers: Mapping[str, Sequence[Container]] = field(default_factory=dict)
    configs: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """For a save, the text of each model's config files."""
    native_optimizers: Mapping[str, NativeOptimizer] = field(default_factory=dict)
    """For a save, what else the framework's own files hold of each optimizer, by the names of its records."""
    outlines: Mapping[str, str] = field(default_factory=dict)
    """For a save, how the framework itself arranges the state of each optimizer."""
    standings: Mapping[str, Standing] = field(default_factory=dict)
    """The optimizers' leaves of which another rank may have a better copy."""
    group_counts: Mapping[str, int] = field(default_factory=dict)
    """For each scheduler, the number of its optimizer's groups."""
    stateful: Sequence[tuple[Any, OpenNode]] = ()
    """Each object that stands for its `state_dict`, with the node of that."""
    objects: Sequence[tuple[str, Any]] = ()
    """Each object that was taken apart, with its name, outermost first."""
    optimizers: Sequence[OptimizerNode] = ()
    """The optimizers whose slots have not been chosen, and which therefore have no leaves yet."""

    def possible_parameters(self) -> Mapping[str, TensorView]:
        """The tensors, and the outline of each that is stored as several."""
        outlines = {name.rpartition(".")[0]: encoding.tensor for name, encoding in self.encodings.items()}
        return {**self.tensors, **outlines} if outlines else self.tensors


def leaves_of(root: Node) -> Leaves:
    """Lists a tree's leaves. Optimizers' slots come last, so that a model's tensors are stored side by side.

    Raises:
        InvalidValueError: If two leaves have the same name.
    """
    return _Collector().collect(root)


def unusable_state(problems: Sequence[str]) -> InvalidValueError:
    return InvalidValueError(f"hyperpar cannot handle this state:{bullet_list(problems)}")


class _Collector:
    def __init__(self) -> None:
        self._tensors: list[TensorNode] = []
        self._values: list[ValueNode] = []
        self._per_rank: list[PerRankNode] = []
        self._kept: list[KeptNode] = []
        self._encodings: dict[str, Encoding] = {}
        self._unslotted: list[OptimizerNode] = []
        self._slotted: list[SlottedOptimizerNode] = []
        self._standings: dict[str, Standing] = {}
        self._native_optimizers: dict[str, NativeOptimizer] = {}
        self._stateful: list[tuple[Any, OpenNode]] = []
        self._objects: list[tuple[str, Any]] = []
        self._links: dict[str, ParameterLink] = {}
        self._containers: dict[str, list[Container]] = {}

    def collect(self, root: Node) -> Leaves:
        self._add(root)
        for optimizer in self._slotted:  # the list grows if a slot holds another optimizer
            self._add_slots(optimizer)

        if len({node.name for node in self._tensors}) < len(self._tensors):
            self._tensors = join_keyed(self._tensors)

        with_origins: list[TensorNode | ValueNode] = [*self._tensors, *self._values]
        leaves = Leaves(
            tensors={node.name: node.view for node in self._tensors},
            values={node.name: node.original for node in self._values},
            per_rank={node.name: node.original for node in self._per_rank},
            kept=self._kept,
            encodings=self._encodings,
            originals={node.name: node.original for node in self._tensors},
            links=self._links,
            origins={node.name: node.origin for node in with_origins if node.origin is not None},
            containers=self._containers,
            native_optimizers=self._native_optimizers,
            standings=self._standings,
            stateful=self._stateful,
            objects=self._objects,
            optimizers=self._unslotted,
        )
        self._check_names_differ(leaves)
        return leaves

    def _add(self, node: Node) -> None:
        if isinstance(node, TensorNode):
            self._tensors.append(node)
        elif isinstance(node, ValueNode):
            self._values.append(node)
        elif isinstance(node, ParentNode):
            self._add_parent(node)
        elif isinstance(node, OpenNode):
            self._add(node.inner)
        elif isinstance(node, PerRankNode):
            self._per_rank.append(node)
        elif isinstance(node, KeptNode):
            self._kept.append(node)
        elif isinstance(node, EncodingNode):
            self._encodings[node.name] = node.original
            if node.original.settings is not None:
                self._values.append(ValueNode(node.name, node.original.text()))
        elif isinstance(node, PlainOptimizerNode):
            self._links.update(node.links)
            self._add(node.inner)
        elif isinstance(node, SlottedOptimizerNode):
            self._slotted.append(node)
        else:
            self._unslotted.append(node)

    def _add_parent(self, parent: ParentNode) -> None:
        self._containers.setdefault(parent.name, []).append(_describe(parent))
        if isinstance(parent, ObjectNode):
            self._objects.append((parent.name, parent.original))
            contents = parent.children.get("")
            if isinstance(contents, OpenNode):
                self._stateful.append((parent.original, contents))
        for child in parent.children.values():
            if type(child) is TensorNode:  # by far the commonest, and worth sparing a call
                self._tensors.append(child)
            else:
                self._add(child)

    def _add_slots(self, optimizer: SlottedOptimizerNode) -> None:
        self._links.update(optimizer.links)
        for slot, node in optimizer.slots:
            tensor_count = len(self._tensors)
            value_count = len(self._values)
            self._add(node)
            if slot.native is not None and len(self._values) > value_count:
                self._native_optimizers[self._values[-1].name] = slot.native
            if slot.standing is not Standing.CURRENT:
                added: list[TensorNode | ValueNode] = [*self._tensors[tensor_count:], *self._values[value_count:]]
                self._standings.update((leaf.name, slot.standing) for leaf in added)
        if optimizer.shared is not None:
            self._add(optimizer.shared)
        for node in optimizer.extras.values():
            self._add(node)

    def _check_names_differ(self, leaves: Leaves) -> None:
        others = [node.name for node in self._values] + [node.name for node in self._per_rank]
        tensors_differ = len(leaves.tensors) == len(self._tensors)
        if tensors_differ and len(set(others)) == len(others) and leaves.tensors.keys().isdisjoint(others):
            return
        seen: set[str] = set()
        problems = []
        for name in [node.name for node in self._tensors] + others:
            if name in seen:
                problems.append(f"{name}: two leaves have this name, since names join keys with dots; rename one")
            seen.add(name)
        raise unusable_state(problems)


def _describe(parent: ParentNode) -> Container:
    kind = container_kind(parent.original) if isinstance(parent, ContainerNode) else "dict"
    own_type = type(parent.original)
    type_name = None if own_type in (dict, list, tuple) else class_name(own_type)
    keys = [key for key, child in parent.children.items() if type(child) is not KeptNode]
    if set(map(type, keys)) != {str}:
        keys = [_recorded_key(key) for key in keys]
    static = parent.static if isinstance(parent, ObjectNode) else {}
    maxlen = parent.original.maxlen if isinstance(parent.original, deque) else None
    return Container(kind, type_name, keys, static, maxlen)


def _recorded_key(key: Any) -> Any:
    """A key that can name a leaf may still have no encoding, as a long double has none. Its text stands for it."""
    try:
        return encode_key(key)
    except InvalidValueError:
        return key_text(key)
