"""A small model and its data, which DeepSpeed trains in the tests and which then continue without it."""

import torch
from torch import nn

GLOBAL_BATCH = 6
SAVED_STEP = 3
LAST_STEP = 6
VOCABULARY = 11


class Model(nn.Module):
    """It has a tied weight, a frozen one, a buffer, a parameter smaller than the world, and sizes that need padding."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.gain = nn.Parameter(torch.rand(1) + 1)
        self.embedding = nn.Embedding(VOCABULARY, 5)
        self.up = nn.Linear(5, 7)
        self.mix = nn.Conv1d(7, 4, 2, padding=1)
        self.down = nn.Linear(4, 5)
        self.head = nn.Linear(5, VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight
        self.up.weight.requires_grad_(False)
        self.register_buffer("shift", torch.rand(5))

    def forward(self, tokens):
        hidden = self.embedding(tokens[:, :-1])
        hidden = self.up(hidden + self.shift.to(hidden.dtype)).tanh()
        hidden = self.mix(hidden.transpose(1, 2)).transpose(1, 2)[:, :-1]
        logits = self.head(self.down(hidden) * self.gain)
        return nn.functional.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())


def batch(step, rank=0, world_size=1):
    tokens = torch.randint(VOCABULARY, (GLOBAL_BATCH, 5), generator=torch.Generator().manual_seed(step))
    return tokens.chunk(world_size)[rank]


def groups_of(model):
    """The frozen weight is in a group, as it is in most programs."""
    matrices = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    vectors = [parameter for parameter in model.parameters() if parameter.ndim == 1]
    return [{"params": matrices}, {"params": vectors, "weight_decay": 0.0, "lr": 0.02}]


def make_optimizer(run_name, model):
    if "sgd" in run_name:
        return torch.optim.SGD(groups_of(model), lr=0.05, momentum=0.9)
    return torch.optim.AdamW(groups_of(model), lr=0.05, weight_decay=0.1)


def make_scheduler(optimizer):
    """It multiplies the rate that it finds, so a run whose rate was not restored stays wrong."""
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
