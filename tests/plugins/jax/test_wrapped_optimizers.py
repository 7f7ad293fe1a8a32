"""Optax transformations that hold other ones, or slots that are not shaped like their parameters."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from optax import contrib

import hyperpar as hp

SHAPES = {"first": (8, 4), "second": (8, 4), "bias": (8,)}
LABELS = {"first": "a", "second": "b", "bias": "frozen"}
TRANSFORMS = {
    "schedule_free": contrib.schedule_free(optax.adam(0.1, b1=0), 0.1),
    "schedule_free_adamw": contrib.schedule_free_adamw(0.1, warmup_steps=2),
    "sam": contrib.sam(optax.adam(0.1), optax.chain(contrib.normalize(), optax.sgd(0.05))),
    "sam with two Adams": contrib.sam(optax.adam(0.1), optax.adam(0.01), sync_period=2, reset_state=False),
    "lookahead": optax.lookahead(optax.adam(0.1), 2, 0.5),
    "muon": contrib.muon(0.1),
    "prodigy": contrib.prodigy(),
    "MultiSteps": optax.MultiSteps(optax.adam(optax.linear_schedule(0.1, 0.01, 5)), 2).gradient_transformation(),
    "multi_transform": optax.multi_transform(
        {"a": optax.adam(0.1), "b": optax.sgd(0.1, 0.9), "frozen": optax.set_to_zero()}, LABELS
    ),
    "masked": optax.masked(optax.adam(0.1), {name: name != "bias" for name in SHAPES}),
    "adafactor": optax.adafactor(0.1, min_dim_size_to_factor=2),
    "adafactor with momentum": optax.adafactor(0.1, min_dim_size_to_factor=2, momentum=0.9),
    "sm3": optax.sm3(0.1),
}


def random_tree(seed):
    generator = np.random.default_rng(seed)
    return {name: jnp.asarray(generator.normal(size=shape), "float32") for name, shape in SHAPES.items()}


def fresh(name, seed):
    params = optax.LookaheadParams.init_synced(random_tree(seed)) if name == "lookahead" else random_tree(seed)
    return {"params": params, "optimizer": TRANSFORMS[name].init(params)}


def on_devices(state, count):
    mesh = Mesh(np.array(jax.devices()[:count]), ("dp",))
    specs = jax.tree.map(lambda leaf: P("dp") if jnp.shape(leaf)[:1] == (8,) else P(), state)
    return jax.device_put(state, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


@pytest.mark.parametrize("name", TRANSFORMS)
def test_training_continues_bit_for_bit_after_a_load_on_other_devices(tmp_path, name):
    @jax.jit
    def step(state, gradients):
        updates, optimizer = TRANSFORMS[name].update(gradients, state["optimizer"], state["params"])
        return {"params": optax.apply_updates(state["params"], updates), "optimizer": optimizer}

    def trained(state, seeds):
        for seed in seeds:
            state = step(jax.device_get(state), random_tree(seed))
        return state

    stopped = trained(fresh(name, 0), [10, 11, 12])
    hp.save(tmp_path, on_devices(stopped, 4))
    reports = []
    loaded = hp.load(tmp_path, on_devices(fresh(name, 1), 2), on_report=reports.append)
    assert not reports[0].notes
    found, expected = (jax.tree.leaves(trained(state, [13, 14, 15])) for state in (loaded, stopped))
    assert [np.asarray(leaf).tobytes() for leaf in found] == [np.asarray(leaf).tobytes() for leaf in expected]
