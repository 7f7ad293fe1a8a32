"""Works out from a layout which box of a parameter a rank's file holds."""

from functools import lru_cache
from math import prod

from hyperpar.errors import InvalidValueError
from hyperpar.formats.mindspore_runs.strategy import Layout
from hyperpar.layout import Box, MeshLayout, Shape


@lru_cache(maxsize=1 << 16)
def place(layout: Layout, local_shape: Shape, rank: int) -> tuple[Shape, Box]:
    """The whole parameter's shape, and the rank's box of it.

    Raises:
        InvalidValueError: If the slices are not boxes, or the layout does not fit the shape.
    """
    mesh = _mesh(layout)
    shard_count = _optimizer_shard_count(layout, mesh)
    if prod(mesh.splits) * shard_count == 1:
        return local_shape, Box.whole(local_shape)
    if layout.field or layout.param_split_shape:
        raise InvalidValueError("it is split by field, or unevenly")
    if len(local_shape) != len(mesh.splits) or not local_shape:
        raise InvalidValueError(f"its slice is {list(local_shape)}, but its tensor_map is {list(layout.tensor_map)}")

    rows = local_shape[0]
    slice_shape = (rows * shard_count, *local_shape[1:])
    shape = tuple(length * split for length, split in zip(slice_shape, mesh.splits, strict=True))
    position = rank % len(mesh.rank_list)
    offset = [_index(mesh, axes, position) * length for axes, length in zip(mesh.tensor_map, slice_shape, strict=True)]
    # The replicas of a slice form groups in the order of their ranks, and each group divides the rows.
    offset[0] += _index(mesh, _replica_axes(mesh), position) % shard_count * rows
    return shape, Box(tuple(offset), local_shape)


@lru_cache(maxsize=1024)
def _mesh(layout: Layout) -> MeshLayout:
    by_dim = [item if isinstance(item, tuple) else (item,) for item in layout.tensor_map]
    tensor_map = tuple(tuple(axis for axis in axes if axis != -1) for axes in by_dim)
    return MeshLayout(layout.dev_matrix, tensor_map, (), tuple(range(prod(layout.dev_matrix))))


def _replica_axes(mesh: MeshLayout) -> tuple[int, ...]:
    used = {axis for axes in mesh.tensor_map for axis in axes}
    return tuple(axis for axis in reversed(range(len(mesh.device_matrix))) if axis not in used)


def _index(mesh: MeshLayout, axes: tuple[int, ...], position: int) -> int:
    """Where a position of the mesh lies along these axes, of which the first is the major one."""
    sizes = mesh.device_matrix[::-1]
    index = 0
    for axis in axes:
        index = index * sizes[axis] + position // prod(sizes[:axis]) % sizes[axis]
    return index


def _optimizer_shard_count(layout: Layout, mesh: MeshLayout) -> int:
    if not layout.opt_weight_shard_step or not layout.opt_weight_shard_size:
        return 1
    replica_count = len(mesh.rank_list) // prod(mesh.splits)
    count = replica_count if layout.opt_weight_shard_size == -1 else layout.opt_weight_shard_size
    if count < 1 or replica_count % count:
        raise InvalidValueError(f"its opt_weight_shard_size of {count} does not divide its {replica_count} replicas")
    return count
