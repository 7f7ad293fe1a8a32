"""Rules that keep a tensor's name, and change its shape or dtype."""

from collections.abc import Iterable
from math import prod
from typing import Annotated

import msgspec

from hyperpar import dtypes
from hyperpar.errors import InvalidValueError
from hyperpar.layout import Shape
from hyperpar.rules.base import LeafRule, Positive, ShapeRule, Text, resolve_dim
from hyperpar.rules.casting import family
from hyperpar.rules.reshaping import regroupings
from hyperpar.rules.routes import MappedLeaf, Match, joined
from hyperpar.rules.transforms import AppendZeros, MoveRuns, Permute, with_length


class Transpose(ShapeRule, frozen=True):
    """The stored tensor is `numpy.transpose(tensor, dims)`.

    Args:
        pattern: Matches the names of the tensors to transpose.
        dims: For each dim of the stored tensor, the dim of the program's tensor that it is. Every tensor that matches
            must have this many dims.

    Examples:
        >>> import numpy as np
        >>> import hyperpar as hp
        >>> from hyperpar.checkpoint.rules import Transpose
        >>> hp.save("transposed", {"kernel": np.ones((2, 3))}, rules=[Transpose("kernel")])
        >>> hp.read("transposed")["kernel"].shape
        (3, 2)
    """

    dims: tuple[int, ...] = (1, 0)

    def _check(self) -> None:
        super()._check()
        if sorted(self.dims) != list(range(len(self.dims))):
            raise InvalidValueError(f"dims must list each of 0 to {len(self.dims) - 1} once; found {list(self.dims)}")

    def _rearrange(self, match: Match, shape: Shape) -> Iterable[MappedLeaf]:
        if len(shape) != len(self.dims):
            raise InvalidValueError(
                f"expected {len(self.dims)} dims, found the shape {list(shape)}; give dims, or narrow the pattern"
            )
        stored_shape = tuple(shape[dim] for dim in self.dims)
        return [match.leaf.moved(stored_shape, Permute(self.dims))]


class Reshape(ShapeRule, frozen=True):
    """The stored tensor is `numpy.reshape(tensor, shape)`, so its elements keep their row-major order.

    Args:
        pattern: Matches the names of the tensors to reshape.
        shape: The shape as stored. One of its lengths may be -1, which stands for whatever is left.

    Examples:
        >>> import numpy as np
        >>> import hyperpar as hp
        >>> from hyperpar.checkpoint.rules import Reshape
        >>> hp.save("joined_heads", {"kernel": np.ones((6, 2, 3))}, rules=[Reshape("kernel", (6, -1))])
        >>> hp.read("joined_heads")["kernel"].shape
        (6, 6)
    """

    shape: Annotated[tuple[Annotated[int, msgspec.Meta(ge=-1, le=1 << 62)], ...], msgspec.Meta(max_length=32)]

    def _check(self) -> None:
        super()._check()
        if self.shape.count(-1) > 1 or (-1 in self.shape and 0 in self.shape):
            raise InvalidValueError(f"the shape may hold one -1, and then no 0; found {list(self.shape)}")

    def _rearrange(self, match: Match, shape: Shape) -> Iterable[MappedLeaf]:
        known_volume = prod(length for length in self.shape if length != -1)
        stored_shape = tuple(prod(shape) // known_volume if length == -1 else length for length in self.shape)
        if prod(stored_shape) != prod(shape):
            raise InvalidValueError(
                f"the shape {list(shape)} has {prod(shape)} elements, which cannot be arranged as {list(self.shape)}; "
                "correct it, or narrow the pattern"
            )
        return [match.leaf.moved(stored_shape, *regroupings(shape, stored_shape))]


class Pad(ShapeRule, frozen=True):
    """Only the first `size` indices of a dim are real. The rest are not saved, and a load sets them to zero.

    Args:
        pattern: Matches the names of the padded tensors.
        size: How many indices are real.
        dim: The padded dim.
        stored_size: The dim's length in a checkpoint that has padding of its own. A save fills that with zeros. By
            default the checkpoint has none.

    Examples:
        >>> import numpy as np
        >>> import hyperpar as hp
        >>> from hyperpar.checkpoint.rules import Pad
        >>> rules = [Pad("embedding", size=3)]
        >>> hp.save("unpadded", {"embedding": np.array([1, 2, 3, 9])}, rules=rules)
        >>> hp.read("unpadded")["embedding"].tolist()
        [1, 2, 3]
        >>> hp.load("unpadded", {"embedding": np.full(6, 9)}, rules=rules)["embedding"].tolist()
        [1, 2, 3, 0, 0, 0]
    """

    size: Positive
    dim: int = 0
    stored_size: Positive | None = None

    def _check(self) -> None:
        super()._check()
        if self.stored_size is not None and self.stored_size < self.size:
            raise InvalidValueError(f"stored_size {self.stored_size} is less than size {self.size}")

    def _rearrange(self, match: Match, shape: Shape) -> Iterable[MappedLeaf]:
        dim = resolve_dim(self.dim, len(shape))
        if shape[dim] < self.size:
            raise InvalidValueError(f"expected at least {self.size} in dim {dim}, found the shape {list(shape)}")
        stored_size = self.stored_size or self.size
        stored_shape = with_length(shape, dim, stored_size)
        parts = [match.leaf.moved(stored_shape, MoveRuns(dim, self.size))]
        if stored_size > self.size:
            zeros = AppendZeros(dim, start=self.size, length=stored_size - self.size)
            parts.append(match.leaf.moved(stored_shape, zeros))
        return [joined(parts)]


class Cast(LeafRule, frozen=True):
    """The stored tensor has another dtype than the program's.

    Floats are rounded to the nearest. Any other change of a value, such as an overflow, raises `MismatchError`. A cast
    on a parameter leaves its optimizer state alone.

    Args:
        pattern: Matches the names of the tensors to cast.
        dtype: The stored dtype. A floating one applies only to floating tensors, and an integer one only to integers.
            Without a dtype, a save casts nothing, and a load casts from whatever is stored.

    Examples:
        >>> import numpy as np
        >>> import hyperpar as hp
        >>> from hyperpar.checkpoint.rules import Cast
        >>> state = {"weight": np.ones(2, np.float32), "count": np.ones(2, np.int32)}
        >>> hp.save("narrowed", state, rules=[Cast("*", "float16")])
        >>> stored = hp.read("narrowed")
        >>> stored["weight"].dtype.name, stored["count"].dtype.name
        ('float16', 'int32')
        >>> hp.load("narrowed", state, rules=[Cast("weight")])["weight"].dtype.name
        'float32'
    """

    dtype: Text | None = None

    def _check(self) -> None:
        super()._check()
        if self.dtype is not None:
            dtypes.canonical(self.dtype)

    def _accepts(self, match: Match) -> bool:
        is_tensor = bool(match.leaf.dtype)
        if not is_tensor or match.by_parameter:
            return False
        if self.dtype is None:
            return True
        return family(match.leaf.dtype) == family(dtypes.canonical(self.dtype))

    def _rewrite(self, match: Match) -> Iterable[MappedLeaf]:
        leaf = match.leaf
        stored_dtype = leaf.dtype if self.dtype is None else dtypes.canonical(self.dtype)
        routes = tuple(route._replace(any_dtype=self.dtype is None) for route in leaf.routes)
        return [leaf._replace(dtype=stored_dtype, routes=routes)]
