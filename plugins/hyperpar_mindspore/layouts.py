"""Places a tensor by its `layout` attribute: a `mindspore.parallel.Layout`, or anything with a `to_dict` like it."""

from collections.abc import Mapping
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

from hyperpar.errors import InvalidValueError
from hyperpar.layout import Box, MeshLayout, Shape
from hyperpar_mindspore import placements
from hyperpar_mindspore.placements import MAX_CACHED_PLACEMENTS, Placement, TensorMap, parse_integers

_INTERLEAVED_AXIS = "interleaved_parallel"


class _Layout(NamedTuple):
    """A layout's fields, checked and in one spelling."""

    device_matrix: Shape
    tensor_map: TensorMap
    axis_names: tuple[str, ...]
    ranks: tuple[int, ...]
    chunks: int
    """The size of the interleaved axis, or 1. That axis is the last, and one rank holds all the chunks along it."""


def placement_of(layout: Any, local_shape: Shape, rank: int) -> Placement:
    """Finds out which shards a rank's tensor holds.

    The caches go by the layout's values and never by the object, so they cannot go stale.

    Args:
        layout: The tensor's `layout` attribute.
        local_shape: The shape of the rank's tensor.
        rank: The rank.

    Returns:
        The placement.

    Raises:
        InvalidValueError: If the layout is malformed, holds partial values, or does not fit the tensor or the rank.
    """
    try:
        parsed = _parse_fields(layout.to_dict())
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InvalidValueError(
            f"cannot read a tensor's layout ({type(error).__name__}: {error}); expected a mindspore.parallel.Layout "
            "that has been called with axis names, as in layout('dp', 'None')"
        ) from error
    if hasattr(layout, "is_partial") and layout.is_partial():
        raise InvalidValueError("a tensor's layout says that its values are partial; reduce them first")
    return _place(parsed, local_shape, rank)


def _parse_fields(fields: Mapping[str, Any]) -> _Layout:
    device_matrix = fields["device_matrix"] if "device_matrix" in fields else fields["mesh_shape"]
    rank_list = fields.get("rank_list")
    values = (
        tuple(device_matrix),
        tuple(fields["tensor_map"]),
        tuple(fields.get("alias_name") or ()),
        None if rank_list is None else tuple(rank_list),
        bool(fields.get("interleaved_parallel")),
    )
    try:
        return _parse_cached(*values)
    except TypeError:
        # A tensor map that holds lists cannot be a key of the cache.
        return _parse(*values)


def _parse(
    device_matrix: tuple[Any, ...],
    tensor_map: tuple[Any, ...],
    axis_names: tuple[str, ...],
    rank_list: tuple[Any, ...] | None,
    says_interleaved: bool,
) -> _Layout:
    sizes = parse_integers(device_matrix)
    axis_names = axis_names or placements.default_axis_names(sizes)
    ranks = parse_integers(range(prod(sizes)) if rank_list is None else rank_list)
    is_interleaved = says_interleaved or axis_names[-1:] == (_INTERLEAVED_AXIS,)
    chunks = sizes[-1] if is_interleaved and sizes else 1
    return _Layout(sizes, placements.parse_tensor_map(tensor_map), axis_names, ranks, chunks)


_parse_cached = lru_cache(maxsize=MAX_CACHED_PLACEMENTS)(_parse)


@lru_cache(maxsize=MAX_CACHED_PLACEMENTS)
def _place(layout: _Layout, local_shape: Shape, rank: int) -> Placement:
    if len(layout.tensor_map) != len(local_shape):
        raise InvalidValueError(
            f"a layout names {len(layout.tensor_map)} dims, but its tensor has shape {list(local_shape)}; "
            "give one axis name, or 'None', for each dim"
        )
    ranks_by_position = _ranks_by_position(layout)
    mesh = MeshLayout(layout.device_matrix, layout.tensor_map, layout.axis_names, ranks_by_position)
    interleaved_dim = _interleaved_dim(layout)
    shard_shape = list(local_shape)
    if interleaved_dim is not None:
        if local_shape[interleaved_dim] % layout.chunks:
            raise InvalidValueError(
                f"a shard of shape {list(local_shape)} does not split into {layout.chunks} interleaved chunks"
            )
        shard_shape[interleaved_dim] //= layout.chunks

    has_default_ranks = layout.ranks == tuple(range(len(layout.ranks)))
    if has_default_ranks and rank not in ranks_by_position:
        raise InvalidValueError(
            f"rank {rank} has a tensor whose layout covers only ranks 0 to {max(ranks_by_position)}. If it belongs to "
            "a later pipeline stage, give the Layout that stage's rank_list; if not, leave it out of this rank's state"
        )
    shape = placements.global_shape(tuple(shard_shape), mesh)
    boxes = mesh.boxes(shape, rank)

    # A rank's chunks follow one another in its local tensor.
    local_boxes = []
    for chunk in range(len(boxes)):
        offset = [0] * len(shape)
        if interleaved_dim is not None:
            offset[interleaved_dim] = chunk * shard_shape[interleaved_dim]
        local_boxes.append(Box(tuple(offset), tuple(shard_shape)))
    return Placement(shape, boxes, tuple(local_boxes), mesh)


def _interleaved_dim(layout: _Layout) -> int | None:
    """The dim that the interleaved axis splits, if any. Axes are counted from the right, so that axis is number 0."""
    if layout.chunks > 1:
        for dim, axes in enumerate(layout.tensor_map):
            if 0 in axes:
                return dim
    return None


def _ranks_by_position(layout: _Layout) -> tuple[int, ...]:
    """The rank at each position of the device matrix."""
    ranks = layout.ranks
    # MindSpore's Layout asks for a rank at every position, those along the interleaved axis included.
    if layout.chunks > 1 and len(ranks) == prod(layout.device_matrix):
        ranks = _real_ranks(ranks, layout.chunks)
    if len(set(ranks)) != len(ranks) or min(ranks, default=0) < 0:
        raise InvalidValueError(f"a layout's rank_list must hold distinct ranks; found {list(ranks)}")
    return _repeat_each(ranks, layout.chunks)


def _real_ranks(rank_list: tuple[int, ...], chunks: int) -> tuple[int, ...]:
    """The ranks of an interleaved layout, from a list that has an entry for each chunk of each rank."""
    is_default_list = rank_list == tuple(range(len(rank_list)))
    if is_default_list:
        return rank_list[: len(rank_list) // chunks]
    ranks = rank_list[::chunks]
    if _repeat_each(ranks, chunks) != rank_list:
        raise InvalidValueError(
            f"cannot tell which ranks hold an interleaved layout with rank_list {list(rank_list)}; "
            f"list each rank {chunks} times in a row"
        )
    return ranks


def _repeat_each(ranks: tuple[int, ...], times: int) -> tuple[int, ...]:
    return tuple(rank for rank in ranks for _ in range(times))
