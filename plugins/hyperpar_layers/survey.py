"""Finds out whose conventions a checkpoint has for each layer, since a load goes by what is stored."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from hyperpar.checkpoint.rules import Rule, RuleRequest, Trial
from hyperpar.metadata import StoredTensor
from hyperpar.platform.registry import unwrap_name
from hyperpar_layers.changes import Change, Changes, can_be_named, rules_for
from hyperpar_layers.names import last_part, parent_of

NEUTRAL_MAKERS = (None, "numpy", "hyperpar", "hf", "dcp", "per-rank")
"""NumPy's arrays, and files of these formats, may hold any framework's layers."""


class Layer(NamedTuple):
    """The changes that give one layer PyTorch's conventions. They are all made, or none is."""

    changes: Changes
    is_sure: bool = True
    """False if only a checkpoint that has the new names can show this to be a standard layer."""


class Checkpoint:
    """The checkpoint of a request, under names without what wrappers add. For a save, it is empty."""

    def __init__(self, request: RuleRequest) -> None:
        self.exists = request.stored is not None
        self.names = () if request.stored is None else request.stored.names
        self.tensors = {} if request.stored is None else request.stored.tensors
        self._stored_names = {unwrap_name(name): name for name in self.names}

    def __contains__(self, name: str) -> bool:
        return unwrap_name(name) in self._stored_names

    def spelling(self, name: str) -> str:
        """The name as the checkpoint has it."""
        return name if name in self.tensors else self._stored_names.get(unwrap_name(name), name)

    def tensor(self, name: str) -> StoredTensor | None:
        return self.tensors.get(self.spelling(name))

    def has(self, trial: Trial) -> bool:
        return bool(trial.stored) and all(name in self for name in trial.stored)

    def has_key(self, keys: Collection[str]) -> bool:
        """Whether any tensor's name ends with one of these parts."""
        return any(last_part(unwrap_name(name)) in keys for name in self.tensors)


class Survey:
    """Where the layers' tensors would be stored under their own names, and where under PyTorch's.

    Args:
        request: What the provider was asked.
        layers: All the layers that the provider knows.
        own_keys: The last parts of names that mark the framework's own conventions.
        other_rules: What the provider will propose after the layers' changes.
    """

    def __init__(
        self, request: RuleRequest, layers: Sequence[Layer], own_keys: Collection[str], other_rules: Sequence[Rule] = ()
    ) -> None:
        self.request = request
        self.checkpoint = Checkpoint(request)
        self.other_rules = other_rules
        self._layers = layers
        self._has_own_conventions = self.checkpoint.has_key(own_keys)

    @cached_property
    def renamed(self) -> Mapping[str, Trial]:
        """Each tensor under its new name, but still in its own shape."""
        changes = {name: Change(name=own.name) for layer in self._layers for name, own in layer.changes.items()}
        return self.request.trace_rules(self.rules_for(changes))

    @cached_property
    def _unchanged(self) -> Mapping[str, Trial]:
        return self.request.trace_rules(self.other_rules)

    def rules_for(self, changes: Changes) -> list[Rule]:
        return [*rules_for(changes, [*self.request.tensors, *self.request.other_names]), *self.other_rules]

    def count_found(self) -> int:
        """How many tensors the checkpoint has, under either name."""
        has = self.checkpoint.has
        return sum(has(self.renamed[name]) or has(self._unchanged[name]) for name in self.request.tensors)

    def wants(self, layer: Layer) -> bool:
        """Whether to make a layer's changes."""
        if not self.checkpoint.exists:
            return layer.is_sure
        renamed_names = [name for name, change in layer.changes.items() if change.name is not None]
        if any(self.checkpoint.has(self.renamed[name]) for name in renamed_names):
            return True
        if any(map(self._is_stored_under_own_key, renamed_names)):
            return False
        if not renamed_names:
            return all(self._wants_new_shape(name, change, layer.is_sure) for name, change in layer.changes.items())
        # The load may yet find it in another way. If not, its error had better show the name that was likely meant.
        return layer.is_sure and not self._has_own_conventions

    def _is_stored_under_own_key(self, name: str) -> bool:
        """A rule of the user's that turns a `kernel` into a `weight` does not show that it is stored as Flax has it."""
        trial = self._unchanged[name]
        own_key = last_part(unwrap_name(name))
        return self.checkpoint.has(trial) and all(last_part(unwrap_name(new)) == own_key for new in trial.stored)

    def _wants_new_shape(self, name: str, change: Change, is_sure: bool) -> bool:
        trial = self._unchanged[name]
        shape = self.request.tensors[name].shape
        stored_shapes = [stored.shape for stored in map(self.checkpoint.tensor, trial.stored) if stored is not None]
        if not stored_shapes:
            is_stored_somewhere = any(stored.shape == shape for stored in self.checkpoint.tensors.values())
            return is_sure and not self._has_own_conventions and not is_stored_somewhere
        if change.new_shape(shape) == shape:
            return not self._has_own_conventions
        return stored_shapes != [tensor.shape for tensor in trial.stored.values()]


def by_module(names: Collection[str]) -> dict[str, dict[str, str]]:
    """For each module, its tensors' names by their last parts."""
    modules: dict[str, dict[str, str]] = {}
    for name in filter(can_be_named, names):
        modules.setdefault(parent_of(name), {})[last_part(name)] = name
    return modules
