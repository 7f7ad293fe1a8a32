"""Joins the files of an iteration's ranks into one checkpoint."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from hyperpar.formats.cosmos.naming import CosmosFile
from hyperpar.formats.rank_merging import Merger, RankCopy
from hyperpar.formats.reader import Reader
from hyperpar.formats.tiles import TiledReader, TileTable, prefixed
from hyperpar.metadata import Metadata, Origin
from hyperpar.rules.stored import same_value


class _Copy(NamedTuple):
    """A leaf as one file has it."""

    file: CosmosFile
    reader: TiledReader
    name: str
    """Its name within the file."""

    @property
    def is_value(self) -> bool:
        return self.name in self.reader.metadata.values

    @property
    def value(self) -> Any:
        return self.reader.metadata.values[self.name]

    def of_rank(self) -> RankCopy:
        tensor = self.reader.metadata.tensors[self.name]
        return RankCopy(str(self.file), self.file.mp, tensor, partial(self.reader.read_into, self.name))


def merge(
    unmerged: Metadata, files: Mapping[CosmosFile, TiledReader], rules: Sequence[Any], ignore: Callable[[str], bool]
) -> Reader:
    """Joins the files of one iteration.

    Raises:
        MismatchError: If a tensor differs between the files, and no `Merge` rule says how it was split. The message
            holds a rules file to fill in.
    """
    table = TileTable(unmerged.location)
    copies_by_name: dict[str, list[_Copy]] = {}
    for file, reader in files.items():
        for own_name in reader.metadata.names:
            name = prefixed(f"{file.key}.", own_name)
            if ignore(name):
                continue
            copies_by_name.setdefault(name, []).append(_Copy(file, reader, own_name))
            origin = reader.metadata.origins.get(own_name)
            if origin is not None:
                table.origins[name] = Origin([("dict", file.key), *origin.path], origin.platform)

    for key in dict.fromkeys(file.key for file in files):
        first, *others = (reader.metadata for file, reader in files.items() if file.key == key)
        # Otherwise each file may have only some of a container's keys.
        if all(other.containers == first.containers for other in others):
            table.add_containers(first, f"{key}.")

    merger = Merger(table, rules)
    for name, copies in copies_by_name.items():
        if any(copy.is_value for copy in copies):
            _add_value(table, merger, name, copies)
        else:
            merger.add(name, [copy.of_rank() for copy in copies])
    merger.raise_problems("the _mp_N files")
    _add_ties(table, copies_by_name)
    return TiledReader(
        table,
        format=unmerged.format,
        optimizer_conventions=unmerged.optimizer_conventions,
        unchecked=unmerged.unchecked,
        step=unmerged.step,
        details=unmerged.details,
        unread=unmerged.unread,
        notes=unmerged.notes,
    )


def _add_value(table: TileTable, merger: Merger, name: str, copies: Sequence[_Copy]) -> None:
    all_are_values = all(copy.is_value for copy in copies)
    if all_are_values and all(same_value(copy.value, copies[0].value) for copy in copies):
        table.values[name] = copies[0].value
    else:
        merger.problems.append(f"{name} differs between the files; leave it out with ignore")


def _add_ties(table: TileTable, copies_by_name: Mapping[str, Sequence[_Copy]]) -> None:
    """A tie holds for the whole tensor if every file has it."""
    for alias, copies in copies_by_name.items():
        own_holders = {copy.reader.metadata.ties.get(copy.name) for copy in copies}
        if len(own_holders) > 1 or None in own_holders:
            continue
        holder = f"{copies[0].file.key}.{own_holders.pop()}"
        if table.tensors.get(holder) == table.tensors[alias]:
            table.ties[alias] = holder
