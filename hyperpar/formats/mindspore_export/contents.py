"""Gives each tensor and value of a checkpoint the name that MindSpore has for it. Names may still clash after this."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import filterfalse
from typing import Any

import numpy as np

from hyperpar.formats import run_names
from hyperpar.formats.mindspore.protobuf import MAX_TEXT_BYTES, TYPE_NAMES
from hyperpar.formats.mindspore.slots import UNNAMED_KIND
from hyperpar.formats.mindspore_export.entries import Contents, Entry, Role, Stored
from hyperpar.formats.mindspore_export.foreign import ForeignEntries
from hyperpar.formats.mindspore_export.optimizers import LIKE_REMEDY
from hyperpar.formats.mindspore_export.own import OwnEntries, is_from_mindspore
from hyperpar.formats.mindspore_runs.views import is_bookkeeping
from hyperpar.formats.reader import Reader
from hyperpar.formats.saved_optimizers import SavedOptimizer, find_optimizers
from hyperpar.metadata import Metadata, StoredTensor, enclosing_names
from hyperpar.platform import codec
from hyperpar.state.names import some_names

_WORKED_OUT_BY_READER = (run_names.STEP, run_names.EPOCH, run_names.BATCHES, run_names.SAMPLES)
_BYTES_PER_CHARACTER = 4


def contents_of(reader: Reader) -> Contents:
    metadata = reader.metadata
    is_as_stored = metadata.format == "mindspore" and all(
        metadata.native_names.get(name) == name for name in metadata.tensors
    )
    optimizers = [] if is_as_stored else find_optimizers(metadata)
    namer = _Namer(metadata, optimizers)
    contents = Contents()
    for optimizer in optimizers:
        kind_of_entries = OwnEntries if is_from_mindspore(optimizer) else ForeignEntries
        kind_of_entries(reader, optimizer, namer.name, contents).add()

    slots = {name for entry in contents.entries for name in entry.sources}
    tensors = [namer.entry(reader, name) for name in metadata.tensors if name not in slots]
    tensors = _with_distinct_names(_with_ties_joined(tensors, metadata), contents.notes)
    # A file of MindSpore's has the numbers themselves, which its records only repeat.
    stored_names = {entry.name for entry in tensors}
    of_files = {name for name, facts in contents.optimizers.items() if facts.kind == UNNAMED_KIND}

    def is_repeated(entry: Entry) -> bool:
        return not entry.sources and entry.owner in of_files and entry.name in stored_names

    contents.entries = [*tensors, *filterfalse(is_repeated, contents.entries)]
    _add_values(metadata, contents, namer.has_native_names)
    contents.notes += namer.notes(tensors)
    return contents


def has_native_names(metadata: Metadata) -> bool:
    """A save notes only the names that differ from their paths, and format 1 has neither those nor containers."""
    return bool(metadata.native_names) or (metadata.tensor_platform == "mindspore" and bool(metadata.containers))


def _is_storable(value: Any) -> bool:
    if isinstance(value, str):
        # NumPy, through which MindSpore reads a text, takes zeros at the end for padding.
        fits = _BYTES_PER_CHARACTER * len(value) <= MAX_TEXT_BYTES
        return fits and codec.is_unicode(value) and not value.endswith("\0")
    return isinstance(value, bool | int | float | np.generic) and np.array(value).dtype.name in TYPE_NAMES


class _Namer:
    """Knows which model each tensor belongs to, since MindSpore's names lack the model's key."""

    def __init__(self, metadata: Metadata, optimizers: Sequence[SavedOptimizer]) -> None:
        self._metadata = metadata
        self._trained = {own.model_prefix + name for own in optimizers for name in own.parameters}
        self.has_native_names = has_native_names(metadata)
        if self.has_native_names:
            holders = {self._holder(name) for name in metadata.native_names}
            self._models = {name for name in holders if any(own.type_name for own in metadata.containers.get(name, ()))}
        else:
            self._models = {own.model_prefix.removesuffix(".") for own in optimizers}

    def name(self, name: str) -> str:
        if name in self._metadata.native_names:
            return self._metadata.native_names[name]
        owner = self._owner(name)
        return name.removeprefix(f"{owner}.") if owner in self._models else name

    def entry(self, reader: Reader, name: str) -> Entry:
        tensor = self._metadata.tensors[name]
        own_name = self.name(name)
        owner = self._owner(name)
        is_in_model = name in self._metadata.native_names or owner in self._models or owner == ""
        is_weight = name in self._trained or (is_in_model and not is_bookkeeping(own_name, tensor))
        role = Role.WEIGHT if is_weight else Role.OTHER
        return Entry(own_name, tensor, Stored(reader, name), role, (name,), owner)

    def notes(self, tensors: Sequence[Entry]) -> list[str]:
        native_names = self._metadata.native_names
        if not self.has_native_names:
            return [self._note_on_paths()]
        in_cells = [entry.sources[0] for entry in tensors if entry.owner and entry.owner in self._models]
        unnamed = [name for name in in_cells if name not in native_names]
        if not unnamed:
            return []
        return [
            f"no Parameter.name is recorded for {some_names(unnamed)}, so these have their paths. If they are "
            "buffers, load_param_into_net does not restore them"
        ]

    def _note_on_paths(self) -> str:
        if self._models:
            naming = "has its path within its model"
        else:
            naming = "keeps its whole name. --select takes off a key such as model, which MindSpore can only guess at"
        return (
            f"the source does not record MindSpore's names, so each tensor {naming}. A Parameter with another name, "
            f"as after Parameter(name=...) or CellList.append, will not be loaded; use rules, or {LIKE_REMEDY}"
        )

    def _holder(self, name: str) -> str:
        """A Cell is one container, however deep it is."""
        around = enclosing_names(name.rpartition(".")[0])
        return next((outer for outer in around if outer in self._metadata.containers), "")

    def _owner(self, name: str) -> str:
        if self.has_native_names and self._metadata.containers:
            return self._holder(name)
        return next((outer for outer in enclosing_names(name.rpartition(".")[0]) if outer in self._models), "")


def _with_ties_joined(entries: Sequence[Entry], metadata: Metadata) -> list[Entry]:
    """One Parameter has one name, under however many paths it is."""
    joined: dict[tuple[str, str], Entry] = {}
    for entry in entries:
        (source,) = entry.sources
        key = (entry.name, metadata.ties.get(source, source))
        first = joined.setdefault(key, entry)
        if first is not entry:
            joined[key] = replace(first, sources=(*first.sources, source))
    return list(joined.values())


def _with_distinct_names(entries: Sequence[Entry], notes: list[str]) -> list[Entry]:
    """If two of a Cell's Parameters have one name, MindSpore renames them all to their paths at its first call."""
    counts = Counter((entry.owner, entry.name) for entry in entries)
    repeated = {owner: name for (owner, name), count in counts.items() if count > 1}
    for owner, name in repeated.items():
        notes.append(
            f"several Parameters of {owner or 'the state'} are called {name}, so all have their paths. Call "
            "update_parameters_name() on the Cell before you load it"
        )
    return [
        replace(entry, name=entry.sources[0].removeprefix(f"{entry.owner}.")) if entry.owner in repeated else entry
        for entry in entries
    ]


def _add_values(metadata: Metadata, contents: Contents, has_native_names: bool) -> None:
    for name, value in metadata.values.items():
        is_from_file = has_native_names and name in metadata.optional
        if is_from_file and name in _WORKED_OUT_BY_READER and not isinstance(value, str):
            contents.implied[name] = ""
        if name in contents.implied or not _is_storable(value):
            continue
        own_name = name.removeprefix(f"{run_names.TRAINER}.") if is_from_file else name
        if isinstance(value, str):
            contents.entries.append(Entry(own_name, StoredTensor((0,), "str"), value, sources=(name,)))
        else:
            array = np.array(value)
            contents.entries.append(Entry(own_name, StoredTensor((), array.dtype.name), array, sources=(name,)))
