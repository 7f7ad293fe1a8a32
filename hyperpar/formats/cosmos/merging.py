"""Joins the ranks' files into whole tensors. The files do not say how, so a split is never guessed."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hyperpar.errors import MismatchError, bullet_list
from hyperpar.formats.cosmos.naming import CosmosFile
from hyperpar.formats.reader import Reader, read_box
from hyperpar.formats.tiles import ForeignTile, TiledReader, TileTable, prefixed, slabs_of
from hyperpar.layout import Box
from hyperpar.metadata import Metadata, Origin, StoredTensor
from hyperpar.rules import Merge
from hyperpar.rules.patterns import compile_pattern
from hyperpar.rules.stored import same_value

# Other numbers, as in `mlp.0` and `mlp.2`, name tensors that are split differently.
_LAYER_NUMBER = re.compile(r"(\.(?:layers?|h|\w*blocks?|\w*experts)\.)\d+(?=\.)")


class _Copy(NamedTuple):
    """A leaf as one file has it."""

    file: CosmosFile
    reader: TiledReader
    name: str
    """Its name within the file."""

    @property
    def tensor(self) -> StoredTensor:
        return self.reader.metadata.tensors[self.name]

    @property
    def is_value(self) -> bool:
        return self.name in self.reader.metadata.values

    @property
    def value(self) -> Any:
        return self.reader.metadata.values[self.name]

    def tile(self, box: Box, rank: int | None = None) -> ForeignTile:
        return ForeignTile(box, str(self.file), partial(self.reader.read_into, self.name), rank)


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

    merger = _Merger(table, rules)
    for name, copies in copies_by_name.items():
        merger.add(name, copies)
    merger.raise_problems()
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


class _Merger:
    def __init__(self, table: TileTable, rules: Sequence[Any]) -> None:
        self._table = table
        self._dims = [(compile_pattern(rule.pattern), rule.dim) for rule in rules if isinstance(rule, Merge)]
        self._problems: list[str] = []
        self._without_rule: dict[str, StoredTensor] = {}
        self._taken_as_replicated: list[str] = []

    def add(self, name: str, copies: Sequence[_Copy]) -> None:
        if any(copy.is_value for copy in copies):
            self._add_value(name, copies)
            return
        first, *others = copies
        is_scalar = not first.tensor.shape
        dim = next((dim for pattern, dim in self._dims if pattern.search(name)), None)
        differs_only_by_mp = len({copy.file.mp for copy in copies}) == len(copies)
        if dim is not None and not is_scalar:
            self._add_split(name, copies, dim)
        elif all(_same_tensor(first, other) for other in others):
            self._table.add(name, first.tensor, [first.tile(Box.whole(first.tensor.shape))])
            if others and not is_scalar:
                self._taken_as_replicated.append(name)
        elif differs_only_by_mp and not is_scalar:
            self._without_rule[name] = first.tensor
        else:
            self._problems.append(f"{name} differs between stages, experts or ranks, and is no part of one tensor")

    def raise_problems(self) -> None:
        location = self._table.location
        if self._problems:
            raise MismatchError(f"the files of {location} cannot be merged:{bullet_list(self._problems)}")
        if self._without_rule:
            raise MismatchError(_ask_for_rules(location, self._without_rule, self._taken_as_replicated))

    def _add_value(self, name: str, copies: Sequence[_Copy]) -> None:
        all_are_values = all(copy.is_value for copy in copies)
        if all_are_values and all(same_value(copy.value, copies[0].value) for copy in copies):
            self._table.values[name] = copies[0].value
        else:
            self._problems.append(f"{name} differs between the files; leave it out with ignore")

    def _add_split(self, name: str, copies: Sequence[_Copy], dim: int) -> None:
        shards = {copy.file.mp or 0: copy.tensor for copy in copies}
        shape, dtype = next(iter(shards.values()))
        if not -len(shape) <= dim < len(shape):
            self._problems.append(f"{name} has no dim {dim}: each part is {list(shape)}")
            return
        dim %= len(shape)
        boxes = {}
        length = 0
        for rank, shard in sorted(shards.items()):
            has_as_many_dims = len(shard.shape) == len(shape)
            box = Box.whole(shape).along(dim, length, shard.shape[dim] if has_as_many_dims else 0)
            if shard != StoredTensor(box.size, dtype):
                found = ", ".join(map(str, shards.values()))
                self._problems.append(f"the parts of {name} do not fit together along dim {dim}: {found}")
                return
            boxes[rank] = box
            length += shard.shape[dim]
        whole = StoredTensor(Box.whole(shape).along(dim, 0, length).size, dtype)
        self._table.add(name, whole, [copy.tile(boxes[copy.file.mp or 0], copy.file.mp) for copy in copies])


def _same_tensor(first: _Copy, second: _Copy) -> bool:
    if first.tensor != second.tensor:
        return False
    slabs = slabs_of(first.reader, first.name)
    return all(np.array_equal(array, read_box(second.reader, second.name, box)) for box, array in slabs)


def _add_ties(table: TileTable, copies_by_name: Mapping[str, Sequence[_Copy]]) -> None:
    """A tie holds for the whole tensor if every file has it."""
    for alias, copies in copies_by_name.items():
        own_holders = {copy.reader.metadata.ties.get(copy.name) for copy in copies}
        if len(own_holders) > 1 or None in own_holders:
            continue
        holder = f"{copies[0].file.key}.{own_holders.pop()}"
        if table.tensors.get(holder) == table.tensors[alias]:
            table.ties[alias] = holder


def _ask_for_rules(location: str, without_rule: Mapping[str, StoredTensor], replicated: Sequence[str]) -> str:
    patterns = {_for_all_layers(name): tensor for name, tensor in without_rule.items()}
    sections = [
        f'[[rule]]\nkind = "merge"\npattern = {json.dumps(f"^{pattern}$")}\n'
        f'dim = "?"  # each rank has {list(tensor.shape)}\n'
        for pattern, tensor in patterns.items()
    ]
    others = [pattern for pattern in dict.fromkeys(map(_for_all_layers, replicated)) if pattern not in patterns]
    if others:
        heading = "# These are equal on all ranks, so they count as replicated. Add a rule for any that is split:\n"
        sections.append(heading + "".join(f"#   {json.dumps(pattern)}\n" for pattern in others))
    return (
        f"{len(without_rule)} tensors differ between the _mp_N files of {location}, which do not say how they were "
        "split. Save this as a rules file, fill in each dim, and pass it as rules:\n\n" + "\n".join(sections)
    )


def _for_all_layers(name: str) -> str:
    return _LAYER_NUMBER.sub(r"\1*", name)
