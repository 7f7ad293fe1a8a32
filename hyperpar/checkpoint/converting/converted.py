"""A checkpoint on its way to another format: rearranged by rules, and counted."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from hyperpar.checkpoint.converting.native_names import native_names_after
from hyperpar.dtypes import Array, as_raw
from hyperpar.errors import InvalidValueError, MismatchError
from hyperpar.formats.reader import Part, Reader, read_box
from hyperpar.formats.saved_optimizers import parameter_links
from hyperpar.layout import Box
from hyperpar.metadata import Metadata, StoredTensor
from hyperpar.platform import Fill, Parts, TensorView
from hyperpar.reshard.ties import find_ties
from hyperpar.rules import Cast, Rename, Rules
from hyperpar.rules.mapping import apply_rules, idle_rule_notes, unmapped_leaves
from hyperpar.rules.stored import stored_leaves
from hyperpar.state.leaves import Leaves
from hyperpar.state.links import ParameterLink


def as_leaves(reader: Reader, links: Mapping[str, ParameterLink] | None = None) -> Leaves:
    """A checkpoint as the leaves of a state, so that rules apply to it, and a save can write it."""
    metadata = reader.metadata
    return Leaves(
        tensors={name: _StoredView(reader, name) for name in metadata.tensors},
        values=metadata.values,
        origins=metadata.origins,
        containers=metadata.containers,
        configs=metadata.configs,
        outlines=metadata.outlines,
        links=links or {},
        native_optimizers=metadata.native_optimizers,
    )


class Progress:
    """Adds up what has been read, for the user's callback."""

    def __init__(self, on_progress: Callable[[int, int], object] | None) -> None:
        self._on_progress = on_progress
        self._done_bytes = 0
        self.total_bytes = 0

    def advance(self, nbytes: int) -> None:
        self._done_bytes += nbytes
        if self._on_progress is not None:
            # Some formats write a tied tensor twice.
            self._on_progress(min(self._done_bytes, self.total_bytes), self.total_bytes)


class ConvertedReader(Reader):
    """A checkpoint after rules, which apply to it as they would to a state that is being saved.

    Args:
        reader: The checkpoint as it is stored.
        rules: The rules.
        on_read: Is told the size of everything that is read.
        writes_native_names: Whether the export stores its tensors under their framework's own names.

    Attributes:
        notes: A line for each rule that matched nothing.
    """

    def __init__(
        self, reader: Reader, rules: Rules, on_read: Callable[[int], object], writes_native_names: bool
    ) -> None:
        self._inner = reader
        self._on_read = on_read
        stored = reader.metadata
        before = as_leaves(reader, _links_for(reader, rules))
        leaves, usage = stored_leaves(before, rules)
        self._views = leaves.tensors
        self.notes = idle_rule_notes([usage])
        self.metadata = replace(
            stored,
            tensors={name: StoredTensor(view.shape, view.dtype) for name, view in leaves.tensors.items()},
            ties=find_ties(leaves.tensors),
            values=leaves.values,
            # A path describes the name that it was saved under, and no other.
            origins={name: origin for name, origin in leaves.origins.items() if stored.origins.get(name) is origin},
            containers=leaves.containers,
            configs=leaves.configs,
            outlines=leaves.outlines,
            native_optimizers=leaves.native_optimizers,
            native_names=native_names_after(stored.native_names, before, rules, writes_native_names),
            optional=stored.optional & {*leaves.tensors, *leaves.values},
            sharded=frozenset(),
        )
        _check_is_whole(stored, self.metadata, leaves.tensors)

    def read(self, name: str, parts: Parts) -> None:
        view = self._views[name]
        for box, out in parts:
            for held in view.boxes:
                overlap = held.intersect(box)
                if overlap is not None:
                    out[overlap.slices(box)] = as_raw(view.read(overlap))
            self._on_read(out.nbytes)

    def tiles(self, name: str) -> Iterable[Part]:
        return [Part(box, self.metadata.location) for box in self._views[name].boxes]

    def find_damage(self) -> Iterator[str]:
        return self._inner.find_damage()


class _StoredView(TensorView):
    on_host = False  # so that it is read a slab at a time

    def __init__(self, reader: Reader, name: str) -> None:
        self._reader = reader
        self._name = name
        self.shape, self.dtype = reader.metadata.tensors[name]
        self.boxes = (Box.whole(self.shape),)
        self.identity = reader.metadata.ties.get(name, name)
        self.native_name = reader.metadata.native_names.get(name)

    def read(self, box: Box) -> Array:
        return read_box(self._reader, self._name, box)

    def load(self, fill: Fill) -> Any:
        raise InvalidValueError(
            f"{self._name} is stored in {self._reader.metadata.location}, and cannot be loaded into"
        )


def _links_for(reader: Reader, rules: Rules) -> Mapping[str, ParameterLink]:
    """An optimizer's entries follow their parameters, unless a rule moves them itself, which would move them twice."""
    links = parameter_links(reader.metadata) if rules else {}
    if not links:
        return links
    unlinked = list(unmapped_leaves(as_leaves(reader)))
    try:
        on_all = apply_rules(unlinked, rules).usage
        on_others = apply_rules([leaf for leaf in unlinked if leaf.name not in links], rules).usage
    except InvalidValueError:  # the rules fit only if the entries follow
        return links
    labels = [rule._label() for rule in rules if not isinstance(rule, Rename | Cast)]
    return {} if any(on_all[label] and not on_others[label] for label in labels) else links


def _check_is_whole(stored: Metadata, converted: Metadata, views: Mapping[str, TensorView]) -> None:
    for name in stored.per_rank:
        if converted.tensors.get(name) != stored.tensors[name]:
            raise InvalidValueError(f"the rules change {name}, which was saved for each rank; ignore it")
    for name, view in views.items():
        if sum(box.volume for box in view.boxes) != Box.whole(view.shape).volume:
            raise MismatchError(f"the rules leave a hole in {name}: some of its parts are not in {stored.location}")
