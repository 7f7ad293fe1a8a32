"""Turns an optimizer that is stored by parameter back into an Optax state."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from hyperpar.formats.orbax.export.leaves import KEY_DATA, KEY_IMPL, Leaf, Tensor, Tree, Value, pieces
from hyperpar.formats.orbax.export.optax_names import (
    FIELD_OF_SLOT,
    counters_of,
    first_record,
    slot_keys,
    steps_of,
)
from hyperpar.formats.orbax.export.structure import Structure
from hyperpar.formats.orbax.export.usual_states import ALL_SLOTS, usual_state
from hyperpar.formats.pytree_outlines import PathKey, TreePath
from hyperpar.formats.reader import Reader
from hyperpar.formats.saved_optimizers import SavedOptimizer
from hyperpar.metadata import is_under
from hyperpar.state.optimizers.record import SHARED, decode_each

LIKE_REMEDY = "pass --like with a checkpoint of the program that will open the export"

_Roles = dict[TreePath, str | None]
"""What belongs at each leaf of a state, as an outline says it. None is an empty node."""


class _Unfit(Exception):
    """The checkpoint does not have what the state needs."""


class OptaxBuilder:
    """Builds one optimizer's state.

    Attributes:
        notes: A sentence on each guess.
    """

    def __init__(self, reader: Reader, structure: Structure, optimizer: SavedOptimizer) -> None:
        self._reader = reader
        self._structure = structure
        self._optimizer = optimizer
        self._counters = counters_of(optimizer)
        self._title = optimizer.name or "the optimizer"
        self.notes: list[str] = []

    def build(self, outline: Any) -> Tree | None:
        """The state, by the paths within it. None if it is not known how Optax would hold this optimizer."""
        try:
            roles = self._usual_roles() if outline is None else self._fitted(dict(pieces(outline)))
            return dict(self._leaves(roles))
        except _Unfit:
            self.notes = [
                f"{self._title} keeps hyperpar's names, so Optax cannot restore it: the source does not say which "
                f"Optax state it would be; {LIKE_REMEDY}"
            ]
            return None

    def _fitted(self, roles: _Roles) -> _Roles:
        """If rules have changed the parameters since the save, each tree of slots follows the model as it is now."""
        if not all(role is None or isinstance(role, str) for role in roles.values()):
            raise _Unfit
        slots = {path: role.split(":", 2)[1:] for path, role in roles.items() if role and role.startswith("slot:")}
        if any(len(slot) != 2 or slot[0] not in FIELD_OF_SLOT for slot in slots.values()):
            raise _Unfit
        stored = {(key, name) for key in slot_keys(self._optimizer) for name in self._holders(key)}
        if {(key, name) for key, name in slots.values()} == stored:
            return roles

        roots = {_slot_root(path, key): key for path, (key, _) in slots.items()}
        if len(set(roots.values())) < len(roots):  # there is no telling which group a new name is in
            raise _Unfit
        fitted = dict(roles)
        for root, key in roots.items():
            old = [fitted.pop(path) for path in roles if path[: len(root)] == root]
            fitted |= self._mirror(root, key, is_masked=None in old)
        return fitted

    def _usual_roles(self) -> _Roles:
        usual = usual_state(self._reader.metadata, self._optimizer)
        if usual is None:
            raise _Unfit
        roles: _Roles = {}
        for path, role in pieces(usual.outline):
            is_tree = role is not None and role.startswith(ALL_SLOTS)
            roles |= self._mirror(path, role.removeprefix(ALL_SLOTS), is_masked=False) if is_tree else {path: role}
        self.notes.append(
            f"{self._title} is written as the state of {usual.description}, since the source records no Optax chain. "
            "The program's own settings will apply, and another chain will not restore, even one that only adds weight "
            "decay or clipping. For such a chain, pass --like with a checkpoint that the program has saved with Orbax, "
            "or with this release of hyperpar"
        )
        return roles

    def _holders(self, key: str) -> list[str]:
        tensors = self._reader.metadata.tensors
        return [name for name, own in self._optimizer.parameters.items() if own.entries.get(key) in tensors]

    def _mirror(self, root: TreePath, key: str, *, is_masked: bool) -> _Roles:
        """A slot for each parameter that has one, in a tree that is shaped like the model."""
        prefix = self._optimizer.model_prefix
        model = self._structure.path(prefix.removesuffix("."))
        roles: _Roles = {}
        for name in self._reader.metadata.tensors if is_masked and prefix else ():
            if is_under(name, prefix.removesuffix(".")):
                roles[root + self._structure.path(name)[len(model) :]] = None
        for name in self._holders(key):
            roles[root + self._structure.path(prefix + name)[len(model) :]] = f"slot:{key}:{name}"
        return roles

    def _leaves(self, roles: _Roles) -> Iterator[tuple[TreePath, Leaf]]:
        parameters_within: dict[TreePath, dict[str, None]] = {}
        for path, role in roles.items():
            if role is not None and role.startswith("slot:"):
                for depth in range(len(path)):
                    parameters_within.setdefault(path[:depth], {})[role.split(":", 2)[2]] = None
        if not parameters_within:
            raise _Unfit
        for path, role in roles.items():
            around = (parameters_within.get(path[:depth]) for depth in reversed(range(len(path))))
            yield path, Value(None) if role is None else self._leaf(role, next(filter(None, around)))

    def _leaf(self, role: str, parameters: dict[str, None]) -> Leaf:
        """`parameters` are those of the innermost state around the leaf that has any."""
        kind, _, name = role.partition(":")
        if kind == "slot":
            key, _, parameter = name.partition(":")
            return Tensor(self._optimizer.parameters[parameter].entries[key])
        if kind == "count":
            return self._count(parameters)
        if kind == "shared":
            return self._shared(f"{self._optimizer.prefix}{SHARED}.{name}")
        is_setting = kind == "setting"
        numbers = (
            decode_each(first_record(self._optimizer, parameters).hyperparameters) if is_setting else self._counters
        )
        if name not in numbers:
            raise _Unfit
        return Value(numbers[name])

    def _count(self, parameters: dict[str, None]) -> Value:
        steps = steps_of(self._reader, self._optimizer, parameters)
        if not steps:
            raise _Unfit
        if len(steps) > 1:
            self.notes.append(note_on_steps(self._title, steps))
        return Value(np.array(max(steps), "int32"))

    def _shared(self, name: str) -> Tensor:
        metadata = self._reader.metadata
        if name in metadata.tensors:
            return Tensor(name)
        if not self._structure.is_random_key(name):
            raise _Unfit
        return Tensor(name + KEY_DATA, metadata.values[name + KEY_IMPL])


def note_on_steps(title: str, steps: set[int]) -> str:
    return (
        f"the parameters of {title} have had from {min(steps)} to {max(steps)} updates; Optax has one count for "
        "them, which is the greatest"
    )


def _slot_root(path: TreePath, key: str) -> TreePath:
    field = PathKey(FIELD_OF_SLOT[key])
    if field not in path:
        raise _Unfit
    return path[: path.index(field) + 1]
