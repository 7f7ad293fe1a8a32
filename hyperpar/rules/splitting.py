"""Rules for a tensor that the program holds as several parts in one."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import Annotated

import msgspec

from hyperpar.errors import InvalidValueError
from hyperpar.layout import Shape
from hyperpar.rules.base import Count, LeafRule, Positive, ShapeRule, Text, resolve_dim
from hyperpar.rules.patterns import captures, check_replacement
from hyperpar.rules.routes import MappedLeaf, Match, joined
from hyperpar.rules.transforms import MoveRuns, SelectIndex, Unflatten, with_length

Names = Annotated[tuple[Text, ...], msgspec.Meta(min_length=1)]


class Split(LeafRule, frozen=True):
    """The program's fused tensor is stored as separate parts: `Split("qkv", ["q", "k", "v"], sizes=[8, 2, 2])`.

    `sizes` are the parts' proportions, equal by default. The fused dim is `groups` blocks, each with its share of
    every part: one block for each tensor-parallel rank, or for each key-value head.
    """

    into: Names
    sizes: tuple[Positive, ...] | None = None
    groups: Positive = 1
    dim: int = 0

    def _check(self) -> None:
        self._expression()
        for name in self.into:
            check_replacement(name, captures(self.pattern))
        if self.sizes is not None and len(self.sizes) != len(self.into):
            raise InvalidValueError(f"there are {len(self.into)} parts but {len(self.sizes)} sizes")

    def _rewrite(self, match: Match) -> Iterable[MappedLeaf]:
        parts, shape = [match.renamed(name) for name in self.into], match.leaf.shape
        if shape is None:
            return parts
        dim = resolve_dim(self.dim, len(shape))
        lengths = _part_lengths(shape[dim], self.sizes or (1,) * len(parts))
        return [
            part.moved(with_length(shape, dim, length), transform)
            for part, length, transform in zip(
                parts, lengths, splitting_transforms(lengths, self.groups, dim), strict=True
            )
        ]


class Interleave(ShapeRule, frozen=True):
    """Both tensors are fused, the program's in `groups` blocks and the stored one in `stored_groups`, as in `Split`."""

    sizes: Annotated[tuple[Positive, ...], msgspec.Meta(min_length=1)]
    groups: Positive = 1
    stored_groups: Positive = 1
    dim: int = 0

    def _rearrange(self, match: Match, shape: Shape) -> Iterable[MappedLeaf]:
        dim = resolve_dim(self.dim, len(shape))
        lengths = _part_lengths(shape[dim], self.sizes)
        transforms = zip(
            splitting_transforms(lengths, self.groups, dim),
            fusing_transforms(lengths, self.stored_groups, dim),
            strict=True,
        )
        yield joined([match.leaf.moved(shape, *pair) for pair in transforms])


class Unstack(ShapeRule, frozen=True):
    """The program stacks layers along a dim, and each is stored on its own: `Unstack("layers", "layers.{i}")`."""

    into: Text
    dim: int = 0

    def _check(self) -> None:
        self._expression()
        check_replacement(self.into, [*captures(self.pattern), index_capture(self.into, self.pattern)])

    def _rearrange(self, match: Match, shape: Shape) -> Iterable[MappedLeaf]:
        dim, capture = resolve_dim(self.dim, len(shape)), index_capture(self.into, self.pattern)
        if not shape[dim]:
            raise InvalidValueError(f"its shape {list(shape)} has no layers in dim {dim}")
        for index in range(shape[dim]):
            layer = match.renamed(self.into, **{capture: index})
            yield layer.moved(shape[:dim] + shape[dim + 1 :], SelectIndex(dim, index))


class Flat(LeafRule, frozen=True):
    """The program's 1-d buffer holds `parts`, each a name and a shape, one after another, as in ZeRO.

    Each part starts at a multiple of `align`, and at most `padding` elements follow the last.
    """

    parts: Annotated[tuple[tuple[Text, tuple[Count, ...]], ...], msgspec.Meta(min_length=1)]
    padding: Count = 0
    align: Positive = 1

    def _check(self) -> None:
        self._expression()
        for name, _ in self.parts:
            check_replacement(name, captures(self.pattern))

    def _rewrite(self, match: Match) -> Iterable[MappedLeaf]:
        if (buffer_shape := match.leaf.shape) is None:
            return [match.renamed(name) for name, _ in self.parts]
        if len(buffer_shape) != 1:
            raise InvalidValueError(f"expected a 1-d buffer, found the shape {list(buffer_shape)}")
        parts, end = [], 0
        for name, shape in self.parts:
            start = end + -end % self.align
            end = start + prod(shape)
            parts.append(match.renamed(name).moved(shape, MoveRuns(0, end - start, start), Unflatten(shape)))
        if not end <= buffer_shape[0] <= end + self.padding:
            raise InvalidValueError(
                f"the parts take {end} elements and the padding at most {self.padding}, but the buffer has "
                f"{buffer_shape[0]}; list every part, and allow for what follows them with padding="
            )
        return parts


def splitting_transforms(lengths: Sequence[int], groups: int, dim: int) -> list[MoveRuns]:
    """For each part, the transform that takes it out of the fused tensor."""
    return [MoveRuns(dim, run, start=start, count=groups, gap=gap) for run, start, gap in _runs(lengths, groups)]


def fusing_transforms(lengths: Sequence[int], groups: int, dim: int) -> list[MoveRuns]:
    return [MoveRuns(dim, run, new_start=at, count=groups, new_gap=gap) for run, at, gap in _runs(lengths, groups)]


def index_capture(separate: str, stacked: str) -> str:
    """The capture that only the separate layers' name has."""
    extra = set(captures(separate)) - set(captures(stacked))
    if len(extra) != 1:
        raise InvalidValueError(
            f"{separate!r} must have exactly one capture that {stacked!r} lacks, for the index, as in 'layers.{{i}}'"
        )
    return extra.pop()


def _runs(lengths: Sequence[int], groups: int) -> list[tuple[int, int, int]]:
    """Each part's length and start in one block of the fused tensor, and the length of the block's other parts."""
    if any(length % groups for length in lengths):
        raise InvalidValueError(f"parts of lengths {list(lengths)} do not each divide into {groups} groups")
    runs = [length // groups for length in lengths]
    return [(run, sum(runs[:number]), sum(runs) - run) for number, run in enumerate(runs)]


def _part_lengths(total: int, sizes: Sequence[int]) -> list[int]:
    if any(total * size % sum(sizes) for size in sizes):
        raise InvalidValueError(f"a length of {total} does not divide in the proportions {list(sizes)}")
    return [total * size // sum(sizes) for size in sizes]
