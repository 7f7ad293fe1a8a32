"""The transformer in MindSpore."""

import io
from contextlib import redirect_stderr, suppress

import mindspore as ms
from mindspore import nn, ops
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

from hyperpar.checkpoint.rules import Rename

# From MindSpore's names to PyTorch's. Adam's moments follow their parameters.
RULES = [
    Rename("embedding_table", "weight"),
    Rename("gamma", "weight"),
    Rename("beta", "bias"),
]


class Block(nn.Cell):
    def __init__(self):
        super().__init__()
        self.attention_norm = nn.LayerNorm([WIDTH], epsilon=NORM_EPSILON)
        self.qkv = nn.Dense(WIDTH, 3 * WIDTH, has_bias=False)
        self.out = nn.Dense(WIDTH, WIDTH)
        self.mlp_norm = nn.LayerNorm([WIDTH], epsilon=NORM_EPSILON)
        self.up = nn.Dense(WIDTH, 4 * WIDTH)
        self.down = nn.Dense(4 * WIDTH, WIDTH)

    def construct(self, x):
        qkv = self.qkv(self.attention_norm(x)).reshape(-1, LENGTH, 3, HEADS, HEAD_WIDTH)
        query, key, value = ops.unstack(qkv.permute(2, 0, 3, 1, 4))
        attended = ops.softmax(query @ key.swapaxes(2, 3) * HEAD_WIDTH**-0.5) @ value
        x = x + self.out(attended.swapaxes(1, 2).reshape(x.shape))
        return x + self.down(ops.silu(self.up(self.mlp_norm(x))))


class Transformer(nn.Cell):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.SequentialCell([Block() for _ in range(LAYERS)])
        self.head = nn.Dense(WIDTH, VOCABULARY)

    def construct(self, digits):
        return self.head(self.blocks(self.tokens(digits) + self.positions.embedding_table))


def build():
    with suppress(SystemError), redirect_stderr(io.StringIO()):
        ms.Tensor([1.0]) * 2.0  # beside JAX's NumPy 2, MindSpore's first operation with a number fails
    model = Transformer()
    return model, nn.Adam(model.trainable_params(), LEARNING_RATE, BETA1, BETA2, EPSILON)


def train_step(model, optimizer, digits, targets):
    def loss_of(digits, targets):
        return ops.cross_entropy(model(digits).reshape(-1, VOCABULARY), targets.flatten())

    loss, gradients = ms.value_and_grad(loss_of, None, optimizer.parameters)(ms.Tensor(digits), ms.Tensor(targets))
    optimizer(gradients)
    return loss.item()
