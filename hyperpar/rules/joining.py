"""Rules for tensors that the program holds apart, and that are stored as one."""

import re
from collections.abc import Sequence

from hyperpar.errors import InvalidValueError
from hyperpar.layout import Shape
from hyperpar.rules.base import Positive, Rule, Text, blaming, resolve_dim
from hyperpar.rules.patterns import captures, check_replacement, compile_pattern
from hyperpar.rules.routes import LeafKind, MappedLeaf, joined
from hyperpar.rules.splitting import Names, fusing_transforms, index_capture
from hyperpar.rules.transforms import InsertDim, with_length

Numbered = dict[int, MappedLeaf]
"""The parts of one result by their position in it, ascending, under the result's name."""


class _JoiningRule(Rule, frozen=True):
    def _apply(self, leaves: Sequence[MappedLeaf]) -> list[MappedLeaf] | None:
        groups: dict[str, Numbered] = {}
        order: list[MappedLeaf | str] = []
        for leaf in leaves:
            if leaf.kind is LeafKind.PER_RANK or (found := self._find(leaf)) is None:
                order.append(leaf)
                continue
            position, part = found
            if part.name not in groups:
                order.append(part.name)
            with blaming(self, leaf):
                if groups.setdefault(part.name, {}).setdefault(position, part) is not part:
                    raise InvalidValueError(f"another leaf is already part {position} of {part.name}")
        return [self._join(groups[item]) if isinstance(item, str) else item for item in order] if groups else None

    def _join(self, unsorted: Numbered) -> MappedLeaf:
        parts = dict(sorted(unsorted.items()))
        shapes = [part.shape for part in parts.values() if part.shape is not None]
        with blaming(self, next(iter(parts.values()))):
            return joined(self._place(parts, shapes) if len(shapes) == len(parts) else list(parts.values()))

    def _find(self, leaf: MappedLeaf) -> tuple[int, MappedLeaf] | None:
        raise NotImplementedError

    def _place(self, parts: Numbered, shapes: list[Shape]) -> list[MappedLeaf]:
        raise NotImplementedError


class Fuse(_JoiningRule, frozen=True):
    """The program's separate parts are stored fused: `Fuse(["gate", "up"], "gate_up")`. The reverse of `Split`."""

    parts: Names
    into: Text
    groups: Positive = 1
    dim: int = 0

    def _check(self) -> None:
        for pattern in self.parts:
            compile_pattern(pattern)
            check_replacement(self.into, captures(pattern))

    def _find(self, leaf: MappedLeaf) -> tuple[int, MappedLeaf] | None:
        for position, pattern in enumerate(self.parts):
            if (match := leaf.find(compile_pattern(pattern))) is not None:
                return position, match.renamed(self.into)
        return None

    def _place(self, parts: Numbered, shapes: list[Shape]) -> list[MappedLeaf]:
        if absent := [pattern for position, pattern in enumerate(self.parts) if position not in parts]:
            raise InvalidValueError(f"this rank has no part {absent[0]!r} for it; add it, or narrow the patterns")
        dim = resolve_dim(self.dim, len(shapes[0]))
        if len({(len(shape), with_length(shape, dim, 0)) for shape in shapes}) > 1:
            raise InvalidValueError(f"its parts may differ only in dim {dim}; found {list(map(list, shapes))}")
        lengths = [shape[dim] for shape in shapes]
        fused, transforms = with_length(shapes[0], dim, sum(lengths)), fusing_transforms(lengths, self.groups, dim)
        return [part.moved(fused, transform) for part, transform in zip(parts.values(), transforms, strict=True)]


class Stack(_JoiningRule, frozen=True):
    """The program's separate layers are stored stacked: `Stack("layers.{i}", "layers")`. The reverse of `Unstack`.

    `count` is the number of layers in all, for a rank that does not have the last one.
    """

    pattern: Text
    into: Text
    count: Positive | None = None
    dim: int = 0

    def _check(self) -> None:
        self._expression()
        check_replacement(self.into, captures(self.pattern))

    def _expression(self) -> re.Pattern[str]:
        return compile_pattern(self.pattern, index_capture(self.pattern, self.into))

    def _find(self, leaf: MappedLeaf) -> tuple[int, MappedLeaf] | None:
        if (match := leaf.find(self._expression())) is None:
            return None
        return int(match.found[index_capture(self.pattern, self.into)]), match.renamed(self.into)

    def _place(self, parts: Numbered, shapes: list[Shape]) -> list[MappedLeaf]:
        shape, count = shapes[0], self.count or max(parts) + 1
        if len(set(shapes)) > 1:
            raise InvalidValueError(f"its layers must have one shape; found {sorted(map(list, set(shapes)))}")
        if max(parts) >= count:
            raise InvalidValueError(f"there is a layer {max(parts)}, but count is {count}")
        dim = resolve_dim(self.dim, len(shape) + 1)
        return [part.moved((*shape[:dim], count, *shape[dim:]), InsertDim(dim, at)) for at, part in parts.items()]
