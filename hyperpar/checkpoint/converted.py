"""A checkpoint on its way to another format: selected, rearranged by rules, and counted."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from hyperpar.dtypes import Array, as_raw
from hyperpar.errors import InvalidValueError, MismatchError, bullet_list
from hyperpar.formats.reader import Part, Reader, read_box
from hyperpar.formats.renaming import RenamedReader
from hyperpar.formats.run_names import MODEL
from hyperpar.layout import Box
from hyperpar.metadata import Metadata, StoredTensor
from hyperpar.platform import Fill, Parts, TensorView
from hyperpar.reshard.ties import find_ties
from hyperpar.rules import Rule, Rules
from hyperpar.rules.mapping import apply_rules, idle_rule_notes, tensor_leaf
from hyperpar.rules.stored import stored_leaves
from hyperpar.state.leaves import Leaves
from hyperpar.state.names import NameFilter

_SHOWN_KEYS = 10


def view_to_convert(reader: Reader, select: str | None, ignore: NameFilter, rules: Rules, to: str) -> Reader:
    """The view of a checkpoint whose names the options refer to. The reader's own wins a tie.

    Args:
        reader: The checkpoint.
        select: As for `convert`.
        ignore: Likewise.
        rules: Likewise.
        to: Likewise. A tie goes instead to that format's own names, or for `hf`, to a model's weights alone.
    """
    views = [reader, *reader.other_views()]
    if len(views) == 1:
        return reader

    def fit(view: Reader) -> tuple[bool, int, bool]:
        names = view.metadata.names
        prefix = "" if select is None else f"{select}."
        has_selection = any(name.startswith(prefix) for name in names)
        patterns = [pattern for pattern in ignore.patterns if any(map(NameFilter(pattern), names))]
        matching_rules = [rule for rule in rules if _matches(rule, view, prefix)]
        suits_format = _shows_weights_alone(view, reader) if to == "hf" else _has_native_names(view, to)
        return has_selection, len(patterns) + len(matching_rules), select is None and suits_format

    return max(views, key=fit)


def _matches(rule: Rule, view: Reader, prefix: str) -> bool:
    tensors = {name: tensor for name, tensor in view.metadata.tensors.items() if name.startswith(prefix)}
    leaves = [tensor_leaf(name.removeprefix(prefix), shape, dtype, None) for name, (shape, dtype) in tensors.items()]
    try:
        return any(apply_rules(leaves, (rule,)).usage.values())
    except InvalidValueError:  # it matches, but fits only after the rules before it
        return True


def _has_native_names(view: Reader, format_name: str) -> bool:
    metadata = view.metadata
    return metadata.format == format_name and all(metadata.native_names.get(name) == name for name in metadata.tensors)


def _shows_weights_alone(view: Reader, run: Reader) -> bool:
    """A model's own files may have other names than the run gives it, as an adapter's do."""
    is_published = view.metadata.format == "hf"
    return is_published or all(f"{MODEL}.{name}" in run.metadata for name in view.metadata.tensors)


def selected(reader: Reader, select: str | None, ignore: NameFilter) -> Reader:
    """What is under the key `select`, without that key, and is not ignored."""
    metadata = reader.metadata
    prefix = "" if select is None else f"{select}."
    wanted = [name for name in metadata.names if name.startswith(prefix) and not ignore(name)]
    # A name that is only guessed to be tied cannot stand in for its tensor.
    orphans = {alias for alias in metadata.guessed_ties if metadata.ties.get(alias) not in wanted}
    wanted = [name for name in wanted if name not in orphans]
    if not wanted:
        keys = list(dict.fromkeys(name.partition(".")[0] for name in metadata.names))
        shown = ", ".join(keys[:_SHOWN_KEYS])
        caveats = bullet_list(metadata.caveats)
        raise InvalidValueError(f"nothing of {metadata.location} is selected; its names start with: {shown}{caveats}")
    return RenamedReader(reader, {name.removeprefix(prefix): name for name in wanted})


def without(reader: Reader, names: Collection[str]) -> Reader:
    return RenamedReader(reader, {name: name for name in reader.metadata.names if name not in names})


def as_leaves(reader: Reader) -> Leaves:
    """A checkpoint as the leaves of a state, so that rules apply to it, and a save can write it."""
    metadata = reader.metadata
    return Leaves(
        tensors={name: _StoredView(reader, name) for name in metadata.tensors},
        values=metadata.values,
        origins=metadata.origins,
        containers=metadata.containers,
    )


class ConvertedReader(Reader):
    """A checkpoint after rules, which apply to it as they would to a state that is being saved.

    Args:
        reader: The checkpoint as it is stored.
        rules: The rules.
        on_read: Is told the size of everything that is read.

    Attributes:
        notes: A line for each rule that matched nothing.
    """

    def __init__(self, reader: Reader, rules: Rules, on_read: Callable[[int], object]) -> None:
        self._inner = reader
        self._on_read = on_read
        stored = reader.metadata
        leaves, usage = stored_leaves(as_leaves(reader), rules)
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
            native_names={name: view.native_name for name, view in leaves.tensors.items() if view.native_name},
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


def _check_is_whole(stored: Metadata, converted: Metadata, views: Mapping[str, TensorView]) -> None:
    for name in stored.per_rank:
        if converted.tensors.get(name) != stored.tensors[name]:
            raise InvalidValueError(f"the rules change {name}, which was saved for each rank; ignore it")
    for name, view in views.items():
        if sum(box.volume for box in view.boxes) != Box.whole(view.shape).volume:
            raise MismatchError(f"the rules leave a hole in {name}: some of its parts are not in {stored.location}")
