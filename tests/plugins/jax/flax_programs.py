"""Small Flax programs, for the tests of exports to Orbax."""

from functools import cache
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
    "masked": optax.masked(optax.adam(0.1), lambda params: jax.tree.map(lambda array: array.ndim > 1, params)),
    "averaged": optax.contrib.schedule_free_adamw(0.1),
    "injected_groups": optax.multi_transform(
        {
            "fast": optax.inject_hyperparams(optax.adam)(0.1),
            "slow": optax.inject_hyperparams(optax.sgd)(0.01),
            "frozen": optax.set_to_zero(),
        },
        by_layer,
    ),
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


@cache
def abstract_state(chain, is_boxed=True):
    def create():
        net = Net(is_boxed)
        variables = net.init(jax.random.key(0), INPUTS)
        return TrainState.create(apply_fn=net.apply, tx=CHAINS[chain], rng=jax.random.key(0), **variables)

    return jax.eval_shape(create)


def filled(tree, seed):
    """Gives each leaf contents of its own, so that a mix-up of two counts shows."""
    generator = np.random.default_rng(seed)

    def fill(leaf):
        if isinstance(leaf, int):
            return leaf + seed
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.random.key(generator.integers(1000))
        scale = 1 if leaf.dtype.kind == "f" else 100
        return jax.device_put(np.asarray(generator.random(leaf.shape) * scale).astype(leaf.dtype))

    return jax.tree.map(fill, tree)


def linen_state(chain, seed=0, is_boxed=True):
    return filled(abstract_state(chain, is_boxed), seed)


@jax.jit
def linen_step(state):
    rng, dropout = jax.random.split(state.rng)

    def loss_of(params):
        variables = {"params": params, "batch_stats": state.batch_stats}
        outputs, changed = state.apply_fn(variables, INPUTS, rngs={"dropout": dropout}, mutable="batch_stats")
        return jnp.mean((outputs - 1) ** 2), changed

    (loss, changed), gradients = jax.value_and_grad(loss_of, has_aux=True)(state.params)
    return state.apply_gradients(grads=gradients, rng=rng, **changed), loss


def linen_losses(state):
    state, first = linen_step(state)
    state, second = linen_step(state)
    return first, second, linen_step(state)[1]


class Count(nnx.Variable):
    pass


class Stack(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.tail = nnx.Linear(4, 4, use_bias=False, rngs=rngs)
        self.layers = nnx.List([nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs), self.tail])
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.idle = nnx.Dropout(0.0)
        self.limit = Count(2)
        self.calls = Count(jnp.zeros((), "int32"))

    def __call__(self, hidden):
        self.calls[...] += 1
        for layer in self.layers:
            hidden = self.dropout(layer(hidden))
        return self.tail(hidden)


def nnx_objects(chain, seed=0):
    def create():
        model = Stack(0)
        return {"model": model, "optimizer": nnx.Optimizer(model, CHAINS[chain], wrt=nnx.Param)}

    objects = nnx.eval_shape(create)
    for key, state in filled(nnx_states(objects), seed).items():
        nnx.update(objects[key], state)
    return objects


def nnx_states(objects):
    return {key: nnx.state(own) for key, own in objects.items()}


@nnx.jit
def nnx_step(model, optimizer):
    loss, gradients = nnx.value_and_grad(lambda model: jnp.mean((model(INPUTS) - 1) ** 2))(model)
    optimizer.update(model, gradients)
    return loss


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
