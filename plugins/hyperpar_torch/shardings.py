"""What a DTensor's shape, mesh and placements mean for this rank, worked out once for all tensors that share them.

There are two caches, and neither can go stale. A mesh is read once, into plain values that are forgotten when the mesh
is. A sharding is a pure function of such values, so it stays right whatever job or mesh asks for it.
"""

import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import product
from typing import Any

import torch

from hyperpar.errors import InvalidValueError
from hyperpar.layout import MeshLayout, Shape, splits
from hyperpar.layout.splits import Split
from hyperpar_torch import internals
from hyperpar_torch.holdings import Holding
from hyperpar_torch.internals import ShardOrder

_MAX_CACHED_MESHES = 256
_MAX_CACHED_SHARDINGS = 4096


@dataclass(frozen=True, eq=False)
class MeshPosition:
    """A mesh, and this rank's place in it. It is compared by identity, since a long list of ranks is slow to hash."""

    sizes: Shape
    ranks: tuple[int, ...]
    axis_names: tuple[str, ...]
    coordinate: tuple[int, ...] | None
    """None if this rank is outside the mesh."""


# FSDP2 may make a new mesh for every parameter. Equal meshes get one position, so that they share their shardings.
_shared_position = lru_cache(maxsize=_MAX_CACHED_MESHES)(MeshPosition)

# The key is an id, because a reference would keep the mesh's process groups alive, and because an equal mesh of a
# later job may place this process elsewhere.
_positions_by_mesh_id: dict[int, MeshPosition] = {}


class Sharding(Holding):
    """The shards that this rank holds of a DTensor.

    Attributes:
        is_member: Whether this rank is in the mesh.
        is_partial: Whether the ranks hold unreduced terms.
        local_shape: The shape that the local tensor should have.
        key: Equal for equal shardings, and the same on every rank.
        mesh_layout: The sharding in mesh notation, if that can express it.
        description: How each dim is cut, in words. It leaves out the replicas, and is the same on every rank.
    """

    def __init__(self, shape: Shape, mesh: MeshPosition, placements: tuple[Any, ...], order: ShardOrder | None) -> None:
        self.is_member = mesh.coordinate is not None
        self.is_partial = any(placement.is_partial() for placement in placements)
        self.key = _HashedOnce((mesh.sizes, mesh.ranks, placements, order))

        splits_by_dim = _in_cutting_order(_splits_by_dim(len(shape), mesh, placements), order)
        spans_by_dim = [splits.held_spans(length, splits_by_dim[dim]) for dim, length in enumerate(shape)]
        self.local_shape = tuple(splits.total_length(spans) for spans in spans_by_dim)
        self.mesh_layout = None if self.is_partial else _mesh_layout(shape, mesh, splits_by_dim)
        self._splits_by_dim = splits_by_dim
        self.description = _describe(splits_by_dim)
        super().__init__(shape, splits.local_boxes(spans_by_dim) if self.is_member else {})

    @cached_property
    def all_local_shapes(self) -> set[Shape]:
        """The shapes of all the ranks' local tensors, apart from the empty ones."""
        return set(product(*map(splits.held_lengths, self.shape, self._splits_by_dim)))


class _HashedOnce:
    """Stands for a long value in a key that is hashed for every tensor."""

    def __init__(self, value: Hashable) -> None:
        self.value = value
        self._hash = hash(value)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _HashedOnce) and self.value == other.value


def sharding_of(dtensor: torch.Tensor) -> Sharding:
    """Finds out what this rank holds of a DTensor. It does not communicate.

    Raises:
        InvalidValueError: If a placement is of an unknown kind.
    """
    mesh, placements, order = internals.sharding_of(dtensor)
    position = _positions_by_mesh_id.get(id(mesh))
    if position is None:
        position = _remember_position(mesh)
    return _shared_sharding(dtensor.shape, position, placements, order)


