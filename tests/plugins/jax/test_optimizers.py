"""Optax states are stored by parameter name, and come back exactly."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import hyperpar as hp
from hyperpar.checkpoint.rules import Transpose

SCHEDULE = optax.linear_schedule(0.1, 0.01, 10)
TRANSFORMS = {
    "adamw in a chain": optax.chain(optax.clip(1.0), optax.adamw(SCHEDULE), optax.ema(0.5)),
    "injected": optax.inject_hyperparams(optax.adam)(SCHEDULE),
    "accumulated": optax.MultiSteps(optax.amsgrad(0.1), 2),
    "partitioned": optax.partition(
        {"a": optax.adam(0.1), "b": optax.sgd(SCHEDULE, 0.9)}, {"dense": {"kernel": "a"}, "scale": "b"}
    ),
    "noisy": optax.chain(optax.add_noise(0.1, 0.5, key=jax.random.key(0)), optax.sgd(0.1, 0.9)),
    "lion": optax.lion(SCHEDULE),
    "rmsprop": optax.rmsprop(SCHEDULE, centered=True, momentum=0.5),
    "not by parameter": optax.adafactor(0.1),
}


def weights(seed):
    return {"dense": {"kernel": jax.random.normal(jax.random.key(seed), (4, 3))}, "scale": jnp.float32(seed + 1)}


def updated(transform, state, seed):
    updates, optimizer = transform.update(weights(seed), state["optimizer"], state["params"])
    return {"params": optax.apply_updates(state["params"], updates), "optimizer": optimizer}


def fresh(transform):
    return {"params": weights(0), "optimizer": transform.init(weights(0))}


def bits(tree):
    plain = [
        jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x for x in jax.tree.leaves(tree)
    ]
    return jax.tree.structure(tree), [(leaf.dtype, np.asarray(leaf).tobytes()) for leaf in plain]


@pytest.mark.parametrize("abstract", [False, True])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_state_comes_back_whole(tmp_path, name, abstract):
    transform = TRANSFORMS[name]
    state = fresh(transform)
    for seed in range(3):
        state = updated(transform, state, seed)
    hp.save(tmp_path, state)
    target = jax.eval_shape(lambda: fresh(transform)) if abstract else fresh(transform)
    assert bits(hp.load(tmp_path, target)) == bits(state)
    assert ("optimizer.step.scale" in hp.read(tmp_path)) == (name != "not by parameter")


def test_a_stateless_link_may_be_added_to_a_chain(tmp_path):
    state = updated(optax.adam(SCHEDULE), fresh(optax.adam(SCHEDULE)), 1)
    hp.save(tmp_path, state)
    reports = []
    loaded = hp.load(tmp_path, fresh(optax.chain(optax.clip(1.0), optax.adam(SCHEDULE))), on_report=reports.append)
    assert bits(loaded["optimizer"][1]) == bits(state["optimizer"])
    assert not reports[0].notes


def test_an_nnx_optimizer_takes_a_pytree_runs_state_in_place(tmp_path):
    transform, model = optax.adam(SCHEDULE), nnx.Linear(2, 3, use_bias=False, rngs=nnx.Rngs(0))
    params = {"kernel": jnp.ones((2, 3))}
    _, state = transform.update(params, transform.init(params))
    hp.save(tmp_path, {"model": params, "optimizer": state})
    optimizer = nnx.Optimizer(model, transform, wrt=nnx.Param)
    hp.load(tmp_path, {"model": model, "optimizer": optimizer})
    assert optimizer.step[...] == optimizer.opt_state[1].count[...] == 1
    np.testing.assert_array_equal(optimizer.opt_state[0].nu["kernel"][...], state[0].nu["kernel"])


def test_arrays_may_be_donated_while_they_are_saved(tmp_path):
    step = jax.jit(partial(jax.tree.map, lambda array: array + 1), donate_argnums=0)
    state = step({"w": jnp.zeros(1 << 22)})
    pending = hp.save_async(tmp_path, state)
    for _ in range(5):
        state = jax.block_until_ready(step(state))
    pending.result()
    assert np.unique(hp.read(tmp_path)["w"]).tolist() == [1]


@pytest.mark.parametrize("transform", [optax.adam(0.1), optax.lion(0.1), optax.MultiSteps(optax.adam(0.1), 2)])
def test_a_rule_reaches_its_own_models_optimizer_alone(tmp_path, transform):
    def learner():
        params = {"kernel": jnp.array([[1.0, 1.0], [0.0, 1.0]])}
        return {"params": params, "opt": transform.update(params, transform.init(params), params)[1]}

    hp.save(tmp_path, {"actor": learner(), "critic": learner()}, rules=[Transpose("critic.params.kernel")])
    stored = {name: array for name, array in hp.read(tmp_path).items() if np.ndim(array) == 2 and array.any()}
    assert len(stored) >= 4
    assert all(bool(array[1, 0]) == name.startswith("critic") for name, array in stored.items())


def test_a_changed_chain_keeps_the_counters_that_it_shares(tmp_path):
    params, plateau = {"w": jnp.ones(2)}, optax.contrib.reduce_on_plateau(factor=0.5, patience=2)
    old, new = (optax.chain(optax.adam(rate), plateau) for rate in (0.1, SCHEDULE))
    state = old.init(params)
    for _ in range(5):
        state = old.update(params, state, params, value=1.0)[1]
    hp.save(tmp_path, {"params": params, "opt": state})
    (_, schedule), loaded = hp.load(tmp_path, {"params": params, "opt": new.init(params)})["opt"]
    assert (schedule.count, loaded.count, loaded.scale) == (5, 0, 0.25)
