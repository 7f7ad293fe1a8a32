"""A transformer, sharded over four devices and updated in donated buffers, is stopped and resumed."""

from functools import partial

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tests.support.training import LENGTH, VOCABULARY, WIDTH, Loader, check_resumes_exactly

SCHEDULE = optax.warmup_cosine_decay_schedule(0.01, 0.05, warmup_steps=3, decay_steps=20)
ADAMW = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(SCHEDULE))
SHAPES = {
    "tokens": (VOCABULARY, WIDTH),
    "positions": (LENGTH, WIDTH),
    "qkv": (3, WIDTH, WIDTH),
    "up": (WIDTH, 2 * WIDTH),
    "down": (2 * WIDTH, WIDTH),
}


def shard(tree):
    """Splits each matrix's last dim over one axis of a 2x2 mesh, and replicates the rest."""
    mesh = Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("data", "model"))

    def sharding(leaf):
        return NamedSharding(
            mesh, PartitionSpec(*[None] * (leaf.ndim - 1), "model") if leaf.ndim > 1 else PartitionSpec()
        )

    return jax.device_put(tree, jax.tree.map(sharding, tree))


def cross_entropy(logits, targets):
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()


def pytree_loss(parameters, tokens, targets, key=None):
    x = parameters["tokens"][tokens] + parameters["positions"]
    query, keys, values = (jax.nn.standardize(x) @ weight for weight in parameters["qkv"])
    x += jax.nn.softmax(query @ keys.mT) @ values
    hidden = jax.nn.gelu(jax.nn.standardize(x) @ parameters["up"])
    if key is not None:
        hidden *= jax.random.bernoulli(key, 0.8, hidden.shape) / 0.8
    return cross_entropy((x + hidden @ parameters["down"]) @ parameters["tokens"].T, targets)


@partial(jax.jit, donate_argnums=0)
def pytree_step(state, batch):
    key, dropout_key = jax.random.split(state["key"])
    loss, gradients = jax.value_and_grad(pytree_loss)(state["model"], *batch, dropout_key)
    updates, optimizer = ADAMW.update(gradients, state["optimizer"], state["model"])
    model = optax.apply_updates(state["model"], updates)
    average = optax.incremental_update(model, state["average"], 0.1)
    state = {"model": model, "average": average, "optimizer": optimizer, "key": key}
    return shard(state), (loss, pytree_loss(average, *batch))


def test_a_pytree_resumes_exactly(tmp_path):
    def build(seed):
        random = np.random.default_rng(seed)
        model = {name: random.normal(0, 0.3, shape).astype(np.float32) for name, shape in SHAPES.items()}
        average = jax.tree.map(np.copy, model)
        state = {"model": model, "average": average, "optimizer": ADAMW.init(model), "key": jax.random.key(seed)}
        return {**shard(state), "loader": Loader(seed)}

    def train_step(state):
        loader = state.pop("loader")
        state, losses = pytree_step(state, next(loader))
        assert not state["model"]["up"].is_fully_replicated
        return {**state, "loader": loader}, losses

    check_resumes_exactly(tmp_path, build, train_step)


class Transformer(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.tokens = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, WIDTH, decode=False, rngs=rngs)
        self.mlp = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)

    def __call__(self, tokens):
        x = self.tokens(tokens)
        x += self.attention(self.norm(x))
        return self.tokens.attend(x + self.dropout(jax.nn.gelu(self.mlp(x))))


@nnx.jit(donate_argnums=(0, 1, 2))
def nnx_step(model, average, optimizer, tokens, targets):
    loss, gradients = nnx.value_and_grad(lambda model: cross_entropy(model(tokens), targets))(model)
    optimizer.update(model, gradients)
    nnx.update(average, optax.incremental_update(nnx.state(model, nnx.Param), nnx.state(average, nnx.Param), 0.1))
    average_loss = cross_entropy(average(tokens), targets)
    for node in model, average, optimizer:
        nnx.update(node, shard(nnx.state(node)))
    return loss, average_loss


def test_an_nnx_model_resumes_exactly(tmp_path):
    def build(seed):
        model, average = Transformer(seed), Transformer(seed)
        average.eval()
        state = {"model": model, "average": average, "optimizer": nnx.Optimizer(model, ADAMW, wrt=nnx.Param)}
        for node in state.values():
            nnx.update(node, shard(nnx.state(node)))
        return {**state, "loader": Loader(seed)}

    def train_step(state):
        losses = nnx_step(state["model"], state["average"], state["optimizer"], *next(state["loader"]))
        assert not state["model"].mlp.kernel[...].is_fully_replicated
        return state, losses

    check_resumes_exactly(tmp_path, build, train_step)
