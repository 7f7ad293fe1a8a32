"""Rules for tensors that the program holds apart, and that are stored as one."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from hyperpar.errors import InvalidValueError
from hyperpar.layout import Shape
from hyperpar.rules.base import Names, Positive, Rule, Text, naming_in_errors, resolve_dim
from hyperpar.rules.fused import fusing_transforms
from hyperpar.rules.patterns import captures, check_replacement, compile_pattern, index_capture
from hyperpar.rules.routes import LeafKind, MappedLeaf, joined
from hyperpar.rules.transforms import InsertDim, with_length

_PartsByPosition = dict[int, MappedLeaf]
"""The parts of one joined leaf. Each already has that leaf's name."""


class _FoundPart(NamedTuple):
    position: int
    leaf: MappedLeaf
    """The part, under the name of the leaf that it joins."""


class _JoiningRule(Rule, frozen=True):
    """A rule that makes one leaf of several. A subclass implements `_find_part` and `_place_parts`."""

    def _apply(self, leaves: Sequence[MappedLeaf]) -> list[MappedLeaf] | None:
        result: list[MappedLeaf] = []
        parts_by_name: dict[str, _PartsByPosition] = {}
        index_in_result: dict[str, int] = {}
        for leaf in leaves:
            found = None if leaf.kind is LeafKind.PER_RANK else self._find_part(leaf)
            if found is None:
                result.append(leaf)
                continue
            name = found.leaf.name
            if name not in parts_by_name:
                # The first part keeps a place in the result, which the joined leaf takes below.
                parts_by_name[name] = {}
                index_in_result[name] = len(result)
                result.append(leaf)
            if found.position in parts_by_name[name]:
                with naming_in_errors(self, leaf):
                    raise InvalidValueError(f"another leaf is already part {found.position} of {name}")
            parts_by_name[name][found.position] = found.leaf

        if not parts_by_name:
            return None
        for name, parts in parts_by_name.items():
            result[index_in_result[name]] = self._join(parts)
        return result

    def _join(self, parts: _PartsByPosition) -> MappedLeaf:
        parts = {position: parts[position] for position in sorted(parts)}
        leaves = list(parts.values())
        shapes = [leaf.shape for leaf in leaves if leaf.shape is not None]
        with naming_in_errors(self, leaves[0]):
            # Plain values have no shape, so there is nothing to place. They need only be equal when they are saved.
            if len(shapes) == len(leaves):
                leaves = self._place_parts(parts, shapes)
            return joined(leaves)

    def _find_part(self, leaf: MappedLeaf) -> _FoundPart | None:
        """Which part of which joined leaf `leaf` is, or None if the rule does not match it."""
        raise NotImplementedError

    def _place_parts(self, parts: _PartsByPosition, shapes: list[Shape]) -> list[MappedLeaf]:
        """Moves each part to its place in the joined tensor. The parts and their shapes are in order of position."""
        raise NotImplementedError


class Fuse(_JoiningRule, frozen=True):
    """The program's separate parts are stored as one fused tensor. This is the reverse of `Split`.

    Args:
        parts: A pattern for each part, in the order in which they are fused. A rank that has one part must have all.
        into: What replaces the matched text in the fused tensor's name. It may use the patterns' captures.
        groups: How many groups the fused dim consists of. Each group holds its share of every part, as for one
            tensor-parallel rank or one key-value head.
        dim: The fused dim. The parts may differ in its length only.

    Examples:
        >>> import numpy as np
        >>> import hyperpar as hp
        >>> from hyperpar.checkpoint.rules import Fuse
        >>> state = {"gate": {"bias": np.array([1, 2])}, "up": {"bias": np.array([7, 8])}}
        >>> hp.save("fused", state, rules=[Fuse(["gate", "up"], "gate_up")])
        >>> hp.read("fused")["gate_up.bias"].tolist()
        [1, 2, 7, 8]
    """

    parts: Names
    into: Text
    groups: Positive = 1
    dim: int = 0

    def _check(self) -> None:
        for pattern in self.parts:
            compile_pattern(pattern)
            check_replacement(self.into, captures(pattern))

    def _find_part(self, leaf: MappedLeaf) -> _FoundPart | None:
        for position, pattern in enumerate(self.parts):
            match = leaf.find(compile_pattern(pattern))
            if match is not None:
                return _FoundPart(position, match.renamed(self.into))
        return None

    def _place_parts(self, parts: _PartsByPosition, shapes: list[Shape]) -> list[MappedLeaf]:
        for position, pattern in enumerate(self.parts):
            if position not in parts:
                raise InvalidValueError(f"this rank has no part {pattern!r} for it; add it, or narrow the patterns")

        first_shape = shapes[0]
        dim = resolve_dim(self.dim, len(first_shape))
        for shape in shapes:
            fits = len(shape) == len(first_shape) and with_length(shape, dim, first_shape[dim]) == first_shape
            if not fits:
                raise InvalidValueError(f"its parts may differ only in dim {dim}; found {list(map(list, shapes))}")

        lengths = [shape[dim] for shape in shapes]
        fused_shape = with_length(first_shape, dim, sum(lengths))
        transforms = fusing_transforms(lengths, self.groups, dim)
        return [part.moved(fused_shape, transforms[position]) for position, part in parts.items()]


class Stack(_JoiningRule, frozen=True):
    """The program's separate layers are stored as one stacked tensor. This is the reverse of `Unstack`.

    Args:
        pattern: Matches the layers' names. It has exactly one capture that `into` lacks, which is the layer's index.
        into: What replaces the matched text in the stack's name.
        count: The number of layers in all. A rank that does not have the last layer must give it.
        dim: Where the stack has its new dim.

    Examples:
        >>> import numpy as np
        >>> import hyperpar as hp
        >>> from hyperpar.checkpoint.rules import Stack
        >>> state = {"layers": [{"bias": np.array([1, 2])}, {"bias": np.array([3, 4])}]}
        >>> hp.save("stacked", state, rules=[Stack("layers.{i}", "layers")])
        >>> hp.read("stacked")["layers.bias"].tolist()
        [[1, 2], [3, 4]]
    """

    pattern: Text
    into: Text
    count: Positive | None = None
    dim: int = 0

    def _check(self) -> None:
        self._compile_pattern()
        check_replacement(self.into, captures(self.pattern))

    def _index_capture(self) -> str:
        return index_capture(separate=self.pattern, stacked=self.into)

    def _compile_pattern(self) -> re.Pattern[str]:
        return compile_pattern(self.pattern, self._index_capture())

    def _find_part(self, leaf: MappedLeaf) -> _FoundPart | None:
        match = leaf.find(self._compile_pattern())
        if match is None:
            return None
        index = int(match.found[self._index_capture()])
        return _FoundPart(index, match.renamed(self.into))

    def _place_parts(self, parts: _PartsByPosition, shapes: list[Shape]) -> list[MappedLeaf]:
        distinct_shapes = set(shapes)
        if len(distinct_shapes) > 1:
            raise InvalidValueError(f"its layers must have one shape; found {sorted(map(list, distinct_shapes))}")

        last_index = max(parts)
        count = self.count or last_index + 1
        if last_index >= count:
            raise InvalidValueError(f"there is a layer {last_index}, but count is {count}")

        layer_shape = shapes[0]
        dim = resolve_dim(self.dim, len(layer_shape) + 1)
        stacked_shape = (*layer_shape[:dim], count, *layer_shape[dim:])
        return [layer.moved(stacked_shape, InsertDim(dim, index)) for index, layer in parts.items()]
