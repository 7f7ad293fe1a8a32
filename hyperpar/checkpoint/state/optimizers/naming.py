"""Finds an optimizer's parameters among the state's other leaves."""

import re
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from hyperpar.checkpoint.state.links import ParameterLink
from hyperpar.errors import InvalidValueError
from hyperpar.layout import Shape
from hyperpar.platform import ParameterState, Sharded, TensorView
from hyperpar.platform.dispatch import Dispatcher

_USUAL_MODEL_KEYS = ("model.", "params.")


class Place(NamedTuple):
    """Where a parameter is in the state."""

    model_prefix: str
    name: str
    shape: Shape
    view: TensorView | None
    sharded: Sharded | None = None

    def link(self, prefix: str) -> ParameterLink:
        return ParameterLink(prefix, self.model_prefix, self.name, self.shape)


class Finder:
    def __init__(self, tensors: Mapping[str, TensorView], originals: Mapping[str, Any], dispatcher: Dispatcher) -> None:
        self._tensors, self._originals, self._dispatcher = dict(tensors), originals, dispatcher

    def places(self, optimizer: str, parameters: Sequence[ParameterState]) -> list[list[Place]]:
        """For each parameter, its places: several if it is tied."""
        if all(state.parameter is None for state in parameters):
            places = self._by_name(optimizer, parameters)
        else:
            places = self._by_identity(optimizer, parameters)
        for name, count in Counter(found[0].name for found in places).items():
            if count > 1:
                raise InvalidValueError(f"{count} of the optimizer's parameters are named {name!r}; list each once")
        return places

    def _by_identity(self, optimizer: str, parameters: Sequence[ParameterState]) -> list[list[Place]]:
        leaves = [self._names.get(state.parameter and state.parameter.identity, []) for state in parameters]
        found = [names for names in leaves if names]
        prefixes = {name: _prefixes(optimizer, name) for names in found for name in names}
        # A lone model's key is left out of the names. With several models, it is what tells them apart.
        covered = Counter(prefix for names in found for prefix in {prefixes[name][1] for name in names})
        if models := [prefix for prefix, count in covered.items() if count == len(found)]:
            common = min(models, key=_preference)
        else:
            common = min((shared for shared, _ in prefixes.values()), key=len, default="")
        places = []
        for position, (state, names) in enumerate(zip(parameters, leaves, strict=True)):
            inside = [name for name in names if name.startswith(common)]
            inside.sort(key=lambda name: _preference(prefixes[name][1]))
            places.append([self._place(common, name[len(common) :]) for name in inside] or [_unplaced(position, state)])
        return places

    def _by_name(self, optimizer: str, parameters: Sequence[ParameterState]) -> list[list[Place]]:
        names = [state.name or "" for state in parameters]
        wanted = set(names)
        covered = Counter(
            leaf[:at]
            for leaf in self._tensors
            for at in range(len(leaf))
            if (not at or leaf[at - 1] == ".") and leaf[at:] in wanted
        )
        shapes = {name: self._outside("", name, state).shape for name, state in zip(names, parameters, strict=True)}

        def rank(prefix: str) -> tuple[Any, ...]:
            """Of models with the same names, as an actor and a critic may be, the one with its shapes and its name."""
            alike = sum(
                view.shape == shape for name, shape in shapes.items() if (view := self._tensors.get(prefix + name))
            )
            return -alike, -len(_words(prefix) & _words(optimizer)), _preference(prefix)

        most = max(covered.values(), default=0)
        prefix = min((prefix for prefix in covered if covered[prefix] == most), key=rank, default="")
        return [
            [self._place(prefix, name) if prefix + name in self._tensors else self._outside(prefix, name, state)]
            for name, state in zip(names, parameters, strict=True)
        ]

    def _place(self, prefix: str, name: str) -> Place:
        view, original = self._tensors[prefix + name], self._originals[prefix + name]
        return Place(prefix, name, view.shape, view, original if _is_one_box(original) else None)

    def _outside(self, prefix: str, name: str, state: ParameterState) -> Place:
        shapes = [view.shape for slot in state.slots.values() if (view := self._dispatcher.view_tensor(slot))]
        return Place(prefix, name, max(shapes, key=len, default=()), None)

    @cached_property
    def _names(self) -> dict[Hashable, list[str]]:
        names: dict[Hashable, list[str]] = {}
        for name, leaf in self._tensors.items():
            original = self._originals[name]
            view = self._dispatcher.view_tensor(original.local) if _is_one_box(original) else leaf
            if view is not None and view.identity is not None:
                names.setdefault(view.identity, []).append(name)
        return names


def _is_one_box(tensor: Any) -> bool:
    return isinstance(tensor, Sharded) and not isinstance(tensor.local, list | tuple)


def _prefixes(optimizer: str, leaf: str) -> tuple[str, str]:
    """Of the container that holds both, and of the leaf's model: that container's child."""
    parts, depth = leaf.split("."), 0
    for ours, theirs in zip(parts[:-1], optimizer.split("."), strict=False):
        if ours != theirs:
            break
        depth += 1
    return "".join(f"{part}." for part in parts[:depth]), "".join(f"{part}." for part in parts[:-1][: depth + 1])


def _words(name: str) -> set[str]:
    return set(re.findall(r"[^\W\d_]+|\d+", name)) - {"state", "opt", "optim", "optimizer"}


def _preference(prefix: str) -> tuple[bool, str]:
    """Chooses between a model and its copies, whatever the order of the keys."""
    return not f".{prefix}".endswith(tuple(f".{key}" for key in _USUAL_MODEL_KEYS)), prefix


def _unplaced(position: int, state: ParameterState) -> Place:
    shape = state.parameter.shape if state.parameter else ()
    if not state.name:
        raise InvalidValueError(
            f"the optimizer's parameter {position}, of shape {list(shape)}, is not in the state, so its optimizer "
            "state has no name. Put the model in the same state (a hyperpar.Sharded must wrap the parameter itself, "
            "as one box), or give the optimizer named parameters"
        )
    return Place("", state.name, shape, state.parameter)
