"""Rules for a tensor that the program holds as several parts in one."""

from collections.abc import Iterable
from math import prod
from typing import Annotated

import msgspec

from hyperpar.errors import InvalidValueError
from hyperpar.layout import Shape
from hyperpar.rules.base import Count, LeafRule, Names, Positive, ShapeRule, Text, resolve_dim
from hyperpar.rules.fused import fusing_transforms, part_lengths, splitting_transforms
from hyperpar.rules.patterns import captures, check_replacement, index_capture
from hyperpar.rules.routes import MappedLeaf, Match, joined
from hyperpar.rules.transforms import MoveRuns, SelectIndex, Unflatten, with_length

_NameAndShape = tuple[Text, tuple[Count, ...]]


class Split(LeafRule, frozen=True):
    """The program's fused tensor is stored as separate parts. This is the reverse of `Fuse`.

    Args:
        pattern: Matches the names of the fused tensors.
        into: For each part in order, what replaces the matched text in its name. It may use the pattern's captures.
        sizes: The parts' proportions, such as their numbers of heads. By default they are equal.
        groups: How many groups the fused dim consists of. Each group holds its share of every part, as for one
            tensor-parallel rank or one key-value head.
        dim: The fused dim.

    Examples:
        >>> import numpy as np
        >>> import hyperpar as hp
        >>> from hyperpar.checkpoint.rules import Split
        >>> rule = Split("qkv", ["q", "k", "v"], sizes=[2, 1, 1], groups=2)
        >>> hp.save("split", {"qkv": np.arange(8)}, rules=[rule])
        >>> stored = hp.read("split")
        >>> stored["q"].tolist(), stored["k"].tolist(), stored["v"].tolist()
        ([0, 1, 4, 5], [2, 6], [3, 7])
    """

    into: Names
    sizes: tuple[Positive, ...] | None = None
    groups: Positive = 1
    dim: int = 0

    def _check(self) -> None:
        super()._check()
        for name in self.into:
            check_replacement(name, captures(self.pattern))
        if self.sizes is not None and len(self.sizes) != len(self.into):
            raise InvalidValueError(f"there are {len(self.into)} parts but {len(self.sizes)} sizes")

    def _rewrite(self, match: Match) -> Iterable[MappedLeaf]:
        parts = [match.renamed(name) for name in self.into]
        shape = match.leaf.shape
        if shape is None:
            # A plain value is copied to each part.
            return parts
        dim = resolve_dim(self.dim, len(shape))
        sizes = self.sizes or [1] * len(parts)
        lengths = part_lengths(shape[dim], sizes)
        transforms = splitting_transforms(lengths, self.groups, dim)
        moved_parts = []
        for part, length, transform in zip(parts, lengths, transforms, strict=True):
            moved_parts.append(part.moved(with_length(shape, dim, length), transform))
        return moved_parts


class Interleave(ShapeRule, frozen=True):
    """The program's tensor and the stored one are both fused, but in different numbers of groups.

    Each group holds its share of every part, as in `Split`. Saving with `groups` set to the tensor-parallel size gives
    a checkpoint that loads at any other size.

    Args:
        pattern: Matches the names of the fused tensors.
        sizes: The parts' proportions.
        groups: How many groups the program's fused dim consists of.
        stored_groups: How many groups the stored one consists of.
        dim: The fused dim.

    Examples:
        Here each of two tensor-parallel ranks has an element of the gate (1 and 2) and then one of the other part.

        >>> import numpy as np
        >>> import hyperpar as hp
        >>> from hyperpar.checkpoint.rules import Interleave
        >>> rule = Interleave("gate_up", sizes=[1, 1], groups=2)
        >>> hp.save("regrouped", {"gate_up": np.array([1, 7, 2, 8])}, rules=[rule])
        >>> hp.read("regrouped")["gate_up"].tolist()
        [1, 2, 7, 8]
    """

    sizes: Annotated[tuple[Positive, ...], msgspec.Meta(min_length=1)]
    groups: Positive = 1
    stored_groups: Positive = 1
    dim: int = 0

    def _rearrange(self, match: Match, shape: Shape) -> Iterable[MappedLeaf]:
        dim = resolve_dim(self.dim, len(shape))
        lengths = part_lengths(shape[dim], self.sizes)
        splitting = splitting_transforms(lengths, self.groups, dim)
        fusing = fusing_transforms(lengths, self.stored_groups, dim)
        parts = []
        for take_out, put_in in zip(splitting, fusing, strict=True):
            parts.append(match.leaf.moved(shape, take_out, put_in))
        return [joined(parts)]


