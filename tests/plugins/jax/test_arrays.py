import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import hyperpar as hp
from hyperpar.layout import Box
from hyperpar.storage import open_storage
from hyperpar.testing import check_platform
from tests.plugins.jax.shardings import assert_holds, check_views, filler, place, random_bits, start_and_finish_load


@pytest.fixture
def platform():
    return hp.get_platform("jax")


@pytest.fixture
def mesh():
    return Mesh(np.reshape(jax.devices(), (4, 2)), ("dp", "tp"))


def test_conformance_alone(tmp_path):
    supported = check_platform("jax", tmp_path, model={"layers": [{"w": jnp.ones((2, 3))}] * 2})
    assert {"bfloat16", "float8_e4m3fn", "complex64"} <= set(supported)
    assert "int64" not in supported


def test_random_shardings_match_numpy(platform):
    for seed in range(150):
        check_views(platform, seed)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e5m2"])
def test_no_copies_on_cpu(platform, mesh, dtype):
    values, calls = random_bits((8, 6), dtype), []
    target = jax.ShapeDtypeStruct(values.shape, values.dtype, sharding=NamedSharding(mesh, P("dp")))
    loaded = platform.view_tensor(target).load(filler(values, calls))
    filled = {box: out.ctypes.data for box, out in calls}
    assert len(calls) == 4
    assert {shard.data.unsafe_buffer_pointer() for shard in loaded.addressable_shards} == set(filled.values())
    assert {box: platform.view_tensor(loaded).read(box).ctypes.data for box in filled} == filled


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_donation_changes_neither_replicas_nor_what_was_read(platform, mesh, dtype):
    values = np.arange(4096).reshape(8, -1).astype(jnp.dtype(dtype))
    double = jax.jit(lambda x: x * 2, donate_argnums=0)
    array = double(platform.view_tensor(place(values, NamedSharding(mesh, P("dp")))).load(filler(values)))
    assert_holds(array, values * 2, array.sharding)
    view = platform.view_tensor(array)
    parts = {box: view.read(box) for box in view.boxes}
    double(array).block_until_ready()
    for box, part in parts.items():
        np.testing.assert_array_equal(part, values[box.slices()] * 2)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn"])
def test_the_accelerator_read_path_on_cpu_devices(platform, mesh, dtype):
    values = random_bits((8, 128), dtype)
    view = platform.view_tensor(place(values, NamedSharding(mesh, P("tp", "dp"))))
    view.on_host = False
    with jax.set_mesh(mesh), jax.transfer_guard("disallow"):
        for box in view.boxes[-2:]:
            for part in [box, *box.slabs(64)]:
                assert view.read(part).tobytes() == values[part.slices()].tobytes()


def test_a_box_held_elsewhere_is_refused(platform, mesh):
    view = platform.view_tensor(place(np.zeros(8, np.float32), NamedSharding(mesh, P("tp"))))
    with pytest.raises(hp.HyperparError, match=r"does not hold \[3:5\]"):
        view.read(Box((3,), (2,)))


def load(view, values):
    return view.load(filler(values))


@pytest.mark.parametrize("rows", [8, 1 << 16])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_jax_adopts_the_memory_that_start_load_offers(platform, mesh, rows, dtype):
    target = jax.ShapeDtypeStruct((rows, 64), dtype, sharding=NamedSharding(mesh, P("dp")))
    parts, finish = platform.view_tensor(target).start_load()
    adopted = {shard.data.unsafe_buffer_pointer() for shard in finish().addressable_shards}
    assert adopted == {array.ctypes.data for _, array in parts}


def test_started_loads_are_independent_of_one_another_and_of_the_target(platform):
    target = jnp.zeros(4)
    started = [platform.view_tensor(target).start_load() for _ in range(3)]
    for number, ([(_, array)], _) in enumerate(started):
        array[...] = number + 1
    assert [finish().tolist() for _, finish in started] == [[1] * 4, [2] * 4, [3] * 4]
    assert target.tolist() == [0] * 4


def test_start_load_refuses_to_narrow(platform):
    with pytest.raises(hp.HyperparError, match="JAX_ENABLE_X64"):
        platform.view_tensor(jax.ShapeDtypeStruct((), "int64")).start_load()


@pytest.mark.parametrize("load", [load, start_and_finish_load])
def test_loading_keeps_every_property_of_the_target(platform, mesh, load):
    explicit = Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Explicit,) * 2)
    values = np.arange(8, dtype=np.float32)
    with jax.default_device(jax.devices()[5]):
        elsewhere = jnp.zeros(8)
    targets = [
        jnp.zeros(8),
        elsewhere,
        jnp.full(8, 1.0),
        jax.device_put(values, jax.devices()[3]),
        jax.device_put(values, NamedSharding(mesh, P("dp"), memory_kind="pinned_host")),
        jax.device_put(values, NamedSharding(explicit, P("tp"))),
    ]
    assert targets[2].weak_type
    for target in targets:
        loaded = load(platform.view_tensor(target), values + 1)
        assert_holds(loaded, values + 1, target.sharding)
        assert (jax.typeof(loaded), loaded.committed) == (jax.typeof(target), target.committed)
        view = platform.view_tensor(loaded)
        np.testing.assert_array_equal(view.read(view.boxes[-1]), (values + 1)[view.boxes[-1].slices()])


