"""What a checkpoint holds, apart from its tensors' data. Every format describes itself with these values."""

import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec

from hyperpar import dtypes
from hyperpar.layout import Shape

T = TypeVar("T")
ContainerKind = Literal["dict", "list", "tuple"]


class StoredTensor(NamedTuple):
    """A whole tensor's shape and dtype.

    Args:
        shape: The global shape.
        dtype: A canonical name from `hyperpar.dtypes`.
    """

    shape: Shape
    dtype: str

    @property
    def nbytes(self) -> int:
        """The size of its data."""
        return prod(self.shape) * dtypes.itemsize(self.dtype)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Origin(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Where a leaf sat, for putting it back when the state being loaded has no place for it yet."""

    path: list[tuple[ContainerKind, Any]]
    """A container's kind and the encoded key, for each level from the root."""
    platform: str | None = None
    """The platform that owned the tensor."""


class Container(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    """One container or object of the state that was saved."""

    kind: ContainerKind
    type_name: str | None
    """Its class, unless that is the kind itself. The name is only ever compared, never imported."""
    keys: list[Any]
    """Its children's keys, encoded and in order."""
    static: dict[str, str] = {}
    """The text of each value that is built into it. These are only ever compared, never restored."""
    maxlen: Annotated[int, msgspec.Meta(ge=0, le=sys.maxsize)] | None = None
    """That of a deque."""


class NativeOptimizer(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the framework's own file would hold of an optimizer, beyond one parameter's record. Only exports use it."""

    names: dict[str, str] = {}
    """What that file calls the record's settings, and those of its counters that it does not call by their keys."""
    constants: dict[str, Any] = {}
    """Encoded arrays that are part of the program, such as a table of rates, by name. A large one is None."""
    model: str = ""
    """The key of the model that it trains, since another model may have the same names and shapes."""


class ProcessStates(NamedTuple):
    """The state of one object, such as a data iterator, that another tool saved for each process.

    Args:
        states: Each process's state, as plain values.
        fits_any_size: Whether equal states are known to mean the same on any number of processes.
    """

    states: Sequence[Any]
    fits_any_size: bool = False


@dataclass(frozen=True, kw_only=True)
class Metadata:
    """Everything about a checkpoint but its tensors' data.

    Args:
        format: The name of the format.
        location: The path, for messages.
        tensors: Each tensor's shape and dtype by name, tied names included.
        ties: For each alias, the name under which its data is stored.
        guessed_ties: The aliases that may have been only views of their tensors. A load alone makes use of them.
        values: The plain values by name.
        step: The training step, if the checkpoint records one.
        details: Facts about the checkpoint that `hyperpar inspect` shows.
        fingerprint: Text that differs between checkpoints, so that ranks can tell that they opened the same one.
        unchecked: A sentence on the damage that the reader cannot notice, if there is any.
        unread: The parts of the checkpoint that the reader leaves out.
        notes: A sentence on each thing that the reader had to guess, or that a user should know before relying on it.
        optional: The names that a tool stored of its own accord, such as its logs. A strict load need not take them.
        optimizer_conventions: Whose names the checkpoint may use for an optimizer's entries: any of `"torch"`,
            `"optax"` and `"mindspore"`. Entries under hyperpar's own names need none.
        keeps_vacancies: Whether None and empty containers are always stored. If not, their absence means nothing.
        sharded: The tensors that some rank did not hold whole when they were saved.
        per_rank: For each tensor that holds a record for every rank, the records' lengths.
        process_states: What another tool saved for each process, by name. A load replaces the leaves under that name
            with the rank's own state.
        origins: Where the leaves sat whose names alone do not tell.
        containers: The containers at each name, outermost first, if the format records them.
        native_names: What the framework itself called a tensor, where that is not its name here.
        native_optimizers: What else the framework's own files hold of an optimizer, by the names of its records.
        configs: For each model whose library described it at the save, the text of its config files by their names.
        outlines: For a container or an optimizer, a JSON text on how its own framework arranges what is in it.
        annotations: The texts that a user put in the headers of safetensors files, by their keys.
        tensor_platform: The platform that owned the tensors which have no origin, if that is known.
        requires: The features of the native format that the checkpoint uses.
    """

    format: str
    location: str
    tensors: Mapping[str, StoredTensor]
    ties: Mapping[str, str] = field(default_factory=dict)
    guessed_ties: frozenset[str] = frozenset()
    values: Mapping[str, Any] = field(default_factory=dict)
    step: int | None = None
    details: Mapping[str, str | int] = field(default_factory=dict)
    fingerprint: str = ""
    unchecked: str | None = None
    unread: Sequence[str] = ()
    notes: Sequence[str] = ()
    optional: frozenset[str] = frozenset()
    optimizer_conventions: Sequence[str] = ()
    keeps_vacancies: bool = False
    sharded: frozenset[str] = frozenset()
    per_rank: Mapping[str, Sequence[int]] = field(default_factory=dict)
    process_states: Mapping[str, ProcessStates] = field(default_factory=dict)
    origins: Mapping[str, Origin] = field(default_factory=dict)
    containers: Mapping[str, Sequence[Container]] = field(default_factory=dict)
    native_names: Mapping[str, str] = field(default_factory=dict)
    native_optimizers: Mapping[str, NativeOptimizer] = field(default_factory=dict)
    configs: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    outlines: Mapping[str, str] = field(default_factory=dict)
    annotations: Mapping[str, str] = field(default_factory=dict)
    tensor_platform: str | None = None
    requires: Sequence[str] = ()

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The names of the tensors, and then of the plain values."""
        return (*self.tensors, *self.values)

    @property
    def caveats(self) -> list[str]:
        """What is not read, and the notes, as sentences for the user."""
        return [*(f"{part} is not read" for part in self.unread), *self.notes]

    def __contains__(self, name: object) -> bool:
        return name in self.tensors or name in self.values


def renamed(metadata: Metadata, stored_names: Mapping[str, str]) -> Metadata:
    """The same checkpoint under other names.

    Every field that goes by name is translated here, and nowhere else, so that no caller can forget one.

    Args:
        metadata: The checkpoint as it is stored.
        stored_names: For each new name, the stored one. A stored name that is left out is hidden.
    """

    def translated(table: Mapping[str, Any]) -> dict[str, Any]:
        return {name: table[stored] for name, stored in stored_names.items() if stored in table}

    tensors = translated(metadata.tensors)
    origins = {}
    for name, origin in translated(metadata.origins).items():
        moved = _moved_origin(origin, stored_names[name], name)
        if moved is not None:
            origins[name] = moved
    has_containers = metadata.containers or metadata.outlines or metadata.process_states
    new_names = _new_names(metadata, stored_names) if has_containers else {}
    return replace(
        metadata,
        tensors=tensors,
        ties=_renamed_ties(metadata.ties, {name: stored_names[name] for name in tensors}),
        guessed_ties=frozenset(name for name in tensors if stored_names[name] in metadata.guessed_ties),
        values=translated(metadata.values),
        sharded=frozenset(name for name in tensors if stored_names[name] in metadata.sharded),
        optional=frozenset(name for name, stored in stored_names.items() if stored in metadata.optional),
        per_rank=translated(metadata.per_rank),
        process_states=moved_containers(metadata.process_states, new_names),
        origins=origins,
        containers=moved_containers(metadata.containers, new_names) | moved_hollows(metadata.containers, new_names),
        outlines=moved_with_most_leaves(metadata.outlines, new_names),
        native_names=translated(metadata.native_names),
        native_optimizers=translated(metadata.native_optimizers),
        configs=_moved_with_shown_leaves(metadata.configs, stored_names),
    )


def moved_containers(containers: Mapping[str, T], new_names: Mapping[str, Sequence[str]]) -> dict[str, T]:
    """The containers whose leaves have all moved together, under their new names.

    Args:
        containers: The containers at each old name.
        new_names: For every leaf's old name, its new ones. It has none if it is gone.
    """
    destinations: dict[str, set[str | None]] = {}
    for old_name, names in new_names.items() if containers else ():
        for container in enclosing_names(old_name):
            if container in containers:
                found = {_destination(container, old_name, new_name) for new_name in names}
                destinations[container] = destinations.get(container, found) & found

    kept = {}
    for container, agreed in destinations.items():
        for destination in sorted(name for name in agreed if name is not None):
            kept[destination] = containers[container]
    return kept


def moved_with_most_leaves(table: Mapping[str, T], new_names: Mapping[str, Sequence[str]]) -> dict[str, T]:
    """As `moved_containers`, for what stays true of a container when some of its leaves are hidden or renamed."""
    votes: dict[str, Counter[str]] = {name: Counter() for name in table}
    for old_name, names in new_names.items() if table else ():
        for container in filter(votes.__contains__, enclosing_names(old_name)):
            for new_name in names:
                destination = _destination(container, old_name, new_name)
                if destination is not None:
                    votes[container][destination] += 1
                elif container and is_under(new_name, container):
                    votes[container][container] += 1
    return {found.most_common(1)[0][0]: table[container] for container, found in votes.items() if found}


def moved_hollows(
    containers: Mapping[str, Sequence[Container]], new_names: Mapping[str, Sequence[str]]
) -> dict[str, Sequence[Container]]:
    """The containers that hold no leaf, such as a stateless optimizer. Each goes where the leaves around it go."""
    if all(own[-1].keys for own in containers.values() if own):
        return {}
    filled = {container for name in new_names for container in enclosing_names(name)}
    by_holder: dict[str, dict[str, Sequence[Container]]] = {}
    for name in containers.keys() - filled:
        holder = next((outer for outer in enclosing_names(name) if outer in filled), "")
        by_holder.setdefault(holder, {})[name.removeprefix(f"{holder}.") if holder else name] = containers[name]
    moved = moved_with_most_leaves(by_holder, new_names)
    return {f"{holder}.{key}" if holder else key: own for holder in moved for key, own in sorted(moved[holder].items())}


def is_under(name: str, key: str) -> bool:
    """Whether a name is the key, or lies within it. Everything lies within the empty key."""
    return not key or f"{name}.".startswith(f"{key}.")


def enclosing_names(name: str) -> Iterator[str]:
    """For `a.b`, gives `a.b`, then `a`, then the empty name of the whole state."""
    while name:
        yield name
        name = name.rpartition(".")[0]
    yield ""


def _renamed_ties(ties: Mapping[str, str], stored_names: Mapping[str, str]) -> dict[str, str]:
    """If the name that held a tie's data is now hidden, the first of its aliases takes over."""
    holders: dict[str, str] = {}
    aliases_last = sorted(stored_names, key=lambda name: stored_names[name] in ties)
    for name in aliases_last:
        stored = stored_names[name]
        holders.setdefault(ties.get(stored, stored), name)

    renamed_ties = {}
    for name, stored in stored_names.items():
        holder = holders[ties.get(stored, stored)]
        if holder != name:
            renamed_ties[name] = holder
    return renamed_ties


def _moved_origin(origin: Origin, old_name: str, new_name: str) -> Origin | None:
    """Keeps the end of the path that both names share, and takes the rest of the new name for keys of dicts."""
    if old_name == new_name:
        return origin
    for start in range(len(origin.path)):
        kept = origin.path[start:]
        tail = ".".join(str(key) for _, key in kept)
        if f".{new_name}".endswith(f".{tail}"):
            head = new_name[: -len(tail)].split(".")[:-1]
            return Origin([*(("dict", key) for key in head), *kept], origin.platform)
    return None


def _new_names(metadata: Metadata, stored_names: Mapping[str, str]) -> dict[str, list[str]]:
    new_names: dict[str, list[str]] = {stored: [] for stored in metadata.names}
    for name, stored in stored_names.items():
        if stored in new_names:
            new_names[stored].append(name)
    return new_names


def _moved_with_shown_leaves(table: Mapping[str, T], stored_names: Mapping[str, str]) -> dict[str, T]:
    """For a table that goes by the names of models. A model stays one when some of its leaves are hidden."""
    return moved_containers(table, {stored: [name] for name, stored in stored_names.items()}) if table else {}


def _destination(container: str, old_name: str, new_name: str) -> str | None:
    """Where a container has gone, judging by one of its leaves; None if the leaf has left it."""
    if container == old_name:
        return new_name
    below = old_name.removeprefix(f"{container}.") if container else old_name
    if not f".{new_name}".endswith(f".{below}"):
        return None
    return new_name.removesuffix(below).removesuffix(".")
