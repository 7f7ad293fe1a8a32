"""Views of DTensors."""

import weakref
from typing import Any

import torch

from hyperpar.dtypes import Array
from hyperpar.errors import InvalidValueError, PlatformError
from hyperpar.layout import Box, MeshLayout, Shape
from hyperpar_torch import internals, splits
from hyperpar_torch.internals import ShardOrder
from hyperpar_torch.splits import Split
from hyperpar_torch.tensors import Holding, LocalView, dense

_MAX_SHARDINGS_PER_MESH = 4096
_shardings_by_mesh: dict[int, dict[object, "Sharding"]] = {}


class Sharding(Holding):
    """What a shape, a mesh and placements mean for this rank."""

    def __init__(self, shape: Shape, mesh: Any, placements: tuple[Any, ...], order: ShardOrder | None) -> None:
        coordinate = mesh.get_coordinate()
        self.is_member = coordinate is not None
        self.is_partial = any(placement.is_partial() for placement in placements)
        sizes, ranks = tuple(mesh.shape), tuple(mesh.mesh.flatten().tolist())
        by_dim = _splits_by_dim(len(shape), sizes, coordinate or [0] * len(sizes), placements, order)
        runs = [splits.held_runs(length, cuts) for length, cuts in zip(shape, by_dim, strict=True)]
        super().__init__(shape, splits.places(runs) if self.is_member else {})
        self.local_shape = tuple(sum(size for _, size in dim_runs) for dim_runs in runs)
        self.key = _Key((sizes, ranks, placements, order))
        self.mesh_layout = None
        if not self.is_partial and all(cut.factor == 1 for cuts in by_dim for cut in cuts):
            tensor_map = tuple(tuple(len(sizes) - 1 - cut.axis for cut in cuts) for cuts in by_dim)
            names = mesh.mesh_dim_names or [f"axis{axis}" for axis in range(len(sizes))]
            layout = MeshLayout(sizes, tensor_map, tuple(names), ranks)
            if all(length % parts == 0 for length, parts in zip(shape, layout.splits, strict=True)):
                self.mesh_layout = layout


class _Key:
    """Hashes a long value once. Equal meshes are often separate objects, so `is` would miss ties."""

    def __init__(self, value: object) -> None:
        self.value, self._hash = value, hash(value)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Key) and self.value == other.value


class DTensorView(LocalView):
    _holding: Sharding

    def check_readable(self) -> None:
        super().check_readable()
        expected, found = self._holding.local_shape, self._local.shape
        if self._holding.is_member and found != expected and (self.boxes or found.numel()):
            placements = internals.sharding_of(self._native)[1]
            raise InvalidValueError(
                f"a DTensor of shape {list(self.shape)} with placements {placements} should have a shard of shape "
                f"{list(expected)} on this rank, found {list(found)}; pass shape= and stride= to "
                "DTensor.from_local, or describe the shards with hyperpar.Sharded"
            )

    def mesh_layout(self) -> MeshLayout | None:
        return self._holding.mesh_layout


class PartialView(DTensorView):
    """Each rank holds one term of the value. Reading reduces a copy of the shard."""

    _reduced = False

    def check_readable(self) -> None:
        super().check_readable()
        for placement in internals.sharding_of(self._native)[1]:
            if placement.is_partial() and not internals.is_repeatable_partial(placement):
                raise InvalidValueError(f"{placement!r} can be reduced only once; redistribute the DTensor first")

    def check_loadable(self) -> None:
        raise InvalidValueError(
            "a DTensor with a Partial placement holds unreduced terms, so it cannot be loaded into; "
            "redistribute it to Replicate or Shard first"
        )

    def prepare_read(self) -> None:
        from torch.distributed.tensor import DTensor, Replicate

        if self.boxes and not self._reduced:
            mesh, placements, _ = internals.sharding_of(self._native)
            # Posing as the whole tensor, the shard is reduced but never gathered.
            unsharded = [placement if placement.is_partial() else Replicate() for placement in placements]
            terms = DTensor.from_local(self._local.detach().clone(), mesh, unsharded, run_check=False)
            self._local = dense(terms.full_tensor())
        self._reduced = True

    def read(self, box: Box) -> Array:
        if not self._reduced:
            raise PlatformError("a DTensor with a Partial placement was read before prepare_read reduced it")
        return super().read(box)


def view(dtensor: torch.Tensor) -> DTensorView:
    sharding = _sharding(dtensor.shape, *internals.sharding_of(dtensor))
    kind = PartialView if sharding.is_partial else DTensorView
    return kind(dtensor, dense(internals.local_tensor(dtensor)), sharding, sharding.key)


def _sharding(size: torch.Size, mesh: Any, placements: tuple[Any, ...], order: ShardOrder | None) -> Sharding:
    # By id: a reference would keep the mesh's groups alive, and an equal mesh of a later job may place us elsewhere.
    known = _shardings_by_mesh.get(id(mesh))
    if known is None:
        known = _shardings_by_mesh[id(mesh)] = {}
        weakref.finalize(mesh, _shardings_by_mesh.pop, id(mesh), None)
    key = (size, placements, order)
    sharding = known.get(key)
    if sharding is None:
        if len(known) >= _MAX_SHARDINGS_PER_MESH:
            known.clear()
        sharding = known[key] = Sharding(tuple(size), mesh, placements, order)
    return sharding


def _splits_by_dim(
    ndim: int, sizes: Shape, coordinate: list[int], placements: tuple[Any, ...], order: ShardOrder | None
) -> list[list[Split]]:
    by_dim: list[list[Split]] = [[] for _ in range(ndim)]
    for axis, placement in enumerate(placements):
        factor = internals.split_factor(placement)
        if factor is not None and -ndim <= placement.dim < ndim:
            by_dim[placement.dim].append(Split(axis, sizes[axis], coordinate[axis], factor))
        elif not (placement.is_replicate() or placement.is_partial()):
            raise InvalidValueError(
                f"{placement!r} of a {ndim}-d DTensor is not supported; redistribute it to Shard or Replicate"
            )
    if order is None:
        decoded = [splits.decode_order(cuts) for cuts in by_dim]
        # PyTorch reads the factors as an order for every dim or for none.
        return decoded if all(cut.factor == 1 for cuts in decoded for cut in cuts) else by_dim
    for dim, axes in order:
        by_dim[dim].sort(key=lambda cut: axes.index(cut.axis))
    return by_dim