def test_a_target_without_sharding_goes_uncommitted_to_the_default_device(platform):
    with jax.default_device(jax.devices()[2]):
        loaded = platform.view_tensor(jax.ShapeDtypeStruct((), "int32")).load(filler(np.array(7, np.int32)))
    assert (loaded.item(), loaded.committed, loaded.device) == (7, False, jax.devices()[2])


def test_an_abstract_mesh_needs_a_current_mesh(platform, mesh):
    values = random_bits((8,), "float32")
    target = jax.ShapeDtypeStruct((8,), "float32", sharding=NamedSharding(mesh.abstract_mesh, P("dp")))
    with jax.set_mesh(mesh):
        loaded = platform.view_tensor(target).load(filler(values))
    assert_holds(loaded, values, NamedSharding(mesh, P("dp")))
    with pytest.raises(hp.HyperparError, match="set_mesh"):
        platform.view_tensor(target)


def test_64_bit_values_are_refused_rather_than_narrowed(tmp_path):
    hp.save(tmp_path / "c", {"n": np.array(2**33 + 5)})
    with pytest.raises(hp.HyperparError, match="JAX_ENABLE_X64"):
        hp.load(tmp_path / "c", {"n": jax.ShapeDtypeStruct((), "int64")})
    with jax.enable_x64(True):
        assert hp.load(tmp_path / "c", {"n": jax.ShapeDtypeStruct((), "int64")})["n"].item() == 2**33 + 5


def test_what_has_no_data_is_refused(platform, mesh, tmp_path):
    deleted, deleted_key = jnp.ones(3), jax.random.key(0)
    deleted.delete()
    deleted_key.delete()
    explicit = Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Explicit,) * 2)
    partial = jax.ShapeDtypeStruct((2,), "float32", sharding=NamedSharding(explicit, P(None, unreduced={"tp"})))
    for value, reason in [
        (deleted, "donated"),
        (deleted_key, "donated"),
        (jax.ShapeDtypeStruct((3,), "float32"), "no data"),
        (partial, "partial sums"),
        (jax.ShapeDtypeStruct((2,), jnp.float6_e2m3fn), "float6_e2m3fn"),
    ]:
        with pytest.raises(hp.HyperparError, match=f"(?s)culprit.*{reason}"):
            hp.save(tmp_path / "c", {"culprit": value})
    with pytest.raises(hp.HyperparError, match="tracer"):
        jax.jit(lambda x: hp.save(tmp_path / "c", {"x": x}))(1.0)
    with pytest.raises(hp.HyperparError, match=r"cannot lay out shape \[5\]"):
        platform.view_tensor(jax.ShapeDtypeStruct((5,), "float32", sharding=NamedSharding(mesh, P("dp"))))


def test_a_donated_array_still_describes_a_target(platform, mesh):
    values, sharding = random_bits((8,), "float32"), NamedSharding(mesh, P("dp"))
    target = place(values, sharding)
    target.delete()
    assert_holds(platform.view_tensor(target).load(filler(values)), values, sharding)


def test_one_array_in_two_places_is_stored_once_but_loaded_twice(tmp_path):
    large = jnp.ones(1 << 16)
    hp.save(tmp_path / "tied", {"embedding": large, "head": large})
    assert sum(file.stat().st_size for file in (tmp_path / "tied").rglob("*")) < 1.5 * large.nbytes
    zeros = jnp.zeros(2)
    hp.save(tmp_path / "c", {"weights": zeros + 1, "average": zeros + 2})
    loaded = hp.load(tmp_path / "c", {"weights": zeros, "average": zeros})
    assert (loaded["weights"].tolist(), loaded["average"].tolist(), zeros.tolist()) == ([1, 1], [2, 2], [0, 0])


def test_mesh_notation(platform, mesh):
    layout = platform.view_tensor(
        place(np.zeros((8, 4), np.float32), NamedSharding(mesh, P(("tp", "dp"))))
    ).mesh_layout()
    assert (layout.device_matrix, layout.tensor_map, layout.alias_name) == ((4, 2), ((0, 1), ()), ("dp", "tp"))
    assert platform.view_tensor(jnp.zeros(2)).mesh_layout() is None


@pytest.mark.parametrize("shape", [(16, 8), (1024, 512), (2, 256, 512)])
def test_devices_that_cut_a_stored_tile_by_columns_share_one_read(tmp_path, mesh, shape):
    values = random_bits(shape, "float32")
    hp.save(tmp_path, {"w": values})
    sharding = NamedSharding(mesh, P(*[None] * (len(shape) - 1), ("dp", "tp")))
    storage = open_storage(tmp_path)
    loaded = hp.load(storage, {"w": jax.ShapeDtypeStruct(shape, "float32", sharding=sharding)})
    assert np.asarray(loaded["w"]).tobytes() == values.tobytes()
    assert storage.traffic.totals().bytes_read < 1.3 * values.nbytes + 1000
