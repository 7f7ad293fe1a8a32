import jax.numpy as jnp
import numpy as np
import pytest

import hyperpar as hp
from hyperpar.checkpoint.rules import Cast, Rename, Stack, Transpose


def test_an_array_in_two_places_is_read_once_if_the_checkpoint_ties_them(tmp_path):
    weight, blank = jnp.arange(4.0).reshape(2, 2), jnp.zeros((2, 2))
    hp.save(tmp_path, {"a": weight, "b": weight, "c": -weight, "d": weight})
    loaded = hp.load(tmp_path, dict.fromkeys("cabd", blank), rules=[Transpose("d")])
    assert loaded["a"] is loaded["b"]
    np.testing.assert_array_equal([loaded[name] for name in "acd"], [weight, -weight, weight.T])
    loaded = hp.load(tmp_path, dict.fromkeys("abcd", blank))
    assert loaded["a"] is loaded["b"] is loaded["d"]
    np.testing.assert_array_equal(loaded["c"], -weight)


def test_kernels_load_from_stacked_weights(tmp_path):
    weights = np.arange(12, dtype="float32").reshape(2, 2, 3)
    hp.save(tmp_path, {"layers": {"weight": weights}})
    rules = [Transpose("kernel"), Rename("kernel", "weight"), Stack("layers_{i}", "layers"), Cast("*")]
    loaded = hp.load(tmp_path, {f"layers_{i}": {"kernel": jnp.zeros((3, 2), "bfloat16")} for i in (0, 1)}, rules=rules)
    assert loaded["layers_1"]["kernel"].tolist() == weights[1].T.tolist()
    hp.save(tmp_path / "back", loaded, rules=rules)
    assert hp.read(tmp_path / "back")["layers.weight"].tolist() == weights.tolist()


def test_int64_narrows_only_on_request_and_never_wraps(tmp_path):
    hp.save(tmp_path, {"small": np.array([5]), "large": np.array([2**33 + 5])})
    state = {"small": jnp.zeros(1, "int32"), "large": jnp.zeros(1, "int32")}
    with pytest.raises(hp.HyperparError, match="ask for a cast"):
        hp.load(tmp_path, state)
    with pytest.raises(hp.HyperparError, match="8589934597, which does not fit int32"):
        hp.load(tmp_path, state, rules=[Cast("*")])
    assert hp.load(tmp_path, state, rules=[Cast("*")], ignore=["large"])["small"] == 5
