"""Walks a program's objects, and makes a node for each."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from hyperpar.errors import HyperparError, InvalidValueError, PlatformError
from hyperpar.metadata import ContainerKind
from hyperpar.platform import Branch, Growing, Kept, TensorView, codec
from hyperpar.platform.dispatch import Dispatcher
from hyperpar.platform.encodings import Encoding
from hyperpar.platform.keyed import KeyedBranch
from hyperpar.platform.views import ProgramBranch
from hyperpar.state.containers import NAMESPACES, container_kind, expand_container, is_one_value, is_vacant
from hyperpar.state.keyed import keyed_position
from hyperpar.state.kinds import StateKind, installed_kinds, registered_kind
from hyperpar.state.leaves import unusable_state
from hyperpar.state.names import NO_NAMES, NamePredicate
from hyperpar.state.nodes import (
    ContainerNode,
    EncodingNode,
    KeptNode,
    Node,
    ObjectNode,
    OpenNode,
    OptimizerNode,
    PerRankNode,
    TensorNode,
    ValueNode,
)
from hyperpar.state.paths import Position
from hyperpar.state.per_rank import PerRank
from hyperpar.state.static import static_texts

TakesWhole = Callable[[str, Any], bool]
"""Takes a name and an object, and says whether the caller stores that by itself, so that it counts as one value."""


class TooDeep(Exception):
    """Ends the whole walk, which a state that contains itself twice would otherwise never finish."""


class Walker:
    """Makes nodes, and notes every problem on the way so that one error can list them all.

    Use it in a `with` block, whose end raises those problems. Whatever `ignore` names need not be saveable.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        ignore: NamePredicate = NO_NAMES,
        *,
        finds_optimizers: bool = True,
        takes_whole: TakesWhole | None = None,
    ) -> None:
        self._dispatcher = dispatcher
        self._ignore = ignore
        self._finds_optimizers = finds_optimizers
        self._takes_whole = takes_whole
        self._problems: list[str] = []
        self._unsettled_count = 0
        self._enclosing_branch: Branch | None = None
        self._tensor_viewers: dict[type, Callable[[Any], TensorView | None]] = {}

    def __enter__(self) -> "Walker":
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, TooDeep):
            raise InvalidValueError(str(error)) from None
        if error is None and self._problems:
            raise unusable_state(self._problems)

    def note_problem(self, name: str, error: HyperparError) -> None:
        self._problems.append(f"{name or 'the state'}: {error}")

    def walk(self, value: Any, position: Position) -> Node:
        try:
            return self._node(value, position)
        except TooDeep:
            raise
        except Exception as error:
            if position.name and self._ignore(position.name):
                return KeptNode(position.name, value, None)
            if not isinstance(error, HyperparError):
                raise
            self.note_problem(position.name, error)
            return ValueNode(position.name, None)

    def walk_open(
        self, value: Any, position: Position, *, any_shape: bool = False, is_contents: bool = False
    ) -> OpenNode:
        """For the contents of an object that grows."""
        position = Position(position.name, position.path, in_object=True)
        self._unsettled_count += 1
        return OpenNode(position, value, self.walk(value, position), any_shape, is_contents=is_contents)

    def _node(self, value: Any, position: Position) -> Node:
        if self._takes_whole is not None and self._takes_whole(position.name, value):
            return ValueNode(position.name, value, position.value_origin())
        is_container = type(value) in codec.CONTAINERS
        node: Node | None = None
        if type(value) is tuple:  # some optimizers' states are bare tuples
            node = self._optimizer(value, position)
        elif not is_container and type(value) not in codec.SCALARS:
            node = self._registered(value, position) or self._tensor(value, position) or self._object(value, position)
        if node is not None:
            return node

        if is_container:
            inner = self._value_or_container(value, position)
            is_open = type(inner) is ValueNode
        elif isinstance(value, deque):  # what it holds comes and goes, as in an object that grows
            inner = self._value_or_container(value, Position(position.name, position.path, in_object=True))
            is_open = True
        else:
            inner = self._value_or_container(value, position)
            is_open = is_vacant(value) or isinstance(value, NAMESPACES)
        if is_open and not position.in_object:  # within an object, the whole `state_dict` is open already
            self._unsettled_count += 1
            return OpenNode(position, value, inner)
        return inner

    def _registered(self, value: Any, position: Position) -> ObjectNode | None:
        kind = registered_kind(value)
        branch = None if kind is None else kind.expand(value)
        return None if kind is None or branch is None else self._expanded_object(value, kind, branch, position)

    def _tensor(self, value: Any, position: Position) -> TensorNode | None:
        view = self._dispatcher.view_tensor(value)
        if view is None:
            return None
        owner = self._dispatcher.owner(value)
        if owner is not None and registered_kind(value) is None:
            self._tensor_viewers[type(value)] = owner.view_tensor
        if not position.in_object:
            return TensorNode(position.name, value, view)
        # A fresh object may have no place for this tensor, so a load must be able to make one.
        return TensorNode(position.name, value, view, position.origin(owner.name if owner else None))

    def _object(self, value: Any, position: Position) -> Node | None:
        if isinstance(value, PerRank):
            return PerRankNode(position.name, value)
        if isinstance(value, Kept):
            if value.error is not None and not self._ignore(position.name):
                raise InvalidValueError(value.error)
            return KeptNode(position.name, value.value, value.warning)
        if isinstance(value, Encoding):
            return EncodingNode(position.name, value)
        if isinstance(value, Growing):
            return self.walk_open(value.value, position, any_shape=value.any_shape)
        optimizer = self._optimizer(value, position)
        if optimizer is not None:
            return optimizer
        for kind in installed_kinds():
            branch = kind.expand(value)
            if branch is not None:
                return self._expanded_object(value, kind, branch, position)
        return None

    def _optimizer(self, value: Any, position: Position) -> OptimizerNode | None:
        view = self._dispatcher.view_optimizer(value) if self._finds_optimizers else None
        if view is None:
            return None
        self._unsettled_count += 1
        return OptimizerNode(position, value, view)

    def _expanded_object(self, value: Any, kind: StateKind, branch: Branch, position: Position) -> ObjectNode:
        if not isinstance(branch, Branch):
            raise PlatformError(f"the kind of state {kind.name!r} gave {branch!r:.60}; expected a Branch or None")
        unsettled_before = self._unsettled_count
        outer_branch = self._enclosing_branch
        self._enclosing_branch = branch
        try:
            children = self._object_children(kind, branch, position)
        finally:
            self._enclosing_branch = outer_branch
        is_settled = self._unsettled_count == unsettled_before
        static = static_texts(branch.static) if isinstance(branch, ProgramBranch) else {}
        return ObjectNode(position.name, value, children, branch.rebuild, is_settled, static)

    def _object_children(self, kind: StateKind, branch: Branch, position: Position) -> dict[Any, Node]:
        if isinstance(branch, KeyedBranch):
            return {key: self.walk(child, keyed_position(position, key)) for key, child in branch.children.items()}
        if not kind.grows and "" not in branch.children:
            return self._children(branch.children, "dict", position)
        children: dict[Any, Node] = {}
        for key, child in branch.children.items():
            _check_depth(position)
            place = position if key == "" else position.child("dict", key)
            if kind.grows:
                children[key] = self.walk_open(child, place, is_contents=key == "")
            else:
                children[key] = self.walk(child, place)
        return children

    def _value_or_container(self, value: Any, position: Position) -> Node:
        if is_one_value(value):
            return ValueNode(position.name, value, position.value_origin())
        branch = expand_container(value)
        if branch is None:
            kept = self._enclosing_branch.keep(value) if isinstance(self._enclosing_branch, ProgramBranch) else None
            if kept is not None:
                return KeptNode(position.name, kept.value, kept.warning)
            raise InvalidValueError(
                f"found a {type(value).__module__}.{type(value).__qualname__}; expected a tensor, a model, a plain "
                "value or a container of those, since nothing is pickled. Give its class state_dict and "
                "load_state_dict, teach it with hyperpar.state.register_kind, or leave it out with ignore="
            )
        unsettled_before = self._unsettled_count
        children = self._children(branch.children, container_kind(value), position)
        is_settled = self._unsettled_count == unsettled_before
        return ContainerNode(position.name, value, children, branch.rebuild, is_settled, not position.in_object)

    def _children(self, children: Mapping[Any, Any], kind: ContainerKind, parent: Position) -> dict[Any, Node]:
        """Most children are tensors of a type that was seen before, under plain keys. Those take a shortcut."""
        if children:
            _check_depth(parent)
        viewers = {} if parent.in_object else self._tensor_viewers
        prefix = parent.prefix
        nodes: dict[Any, Node] = {}
        for key, child in children.items():
            view_tensor = viewers.get(type(child))
            if view_tensor is not None and type(key) is str and key.isascii():
                try:
                    view = view_tensor(child)
                except HyperparError:
                    view = None  # the long way meets the same error, and reports it
                if view is not None:
                    nodes[key] = TensorNode(prefix + key, child, view)
                    continue
            nodes[key] = self.walk(child, parent.child(kind, key))
        return nodes


def _check_depth(parent: Position) -> None:
    if len(parent.path) >= codec.MAX_DEPTH:
        raise TooDeep(f"the state nests more than {codec.MAX_DEPTH} levels deep, or contains itself: {parent.name:.60}")
