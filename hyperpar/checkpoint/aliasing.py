"""A checkpoint under other names."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from hyperpar.checkpoint.format.manifest import Origin
from hyperpar.checkpoint.source import Part, Source
from hyperpar.dtypes import Array
from hyperpar.layout import Box
from hyperpar.platform import Parts


class Aliased(Source):
    """`names` maps each new name to a stored one, and what it leaves out is not seen. `values` are added."""

    def __init__(self, source: Source, names: Mapping[str, str], values: Mapping[str, Any] | None = None) -> None:
        self._source, self._names = source, names
        self.location, self.format, self.details = source.location, source.format, source.details
        self.step, self.fingerprint, self.unchecked = source.step, source.fingerprint, source.unchecked
        self.keeps_vacancies = source.keeps_vacancies
        self.tensors = {name: source.tensors[old] for name, old in names.items() if old in source.tensors}
        self.values = {name: source.values[old] for name, old in names.items() if old in source.values} | {
            **(values or {})
        }
        self.per_rank = {name: source.per_rank[old] for name, old in names.items() if old in source.per_rank}
        self.origins = {
            name: origin
            for name, old in names.items()
            if old in source.origins and (origin := _moved(source.origins[old], old, name))
        }
        firsts: dict[str, str] = {}
        for name in sorted(self.tensors, key=lambda name: names[name] in source.ties):
            firsts.setdefault(source.ties.get(names[name], names[name]), name)
        self.ties = {
            name: first for name in self.tensors if (first := firsts[source.ties.get(names[name], names[name])]) != name
        }

    def original(self, name: str) -> str | None:
        return self._names.get(name)

    def read_into(self, name: str, box: Box, out: Array) -> None:
        self._source.read_into(self._names[name], box, out)

    def read_together(self, name: str, parts: Parts) -> None:
        self._source.read_together(self._names[name], parts)

    def parts(self, name: str) -> Iterable[Part]:
        return self._source.parts(self._names[name])

    def find_damage(self) -> Iterator[str]:
        return self._source.find_damage()

    def check_files(self, rank: int = 0, world_size: int = 1) -> None:
        self._source.check_files(rank, world_size)

    def prepare(self, wanted: Iterable[tuple[str, Box]]) -> None:
        self._source.prepare((self._names[name], box) for name, box in wanted)

    def held_whole_by_all(self, name: str) -> bool:
        return self._source.held_whole_by_all(self._names[name])


def names_of(source: Source) -> list[str]:
    return [*source.tensors, *source.values]


def mounted(source: Source, key: str) -> Source:
    return Aliased(source, {f"{key}.{name}": name for name in names_of(source)})


def _moved(origin: Origin, old: str, new: str) -> Origin | None:
    """The path under a new name: the steps that both names end with, after plain keys for the rest."""
    if old == new:
        return origin
    for start in range(len(origin.path)):
        tail = ".".join(str(key) for _, key in origin.path[start:])
        if f".{new}".endswith(f".{tail}"):
            head = new[: -len(tail)].split(".")[:-1]
            return Origin([*(("dict", key) for key in head), *origin.path[start:]], origin.platform)
    return None
