"""Places parameters by the `parameter_layout_dict` that MindSpore's auto-parallel compiler leaves on a Cell.

An *entry* is a value of that dict. Its items are the device matrix, the tensor map, the shape of this rank's slice, the
field size, whether the split is even, the name of the optimizer's shard group and, in some releases, the full shape.
"""

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from math import prod
from typing import Any

import mindspore as ms
from mindspore.mint import distributed

from hyperpar.errors import InvalidValueError
from hyperpar.layout import Box, MeshLayout, Shape
from hyperpar_mindspore import internals, placements
from hyperpar_mindspore.aliases import ALIASES
from hyperpar_mindspore.placements import MAX_CACHED_PLACEMENTS, Placement, TensorMap, parse_integers
from hyperpar_mindspore.tensors import MindSporeView

Entry = Sequence[Any]


def views(
    tensors: Mapping[str, Any], compiled_cells: Sequence[Any], rank: int, world_size: int
) -> dict[str, MindSporeView]:
    """Makes views of the parameters that the compiler has split, or has given to another pipeline stage.

    Args:
        tensors: A model's tensors, by path.
        compiled_cells: The model's Cells that have a `parameter_layout_dict`.
        rank: This process's rank.
        world_size: The number of ranks in the job.

    Returns:
        The views, by path. Whole tensors, and those with a `layout` attribute, are left out.

    Raises:
        InvalidValueError: If a parameter's entry does not say which box it holds.
    """
    ALIASES.forget()
    placer = _Placer(compiled_cells, rank, world_size)
    found = {}
    for path, tensor in tensors.items():
        if not isinstance(tensor, ms.Parameter) or getattr(tensor, "layout", None) is not None:
            continue
        try:
            placement = placer.place(tensor)
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            raise InvalidValueError(f"cannot place {path!r} by its Cell's parameter_layout_dict: {error}") from error
        if placement is not None:
            found[path] = MindSporeView(tensor, placement)
    return found


class _Placer:
    """Looks up the parameters of one model, whose entries go by `Parameter.name`."""

    def __init__(self, compiled_cells: Sequence[Any], rank: int, world_size: int) -> None:
        self._rank = rank
        self._world_size = world_size
        layout_dicts = [cell.parameter_layout_dict for cell in compiled_cells]
        self._entries: dict[str, Entry] = dict(ChainMap(*layout_dicts))
        self._names_in_graph: set[str] = set()
        for cell in compiled_cells:
            self._names_in_graph.update(cell.parallel_parameter_name_list or ())
        self._members_of = cache(distributed.get_process_group_ranks)
        self._parameters_by_name: dict[str, Any] = {}

    def place(self, parameter: Any) -> Placement | None:
        """None for a parameter that the compiler has left alone."""
        name = parameter.name
        entry = self._entries.get(name)
        if entry is not None and self._parameters_by_name.setdefault(name, parameter) is not parameter:
            raise InvalidValueError(f"another parameter is named {name!r} too; give each its own name")
        if internals.is_copy_from_another_stage(parameter):
            return placements.absent(internals.declared_shape(parameter))
        if entry is not None:
            return placement_of(entry, parameter.shape, self._rank, self._world_size, self._members_of)
        is_used_here = parameter.sliced or name in self._names_in_graph
        if not is_used_here and self._is_pipelined():
            # Another stage trains this parameter, so its values here are stale.
            return placements.absent(parameter.shape)
        return None

    def _is_pipelined(self) -> bool:
        """Every device matrix covers one pipeline stage, so any of them tells."""
        for entry in self._entries.values():
            device_matrix = entry[0]
            if device_matrix:
                return prod(parse_integers(device_matrix)) < self._world_size
        return False


def placement_of(
    entry: Entry, local_shape: Shape, rank: int, world_size: int, members_of: Callable[[str], Sequence[int]]
) -> Placement:
    """Finds out which shard a rank's parameter holds.

    Args:
        entry: The parameter's entry.
        local_shape: The shape that the parameter has now.
        rank: The rank.
        world_size: The number of ranks in the job.
        members_of: Gives the ranks of a named group.

    Returns:
        The placement.

    Raises:
        InvalidValueError: If the shard is not a box, or the entry does not fit the parameter or the job.
    """
    device_matrix = parse_integers(entry[0])
    tensor_map = placements.parse_tensor_map(entry[1])
    slice_shape = parse_integers(entry[2])
    field_size, is_even, optimizer_group = entry[3:6]
    full_shape = parse_integers(entry[6]) if len(entry) > 6 else ()
    if not tensor_map:
        return placements.whole(local_shape)
    if field_size or not is_even:
        raise InvalidValueError("it is split by field or unevenly; describe its slices with hyperpar.Sharded")
    if len(tensor_map) != len(local_shape) or len(slice_shape) != len(local_shape):
        raise InvalidValueError(
            f"MindSpore reshaped it to split it (tensor_map {list(entry[1])}, slice {list(slice_shape)}, parameter "
            f"{list(local_shape)}); set the parameter's layout, which takes precedence"
        )
    stage_size = prod(device_matrix)
    if stage_size < 1 or world_size % stage_size:
        raise InvalidValueError(f"its device matrix {list(device_matrix)} does not divide the job's {world_size} ranks")
    members = tuple(members_of(optimizer_group)) if optimizer_group else (rank,)
    return _place(device_matrix, tensor_map, slice_shape, full_shape, local_shape, rank, members)


@lru_cache(maxsize=MAX_CACHED_PLACEMENTS)
def _place(
    device_matrix: Shape,
    tensor_map: TensorMap,
    slice_shape: Shape,
    full_shape: Shape,
    local_shape: Shape,
    rank: int,
    members: tuple[int, ...],
) -> Placement:
    """`members` is the optimizer's shard group, whose ranks divide one box of the mesh among themselves by rows."""
    # A pipeline stage is a run of ranks, and the device matrix describes one stage.
    stage_size = prod(device_matrix)
    first_rank = rank - rank % stage_size
    stage_ranks = tuple(range(first_rank, first_rank + stage_size))
    mesh = MeshLayout(device_matrix, tensor_map, placements.default_axis_names(device_matrix), stage_ranks)

    rows = slice_shape[0]
    shape = placements.global_shape((rows * len(members), *slice_shape[1:]), mesh)
    if full_shape not in ((), shape) or local_shape not in (slice_shape, shape):
        recorded = f" and the recorded full shape is {list(full_shape)}" if full_shape else ""
        raise InvalidValueError(
            f"its shape is {list(local_shape)}, but slices of {list(slice_shape)} make up {list(shape)}{recorded}"
        )
    # The parameter's `sliced` flag cannot tell whether it has been sliced yet, since `set_data` clears the flag.
    if local_shape != slice_shape:
        return placements.whole(shape)

    (box,) = mesh.boxes(shape, rank)
    local_boxes = (Box.whole(local_shape),)
    if len(members) == 1:
        return Placement(shape, (box,), local_boxes, mesh)
    if rank not in members or any(mesh.boxes(shape, member) != (box,) for member in members):
        raise InvalidValueError(f"its optimizer shard group, ranks {list(members)}, does not hold copies of one slice")
    first_row = box.offset[0] + members.index(rank) * rows
    return Placement(shape, (box.along(0, first_row, rows),), local_boxes)
