"""Finds an optimizer's parameters among the state's other leaves, since its slots are named after them."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple, TypeGuard

from hyperpar.errors import HyperparError, InvalidValueError
from hyperpar.layout import Shape
from hyperpar.platform import OptimizerView, ParameterState, Sharded, TensorView
from hyperpar.platform.dispatch import Dispatcher
from hyperpar.platform.encodings import Encoding
from hyperpar.state.links import ParameterLink

_USUAL_MODEL_KEYS = ("model.", "params.")
_USUAL_OPTIMIZER_WORDS = {"state", "opt", "optim", "optimizer"}


class Place(NamedTuple):
    """Where a parameter is in the state."""

    model_prefix: str
    """The start of the parameter's leaf's name, such as `model.`, which the slots' names leave out."""
    name: str
    """The rest of that name."""
    shape: Shape
    view: TensorView | None
    """None if the parameter itself is not in the state."""
    sharded: Sharded | None = None
    """The wrapper around it, if the program declared its sharding by hand."""
    is_outside: bool = False
    """Whether the optimizer updates a tensor that the state does not hold, such as a master copy."""
    is_numbered: bool = False
    """Whether it has no name, so that its position in the optimizer has to serve as one."""

    def link(self, prefix: str) -> ParameterLink:
        return ParameterLink(prefix, self.model_prefix, self.name, self.shape)


class ParameterFinder:
    """Looks for parameters among a state's tensors.

    Args:
        tensors: The state's tensors by name.
        originals: The framework's own object for each.
        kept: What the state holds but does not save, by name. A frozen parameter may be among it.
        dispatcher: Recognises tensors.
    """

    def __init__(
        self,
        tensors: Mapping[str, TensorView],
        originals: Mapping[str, Any],
        kept: Mapping[str, Any],
        dispatcher: Dispatcher,
    ) -> None:
        self._saved_tensors = tensors
        self._saved_originals = originals
        self._kept = kept
        self._dispatcher = dispatcher

    def places(self, optimizer_name: str, optimizer: OptimizerView) -> list[list[Place]]:
        """For each parameter, its places. A tied parameter has several, of which the first names its slots."""
        parameters = optimizer.parameters
        knows_only_names = all(state.parameter is None for state in parameters)
        if knows_only_names:
            places = self._by_name(optimizer_name, parameters)
        else:
            places = self._by_identity(optimizer_name, optimizer)
        for name, count in Counter(own_places[0].name for own_places in places).items():
            if count > 1:
                raise InvalidValueError(f"{count} of the optimizer's parameters are named {name!r}; list each once")
        return places

    def finds_weights(self) -> bool:
        """Whether the state has anything that could be a model's weights. A generator's bytes or a rate could not."""
        return any(view.shape and "float" in view.dtype for view in self._tensors.values())

    def _by_identity(self, optimizer_name: str, optimizer: OptimizerView) -> list[list[Place]]:
        names_by_parameter = []
        for state in optimizer.parameters:
            identity = None if state.parameter is None else state.parameter.identity
            names_by_parameter.append(self._names_by_identity.get(identity, []))
        prefixes = {name: _prefixes(optimizer_name, name) for names in names_by_parameter for name in names}
        omitted = _omitted_prefix(names_by_parameter, prefixes)

        places = []
        for names in names_by_parameter:
            inside = [name for name in names if name.startswith(omitted)]
            inside.sort(key=lambda name: _preference(prefixes[name].model))
            places.append([self._place(omitted, name.removeprefix(omitted)) for name in inside])
        outside = {position: _place_outside(position, optimizer) for position, found in enumerate(places) if not found}
        if outside:
            prefix = omitted or self._model_prefix(optimizer_name, {own.name: own.shape for own in outside.values()})
            for position, place in outside.items():
                places[position] = [self._beside_original(prefix, place)]
        return places

    def _beside_original(self, prefix: str, copy: Place) -> Place:
        """A master copy that is named after a model's parameter follows that one's rules, and its stated sharding."""
        if copy.is_numbered or prefix + copy.name not in self._tensors:
            return copy
        original = self._place(prefix, copy.name)
        if original.sharded is not None and original.view is not None and original.view.boxes[0].size == copy.shape:
            return original._replace(is_outside=True)
        return copy._replace(model_prefix=prefix) if original.shape == copy.shape else copy

    def _by_name(self, optimizer_name: str, parameters: Sequence[ParameterState]) -> list[list[Place]]:
        states = [(state.name or "", state) for state in parameters]
        shapes = {name: self._shape_from_slots(state) for name, state in states}
        prefix = self._model_prefix(optimizer_name, shapes)
        places = []
        for name, _ in states:
            if prefix + name in self._tensors:
                places.append([self._place(prefix, name)])
            else:
                places.append([Place(prefix, name, shapes[name], None)])
        return places

    def _model_prefix(self, optimizer_name: str, shapes: Mapping[str, Shape]) -> str:
        """The prefix under which the state has most of these parameters' names."""
        counts = Counter(prefix for leaf in self._tensors for prefix, rest in _splits(leaf) if rest in shapes)
        most = max(counts.values(), default=0)

        def preference(prefix: str) -> tuple[Any, ...]:
            """An actor and a critic may have the same names. Shapes tell them apart, or else the optimizer's name."""
            views = {name: self._tensors.get(prefix + name) for name in shapes}
            same_shapes = sum(view is not None and view.shape == shapes[name] for name, view in views.items())
            same_words = len(_words(prefix) & _words(optimizer_name))
            return -same_shapes, -same_words, _preference(prefix)

        return min((prefix for prefix, count in counts.items() if count == most), key=preference, default="")

    def _place(self, prefix: str, name: str) -> Place:
        view = self._tensors[prefix + name]
        original = self._originals.get(prefix + name)
        return Place(prefix, name, view.shape, view, original if _is_one_shard(original) else None)

    def _shape_from_slots(self, state: ParameterState) -> Shape:
        views = [self._dispatcher.view_tensor(slot) for slot in state.slots.values()]
        return max((view.shape for view in views if view is not None), key=len, default=())

    def _outline(self, value: Any) -> TensorView | None:
        """For a tensor that would be stored as several."""
        branch = self._dispatcher.expand(value)
        children = () if branch is None else branch.children.values()
        return next((child.tensor for child in children if isinstance(child, Encoding)), None)

    @cached_property
    def _originals(self) -> Mapping[str, Any]:
        return {**self._saved_originals, **self._kept}

    @cached_property
    def _tensors(self) -> Mapping[str, TensorView]:
        tensors = dict(self._saved_tensors)
        for name, value in self._kept.items():
            with suppress(HyperparError):  # what is not saved need not be a tensor that hyperpar can handle
                view = self._dispatcher.view_tensor(value) or self._outline(value)
                if view is not None:
                    tensors[name] = view
        return tensors

    @cached_property
    def _names_by_identity(self) -> dict[Hashable, list[str]]:
        names: dict[Hashable, list[str]] = {}
        for name, leaf_view in self._tensors.items():
            original = self._originals.get(name)
            # The optimizer knows the local tensor, not the wrapper around it.
            view = self._dispatcher.view_tensor(original.local) if _is_one_shard(original) else leaf_view
            if view is not None and view.identity is not None:
                names.setdefault(view.identity, []).append(name)
        return names