class Unstack(ShapeRule, frozen=True):
    """The program stacks layers along a dim, and each layer is stored on its own. This is the reverse of `Stack`.

    Args:
        pattern: Matches the names of the stacks.
        into: What replaces the matched text in a layer's name. It has exactly one capture that `pattern` lacks, which
            becomes the layer's index.
        dim: The dim along which the layers are stacked.

    Examples:
        >>> import numpy as np
        >>> import hyperpar as hp
        >>> from hyperpar.checkpoint.rules import Unstack
        >>> state = {"layers": {"bias": np.array([[1, 2], [3, 4]])}}
        >>> hp.save("unstacked", state, rules=[Unstack("layers", "layers.{i}")])
        >>> hp.read("unstacked")["layers.1.bias"].tolist()
        [3, 4]
    """

    into: Text
    dim: int = 0

    def _check(self) -> None:
        super()._check()
        check_replacement(self.into, [*captures(self.pattern), self._index_capture()])

    def _index_capture(self) -> str:
        return index_capture(separate=self.into, stacked=self.pattern)

    def _rearrange(self, match: Match, shape: Shape) -> Iterable[MappedLeaf]:
        dim = resolve_dim(self.dim, len(shape))
        layer_count = shape[dim]
        if layer_count == 0:
            raise InvalidValueError(f"its shape {list(shape)} has no layers in dim {dim}")
        layer_shape = shape[:dim] + shape[dim + 1 :]
        capture = self._index_capture()
        for index in range(layer_count):
            layer = match.renamed(self.into, **{capture: index})
            yield layer.moved(layer_shape, SelectIndex(dim, index))


class Flat(LeafRule, frozen=True):
    """The program's 1-d buffer holds several tensors, one after another, and each is stored on its own.

    Sharded optimizers often keep parameters so. Wrap each rank's slice of the buffer in `hyperpar.Sharded`. Padding is
    not saved, and a load sets it to zero.

    Args:
        pattern: Matches the names of the buffers.
        parts: For each tensor in order, what replaces the matched text in its name, and its shape.
        padding: The most elements that may follow the last part. More are an error, since they suggest that a part
            was forgotten.
        align: Each part starts at a multiple of this many elements.

    Examples:
        >>> import numpy as np
        >>> import hyperpar as hp
        >>> from hyperpar.checkpoint.rules import Flat
        >>> rule = Flat("buffer", [("bias", [3]), ("weight", [2, 2])], align=4)
        >>> hp.save("unflattened", {"buffer": np.arange(8)}, rules=[rule])
        >>> stored = hp.read("unflattened")
        >>> stored["bias"].tolist(), stored["weight"].tolist()
        ([0, 1, 2], [[4, 5], [6, 7]])
    """

    parts: Annotated[tuple[_NameAndShape, ...], msgspec.Meta(min_length=1)]
    padding: Count = 0
    align: Positive = 1

    def _check(self) -> None:
        super()._check()
        for name, _ in self.parts:
            check_replacement(name, captures(self.pattern))

    def _rewrite(self, match: Match) -> Iterable[MappedLeaf]:
        buffer_shape = match.leaf.shape
        if buffer_shape is None:
            # A plain value is copied to each part.
            return [match.renamed(name) for name, _ in self.parts]
        if len(buffer_shape) != 1:
            raise InvalidValueError(f"expected a 1-d buffer, found the shape {list(buffer_shape)}")

        parts = []
        end = 0
        for name, shape in self.parts:
            start = _round_up(end, self.align)
            length = prod(shape)
            take_out = MoveRuns(dim=0, length=length, start=start)
            parts.append(match.renamed(name).moved(shape, take_out, Unflatten(shape)))
            end = start + length

        buffer_length = buffer_shape[0]
        if not end <= buffer_length <= end + self.padding:
            raise InvalidValueError(
                f"the parts take {end} elements and the padding at most {self.padding}, but the buffer has "
                f"{buffer_length}; list every part, and allow for what follows them with padding="
            )
        return parts


def _round_up(number: int, multiple: int) -> int:
    return (number + multiple - 1) // multiple * multiple
