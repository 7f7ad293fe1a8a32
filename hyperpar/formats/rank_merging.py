"""Joins tensor-parallel ranks' parts into whole tensors. Their files do not say how, so a split is never guessed."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hyperpar import dtypes
from hyperpar.dtypes import Array
from hyperpar.errors import MismatchError, bullet_list
from hyperpar.formats.tiles import SLAB_BYTES, ForeignTile, ReadRegion, TileTable
from hyperpar.layout import Box
from hyperpar.metadata import StoredTensor
from hyperpar.rules import Merge
from hyperpar.rules.patterns import compile_pattern

# Other numbers, as in `mlp.0` and `mlp.2`, name tensors that are split differently.
_LAYER_NUMBER = re.compile(r"(\.(?:layers?|h|\w*blocks?|\w*experts)\.)\d+(?=\.)")


class RankCopy(NamedTuple):
    """A tensor as one file has it."""

    file: str
    rank: int | None
    """The file's tensor-parallel rank."""
    tensor: StoredTensor
    read_into: ReadRegion

    def tile(self, box: Box, rank: int | None = None) -> ForeignTile:
        return ForeignTile(box, self.file, self.read_into, rank)

    def read(self, box: Box) -> Array:
        out = np.empty(box.size, dtypes.raw_dtype(self.tensor.dtype))
        self.read_into(box, out)
        return out


class Merger:
    """Adds whole tensors to a table, by the `Merge` rules among the user's.

    Attributes:
        problems: A sentence on each thing that no rule can mend.
    """

    def __init__(self, table: TileTable, rules: Sequence[Any]) -> None:
        self._table = table
        self._dims = [(compile_pattern(rule.pattern), rule.dim) for rule in rules if isinstance(rule, Merge)]
        self.problems: list[str] = []
        self._without_rule: dict[str, StoredTensor] = {}
        self._taken_as_replicated: list[str] = []

    def add(self, name: str, copies: Sequence[RankCopy], follows: str | None = None) -> None:
        """`follows` names the tensor whose rule applies, as a parameter's does to its slots."""
        subject = follows or name
        first, *others = copies
        is_scalar = not first.tensor.shape
        dim = next((dim for pattern, dim in self._dims if pattern.search(subject)), None)
        differs_only_by_rank = len({copy.rank for copy in copies}) == len(copies)
        if dim is not None and not is_scalar:
            self._add_split(name, copies, dim)
        elif all(_same_tensor(first, other) for other in others):
            self._table.add(name, first.tensor, [first.tile(Box.whole(first.tensor.shape))])
            if others and not is_scalar:
                self._taken_as_replicated.append(subject)
        elif differs_only_by_rank and not is_scalar:
            self._without_rule[subject] = first.tensor
        else:
            self.problems.append(f"{name} differs between stages, experts or ranks, and is no part of one tensor")

    def raise_problems(self, files: str, more_rules: str = "") -> None:
        """Raises a `MismatchError` if anything could not be merged. If rules are lacking, it has a file to fill in.

        Args:
            files: What to call the ranks' files.
            more_rules: Text for the end of that file.
        """
        location = self._table.location
        if self.problems:
            raise MismatchError(f"the files of {location} cannot be merged:{bullet_list(self.problems)}")
        if self._without_rule:
            sections = _rules_to_fill_in(self._without_rule, self._taken_as_replicated)
            raise MismatchError(
                f"{len(self._without_rule)} tensors differ between {files} of {location}, which do not say how "
                "they were split. Save this as a rules file, fill in each dim, and pass it as rules:\n\n"
                + "\n".join(filter(None, [*sections, more_rules]))
            )

    def _add_split(self, name: str, copies: Sequence[RankCopy], dim: int) -> None:
        shards = {copy.rank or 0: copy.tensor for copy in copies}
        shape, dtype = next(iter(shards.values()))
        if not -len(shape) <= dim < len(shape):
            self.problems.append(f"{name} has no dim {dim}: each part is {list(shape)}")
            return
        dim %= len(shape)
        boxes = {}
        length = 0
        for rank, shard in sorted(shards.items()):
            has_as_many_dims = len(shard.shape) == len(shape)
            box = Box.whole(shape).along(dim, length, shard.shape[dim] if has_as_many_dims else 0)
            if shard != StoredTensor(box.size, dtype):
                found = ", ".join(map(str, shards.values()))
                self.problems.append(f"the parts of {name} do not fit together along dim {dim}: {found}")
                return
            boxes[rank] = box
            length += shard.shape[dim]
        whole = StoredTensor(Box.whole(shape).along(dim, 0, length).size, dtype)
        self._table.add(name, whole, [copy.tile(boxes[copy.rank or 0], copy.rank) for copy in copies])


def _same_tensor(first: RankCopy, second: RankCopy) -> bool:
    tensor = first.tensor
    if tensor != second.tensor:
        return False
    slabs = Box.whole(tensor.shape).slabs(SLAB_BYTES // dtypes.itemsize(tensor.dtype)) if tensor.nbytes else ()
    return all(np.array_equal(first.read(slab), second.read(slab)) for slab in slabs)


def _rules_to_fill_in(without_rule: Mapping[str, StoredTensor], replicated: Sequence[str]) -> list[str]:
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
    return sections


def _for_all_layers(name: str) -> str:
    return _LAYER_NUMBER.sub(r"\1*", name)
