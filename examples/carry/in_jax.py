"""The transformer in Flax NNX, trained by Optax."""

import jax
import optax
from flax import nnx
from task import (
    BETA1,
    BETA2,
    EPSILON,
    HEAD_WIDTH,
    HEADS,
    LAYERS,
    LEARNING_RATE,
    LENGTH,
    NORM_EPSILON,
    VOCABULARY,
    WIDTH,
)

from hyperpar.checkpoint.rules import Rename, Transpose

# From Flax's names to PyTorch's. Adam's moments follow their parameters.
RULES = [
    Transpose("kernel"),
    Rename("kernel", "weight"),
    Rename("embedding", "weight"),
    Rename("scale", "weight"),
]


class Block(nnx.Module):
    def __init__(self, rngs):
        self.attention_norm = nnx.LayerNorm(WIDTH, epsilon=NORM_EPSILON, rngs=rngs)
        self.qkv = nnx.Linear(WIDTH, 3 * WIDTH, use_bias=False, rngs=rngs)
        self.out = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.mlp_norm = nnx.LayerNorm(WIDTH, epsilon=NORM_EPSILON, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x):
        qkv = self.qkv(self.attention_norm(x)).reshape(-1, LENGTH, 3, HEADS, HEAD_WIDTH)
        attended = jax.nn.dot_product_attention(*qkv.transpose(2, 0, 1, 3, 4))
        x = x + self.out(attended.reshape(x.shape))
        return x + self.down(jax.nn.silu(self.up(self.mlp_norm(x))))


class Transformer(nnx.Module):
    def __init__(self, rngs):
        self.tokens = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.positions = nnx.Embed(LENGTH, WIDTH, rngs=rngs)
        self.blocks = nnx.List([Block(rngs) for _ in range(LAYERS)])
        self.head = nnx.Linear(WIDTH, VOCABULARY, rngs=rngs)

    def __call__(self, digits):
        x = self.tokens(digits) + self.positions.embedding[...]
        for block in self.blocks:
            x = block(x)
        return self.head(x)


ADAM = optax.adam(LEARNING_RATE, BETA1, BETA2, EPSILON)


def build():
    model = Transformer(nnx.Rngs(0))
    return model, nnx.Optimizer(model, ADAM, wrt=nnx.Param)


@nnx.jit
def train_step(model, optimizer, digits, targets):
    def loss_of(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(digits), targets).mean()

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss
