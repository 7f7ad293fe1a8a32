"""Rules that keep a tensor's name, and change its shape or dtype."""

from collections.abc import Iterable

from hyperpar import dtypes
from hyperpar.errors import InvalidValueError
from hyperpar.layout import Shape
from hyperpar.rules.base import LeafRule, Positive, ShapeRule, Text, resolve_dim
from hyperpar.rules.casting import family
from hyperpar.rules.routes import MappedLeaf, Match, joined
from hyperpar.rules.transforms import AppendZeros, MoveRuns, Permute, with_length


class Transpose(ShapeRule, frozen=True):
    """The stored tensor is `numpy.transpose(tensor, dims)`."""

    dims: tuple[int, ...] = (1, 0)

    def _check(self) -> None:
        self._expression()
        if sorted(self.dims) != list(range(len(self.dims))):
            raise InvalidValueError(f"dims must list each of 0 to {len(self.dims) - 1} once; found {list(self.dims)}")

    def _rearrange(self, match: Match, shape: Shape) -> Iterable[MappedLeaf]:
        if len(shape) != len(self.dims):
            raise InvalidValueError(
                f"expected {len(self.dims)} dims, found the shape {list(shape)}; give dims, or narrow the pattern"
            )
        yield match.leaf.moved(tuple(shape[dim] for dim in self.dims), Permute(self.dims))


class Pad(ShapeRule, frozen=True):
    """Only the first `size` indices of a dim are real. The rest are not saved, and a load sets them to zero.

    `stored_size` is the length in a checkpoint that has padding of its own.
    """

    size: Positive
    dim: int = 0
    stored_size: Positive | None = None

    def _check(self) -> None:
        self._expression()
        if self.stored_size is not None and self.stored_size < self.size:
            raise InvalidValueError(f"stored_size {self.stored_size} is less than size {self.size}")

    def _rearrange(self, match: Match, shape: Shape) -> Iterable[MappedLeaf]:
        dim, stored_size = resolve_dim(self.dim, len(shape)), self.stored_size or self.size
        if shape[dim] < self.size:
            raise InvalidValueError(f"expected at least {self.size} in dim {dim}, found the shape {list(shape)}")
        stored_shape = with_length(shape, dim, stored_size)
        parts = [match.leaf.moved(stored_shape, MoveRuns(dim, self.size))]
        if stored_size > self.size:
            parts.append(match.leaf.moved(stored_shape, AppendZeros(dim, self.size, stored_size - self.size)))
        yield joined(parts)


class Cast(LeafRule, frozen=True):
    """The stored tensor has `dtype`. Without one, a save casts nothing and a load casts from whatever is stored.

    Floats are rounded to the nearest; any other change of a value is an error. A floating `dtype` applies only to
    floating tensors, and an integer one only to integers. A cast on a parameter leaves its optimizer state alone.
    """

    dtype: Text | None = None

    def _check(self) -> None:
        self._expression()
        if self.dtype is not None:
            dtypes.canonical(self.dtype)

    def _accepts(self, match: Match) -> bool:
        own = match.leaf.dtype
        if not own or match.by_parameter:
            return False
        return self.dtype is None or family(own) == family(dtypes.canonical(self.dtype))

    def _rewrite(self, match: Match) -> Iterable[MappedLeaf]:
        leaf = match.leaf
        yield leaf._replace(
            dtype=leaf.dtype if self.dtype is None else dtypes.canonical(self.dtype),
            routes=tuple(route._replace(any_dtype=self.dtype is None) for route in leaf.routes),
        )