def _remember_position(mesh: Any) -> MeshPosition:
    sizes = tuple(mesh.shape)
    ranks = tuple(mesh.mesh.flatten().tolist())
    axis_names = mesh.mesh_dim_names or [f"axis{axis}" for axis in range(len(sizes))]
    coordinate = mesh.get_coordinate()
    position = _shared_position(sizes, ranks, tuple(axis_names), None if coordinate is None else tuple(coordinate))
    _positions_by_mesh_id[id(mesh)] = position
    weakref.finalize(mesh, _positions_by_mesh_id.pop, id(mesh), None)
    return position


@lru_cache(maxsize=_MAX_CACHED_SHARDINGS)
def _shared_sharding(
    shape: torch.Size, mesh: MeshPosition, placements: tuple[Any, ...], order: ShardOrder | None
) -> Sharding:
    return Sharding(tuple(shape), mesh, placements, order)


def _splits_by_dim(ndim: int, mesh: MeshPosition, placements: tuple[Any, ...]) -> list[list[Split]]:
    """The splits of each dim, in the order of the mesh's axes."""
    coordinate = mesh.coordinate or (0,) * len(mesh.sizes)
    splits_by_dim: list[list[Split]] = [[] for _ in range(ndim)]
    for axis, placement in enumerate(placements):
        factor = internals.split_factor(placement)
        if factor is not None and -ndim <= placement.dim < ndim:
            splits_by_dim[placement.dim].append(Split(axis, mesh.sizes[axis], coordinate[axis], factor))
        elif not (placement.is_replicate() or placement.is_partial()):
            raise InvalidValueError(
                f"{placement!r} of a {ndim}-d DTensor is not supported; redistribute it to Shard or Replicate"
            )
    return splits_by_dim


def _in_cutting_order(splits_by_dim: list[list[Split]], order: ShardOrder | None) -> list[list[Split]]:
    """Sorts each dim's splits by the DTensor's shard order, or else by the order that their factors imply."""
    if order is None:
        decoded = [splits.decode_order(dim_splits) for dim_splits in splits_by_dim]
        # PyTorch reads the factors as an order either for every dim or for none.
        return splits_by_dim if _is_strided(decoded) else decoded
    ordered = list(splits_by_dim)
    for dim, axes in order:
        ordered[dim] = _sorted_by_axis(splits_by_dim[dim], axes)
    return ordered


def _sorted_by_axis(dim_splits: Sequence[Split], axes: Sequence[int]) -> list[Split]:
    return sorted(dim_splits, key=lambda split: axes.index(split.axis))


def _is_strided(splits_by_dim: Sequence[Sequence[Split]]) -> bool:
    return any(split.factor != 1 for dim_splits in splits_by_dim for split in dim_splits)


def _describe(splits_by_dim: Sequence[Sequence[Split]]) -> str:
    cuts = []
    for dim, dim_splits in enumerate(splits_by_dim):
        for split in dim_splits:
            stripes = f" of {split.factor} stripes" if split.factor > 1 else ""
            if split.parts > 1:
                cuts.append(f"dim {dim} in {split.parts} parts{stripes}")
    return ", ".join(cuts)


def _mesh_layout(shape: Shape, mesh: MeshPosition, splits_by_dim: Sequence[Sequence[Split]]) -> MeshLayout | None:
    """None for strided or uneven splits, which mesh notation cannot express."""
    if _is_strided(splits_by_dim):
        return None
    # The notation counts the mesh's axes from the right.
    last_axis = len(mesh.sizes) - 1
    tensor_map = []
    for dim_splits in splits_by_dim:
        tensor_map.append(tuple(last_axis - split.axis for split in dim_splits))
    layout = MeshLayout(mesh.sizes, tuple(tensor_map), mesh.axis_names, mesh.ranks)
    is_even = all(length % parts == 0 for length, parts in zip(shape, layout.splits, strict=True))
    return layout if is_even else None
