"""Pairs one rank's leaves with stored ones, and collects every mismatch, without changing anything."""

from typing import Any

import numpy as np

from hyperpar import dtypes
from hyperpar.checkpoint.loading.binding import Binding, bind, stored_value
from hyperpar.checkpoint.names import NameFilter, match_unwrapped
from hyperpar.checkpoint.saving.holdings import find_ties
from hyperpar.checkpoint.source import Source
from hyperpar.checkpoint.state.containers import is_vacant
from hyperpar.checkpoint.state.template import Template
from hyperpar.errors import InvalidValueError, MismatchError, PlatformError

_COMPARED_BYTES = 16 << 20


class Matching:
    def __init__(self, template: Template, source: Source, ignore: NameFilter) -> None:
        self.bindings: dict[str, Binding] = {}
        self.values: dict[str, Any] = {}
        self.value_sources: dict[str, tuple[str, ...]] = {}
        self.aliases: dict[str, str] = {}
        """Tied tensors that another name's load fills."""
        self.used: set[str] = set()
        self.missing: list[str] = []
        self.problems: list[str] = []
        self.notes: list[str] = []
        self._template, self._source = template, source
        names = [*template.tensors, *template.values]
        self.ignored = [name for name in (*names, *template.per_rank) if ignore(name)]
        absent = [name for name in names if not ignore(name) and not self._match(name, name)]
        if absent:
            spare = [name for name in (*source.tensors, *source.values) if name not in self.used and not ignore(name)]
            unwrapped = match_unwrapped(absent, spare)
            self.missing = [
                name
                for name in absent
                if not (name in unwrapped and self._match(name, unwrapped[name])) and not self._is_left_vacant(name)
            ]
        self._match_ties()

    def _match(self, name: str, stored: str) -> bool:
        """False if nothing is stored under that name."""
        source = self._source
        if stored not in source.tensors and stored not in source.values:
            return False
        if stored in source.per_rank:
            self.used.add(stored)
            self.problems.append(f"{name}: it was saved for each rank; wrap it in hyperpar.PerRank")
            return True
        view = self._template.tensors.get(name)
        if view is None and stored in source.tensors and self._template.values[name] is None:
            return True  # another rank's tensor
        self.used.add(stored)
        try:
            if view is None:
                self.values[name] = stored_value(source, stored, self._template.values[name])
                self.value_sources[name] = (stored,)
            else:
                binding = bind(source, stored, view)
                view.check_loadable()
                self.bindings[name] = binding
        except (MismatchError, InvalidValueError, PlatformError) as error:
            self.problems.append(f"{name}: {error}")
        return True

    def _is_left_vacant(self, name: str) -> bool:
        values = self._template.values
        return name in values and is_vacant(values[name]) and self._template.has_leaves_under(name)

    def _match_ties(self) -> None:
        """Tied tensors are filled once, from any of their names, provided that all those names agree."""
        groups: dict[str, list[str]] = {}
        changeable = {name: view for name, view in self._template.tensors.items() if not view.immutable}
        for alias, first in find_ties(changeable).items():
            groups.setdefault(first, [first]).append(alias)
        for names in groups.values():
            if bound := [name for name in names if name in self.bindings]:
                self.aliases |= {name: bound[0] for name in names if name != bound[0]}
                self.problems += [
                    f"{name}: it is tied to {bound[0]}, but the checkpoint has different values for them; "
                    "untie them, or leave one out with ignore="
                    for name in bound[1:]
                    if not self._same_data(bound[0], name)
                ]
        self.missing = [name for name in self.missing if name not in self.aliases]

    def _same_data(self, first: str, second: str) -> bool:
        pair, view = (self.bindings[first], self.bindings[second]), self._template.tensors[first]
        origins = {tuple(self._source.ties.get(name, name) for name in binding.stored) for binding in pair}
        if len(origins) == 1 and all(binding.exact for binding in pair):
            return True
        for box in (box for box in view.boxes if box.volume):
            for slab in box.slabs(_COMPARED_BYTES // dtypes.itemsize(view.dtype)):
                arrays = [np.empty(slab.size, dtypes.raw_dtype(view.dtype)) for _ in pair]
                for binding, array in zip(pair, arrays, strict=True):
                    binding.fill(slab, array)
                if not np.array_equal(arrays[0], arrays[1]):
                    return False
        return True
