"""What Megatron-Core's `sharded_state_dict` holds. It is stored under Megatron's keys, and loaded in place."""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from hyperpar.errors import InvalidValueError
from hyperpar.layout import Box
from hyperpar.platform import Branch, Fill, Growing, Kept, Parts, TensorView
from hyperpar.platform.keyed import KeyedBranch, KeyedView
from hyperpar_torch import tensors
from hyperpar_torch.pieces import Piece, PiecesView, flat_pieces

_MAPPING_MODULE = "megatron.core.dist_checkpointing.mapping"


def expand(value: Any) -> Branch | None:
    """The contents of an entry of a sharded state dict, or None for anything else."""
    mapping = sys.modules.get(_MAPPING_MODULE)
    if mapping is None:
        return None
    if isinstance(value, mapping.ShardedTensor):
        return KeyedBranch({value.key: ShardsView([value])}, lambda _: value)
    if isinstance(value, mapping.ShardedTensorFactory):
        return _expand_factory(value, mapping.ShardedTensor)
    if isinstance(value, mapping.ShardedObject):
        return _expand_object(value)
    if isinstance(value, mapping.LocalNonpersistentObject):
        return Branch({"": Kept(value.unwrap())}, lambda _: value)
    return None


class ShardsView(PiecesView, KeyedView):
    """The `ShardedTensor`s that this rank has under one key. Tied weights give it the same shard twice."""

    def __init__(self, shards: Sequence[Any]) -> None:
        self.shards = shards
        first = shards[0]
        pieces: dict[Box, Piece] = {}
        self._replicas: list[tuple[torch.Tensor, torch.Tensor]] = []
        for shard in sorted(shards, key=_is_replica):
            _check_same_tensor(first, shard)
            for piece in _pieces(shard):
                main = pieces.setdefault(Box(piece.offset, tuple(piece.tensor.shape)), piece)
                if tensors.view(main.tensor).identity != tensors.view(piece.tensor).identity:
                    _check_is_replica(shard)
                    self._replicas.append((piece.tensor, main.tensor))
        super().__init__(None, first.global_shape, first.dtype, list(pieces.values()))
        # Ranks hold different layers, so they would not find the same ties. A tied weight has one key anyway.
        self.identity = None

    def joined(self, others: Sequence[KeyedView]) -> TensorView:
        return ShardsView([shard for view in (self, *others) if isinstance(view, ShardsView) for shard in view.shards])

    def start_load(self) -> tuple[Parts, Callable[[], Any]] | None:
        return None if self._replicas else super().start_load()

    def load(self, fill: Fill) -> Any:
        super().load(fill)
        for replica, main in self._replicas:
            replica.copy_(main)


def _is_replica(shard: Any) -> bool:
    replica_id = shard.replica_id
    return any(replica_id) if isinstance(replica_id, tuple | list) else bool(replica_id)


def _check_is_replica(shard: Any) -> None:
    if not _is_replica(shard):
        raise InvalidValueError(
            f"two different tensors are both the main replica of {shard.key} at {list(shard.global_offset)}; give "
            "them different keys, or put them under different keys of the state"
        )


def _check_same_tensor(first: Any, other: Any) -> None:
    if (tuple(first.global_shape), first.dtype) != (tuple(other.global_shape), other.dtype):
        raise InvalidValueError(
            f"the shards of {first.key} describe both a {first.dtype}{list(first.global_shape)} and a "
            f"{other.dtype}{list(other.global_shape)}; give different tensors different keys"
        )


def _pieces(shard: Any) -> list[Piece]:
    """The prepended axes, such as that of the layers, become dims of length 1."""
    if shard.data is None:
        raise InvalidValueError(f"the ShardedTensor {shard.key} has no data; call its init_data(device) first")
    data = tensors.dense(shard.data).detach()
    offset = tuple(map(int, shard.global_offset))
    flattened_range = getattr(shard, "flattened_range", None)
    if flattened_range is None:
        return [Piece(offset, data[(None,) * shard.prepend_axis_num])]

    if data.shape != (flattened_range.stop - flattened_range.start,):
        raise InvalidValueError(
            f"the ShardedTensor {shard.key} should hold the elements {flattened_range.start} to "
            f"{flattened_range.stop} in one dim, found the shape {list(data.shape)}; correct its flattened_range"
        )
    shape = (1,) * shard.prepend_axis_num + tuple(shard.local_shape)
    pieces = []
    for piece in flat_pieces(data, shape, flattened_range.start):
        starts = zip(offset, piece.offset, strict=True)
        pieces.append(Piece(tuple(base + start for base, start in starts), piece.tensor))
    return pieces


def _expand_factory(factory: Any, shard_type: Any) -> Branch:
    """A factory cuts one tensor into several shards, as a gated MLP's weight is cut into its two halves."""
    built = factory.build()
    shards_by_key: dict[str, list[Any]] = {}
    for shard in _leaves(built):
        if not isinstance(shard, shard_type):
            raise InvalidValueError(
                f"expected the factory {factory.key} to build ShardedTensors, found a {type(shard).__name__}; "
                "pass what its build() returns instead"
            )
        shards_by_key.setdefault(shard.key, []).append(shard)

    def rebuild(_: dict[Any, Any]) -> Any:
        memory = factory.data.untyped_storage().data_ptr()
        were_all_views = all(shard.data.untyped_storage().data_ptr() == memory for shard in _leaves(built))
        if not were_all_views:
            with torch.no_grad():
                factory.data.copy_(factory.merge_fn(_data_of(built)))
        return factory

    return KeyedBranch({key: ShardsView(shards) for key, shards in shards_by_key.items()}, rebuild)


def _leaves(built: Any) -> Iterator[Any]:
    if isinstance(built, dict | list):
        for item in built.values() if isinstance(built, dict) else built:
            yield from _leaves(item)
    else:
        yield built


def _data_of(built: Any) -> Any:
    if isinstance(built, dict):
        return {key: _data_of(item) for key, item in built.items()}
    if isinstance(built, list):
        return [_data_of(item) for item in built]
    return built.data


def _expand_object(sharded: Any) -> Branch:
    """Objects cannot be cut, so each has its place in their grid as a part of its name."""
    place = "_".join(map(str, sharded.global_offset))
    grid = "_".join(map(str, sharded.global_shape))
    name = f"{sharded.key}.shard_{place}_of_{grid}"

    def rebuild(loaded: dict[Any, Any]) -> Any:
        sharded.data = loaded[name]
        return sharded

    return KeyedBranch({name: Growing(sharded.data)}, rebuild)
