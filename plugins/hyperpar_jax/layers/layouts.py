"""The ways in which Flax lays a `kernel` out, and how each becomes PyTorch's `weight`."""

from collections.abc import Iterator, Sequence
from enum import Enum
from math import prod
from typing import NamedTuple

from hyperpar.layout import Shape
from hyperpar_layers.changes import Change


class Kind(Enum):
    DENSE = "[inputs..., outputs...]"
    CONV = "[window..., inputs, outputs]"
    ADJOINT_CONV = "[window..., outputs, inputs]"
    """`ConvTranspose` with `transpose_kernel=True`, which computes what PyTorch's does."""
    FLIPPED_CONV = "[reversed window..., inputs, outputs]"
    """`ConvTranspose` as it is by default."""


class Layout(NamedTuple):
    """One way to read a kernel's shape."""

    kind: Kind
    unstacked: tuple[int, ...] = ()
    """The dims of the user's `Unstack` rules that are still to come, in order. They keep their places."""
    stack_count: int = 0
    """How many of the other dims, from the first on, only stack layers."""
    input_count: int = 1
    """How many dims a dense layer contracts."""

    def __str__(self) -> str:
        description = {
            Kind.DENSE: f"a dense layer with {self.input_count} input dim{'s' * (self.input_count > 1)}",
            Kind.CONV: "a Conv",
            Kind.ADJOINT_CONV: "a ConvTranspose with transpose_kernel=True",
            Kind.FLIPPED_CONV: "a ConvTranspose with transpose_kernel=False",
        }[self.kind]
        return f"{description}, stacked" if self.stack_count else description

    def bias_shape(self, kernel_shape: Shape) -> Shape:
        """That of one unstacked layer."""
        shape = layer_shape(kernel_shape, self.unstacked)
        stack = shape[: self.stack_count]
        if self.kind is Kind.DENSE:
            return stack + shape[self.stack_count + self.input_count :]
        return (*stack, shape[-2] if self.kind is Kind.ADJOINT_CONV else shape[-1])

    def kernel_change(self, shape: Shape) -> Change:
        dims = self._own_dims(shape)
        if self.kind is Kind.DENSE:
            return self._change(shape, [dims[self.input_count :], dims[: self.input_count]])
        *window, first_channels, second_channels = dims
        window_groups = [[dim] for dim in window]
        if self.kind is not Kind.FLIPPED_CONV:
            return self._change(shape, [[second_channels], [first_channels], *window_groups])
        flips = tuple((dim, shape[dim]) for dim in window if shape[dim] > 1)
        return self._change(shape, [[first_channels], [second_channels], *window_groups])._replace(flips=flips)

    def bias_change(self, shape: Shape) -> Change:
        return self._change(shape, [self._own_dims(shape)])

    def _own_dims(self, shape: Shape) -> list[int]:
        _, dims = _split_dims(len(shape), self.unstacked)
        return dims[self.stack_count :]

    def _change(self, shape: Shape, own_groups: list[list[int]]) -> Change:
        """Each group of a layer's own dims becomes one stored dim."""
        unstacked_dims, dims = _split_dims(len(shape), self.unstacked)
        groups = [[dim] for dim in dims[: self.stack_count]] + own_groups
        for position, dim in reversed(list(zip(self.unstacked, unstacked_dims, strict=True))):
            groups.insert(position if position >= 0 else len(groups) + 1 + position, [dim])
        order = tuple(dim for group in groups for dim in group)
        new_shape = tuple(prod(shape[dim] for dim in group) for group in groups)
        return Change(
            dims=None if list(order) == sorted(order) else order,
            shape=None if len(new_shape) == len(shape) else new_shape,
        )


def possible_layouts(shape: Shape, unstacked: tuple[int, ...]) -> Iterator[Layout]:
    """Every layout that has this many dims. Those with fewer stacked dims come first."""
    dim_count = len(layer_shape(shape, unstacked))
    for stack_count in range(dim_count - 1):
        own_count = dim_count - stack_count
        if own_count > 2:
            for kind in (Kind.CONV, Kind.ADJOINT_CONV, Kind.FLIPPED_CONV):
                yield Layout(kind, unstacked, stack_count)
        for input_count in range(1, own_count):
            yield Layout(Kind.DENSE, unstacked, stack_count, input_count)


def layer_shape(shape: Shape, unstacked: Sequence[int]) -> Shape:
    """What is left of a shape after `Unstack` rules with these dims."""
    _, dims = _split_dims(len(shape), unstacked)
    return tuple(shape[dim] for dim in dims)


def _split_dims(dim_count: int, unstacked: Sequence[int]) -> tuple[list[int], list[int]]:
    """The dims that the rules take, and those that they leave."""
    dims = list(range(dim_count))
    taken = [dims.pop(position) for position in unstacked]
    return taken, dims
