"""JAX's own values in a state, and state that grew."""

import datetime

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import hyperpar as hp
from hyperpar.errors import MismatchError
from tests.support.growth import *  # noqa: F403
from tests.support.growth import described
from tests.support.places import assert_comes_back, load_with_report
from tests.support.shards import edit_manifest


@pytest.fixture
def make():
    return jnp.asarray


@pytest.mark.parametrize("saved", [jnp.bfloat16, jnp.bool_, jnp.int4, jnp.dtype("bfloat16")], ids=repr)
def test_a_dtype_comes_back_wherever_it_sits(tmp_path, saved):
    assert_comes_back(tmp_path, saved, jnp.float32)


def test_a_device_comes_back_wherever_it_sits(tmp_path):
    assert_comes_back(tmp_path, jax.devices()[-1], jax.devices()[0])


def test_a_device_that_this_job_lacks_is_reported(tmp_path):
    device = jax.devices()[0]
    hp.save(tmp_path, {"device": device})
    edit_manifest(tmp_path, lambda body: body["values"].update(device={"typed": ["native", "jax", "device", "cpu:99"]}))
    loaded, report = load_with_report(tmp_path, {"device": device})
    assert loaded["device"] is device
    assert "has no jax.device(cpu:99)" in report.notes[0]


def test_another_frameworks_dtype_loads_as_the_targets(tmp_path):
    hp.save(tmp_path, {"dtype": jnp.float32})
    edit_manifest(
        tmp_path, lambda body: body["values"].update(dtype={"typed": ["native", "other", "dtype", "float16"]})
    )
    assert hp.load(tmp_path, {"dtype": jnp.float32})["dtype"] is jnp.float16


@struct.dataclass
class Progress:
    weight: jax.Array
    best: jax.Array | None
    history: list


@struct.dataclass
class Layer:
    weight: jax.Array
    bias: jax.Array | None

    def __call__(self, inputs):
        return inputs * self.weight


def test_a_pytree_grows_unless_it_is_a_model(tmp_path):
    one = jnp.ones(1)
    hp.save(tmp_path, {"progress": Progress(one, 2 * one, [3 * one]), "layer": Layer(4 * one, 5 * one)})
    state = {"progress": Progress(0 * one, None, []), "layer": Layer(0 * one, None)}
    with pytest.raises(MismatchError, match=r"layer\.bias: stored, but unused"):
        hp.load(tmp_path, state)
    progress = hp.load(tmp_path, state, ignore=["layer"])["progress"]
    assert described([progress.best, progress.history]) == described([2 * one, [3 * one]])


def test_a_new_array_joins_the_device_of_its_siblings(tmp_path):
    device = jax.devices()[-1]
    hp.save(tmp_path, {"seen": [jnp.ones(1), jnp.ones(2)]})
    loaded = hp.load(tmp_path, {"seen": [jax.device_put(jnp.zeros(1), device)]})
    assert [array.devices() for array in loaded["seen"]] == [{device}] * 2


def test_an_export_to_orbax_lists_the_values_that_it_leaves_out(tmp_path):
    values = {"dtype": jnp.float32, "dates": [datetime.date.min], "day": np.timedelta64(1, "D")}
    hp.save(tmp_path / "saved", {"weight": jnp.ones(1), **values})
    assert hp.convert(tmp_path / "saved", tmp_path / "orbax", to="orbax").left_out == list(values)
