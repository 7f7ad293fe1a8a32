"""Seeded random shardings, checked against NumPy slicing. The same seed gives the same case on every rank."""

import random
from math import prod

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from hyperpar import dtypes

DTYPES = ("float32", "int32", "uint8", "bool", "bfloat16", "float16", "float8_e4m3fn", "complex64")


def random_bits(shape, dtype, seed=0):
    data = np.frombuffer(np.random.default_rng(seed).bytes(prod(shape) * dtypes.itemsize(dtype)), np.uint8)
    return (data & (1 if dtype == "bool" else 0xFF)).view(dtypes.numpy_dtype(dtype)).reshape(shape)


def random_sharding(rng, shape):
    """Over some or all of the job's devices, in any order."""
    sizes = rng.choice([size for size in [(1,), (2,), (3,), (2, 2), (3, 2), (2, 2, 2)] if fits(size)])
    mesh = Mesh(np.reshape(rng.sample(jax.devices(), prod(sizes)), sizes), tuple("abc"[: len(sizes)]))
    spec = [[] for _ in shape]
    for axis in rng.sample(mesh.axis_names, len(sizes)):
        dim = rng.randrange(len(shape) + 1)
        if dim < len(shape) and shape[dim] % prod(mesh.shape[name] for name in [*spec[dim], axis]) == 0:
            spec[dim].append(axis)
    return NamedSharding(mesh, PartitionSpec(*[tuple(axes) or None for axes in spec]))


def fits(sizes):
    return prod(sizes) <= jax.device_count()


def random_case(seed):
    """Values, an array that holds them, and a target with another sharding."""
    rng = random.Random(seed)
    shape = tuple(rng.choice([0, 1, 5, 6, 8, 12, 24, 24]) for _ in range(rng.randrange(4)))
    values = random_bits(shape, rng.choice(DTYPES), seed)
    source = place(values, random_sharding(rng, shape))
    return values, source, jax.ShapeDtypeStruct(shape, values.dtype, sharding=random_sharding(rng, shape))


def place(values, sharding):
    return jax.make_array_from_callback(values.shape, sharding, lambda index: values[index], values.dtype)


def filler(values, calls=None):
    def fill(box, out):
        if calls is not None:
            calls.append((box, out))
        dtypes.as_raw(out)[...] = dtypes.as_raw(values)[box.slices()]

    return fill


def start_and_finish_load(view, values):
    parts, finish = view.start_load()
    assert [(box, array.shape) for box, array in parts] == [(box, box.size) for box in view.boxes]
    for box, array in parts:
        filler(values)(box, array)
    return finish()


def assert_holds(array, values, sharding):
    assert (array.shape, array.dtype, array.sharding) == (values.shape, values.dtype, sharding)
    assert {shard.device for shard in array.addressable_shards} == sharding.addressable_devices
    for shard in array.addressable_shards:
        assert np.asarray(shard.data).tobytes() == values[shard.index].tobytes()


def check_views(platform, seed):
    values, source, target = random_case(seed)
    view = platform.view_tensor(source)
    expected, covered = np.zeros(values.shape, int), np.zeros(values.shape, int)
    for shard in source.addressable_shards:
        expected[shard.index] = 1
    for box in view.boxes:
        covered[box.slices()] += 1
        for part in [box, *box.slabs(max(1, box.volume // 3))]:
            assert view.read(part).tobytes() == values[part.slices()].tobytes()
    np.testing.assert_array_equal(covered, expected)
    assert set(view.mesh_layout().boxes(values.shape, jax.process_index())) == set(view.boxes)
    for destination in (source, target):
        view, calls = platform.view_tensor(destination), []
        assert_holds(view.load(filler(values, calls)), values, destination.sharding)
        assert [box for box, _ in calls] == list(view.boxes)
        assert_holds(start_and_finish_load(view, values), values, destination.sharding)


def check_groups(groups):
    """Sums each device's position along every group, and compares with the tree's own arithmetic."""
    mesh, config = groups.mesh, groups.config
    local = mesh.size // config.world_size
    spec = PartitionSpec(mesh.axis_names)
    weights = place(2 ** (np.arange(mesh.size, dtype=np.int32) // local), NamedSharding(mesh, spec))

    def sums(weight):
        return {name: jax.lax.psum(weight, group.native) + 0 * weight for name, group in groups.groups.items()}

    for name, total in jax.jit(jax.shard_map(sums, mesh=mesh, in_specs=spec, out_specs=spec))(weights).items():
        assert total.addressable_shards
        for shard in total.addressable_shards:
            members = config.group_of(name, (shard.index[0].start or 0) // local)
            assert shard.data.item() == sum(2**member for member in members), name
