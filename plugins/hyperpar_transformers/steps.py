"""What happens to single tensors on their way from a model to its files. `patterns.py` turns that into rules."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd, prod
from typing import Any

from hyperpar.checkpoint.rules import Fuse, Rename, Reshape, Rule, Split, Transpose, Unstack
from hyperpar.layout import Shape


@dataclass(eq=False)
class Tensor:
    """A tensor between two steps. Its name is relative to the model."""

    name: str
    shape: Shape
    next_step: "Step | None" = None


@dataclass(eq=False)
class Step:
    """One rule, as it applies to particular tensors. `options` are its arguments other than patterns and names."""

    kind: type[Rule]
    options: dict[str, Any]
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]


def add_step(kind: type[Rule], inputs: Sequence[Tensor], outputs: list[Tensor], **options: Any) -> list[Tensor]:
    """Returns the outputs."""
    step = Step(kind, options, inputs, outputs)
    for tensor in inputs:
        tensor.next_step = step
    return outputs


def changed(tensor: Tensor, kind: type[Rule], new_shape: Shape, /, **options: Any) -> Tensor:
    """For a rule that keeps the name."""
    return add_step(kind, [tensor], [Tensor(tensor.name, new_shape)], **options)[0]


def renamed(tensor: Tensor, name: str) -> Tensor:
    return tensor if tensor.name == name else add_step(Rename, [tensor], [Tensor(name, tensor.shape)])[0]


def reshaped(tensor: Tensor, shape: Shape) -> Tensor:
    return tensor if tensor.shape == shape else changed(tensor, Reshape, shape, shape=shape)


def swapped(tensor: Tensor, first: int, second: int) -> Tensor:
    dims = list(range(len(tensor.shape)))
    dims[first], dims[second] = dims[second], dims[first]
    return changed(tensor, Transpose, tuple(tensor.shape[dim] for dim in dims), dims=tuple(dims))


def shuffled(tensor: Tensor, dim: int, lengths: Shape) -> Tensor:
    """Cuts a dim into these lengths, swaps the last two of them, and joins them again."""
    shape = tensor.shape
    dim %= len(shape)
    last = dim + len(lengths) - 1
    if 1 in lengths[-2:] and prod(lengths) == shape[dim]:
        return tensor
    cut = reshaped(tensor, (*shape[:dim], *lengths, *shape[dim + 1 :]))
    return reshaped(swapped(cut, last - 1, last), shape)


def fused(parts: Sequence[Tensor], name: str, dim: int) -> Tensor:
    shape = _with_length(parts[0].shape, dim, sum(part.shape[dim] for part in parts))
    return add_step(Fuse, parts, [Tensor(name, shape)], dim=dim)[0]


def split(tensor: Tensor, names: Sequence[str], lengths: Sequence[int], dim: int) -> list[Tensor]:
    parts = [Tensor(name, _with_length(tensor.shape, dim, length)) for name, length in zip(names, lengths, strict=True)]
    sizes = None if len(set(lengths)) == 1 else tuple(length // gcd(*lengths) for length in lengths)
    return add_step(Split, [tensor], parts, sizes=sizes, dim=dim)


def unstacked(tensor: Tensor, name: str, dim: int) -> Tensor:
    """The result stands for every member of the list."""
    dim %= len(tensor.shape)
    return add_step(Unstack, [tensor], [Tensor(name, tensor.shape[:dim] + tensor.shape[dim + 1 :])], dim=dim)[0]


def _with_length(shape: Shape, dim: int, length: int) -> Shape:
    lengths = list(shape)
    lengths[dim] = length
    return tuple(lengths)
