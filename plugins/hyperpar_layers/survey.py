"""Finds out whose conventions a checkpoint has for each layer, since a load goes by what is stored."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from hyperpar.checkpoint.rules import Rule, RuleRequest, Trial
from hyperpar.metadata import StoredTensor
from hyperpar.platform.registry import unwrap_name
from hyperpar_layers.changes import Change, Changes, can_be_named, rules_for
from hyperpar_layers.names import child_of, endings, last_part, parent_of

NEUTRAL_MAKERS = (None, "numpy", "hyperpar", "hf", "dcp", "per-rank")
"""NumPy's arrays, and files of these formats, may hold any framework's layers."""


class Layer(NamedTuple):
    """The changes that give one layer PyTorch's conventions. They are all made, or none is."""

    changes: Changes
    is_sure: bool = True
    """False if only a checkpoint that has the new names can show this to be a standard layer."""

    def renamed_names(self) -> list[str]:
        return [name for name, change in self.changes.items() if change.name is not None]


class Checkpoint:
    """The checkpoint of a request, under names without what wrappers add. For a save, it is empty.

    A conversion's is its `--like`. That may have other outer keys than the source, so names are found by their endings.
    """

    def __init__(self, request: RuleRequest) -> None:
        self.exists = request.stored is not None
        self.names = () if request.stored is None else request.stored.names
        self.tensors = {} if request.stored is None else request.stored.tensors
        self._stored_names = {unwrap_name(name): name for name in self.names}
        self._by_ending = _by_ending(self.tensors) if request.is_conversion else {}

    def __contains__(self, name: str) -> bool:
        return self._find(name) is not None

    def spelling(self, name: str) -> str:
        """The name as the checkpoint has it."""
        return self._find(name) or name

    def tensor(self, name: str) -> StoredTensor | None:
        return self.tensors.get(self.spelling(name))

    def has(self, trial: Trial) -> bool:
        return bool(trial.stored) and all(name in self for name in trial.stored)

    def has_key(self, keys: Collection[str]) -> bool:
        """Whether any tensor's name ends with one of these parts."""
        return any(last_part(unwrap_name(name)) in keys for name in self.tensors)

    def _find(self, name: str) -> str | None:
        if name in self.tensors:
            return name
        plain_name = unwrap_name(name)
        if plain_name in self._stored_names or not self._by_ending:
            return self._stored_names.get(plain_name)
        return next(filter(None, map(self._by_ending.get, endings(plain_name))), None)


def _by_ending(names: Collection[str]) -> dict[str, str]:
    """The shortest name for each ending that shows a module. Any layer has a `weight`, so that alone says nothing."""
    longest_first = sorted(names, key=lambda name: -unwrap_name(name).count("."))
    return {ending: name for name in longest_first for ending in endings(unwrap_name(name)) if parent_of(ending)}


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
        self._own_keys = own_keys

    @cached_property
    def has_own_conventions(self) -> bool:
        """Whether the checkpoint has the framework's own names for the standard layers.

        A `gamma` or a `scale` alone does not show that, since a model of any framework may have one beside its layers.
        """
        names = [name for layer in self._layers if layer.is_sure for name in layer.renamed_names()]
        if self.request.is_conversion:
            return any(map(self._is_stored_under_own_key, names))
        has_new_names = any(self.checkpoint.has(self.renamed[name]) for name in names)
        return self.checkpoint.has_key(self._own_keys) and not has_new_names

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

    def kernel_in_like(self, name: str) -> StoredTensor | None:
        """What a Flax program's `--like` has in the place of a `weight`."""
        modules = map(parent_of, self._unchanged[name].stored) if self.request.is_conversion else ()
        return next((self.checkpoint.tensor(child_of(module, "kernel")) for module in modules), None)

    def wants(self, layer: Layer) -> bool:
        """Whether to make a layer's changes."""
        if not self.checkpoint.exists:
            return layer.is_sure
        renamed_names = layer.renamed_names()
        if any(self.checkpoint.has(self.renamed[name]) for name in renamed_names):
            return True
        if any(map(self._is_stored_under_own_key, renamed_names)):
            return False
        if not renamed_names:
            return all(self._wants_new_shape(name, change, layer.is_sure) for name, change in layer.changes.items())
        # The load may yet find it in another way. If not, its error had better show the name that was likely meant.
        return layer.is_sure and not self.has_own_conventions

    def _is_stored_under_own_key(self, name: str) -> bool:
        """A rule of the user's that turns a `kernel` into a `weight` does not show that it is stored as Flax has it."""
        trial = self._unchanged[name]
        own_key = last_part(unwrap_name(name))
        return self.checkpoint.has(trial) and all(last_part(unwrap_name(new)) == own_key for new in trial.stored)

    def _wants_new_shape(self, name: str, change: Change, is_sure: bool) -> bool:
        trial = self._unchanged[name]
        shape = self.request.tensors[name].shape
        stored_shapes = [stored.shape for stored in map(self.checkpoint.tensor, trial.stored) if stored is not None]
        kernel = None if stored_shapes else self.kernel_in_like(name)
        if kernel is not None:
            return all(len(tensor.shape) != len(kernel.shape) for tensor in trial.stored.values())
        if not stored_shapes:
            is_stored_somewhere = any(stored.shape == shape for stored in self.checkpoint.tensors.values())
            return is_sure and not self.has_own_conventions and not is_stored_somewhere
        if change.new_shape(shape) == shape:
            return not self.has_own_conventions
        return stored_shapes != [tensor.shape for tensor in trial.stored.values()]


def by_module(names: Collection[str]) -> dict[str, dict[str, str]]:
    """For each module, its tensors' names by their last parts."""
    modules: dict[str, dict[str, str]] = {}
    for name in filter(can_be_named, names):
        modules.setdefault(parent_of(name), {})[last_part(name)] = name
    return modules
