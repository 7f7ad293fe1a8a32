"""Joins all ranks' holdings into one picture: which tensors there are, and which ranks hold each cell of them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hyperpar.checkpoint.format.tiling import MAX_DIMS
from hyperpar.checkpoint.names import NameFilter
from hyperpar.checkpoint.saving.holdings import Structure, decode_boxes, decode_structure
from hyperpar.checkpoint.source import StoredTensor
from hyperpar.errors import MismatchError, bullet_list, name_ranks
from hyperpar.layout import Box, Shape
from hyperpar.layout.cover import partition

Ranks = tuple[int, ...]
_Claim = tuple[int, int]  # a structure's number, and the tensor's position in it


class Family(NamedTuple):
    """Tensors of one dtype that every rank holds alike."""

    shape: Shape
    dtype: str
    cells: list[tuple[Box, Ranks]]
    names: list[str]


class Census:
    def __init__(self, structures: Sequence[bytes], boxes: Sequence[bytes], first_replica: NameFilter) -> None:
        """Takes each rank's encoded holdings. For `first_replica` names, only a cell's first holder counts."""
        ranks_by_structure: dict[bytes, list[int]] = {}
        for rank, structure in enumerate(structures):
            ranks_by_structure.setdefault(structure, []).append(rank)
        self._structures: list[Structure] = [decode_structure(structure) for structure in ranks_by_structure]
        self._ranks = list(ranks_by_structure.values())
        decoded = {encoded: decode_boxes(encoded) for encoded in set(boxes)}
        self._boxes = [decoded[encoded] for encoded in boxes]
        self._claims: dict[str, list[_Claim]] = {}
        for number, described in enumerate(self._structures):
            for position, name in enumerate(described.names):
                self._claims.setdefault(name, []).append((number, position))
        self.ties = self._agreed_ties()
        self.names = [name for name in self._claims if name not in self.ties]
        self.families = list(_first_holders_only(self._families(), first_replica))

    def _agreed_ties(self) -> dict[str, str]:
        """A tie counts if every rank that has either name ties them."""
        proposed = {alias: name for structure in self._structures for alias, name in structure.ties.items()}
        return {
            alias: name
            for alias, name in proposed.items()
            if all(self._structures[number].ties.get(alias) == name for number, _ in self._claims[alias])
            and len(self._claims[alias]) == len(self._claims[name])
        }

    def _families(self) -> list[Family]:
        members: dict[tuple[tuple[int, int, str], ...], list[str]] = {}
        structures = self._structures
        for name in self.names:
            key = tuple([(n, structures[n].cuts[at], structures[n].dtypes[at]) for n, at in self._claims[name]])
            members.setdefault(key, []).append(name)
        families, problems = [], []
        cells_by_cuts: dict[tuple[tuple[int, int], ...], list[tuple[Box, Ranks]]] = {}
        for key, names in members.items():
            kinds: dict[StoredTensor, list[int]] = {}
            for number, cut, dtype in key:
                kinds.setdefault(StoredTensor(structures[number].shapes[cut], dtype), []).extend(self._ranks[number])
            (shape, dtype), *others = kinds
            cuts = tuple((number, cut) for number, cut, _ in key)
            if others:
                found = " but ".join(f"{kind} on {name_ranks(ranks)}" for kind, ranks in kinds.items())
                problem = f"is {found}; wrap a part of a larger tensor in hyperpar.Sharded"
            elif len(shape) > MAX_DIMS:
                problem = f"has {len(shape)} dims, and the limit is {MAX_DIMS}"
            else:
                cells = cells_by_cuts[cuts] = cells_by_cuts.get(cuts) or self._cells(shape, cuts)
                hole = next((cell for cell, ranks in cells if not ranks), None)
                if hole is None:
                    families.append(Family(shape, dtype, cells, names))
                    continue
                problem = f"has a hole: no rank holds {hole} of its shape {list(shape)}; check the shards' offsets"
            problems += [f"{name} {problem}" for name in names]
        if problems:
            raise MismatchError(f"the ranks' tensors do not fit together:{bullet_list(problems)}")
        return families

    def _cells(self, shape: Shape, cuts: tuple[tuple[int, int], ...]) -> list[tuple[Box, Ranks]]:
        holders: dict[Box, list[int]] = {}
        for number, cut in cuts:
            for rank in self._ranks[number]:
                for box in self._boxes[rank][cut]:
                    holders.setdefault(box, []).append(rank)
        ranks = list(holders.values())
        return [
            (cell, tuple(sorted({rank for member in members for rank in ranks[member]})))
            for cell, members in partition(shape, list(holders))
        ]


def _first_holders_only(families: list[Family], selected: NameFilter) -> Iterator[Family]:
    for family in families:
        if chosen := [name for name in family.names if selected(name)]:
            yield family._replace(cells=[(cell, ranks[:1]) for cell, ranks in family.cells], names=chosen)
        if len(chosen) < len(family.names):
            yield family._replace(names=[name for name in family.names if not selected(name)])
