"""Turns MindSpore's two descriptions of sharding into boxes."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from math import prod
from operator import index
from typing import Any, NamedTuple

from hyperpar.errors import InvalidValueError
from hyperpar.layout import Box, MeshLayout, Shape

TensorMap = tuple[tuple[int, ...], ...]


class Placement(NamedTuple):
    shape: Shape
    boxes: tuple[Box, ...]
    local_boxes: tuple[Box, ...]
    """Where each of `boxes` lies in the local tensor."""
    mesh: MeshLayout | None = None

    def localise(self, box: Box) -> Box:
        for held, local in zip(self.boxes, self.local_boxes, strict=True):
            if held == box:
                return local
            if held.contains(box):
                starts = zip(box.offset, held.offset, local.offset, strict=True)
                return Box(tuple(at - origin + base for at, origin, base in starts), box.size)
        raise InvalidValueError(f"this process does not hold {box}; it holds {', '.join(map(str, self.boxes))}")


@lru_cache(maxsize=1024)
def whole(shape: Shape) -> Placement:
    boxes = (Box.whole(shape),)
    return Placement(shape, boxes, boxes)


def absent(shape: Shape) -> Placement:
    return Placement(shape, (), ())


def from_layout(layout: Any, local_shape: Shape, rank: int) -> Placement:
    """`layout` is a `mindspore.parallel.Layout`, or anything with a `to_dict` like its own."""
    try:
        fields: Mapping[str, Any] = layout.to_dict()
        matrix = _integers(fields["device_matrix"] if "device_matrix" in fields else fields["mesh_shape"])
        tensor_map = _tensor_map(fields["tensor_map"])
        names = tuple(fields.get("alias_name") or _axis_names(matrix))
        ranks = _integers(range(prod(matrix)) if fields.get("rank_list") is None else fields["rank_list"])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InvalidValueError(
            f"cannot read a tensor's layout ({type(error).__name__}: {error}); expected a mindspore.parallel.Layout "
            "that has been called with axis names, as in layout('dp', 'None')"
        ) from error
    if hasattr(layout, "is_partial") and layout.is_partial():
        raise InvalidValueError("a tensor's layout says that its values are partial; reduce them first")
    interleaved = bool(fields.get("interleaved_parallel")) or names[-1:] == ("interleaved_parallel",)
    return _place(matrix, tensor_map, names, ranks, interleaved, local_shape, rank)


@lru_cache(maxsize=1024)
def _place(
    matrix: Shape,
    tensor_map: TensorMap,
    names: tuple[str, ...],
    ranks: tuple[int, ...],
    interleaved: bool,
    local_shape: Shape,
    rank: int,
) -> Placement:
    if len(tensor_map) != len(local_shape):
        raise InvalidValueError(
            f"a layout names {len(tensor_map)} dims, but its tensor has shape {list(local_shape)}; "
            "give one axis name, or 'None', for each dim"
        )
    chunks = matrix[-1] if interleaved and matrix else 1
    holders = _holders(ranks, prod(matrix), chunks)
    mesh = MeshLayout(matrix, tensor_map, names, holders)
    # The interleaved axis is virtual: it is the last, and one rank holds all its chunks, one after another.
    local_chunks = [chunks if 0 in axes else 1 for axes in tensor_map]
    if any(length % count for length, count in zip(local_shape, local_chunks, strict=True)):
        raise InvalidValueError(f"a shard of shape {list(local_shape)} does not split into {chunks} interleaved chunks")
    block = tuple(length // count for length, count in zip(local_shape, local_chunks, strict=True))
    shape = tuple(length * parts for length, parts in zip(block, mesh.splits, strict=True))
    if rank not in holders and ranks == tuple(range(len(ranks))):
        raise InvalidValueError(
            f"rank {rank} has a tensor whose layout covers only ranks 0 to {max(holders)}. If it belongs to a later "
            "pipeline stage, give the Layout that stage's rank_list; if not, leave it out of this rank's state"
        )
    boxes = mesh.boxes(shape, rank)
    local_boxes = tuple(
        Box(tuple(chunk * n if count > 1 else 0 for n, count in zip(block, local_chunks, strict=True)), block)
        for chunk in range(len(boxes))
    )
    return Placement(shape, boxes, local_boxes, mesh)


def _holders(ranks: tuple[int, ...], positions: int, chunks: int) -> tuple[int, ...]:
    """The rank at each position of the device matrix."""
    if chunks > 1 and len(ranks) == positions:  # Layout wants a rank for the virtual positions too
        if ranks == tuple(range(positions)):
            ranks = ranks[: positions // chunks]
        elif all(rank == ranks[at - at % chunks] for at, rank in enumerate(ranks)):
            ranks = ranks[::chunks]
        else:
            raise InvalidValueError(
                f"cannot tell which ranks hold an interleaved layout with rank_list {list(ranks)}; "
                f"list each rank {chunks} times in a row"
            )
    if len(set(ranks)) != len(ranks) or min(ranks, default=0) < 0:
        raise InvalidValueError(f"a layout's rank_list must hold distinct ranks; found {list(ranks)}")
    return tuple(rank for rank in ranks for _ in range(chunks))


def stage_size(entry: Sequence[Any]) -> int:
    """The number of ranks in a pipeline stage, from any entry of a `parameter_layout_dict`."""
    return prod(_integers(entry[0]))


def from_compiled(
    entry: Sequence[Any], local_shape: Shape, rank: int, world_size: int, members_of: Callable[[str], Sequence[int]]
) -> Placement:
    """`entry` is a value of a Cell's `parameter_layout_dict`. `members_of` gives the ranks of a named group."""
    matrix, tensor_map, slice_shape = _integers(entry[0]), _tensor_map(entry[1]), _integers(entry[2])
    field_size, uniform, optimizer_group = entry[3:6]
    full_shape = _integers(entry[6]) if len(entry) > 6 else ()
    if not tensor_map:
        return whole(local_shape)
    if field_size or not uniform:
        raise InvalidValueError("it is split by field or unevenly; describe its slices with hyperpar.Sharded")
    if len(tensor_map) != len(local_shape) or len(slice_shape) != len(local_shape):
        raise InvalidValueError(
            f"MindSpore reshaped it to split it (tensor_map {list(entry[1])}, slice {list(slice_shape)}, parameter "
            f"{list(local_shape)}); set the parameter's layout, which takes precedence"
        )
    size = prod(matrix)
    if size < 1 or world_size % size:
        raise InvalidValueError(f"its device matrix {list(matrix)} does not divide the job's {world_size} ranks")
    first = rank - rank % size  # pipeline stages are runs of ranks, and the matrix describes one
    mesh = MeshLayout(matrix, tensor_map, _axis_names(matrix), tuple(range(first, first + size)))
    members = list(members_of(optimizer_group)) if optimizer_group else [rank]
    block = (slice_shape[0] * len(members), *slice_shape[1:])
    shape = tuple(length * parts for length, parts in zip(block, mesh.splits, strict=True))
    if full_shape not in ((), shape) or local_shape not in (slice_shape, shape):
        raise InvalidValueError(
            f"its shape is {list(local_shape)}, but slices of {list(slice_shape)} make up {list(shape)}"
            + (f" and the recorded full shape is {list(full_shape)}" if full_shape else "")
        )
    if local_shape != slice_shape:  # not sliced yet; the `sliced` flag cannot tell, since set_data clears it
        return whole(shape)
    (box,) = mesh.boxes(shape, rank)
    if len(members) == 1:
        return Placement(shape, (box,), (Box.whole(local_shape),), mesh)
    if rank not in members or any(mesh.boxes(shape, member) != (box,) for member in members):
        raise InvalidValueError(f"its optimizer shard group, ranks {members}, does not hold copies of one slice")
    rows = slice_shape[0]
    return Placement(shape, (box.along(0, box.offset[0] + members.index(rank) * rows, rows),), whole(local_shape).boxes)


def _integers(values: Any) -> tuple[int, ...]:
    return tuple(map(index, values))


def _tensor_map(items: Any) -> TensorMap:
    nested = (_integers(item if isinstance(item, list | tuple) else [item]) for item in items)
    return tuple(tuple(axis for axis in axes if axis != -1) for axes in nested)


def _axis_names(matrix: Shape) -> tuple[str, ...]:
    return tuple(f"axis{position}" for position in range(len(matrix)))
