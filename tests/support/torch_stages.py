"""Pipeline stages of one model, each with parameter groups and a scheduler of its own."""

import torch
from torch import nn, optim
from torch.optim import lr_scheduler

LAYER_COUNT = 6


class Halving(lr_scheduler.LRScheduler):
    """Has a list by group under a name of its own, and one that only happens to have two items."""

    def __init__(self, optimizer):
        self.floors = [group["lr"] / 3 for group in optimizer.param_groups]
        self.milestones = [2, 4]
        super().__init__(optimizer)

    def get_lr(self):
        factor = 0.5 ** sum(self.last_epoch >= milestone for milestone in self.milestones)
        return [max(rate * factor, floor) for rate, floor in zip(self.base_lrs, self.floors, strict=True)]


def _warm_up_then_cosine(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer, 0.1, total_iters=4), lr_scheduler.CosineAnnealingLR(optimizer, 9)]
    return lr_scheduler.SequentialLR(optimizer, parts, [4])


def _cyclic(optimizer):
    rates = [group["lr"] for group in optimizer.param_groups]
    return lr_scheduler.CyclicLR(optimizer, rates, [2 * rate for rate in rates], step_size_up=2)


SCHEDULERS = {
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    "sequential": _warm_up_then_cosine,
    "cyclic": _cyclic,
    "one cycle": lambda own: lr_scheduler.OneCycleLR(own, [group["lr"] for group in own.param_groups], 20),
    "own": Halving,
}


def stage(layers, scheduler, scale=1.0, as_rate=float):
    """Each layer has a rate of its own, and every stage has the tied embedding."""
    model = nn.ParameterDict({f"layer{number}": nn.Parameter(torch.ones(2)) for number in layers})
    groups = [{"params": [model[f"layer{number}"]], "lr": as_rate(scale * (1 + number) / 64)} for number in layers]
    model["embedding"] = nn.Parameter(torch.ones(2))
    optimizer = optim.Adam([*groups, {"params": [model["embedding"]], "lr": as_rate(scale / 128)}])
    return {"model": model, "optimizer": optimizer, "scheduler": SCHEDULERS[scheduler](optimizer)}


def train(state, steps=3):
    for _ in range(steps):
        for parameter in state["model"].values():
            parameter.grad = parameter.detach().sin()
        state["optimizer"].step()
        state["scheduler"].step()
    return state


def assert_unbroken(state, scheduler, steps, as_rate=float):
    whole = train(stage(range(LAYER_COUNT), scheduler, as_rate=as_rate), steps)["model"]
    assert {name: own.tolist() for name, own in state["model"].items()} == {
        name: whole[name].tolist() for name in state["model"]
    }
