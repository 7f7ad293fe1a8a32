"""Works out from rank 0's pickled DTensor or ShardedTensor which part of the whole every rank has."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from math import prod
from typing import Any, NamedTuple

from hyperpar.errors import UnsupportedFormatError
from hyperpar.formats.file_arrays import FileArray
from hyperpar.formats.pytorch.inert import Inert
from hyperpar.formats.pytorch.small_reads import whole_array
from hyperpar.layout import Box, Shape, splits
from hyperpar.metadata import StoredTensor


class Shard(NamedTuple):
    """What one rank has of a tensor."""

    rank: int
    shape: Shape
    corners: dict[Box, Shape]
    """For each box of the whole tensor, where it starts in the rank's own."""
    place: Shape | None = None
    """What the rank's file should say of its place: its coordinates in the mesh, or its offset in the tensor."""


class Spread(NamedTuple):
    """A tensor, and the ranks that together hold it once. Replicas are left out."""

    tensor: StoredTensor
    shards: Sequence[Shard]
    is_sharded: bool


class _Mesh(NamedTuple):
    shape: Shape
    ranks: tuple[int, ...]
    """In row-major order."""


def is_tensor(value: Any) -> bool:
    return isinstance(value, FileArray) or _class_of(value) in ("DTensor", "ShardedTensor")


def own_part(value: Any) -> tuple[FileArray | None, Shape | None]:
    """The array that a rank has stored of a tensor, if any, and the place that it gives for it."""
    if _class_of(value) == "DTensor":
        place = value.attributes["_spec"].attributes["mesh"].attributes.get("_coordinate_on_dim")
        return value.attributes["_local_tensor"], None if place is None else tuple(place)
    if _class_of(value) == "ShardedTensor" and value.state[0]:
        shard = value.state[0][0].attributes
        return shard["tensor"], tuple(shard["metadata"].attributes["shard_offsets"])
    return value if isinstance(value, FileArray) else None, None


def spread_of(value: Any, where: str) -> Spread:
    """Takes a value of rank 0's file for which `is_tensor` holds, and what to call it in an error."""
    if isinstance(value, FileArray):
        whole = Shard(0, value.shape, {Box.whole(value.shape): (0,) * len(value.shape)})
        return Spread(StoredTensor(value.shape, value.dtype), [whole], is_sharded=False)
    return _dtensor_spread(value, where) if _class_of(value) == "DTensor" else _sharded_tensor_spread(value)


def _class_of(value: Any) -> str | None:
    """Without its module, since these classes have moved between PyTorch's releases."""
    return value.name.rpartition(".")[2] if isinstance(value, Inert) else None


def _sharded_tensor_spread(value: Inert) -> Spread:
    own_shards, metadata, group = value.state[:3]
    shards = []
    for listed in metadata.attributes["shards_metadata"]:
        box = Box(tuple(listed.attributes["shard_offsets"]), tuple(listed.attributes["shard_sizes"]))
        rank = listed.attributes["placement"].attributes["_rank"]
        shards.append(Shard(rank, box.size, {box: (0,) * len(box.size)}, box.offset))
    # The ranks that a short tensor does not reach are not listed, and yet they have a part of FSDP's flat parameter.
    shards += [Shard(rank, (0,), {}) for rank in range(len(shards), group.attributes["local_world_size"])]
    tensor = StoredTensor(tuple(metadata.attributes["size"]), own_shards[0].attributes["tensor"].dtype)
    return Spread(tensor, shards, is_sharded=True)


def _dtensor_spread(value: Inert, where: str) -> Spread:
    spec = value.attributes["_spec"].attributes
    local = value.attributes["_local_tensor"]
    if not isinstance(local, FileArray):
        raise UnsupportedFormatError(f"{where} is a DTensor around a {local!r:.80}; save plain tensors instead")
    tensor = StoredTensor(tuple(spec["tensor_meta"].arguments[0]), local.dtype)
    cuts = tuple(_cut(placement, len(tensor.shape), where) for placement in spec["placements"])
    factors_give_order = spec.get("use_strided_shard_as_shard_order") is not False
    axes_by_dim = [entry.arguments[1] for entry in spec.get("shard_order") or ()]
    if not factors_give_order and any(list(axes) != sorted(axes) for axes in axes_by_dim):
        raise UnsupportedFormatError(f"{where} has a shard order of its own; redistribute it before the save")
    return Spread(tensor, _shards(tensor.shape, _mesh(spec["mesh"]), cuts, factors_give_order), is_sharded=True)


def _cut(placement: Inert, dim_count: int, where: str) -> tuple[int, int] | None:
    """The dim that one axis of the mesh cuts, and its split factor. None stands for replicas."""
    kind = _class_of(placement)
    if kind == "Replicate":
        return None
    if kind not in ("Shard", "_StridedShard"):
        raise UnsupportedFormatError(
            f"{where} is placed as {kind}, and only Shard and Replicate can be read; redistribute it before the save"
        )
    return placement.attributes["dim"] % dim_count, placement.attributes.get("split_factor", 1)


@lru_cache(maxsize=8)
def _mesh(mesh: Inert) -> _Mesh:
    attributes = mesh.attributes
    if "_rank_map" not in attributes:  # before PyTorch 2.10
        ranks = whole_array(attributes["mesh"])
        return _Mesh(ranks.shape, tuple(ranks.reshape(-1).tolist()))

    layout = attributes["_layout"].attributes
    if "axes" in layout:
        axes = [(axis.attributes["shape"], axis.attributes["stride"]) for axis in layout["axes"]]
    else:
        axes = list(zip(_as_tuple(layout["shape"]), _as_tuple(layout["stride"]), strict=True))
    sizes = [size for shape, _ in axes for size in _numbers(shape)]
    strides = [stride for _, nested in axes for stride in _numbers(nested)]
    rank_map = whole_array(attributes["_rank_map"]).tolist()
    if prod(sizes) > len(rank_map):
        raise ValueError("a mesh has more places than ranks")
    steps = [[index * stride for index in range(size)] for size, stride in zip(sizes, strides, strict=True)]
    shape = tuple(prod(_numbers(shape)) for shape, _ in axes)
    return _Mesh(shape, tuple(rank_map[sum(offsets)] for offsets in product(*steps)))


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _numbers(nested: Any) -> list[int]:
    return [number for item in nested for number in _numbers(item)] if isinstance(nested, tuple) else [nested]


@lru_cache(maxsize=64)
def _shards(shape: Shape, mesh: _Mesh, cuts: Sequence[tuple[int, int] | None], factors_give_order: bool) -> list[Shard]:
    shards = []
    for place, rank in zip(product(*map(range, mesh.shape)), mesh.ranks, strict=True):
        is_replica = any(cut is None and index for cut, index in zip(cuts, place, strict=True))
        if is_replica:
            continue
        spans_by_dim = []
        for dim, length in enumerate(shape):
            own = [
                splits.Split(axis, mesh.shape[axis], place[axis], cut[1])
                for axis, cut in enumerate(cuts)
                if cut is not None and cut[0] == dim
            ]
            spans_by_dim.append(splits.held_spans(length, splits.decode_order(own) if factors_give_order else own))
        corners = {box: local.offset for box, local in splits.local_boxes(spans_by_dim).items()}
        shards.append(Shard(rank, tuple(map(splits.total_length, spans_by_dim)), corners, place))
    return shards
