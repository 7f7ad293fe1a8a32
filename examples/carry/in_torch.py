"""The transformer in PyTorch. The checkpoints use its names, so it needs no rules."""

import torch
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
from torch import nn
from torch.nn import functional

RULES = []


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH, eps=NORM_EPSILON)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp_norm = nn.LayerNorm(WIDTH, eps=NORM_EPSILON)
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        qkv = self.qkv(self.attention_norm(x)).reshape(-1, LENGTH, 3, HEADS, HEAD_WIDTH)
        attended = functional.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4))
        x = x + self.out(attended.transpose(1, 2).reshape(x.shape))
        return x + self.down(functional.silu(self.up(self.mlp_norm(x))))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, digits):
        return self.head(self.blocks(self.tokens(digits) + self.positions.weight))


def build():
    torch.manual_seed(0)
    model = Transformer()
    return model, torch.optim.Adam(model.parameters(), LEARNING_RATE, (BETA1, BETA2), EPSILON)


def train_step(model, optimizer, digits, targets):
    logits = model(torch.from_numpy(digits))
    loss = functional.cross_entropy(logits.flatten(0, 1), torch.from_numpy(targets).long().flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()
