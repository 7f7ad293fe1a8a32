"""Small Flax programs, for the tests of exports to Orbax."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from flax.training import train_state

INPUTS = np.linspace(-1, 1, 16, dtype="float32").reshape(4, 4)
RATE = optax.linear_schedule(0.1, 0.01, 10)


def by_layer(params):
    return {layer: "fast" if layer == "Dense_0" else "slow" if layer == "Dense_1" else "frozen" for layer in params}


CHAINS = {
    "sgd": optax.sgd(0.1),
    "scheduled_sgd": optax.sgd(RATE),
    "momentum": optax.sgd(0.1, momentum=0.9),
    "adam": optax.adam(0.1),
    "clipped": optax.chain(optax.clip_by_global_norm(1), optax.adamw(RATE)),
    "injected": optax.inject_hyperparams(optax.adamw)(RATE, weight_decay=0.1),
    "accumulated": optax.MultiSteps(optax.adam(RATE), 2),
    "grouped": optax.multi_transform(
        {"fast": optax.adam(RATE), "slow": optax.adamw(0.01), "frozen": optax.set_to_zero()}, by_layer
    ),
    "guarded": optax.apply_if_finite(optax.chain(optax.add_noise(0.1, 0.5, 0), optax.rmsprop(0.1, momentum=0.5)), 3),
    "adafactor": optax.adafactor(0.1),
}


class Net(nn.Module):
    is_boxed: bool = True

    @nn.compact
    def __call__(self, inputs):
        initializer = nn.initializers.lecun_normal()
        initializer = nn.with_partitioning(initializer, (None, None)) if self.is_boxed else initializer
        hidden = nn.BatchNorm(use_running_average=False)(nn.Dense(4, kernel_init=initializer)(inputs))
        return nn.Dense(2)(nn.Dropout(0.2, deterministic=False)(hidden))


class TrainState(train_state.TrainState):
    batch_stats: Any
    rng: Any
    average: Any = None


def linen_state(chain, seed=0, is_boxed=True):
    net = Net(is_boxed)
    variables = net.init(jax.random.key(seed), INPUTS)
    return TrainState.create(apply_fn=net.apply, tx=CHAINS[chain], rng=jax.random.key(seed), **variables)


def train_linen(state, steps):
    """Returns the new state and the losses."""
    losses = []
    for _ in range(steps):
        rng, dropout = jax.random.split(state.rng)

        def loss_of(params, state=state, dropout=dropout):
            variables = {"params": params, "batch_stats": state.batch_stats}
            outputs, changed = state.apply_fn(variables, INPUTS, rngs={"dropout": dropout}, mutable="batch_stats")
            return jnp.mean((outputs - 1) ** 2), changed

        (loss, changed), gradients = jax.value_and_grad(loss_of, has_aux=True)(state.params)
        state = state.apply_gradients(grads=gradients, rng=rng, **changed)
        losses.append(float(loss))
    return state, losses


class Count(nnx.Variable):
    pass


class Stack(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.tail = nnx.Linear(4, 4, use_bias=False, rngs=rngs)
        self.layers = nnx.List([nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs), self.tail])
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.idle = nnx.Dropout(0.0)
        self.calls = Count(jnp.zeros((), "int32"))

    def __call__(self, hidden):
        self.calls[...] += 1
        for layer in self.layers:
            hidden = self.dropout(layer(hidden))
        return self.tail(hidden)


def nnx_objects(chain, seed=0):
    model = Stack(seed)
    tx = CHAINS[chain] if isinstance(chain, str) else chain
    return {"model": model, "optimizer": nnx.Optimizer(model, tx, wrt=nnx.Param)}


def nnx_states(objects):
    return {key: nnx.state(own) for key, own in objects.items()}


def train_nnx(objects, steps):
    losses = []
    for _ in range(steps):
        loss, gradients = nnx.value_and_grad(lambda model: jnp.mean((model(INPUTS) - 1) ** 2))(objects["model"])
        objects["optimizer"].update(objects["model"], gradients)
        losses.append(float(loss))
    return losses


def orbax_save(path, state, **options):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, state, **options)


def restore(path, target=None):
    return ocp.StandardCheckpointer().restore(path, target)


def assert_same(found, expected):
    def bits(tree):
        leaves = jax.tree_util.tree_flatten_with_path(tree)[0]
        is_key = [jax.dtypes.issubdtype(getattr(leaf, "dtype", None), jax.dtypes.prng_key) for _, leaf in leaves]
        arrays = [jax.random.key_data(leaf) if key else leaf for (_, leaf), key in zip(leaves, is_key, strict=True)]
        return [path for path, _ in leaves], is_key, [np.asarray(array).tolist() for array in arrays]

    assert bits(found) == bits(expected)
