"""Checkpoints that Orbax writes are read, and Orbax opens what hyperpar exports."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import hyperpar as hp

ADAM = optax.adam(optax.linear_schedule(0.1, 0.01, 5))


def sharded(array, *axes):
    return jax.device_put(array, NamedSharding(Mesh(np.array(jax.devices()[:4]), ("x",)), PartitionSpec(*axes)))


def state(seed, *axes):
    weight = sharded(jax.random.normal(jax.random.key(seed), (8, 4)), *axes)
    params = {"layers": [{"w": weight}], "scale": jnp.full(3, seed, jnp.bfloat16)}
    optimizer = ADAM.update(params, ADAM.init(params))[1] if seed else ADAM.init(params)
    return {"params": params, "optimizer": optimizer, "step": seed, "nothing": None}


def same(first, second):
    return jax.tree.all(jax.tree.map(np.array_equal, first, second))


@pytest.mark.parametrize("zarr3", [False, True])
@pytest.mark.parametrize("ocdbt", [False, True])
def test_orbax_loads_on_another_sharding(tmp_path, ocdbt, zarr3):
    saved = state(1, "x") | {"key": jax.random.key(5), "note": "text"}
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=ocdbt, use_zarr3=zarr3)).save(tmp_path / "o", saved)
    loaded = hp.load(tmp_path / "o", state(0, None, "x") | {"key": jax.random.key(0), "note": ""})
    assert loaded.pop("key") == saved.pop("key")
    assert same(loaded, saved)
    assert loaded["params"]["layers"][0]["w"].sharding.spec == PartitionSpec(None, "x")


def test_a_managers_latest_step_loads_into_nnx(tmp_path):
    models = [nnx.Linear(2, 3, rngs=nnx.Rngs(seed)) for seed in range(3)]
    with ocp.CheckpointManager(tmp_path) as manager:
        for step, model in zip((9, 10), models, strict=False):
            items = {"model": ocp.args.StandardSave(nnx.state(model)), "data": ocp.args.JsonSave({"epoch": step})}
            manager.save(step, args=ocp.args.Composite(**items))
    assert hp.load(tmp_path, {"model": models[2], "data": {"epoch": 0}})["data"] == {"epoch": 10}
    assert np.array_equal(models[2].kernel[...], models[1].kernel[...])


def test_a_missing_chunk_is_not_read_as_zeros(tmp_path):
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False)).save(tmp_path / "o", state(1, "x"))
    (tmp_path / "o" / "params.layers.0.w" / "1.0").unlink()
    with pytest.raises(hp.HyperparError, match=r"params\.layers\.0\.w.*missing"):
        hp.load(tmp_path / "o", state(0, "x"))


def test_orbax_opens_an_export(tmp_path, monkeypatch):
    for module in ("tiles", "orbax.export.writing"):
        monkeypatch.setattr(f"hyperpar.formats.{module}.SLAB_BYTES", 48)
    saved, target = ({**state(seed, *axes), "optimizer": {"zeros": jnp.zeros(2)}} for seed, axes in ((1, "x"), (0, ())))
    hp.save(tmp_path / "own", saved)
    hp.convert(tmp_path / "own", tmp_path / "o", to="orbax")
    assert same(ocp.StandardCheckpointer().restore(tmp_path / "o", target), saved)
    assert same(ocp.PyTreeCheckpointer().restore(tmp_path / "o"), saved)


def test_lists_of_numbers_and_nnx_keys_load_from_orbax(tmp_path):
    saved, fresh = (nnx.Dropout(0.1, rngs=nnx.Rngs(seed)) for seed in range(2))
    ocp.PyTreeCheckpointer().save(tmp_path / "o", {"model": nnx.state(saved), "sizes": (1, 2), "counts": {3: 4}})
    loaded = hp.load(tmp_path / "o", {"model": fresh, "sizes": (0, 0), "counts": {3: 0}})
    assert (loaded["sizes"], loaded["counts"]) == ((1, 2), {3: 4})
    assert fresh.rngs() == saved.rngs()


def test_no_item_of_a_composite_goes_unmentioned(tmp_path):
    items = {name: ocp.args.StandardSave({"w": jnp.ones(2)}) for name in ("state", "ema")}
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        manager.save(1, args=ocp.args.Composite(**items, rng=ocp.args.JaxRandomKeySave(jax.random.key(1))))
    assert hp.convert(tmp_path / "run", tmp_path / "own").notes == []
    assert set(hp.read(tmp_path / "own")) == {"state.w", "ema.w", "rng.key_data", "rng.key_impl"}
    (tmp_path / "run/1/state/_METADATA").unlink()
    with pytest.raises(hp.HyperparError, match="state lacks its _METADATA"):
        hp.read(tmp_path / "run")


def test_two_series_in_one_directory_are_refused(tmp_path):
    for name in ("actor_100", "critic_100"):
        ocp.PyTreeCheckpointer().save(tmp_path / name, {"w": jnp.ones(2)})
    with pytest.raises(hp.HyperparError, match="several series"):
        hp.read(tmp_path)
