"""`rules="auto"` on sharded Flax layers. tests/interop compares the layers with PyTorch's."""

import flax.linen as linen
import jax
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import hyperpar as hp
from hyperpar.checkpoint.rules import Fuse

SHAPES = {
    "query": {"kernel": (4, 2, 2), "bias": (2, 2)},
    "out": {"kernel": (2, 2, 4), "bias": (4,)},
    "ConvTranspose_0": {"kernel": (2, 4, 6), "bias": (6,)},
}


def sharded_state(dim, fill):
    mesh = Mesh(np.array(jax.devices()[:2]), ("tp",))

    def array(shape):
        spec = PartitionSpec(*[None] * min(dim, len(shape) - 1), "tp")
        values = np.arange(np.prod(shape), dtype="float32").reshape(shape) * fill
        return jax.device_put(values, NamedSharding(mesh, spec))

    params = jax.tree.map(array, SHAPES, is_leaf=lambda item: isinstance(item, tuple))
    negated = jax.tree.map(lambda leaf: jax.device_put(-np.asarray(leaf), leaf.sharding), params)
    return {"params": params, "opt_state": (optax.ScaleByAdamState(jax.device_put(np.int32(fill)), negated, params),)}


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_layers_and_moments_are_saved_and_loaded_on_any_sharding(tmp_path, dim):
    saved = sharded_state(dim, fill=1)
    hp.save(tmp_path, saved, rules="auto")
    stored = hp.read(tmp_path)
    kernels = {name: np.asarray(layer["kernel"]) for name, layer in saved["params"].items()}
    expected = {
        "query": kernels["query"].reshape(4, 4).T,
        "out": kernels["out"].reshape(4, 4).T,
        "ConvTranspose_0": kernels["ConvTranspose_0"][::-1].transpose(1, 2, 0),
    }
    for name, weight in expected.items():
        np.testing.assert_array_equal(stored[f"params.{name}.weight"], weight)
        np.testing.assert_array_equal(stored[f"opt_state.exp_avg.{name}.weight"], -weight)

    loaded = hp.load(tmp_path, sharded_state((dim + 1) % 3, fill=0), rules="auto")
    jax.tree.map(np.testing.assert_array_equal, loaded, saved)


@pytest.mark.parametrize("axes", [("dp", "tp", None), (None, "dp", "tp"), ("tp", None, "dp")])
def test_a_fused_matrix_is_loaded_into_attention_on_a_grid_of_devices(tmp_path, axes):
    random = np.random.default_rng(0)
    stored = {"qkv.weight": random.random((24, 8), "float32"), "out.weight": random.random((8, 8), "float32")}
    hp.save(tmp_path / "published", stored)
    mesh = Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("dp", "tp"))
    attention = linen.MultiHeadDotProductAttention(2, use_bias=False)
    shapes = jax.eval_shape(attention.init, jax.random.key(0), np.zeros((1, 8), "float32"))

    sharding = NamedSharding(mesh, PartitionSpec(*axes))
    blank = jax.tree.map(lambda leaf: jax.device_put(np.zeros(leaf.shape, leaf.dtype), sharding), shapes)

    rules = ["auto", Fuse(["query", "key", "value"], "qkv")]
    variables = hp.load(tmp_path / "published", blank, rules=rules)
    key_kernel = variables["params"]["key"]["kernel"]
    assert key_kernel.sharding == sharding
    np.testing.assert_array_equal(key_kernel, stored["qkv.weight"][8:16].T.reshape(8, 2, 4))
    np.testing.assert_array_equal(variables["params"]["out"]["kernel"], stored["out.weight"].T.reshape(2, 4, 8))
    hp.save(tmp_path / "saved", variables, rules=rules)
    np.testing.assert_equal(dict(hp.read(tmp_path / "saved")), stored)


def test_a_deep_models_layers_share_their_rules(tmp_path):
    layer = {"dense": {"kernel": jax.numpy.ones((2, 3))}, "norm": {"scale": jax.numpy.ones(3)}}
    state = {f"layer_{index}": layer for index in range(50)}
    hp.save(tmp_path, state, rules="auto")
    reports = []
    hp.load(tmp_path, state, rules="auto", on_report=reports.append)
    assert len(reports[0].rules) == 3


def test_factored_moments_stay_as_they_are(tmp_path):
    params = {"Conv_0": {"kernel": jax.numpy.ones((3, 3, 4, 6)), "bias": jax.numpy.ones(6)}}
    adafactor = optax.adafactor(0.1, min_dim_size_to_factor=2)
    outline = {"params": params, "opt_state": jax.eval_shape(adafactor.init, params)}
    saved = jax.tree.map(
        lambda leaf: jax.device_put(np.arange(leaf.size, dtype=leaf.dtype).reshape(leaf.shape)), outline
    )
    hp.save(tmp_path, saved, rules="auto")
    loaded = hp.load(tmp_path, outline, rules="auto")
    jax.tree.map(np.testing.assert_array_equal, loaded, saved)
