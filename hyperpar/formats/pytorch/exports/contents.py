"""A checkpoint as a PyTorch program would hold it: leaves in containers, and optimizers with parameter groups."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from hyperpar.formats.guessed_models import notes_on_model, other_models
from hyperpar.formats.reader import Reader
from hyperpar.metadata import StoredTensor
from hyperpar.state.paths import Path, key_text

_SCHEDULER_COUNTS = ("last_epoch", "last_batch_iteration")  # PyTorch's and DeepSpeed's


@dataclass(frozen=True)
class Stored:
    """A tensor of the source, or of the checkpoint that the export is like."""

    reader: Reader
    name: str

    @property
    def tensor(self) -> StoredTensor:
        return self.reader.metadata.tensors[self.name]

    @property
    def identity(self) -> str:
        """Equal for tensors that are tied."""
        return f"{id(self.reader)} {self.reader.metadata.ties.get(self.name, self.name)}"


@dataclass(frozen=True)
class Zeros:
    """A slot that the optimizer has not made yet."""

    tensor: StoredTensor


@dataclass(frozen=True)
class Entry:
    """One leaf."""

    path: Path
    content: Any
    """A `Stored`, a `Zeros`, a small NumPy array that is to be a tensor, or a plain value."""
    source: str | None = None
    """Its name in the source. It is None if the export makes it up."""
    is_numpy: bool = False
    """Whether a PyTorch program held it as a NumPy array."""

    @property
    def tensor(self) -> StoredTensor | None:
        return self.content.tensor if isinstance(self.content, Stored | Zeros) else None

    @property
    def is_float(self) -> bool:
        return self.tensor is not None and "float" in self.tensor.dtype

    def moved(self, old_prefix: str, new_prefix: str) -> "Entry":
        """The same leaf under another prefix. The containers within the old one stay."""
        for depth in range(len(self.path) + 1):
            if prefix_of(self.path[:depth]) == old_prefix:
                return replace(self, path=(*path_of(new_prefix), *self.path[depth:]))
        return replace(self, path=(*path_of(new_prefix), ("dict", name_of(self.path).removeprefix(old_prefix))))


@dataclass
class Group:
    settings: dict[str, Any]
    """Those that are known. As in a record, `betas` is `beta1` and `beta2`."""
    parameters: list[str] = field(default_factory=list)
    schedule: dict[str, Any] = field(default_factory=dict)
    """The group's item of each of the schedulers' lists, by the list's name."""


@dataclass
class Optimizer:
    prefix: str
    model_prefix: str
    kind: str
    groups: list[Group] = field(default_factory=list)
    slots: dict[str, dict[str, Entry]] = field(default_factory=dict)
    """By parameter, and then by PyTorch's key. An entry's path starts within the parameter's state."""
    steps: dict[str, int] = field(default_factory=dict)
    step_form: str | None = None
    """`int`, `float` or a tensor's dtype. It is None if PyTorch's optimizer does not count its steps."""
    masters: dict[str, Entry] = field(default_factory=dict)
    absorbed: list[str] = field(default_factory=list)
    """The source's names that became the settings and the steps."""
    has_groups: bool = True
    """False if the source does not know of parameter groups, so that a PyTorch program may have any."""
    is_flat: bool = False
    """Whether each parameter has a copy of its group's settings, as in torchtitan."""
    has_torch_names: bool = False
    """Whether it is stored as `state` and `param_groups` already."""

    @property
    def name(self) -> str:
        return self.prefix.removesuffix(".") or "the optimizer"

    @property
    def parameters(self) -> list[str]:
        return [name for group in self.groups for name in group.parameters]

    @property
    def slot_keys(self) -> list[str]:
        return list({key: None for slots in self.slots.values() for key in slots})

    def stored_names(self) -> Iterator[str | None]:
        yield from self.absorbed
        yield from (entry.source for entry in self.masters.values())
        yield from (entry.source for slots in self.slots.values() for entry in slots.values())


@dataclass
class Contents:
    reader: Reader
    entries: dict[str, Entry]
    """Everything but the optimizers, by name."""
    optimizers: list[Optimizer]
    model_prefixes: list[str]
    step: int | None
    absorbed: list[str] = field(default_factory=list)
    """The source's names that the tool gets in another form."""
    notes: list[str] = field(default_factory=list)

    def model_names(self, prefix: str) -> list[str]:
        """The names of a model's leaves. Without a key of its own, it shares the top level with everything else."""
        if prefix:
            return [name for name in self.entries if name.startswith(prefix)]
        trained = [name for own in self.optimizers if not own.model_prefix for name in own.parameters]
        modules = {name.partition(".")[0] for name in trained}
        top_level = {name for name, entry in self.entries.items() if len(entry.path) == 1}
        tensors = [name for name, entry in self.entries.items() if entry.tensor is not None]
        if not trained:
            return tensors
        # If a parameter lies at the top level, as in a state_dict, the model's buffers lie there too.
        beside_parameters = set() if top_level.isdisjoint(trained) else top_level
        return [name for name in tensors if name in beside_parameters or name.partition(".")[0] in modules]

    def other_models(self, optimizer: Optimizer) -> list[str]:
        """The prefixes of the other models that the optimizer may train."""
        weights = {name: entry.tensor for name, entry in self.entries.items() if entry.tensor is not None}
        return other_models(self.reader.metadata, weights, optimizer)

    def notes_on_model(self, optimizer: Optimizer) -> list[str]:
        return notes_on_model(self.reader.metadata, optimizer, self.other_models(optimizer))

    def scheduler_prefixes(self) -> list[str]:
        """The schedulers, without those that lie within another."""
        found = {prefix_of(entry.path[:-1]) for entry in self.entries.values() if _is_scheduler_count(entry)}
        found.discard("")
        return sorted(prefix for prefix in found if not prefix.startswith(tuple(found - {prefix})))


def _is_scheduler_count(entry: Entry) -> bool:
    return bool(entry.path) and entry.path[-1][1] in _SCHEDULER_COUNTS


def path_of(prefix: str) -> Path:
    return tuple(("dict", key) for key in prefix.split(".")[:-1])


def name_of(path: Path) -> str:
    return ".".join(key_text(key) for _, key in path)


def prefix_of(path: Path) -> str:
    return f"{name_of(path)}." if path else ""
