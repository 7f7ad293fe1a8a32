"""A small Equinox model with functions and batch-norm state. Run as a module, it is one rank of a job."""

import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import hyperpar as hp

TRANSFORM = optax.adamw(optax.linear_schedule(0.1, 0.01, 10))


class Net(eqx.Module):
    mlp: eqx.nn.MLP
    norm: eqx.nn.BatchNorm
    tail: eqx.nn.Sequential
    activations: dict

    def __init__(self, key):
        self.mlp = eqx.nn.MLP(6, 12, 12, 1, activation=jax.nn.gelu, key=key)
        self.norm = eqx.nn.BatchNorm(12, "batch", mode="batch")
        self.tail = eqx.nn.Sequential([eqx.nn.Lambda(jax.nn.relu), eqx.nn.Linear(12, 6, key=key)])
        self.activations = {"last": [jnp.tanh, lambda x: 2 * x]}

    def __call__(self, x, statistics):
        x, statistics = self.norm(self.mlp(x), statistics)
        x = self.tail(x)
        for activation in self.activations["last"]:
            x = activation(x)
        return x, statistics


def fresh(seed):
    model, statistics = eqx.nn.make_with_state(Net)(jax.random.key(seed))
    return {"model": model, "statistics": statistics, "optimizer": TRANSFORM.init(eqx.filter(model, eqx.is_array))}


@eqx.filter_jit
def step(state):
    def loss(model):
        batched = jax.vmap(model, in_axes=(0, None), out_axes=(0, None), axis_name="batch")
        output, statistics = batched(jnp.eye(6), state["statistics"])
        return ((output - 1) ** 2).sum(), statistics

    gradients, statistics = eqx.filter_grad(loss, has_aux=True)(state["model"])
    updates, optimizer = TRANSFORM.update(gradients, state["optimizer"], eqx.filter(state["model"], eqx.is_array))
    return {"model": eqx.apply_updates(state["model"], updates), "statistics": statistics, "optimizer": optimizer}


def arrays_of(state):
    return jax.tree.leaves(eqx.filter(state, eqx.is_array))


def sharded(state):
    """Every array with rows is split over all the job's devices."""
    mesh = Mesh(np.array(jax.devices()), ("dp",))

    def place(array):
        whole = np.asarray(array)
        sharding = NamedSharding(mesh, P("dp") if whole.ndim else P())
        return jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)

    arrays, rest = eqx.partition(state, eqx.is_array)
    return eqx.combine(jax.tree.map(place, arrays), rest)


def with_narrow_arrays(state, seed):
    values = np.random.default_rng(seed).integers(0, 7, (6, 3))
    return state | {dtype.__name__: jnp.asarray(values).astype(dtype) for dtype in (jnp.int4, jnp.float4_e2m1fn)}


def main(action, path):
    hp.init("jax")
    expected = sharded(with_narrow_arrays(step(fresh(0)), 0))
    if action == "save":
        hp.save(path, expected)
        return
    loaded = hp.load(path, sharded(with_narrow_arrays(fresh(1), 1)))
    for found, wanted in zip(arrays_of(loaded), arrays_of(expected), strict=True):
        assert found.sharding == wanted.sharding
        for own, other in zip(found.addressable_shards, wanted.addressable_shards, strict=True):
            assert np.asarray(own.data).tobytes() == np.asarray(other.data).tobytes()
    print("loaded", loaded["model"].mlp.activation.__name__)


if __name__ == "__main__":
    main(*sys.argv[1:])