class _Prefixes(NamedTuple):
    shared: str
    """Of the innermost container that holds both the optimizer and the leaf."""
    model: str
    """Of the child of that container that holds the leaf."""


def _prefixes(optimizer_name: str, leaf_name: str) -> _Prefixes:
    containers = leaf_name.split(".")[:-1]
    depth = 0
    for own, other in zip(containers, optimizer_name.split("."), strict=False):
        if own != other:
            break
        depth += 1
    return _Prefixes(_as_prefix(containers[:depth]), _as_prefix(containers[: depth + 1]))


def _omitted_prefix(names_by_parameter: Sequence[Sequence[str]], prefixes: Mapping[str, _Prefixes]) -> str:
    """A lone model's key is left out of the slots' names. With several models, their keys tell them apart."""
    found = [names for names in names_by_parameter if names]
    parameter_counts: Counter[str] = Counter()
    for names in found:
        parameter_counts.update({prefixes[name].model for name in names})
    models_with_all = [model for model, count in parameter_counts.items() if count == len(found)]
    if models_with_all:
        return min(models_with_all, key=_preference)
    return min((own.shared for own in prefixes.values()), key=len, default="")


def _as_prefix(keys: Sequence[str]) -> str:
    return "".join(f"{key}." for key in keys)


def _splits(name: str) -> Iterator[tuple[str, str]]:
    """Each way to cut a name into a prefix and the rest: for `a.b`, first nothing and `a.b`, then `a.` and `b`."""
    rest = name
    while rest:
        yield name.removesuffix(rest), rest
        rest = rest.partition(".")[2]


def _is_one_shard(tensor: Any) -> TypeGuard[Sharded]:
    return isinstance(tensor, Sharded) and not isinstance(tensor.local, list | tuple)


def _words(name: str) -> set[str]:
    return set(re.findall(r"[^\W\d_]+|\d+", name)) - _USUAL_OPTIMIZER_WORDS


def _preference(prefix: str) -> tuple[bool, str]:
    """Chooses between a model and its copies, whatever the order of the keys. The least is the best."""
    has_usual_key = any(f".{prefix}".endswith(f".{key}") for key in _USUAL_MODEL_KEYS)
    return not has_usual_key, prefix


def _place_outside(position: int, optimizer: OptimizerView) -> Place:
    """For a parameter that is not in the state."""
    state = optimizer.parameters[position]
    shape = () if state.parameter is None else state.parameter.shape
    if state.name:
        return Place("", state.name, shape, state.parameter, is_outside=True)
    if optimizer.has_own_state_dict:
        return Place("", str(position), shape, state.parameter, is_outside=True, is_numbered=True)
    raise InvalidValueError(
        f"the optimizer's parameter {position}, of shape {list(shape)}, is not in the state, so its optimizer "
        "state has no name. Put the model in the same state (a hyperpar.Sharded must wrap the parameter itself, "
        "as one box), or give the optimizer named parameters"
    )
