"""What a JAX sharding means in boxes, and in mesh notation."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding, Sharding

from hyperpar.errors import InvalidValueError
from hyperpar.layout import Box, MeshLayout, Shape

_MAX_CACHED_PLACEMENTS = 4096
_HOST_MEMORY_KINDS = ("pinned_host", "unpinned_host")


class Placement(NamedTuple):
    """This process's part of an array. All arrays of one shape and sharding share one placement."""

    boxes: tuple[Box, ...]
    """The distinct shards."""
    devices: tuple[Any, ...]
    """This process's devices that hold a shard."""
    box_numbers: tuple[int, ...]
    """For each of `devices`, the position in `boxes` of its shard."""
    device_numbers: Mapping[Box, int]
    """For each of `boxes`, the position in `devices` of the first one that holds it."""
    on_cpu: bool
    on_host: bool
    """Whether the shards are in host memory, as they may also be for an accelerator."""


# The cache cannot go stale: a sharding names its devices, and those of a later job are never equal to them.
@lru_cache(maxsize=_MAX_CACHED_PLACEMENTS)
def placement_of(sharding: Sharding, shape: Shape) -> Placement:
    """Finds out which shards of an array this process holds, and on which devices.

    Args:
        sharding: A sharding on real devices.
        shape: The array's global shape.

    Returns:
        The placement.

    Raises:
        InvalidValueError: If the sharding has unreduced axes, or does not divide the shape evenly.
    """
    if isinstance(sharding, NamedSharding) and sharding.spec.unreduced:
        raise InvalidValueError(f"the array holds partial sums ({sharding.spec}); add them up first with jax.reshard")
    try:
        # The first call is made only because it refuses uneven shards.
        sharding.shard_shape(shape)
        indices_by_device = sharding.addressable_devices_indices_map(shape)
    except (ValueError, IndexError) as error:
        raise InvalidValueError(f"JAX cannot lay out shape {list(shape)} as {sharding}: {error}") from error

    devices: tuple[Any, ...] = tuple(indices_by_device)
    device_boxes = [_box(index or (), shape) for index in indices_by_device.values()]
    device_numbers: dict[Box, int] = {}
    for number, box in enumerate(device_boxes):
        device_numbers.setdefault(box, number)
    boxes = tuple(device_numbers)
    box_numbers = tuple(boxes.index(box) for box in device_boxes)
    on_cpu = all(device.platform == "cpu" for device in devices)
    on_host = on_cpu or sharding.memory_kind in _HOST_MEMORY_KINDS
    return Placement(boxes, devices, box_numbers, device_numbers, on_cpu, on_host)


def concrete_sharding(target: jax.ShapeDtypeStruct) -> Sharding | None:
    """A target's sharding, on real devices.

    `jax.eval_shape` leaves shardings on an abstract mesh, whose devices are those of the current mesh.

    Args:
        target: What is to be loaded into.

    Returns:
        The sharding, or None if the target has none.

    Raises:
        InvalidValueError: If the sharding is on an abstract mesh that is unlike the current mesh.
    """
    sharding: Sharding | None = target.sharding
    if not isinstance(sharding, NamedSharding) or isinstance(sharding.mesh, jax.sharding.Mesh):
        return sharding
    if sharding.mesh.empty:
        return None
    mesh = jax.sharding.get_mesh()
    if mesh.shape_tuple != sharding.mesh.shape_tuple:
        raise InvalidValueError(
            f"the target is sharded over an abstract mesh {dict(sharding.mesh.shape)}, which has no devices; "
            "load inside `with jax.set_mesh(mesh)`, or give the target a sharding on a real mesh"
        )
    return NamedSharding(mesh, sharding.spec, memory_kind=sharding.memory_kind)


def default_sharding() -> Sharding:
    """Where JAX puts an array that names no device."""
    # The setting is a device, the name of a kind of device, or None.
    device = jax.default_device.value
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    return jax.sharding.SingleDeviceSharding(device)


def mesh_layout_of(sharding: Sharding, ndim: int) -> MeshLayout | None:
    """The sharding of an array with `ndim` dims in mesh notation; None if it has no mesh."""
    if not isinstance(sharding, NamedSharding) or not sharding.mesh.axis_names:
        return None
    mesh: Any = sharding.mesh
    # The notation counts the mesh's axes from the right.
    axis_numbers = {name: number for number, name in enumerate(reversed(mesh.axis_names))}
    tensor_map = []
    for dim in range(ndim):
        tensor_map.append(tuple(axis_numbers[name] for name in _axes_of_dim(sharding, dim)))
    return MeshLayout(
        device_matrix=mesh.devices.shape,
        tensor_map=tuple(tensor_map),
        alias_name=tuple(map(str, mesh.axis_names)),
        rank_list=tuple(device.process_index for device in mesh.devices.flat),
    )


def _axes_of_dim(sharding: NamedSharding, dim: int) -> tuple[Any, ...]:
    """The names of the mesh axes that split a dim. A `PartitionSpec` may leave out the last dims."""
    entries = tuple(sharding.spec)
    entry = entries[dim] if dim < len(entries) else None
    if entry is None:
        return ()
    if isinstance(entry, tuple):
        return entry
    return (entry,)


def _box(index: tuple[slice, ...], shape: Shape) -> Box:
    spans = [range(*part.indices(length)) for part, length in zip(index, shape, strict=True)]
    offset = tuple(span.start for span in spans)
    size = tuple(len(span) for span in spans)
    return Box(offset, size)
