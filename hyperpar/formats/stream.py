"""A checkpoint on its way to another format: selected, rearranged by rules, and counted."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from hyperpar.checkpoint.aliasing import Aliased, names_of
from hyperpar.checkpoint.names import NameFilter
from hyperpar.checkpoint.saving.holdings import find_ties
from hyperpar.checkpoint.source import Part, Source, StoredTensor
from hyperpar.checkpoint.state.flatten import FlatState
from hyperpar.dtypes import Array, as_raw
from hyperpar.errors import InvalidValueError, MismatchError
from hyperpar.layout import Box
from hyperpar.platform import Fill, TensorView
from hyperpar.rules import Rules, idle_rule_notes, stored_state


def selected(source: Source, select: str | None, ignore: NameFilter) -> Source:
    prefix = "" if select is None else f"{select}."
    names = {
        name.removeprefix(prefix): name for name in names_of(source) if name.startswith(prefix) and not ignore(name)
    }
    if not names:
        keys = ", ".join(list(dict.fromkeys(name.partition(".")[0] for name in names_of(source)))[:10])
        raise InvalidValueError(f"nothing of {source.location} is selected; its names start with: {keys}")
    return Aliased(source, names)


class SourceView(TensorView):
    on_host = False  # so that it is read a slab at a time

    def __init__(self, source: Source, name: str) -> None:
        self._source, self._name = source, name
        self.shape, self.dtype = source.tensors[name]
        self.boxes, self.identity = (Box.whole(self.shape),), source.ties.get(name, name)

    def read(self, box: Box) -> Array:
        return self._source.read_box(self._name, box)

    def load(self, fill: Fill) -> Any:
        raise InvalidValueError(f"{self._name} is stored in {self._source.location}, and cannot be loaded into")


def as_state(source: Source) -> FlatState:
    flat = FlatState()
    flat.tensors = {name: SourceView(source, name) for name in source.tensors}
    flat.values, flat.origins = dict(source.values), dict(source.origins)
    return flat


class Converted(Source):
    """The source plays the program's part in the rules."""

    def __init__(self, source: Source, rules: Rules, advance: Callable[[int], object]) -> None:
        stored = stored_state(as_state(source), rules)
        self.location, self.format, self.step = source.location, source.format, source.step
        self._source, self._views, self._advance = source, stored.tensors, advance
        self.tensors = {name: StoredTensor(view.shape, view.dtype) for name, view in stored.tensors.items()}
        self.values, self.ties, self.notes = stored.values, find_ties(stored.tensors), idle_rule_notes([stored.usage])
        self.origins = {name: origin for name, origin in stored.origins.items() if source.origins.get(name) is origin}
        self.per_rank = source.per_rank
        if changed := [name for name in source.per_rank if self.tensors.get(name) != source.tensors[name]]:
            raise InvalidValueError(f"the rules change {changed[0]}, which was saved for each rank; ignore it")
        for name, view in stored.tensors.items():
            if sum(box.volume for box in view.boxes) != Box.whole(view.shape).volume:
                raise MismatchError(f"the rules leave a hole in {name}: some of its parts are not in {source.location}")

    def read_into(self, name: str, box: Box, out: Array) -> None:
        view = self._views[name]
        for held in view.boxes:
            if (overlap := held.intersect(box)) is not None:
                out[overlap.slices(box)] = as_raw(view.read(overlap))
        self._advance(out.nbytes)

    def parts(self, name: str) -> Iterable[Part]:
        return [Part(box, self.location) for box in self._views[name].boxes]

    def find_damage(self) -> Iterator[str]:
        return self._source.find_damage()
