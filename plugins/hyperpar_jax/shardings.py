"""What a JAX sharding means in boxes, and in mesh notation."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding, Sharding

from hyperpar.errors import InvalidValueError
from hyperpar.layout import Box, MeshLayout, Shape


class Placement(NamedTuple):
    """This process's part of an array."""

    boxes: tuple[Box, ...]
    """The distinct boxes."""
    devices: tuple[Any, ...]
    device_boxes: tuple[Box, ...]
    """The box of each of `devices`."""
    holders: Mapping[Box, int]
    """For each box, the position in `devices` of one that holds it."""
    on_cpu: bool
    on_host: bool


@lru_cache(maxsize=4096)
def placement_of(sharding: Sharding, shape: Shape) -> Placement:
    if isinstance(sharding, NamedSharding) and sharding.spec.unreduced:
        raise InvalidValueError(f"the array holds partial sums ({sharding.spec}); add them up first with jax.reshard")
    try:
        sharding.shard_shape(shape)
        indices = sharding.addressable_devices_indices_map(shape)
    except (ValueError, IndexError) as error:
        raise InvalidValueError(f"JAX cannot lay out shape {list(shape)} as {sharding}: {error}") from error
    device_boxes = tuple(_box(index or (), shape) for index in indices.values())
    devices: tuple[Any, ...] = tuple(indices)
    holders: dict[Box, int] = {}
    for position, box in enumerate(device_boxes):
        holders.setdefault(box, position)
    on_cpu = all(device.platform == "cpu" for device in devices)
    on_host = on_cpu or sharding.memory_kind in ("pinned_host", "unpinned_host")
    return Placement(tuple(holders), devices, device_boxes, holders, on_cpu, on_host)


def concrete_sharding(target: jax.ShapeDtypeStruct) -> Sharding | None:
    """`jax.eval_shape` leaves shardings on an abstract mesh, whose devices are those of the current mesh."""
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
    chosen = jax.default_device.value
    device = jax.local_devices(backend=chosen)[0] if chosen is None or isinstance(chosen, str) else chosen
    return jax.sharding.SingleDeviceSharding(device)


def mesh_layout_of(sharding: Sharding, ndim: int) -> MeshLayout | None:
    if not isinstance(sharding, NamedSharding) or not sharding.mesh.axis_names:
        return None
    mesh: Any = sharding.mesh
    from_right = {name: position for position, name in enumerate(reversed(mesh.axis_names))}
    items = [*sharding.spec, *[None] * ndim][:ndim]
    names = [() if item is None else item if isinstance(item, tuple) else (item,) for item in items]
    return MeshLayout(
        device_matrix=mesh.devices.shape,
        tensor_map=tuple(tuple(from_right[name] for name in axes) for axes in names),
        alias_name=tuple(map(str, mesh.axis_names)),
        rank_list=tuple(device.process_index for device in mesh.devices.flat),
    )


def _box(index: tuple[slice, ...], shape: Shape) -> Box:
    spans = [range(*part.indices(length)) for part, length in zip(index, shape, strict=True)]
    return Box(tuple(span.start for span in spans), tuple(map(len, spans)))
