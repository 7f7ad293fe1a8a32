import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler, swa_utils

import hyperpar as hp
from hyperpar.testing import run_ranks

JOB = Path(__file__).with_name("job_resume.py")


class Decay:
    """A callable object, whose attributes a LambdaLR makes part of its state."""

    def __init__(self):
        self.factor = 1.0

    def __call__(self, step):
        self.factor *= 0.9
        return self.factor


def warm_up_then_decay(optimizer):
    return [lr_scheduler.LinearLR(optimizer, 0.1, total_iters=4), lr_scheduler.ExponentialLR(optimizer, 0.9)]


SCHEDULERS = {
    "ChainedScheduler": lambda optimizer: lr_scheduler.ChainedScheduler(warm_up_then_decay(optimizer)),
    "ConstantLR": lambda optimizer: lr_scheduler.ConstantLR(optimizer, total_iters=8),
    "CosineAnnealingLR": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 10),
    "CosineAnnealingWarmRestarts": lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 2, 2),
    "CyclicLR": lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.01, 0.1, 2, mode="triangular2"),
    "ExponentialLR": lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.9),
    "LambdaLR": lambda optimizer: lr_scheduler.LambdaLR(optimizer, [lambda step: 1 / (step + 1), Decay()]),
    "LinearLR": lambda optimizer: lr_scheduler.LinearLR(optimizer, total_iters=8),
    "MultiStepLR": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [2, 8, 8]),
    "MultiplicativeLR": lambda optimizer: lr_scheduler.MultiplicativeLR(optimizer, lambda step: step / (step + 1)),
    "OneCycleLR": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=14),
    "PolynomialLR": lambda optimizer: lr_scheduler.PolynomialLR(optimizer, 10, power=2),
    "ReduceLROnPlateau": lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=2, cooldown=1),
    "SequentialLR": lambda optimizer: lr_scheduler.SequentialLR(optimizer, warm_up_then_decay(optimizer), [4]),
    "StepLR": lambda optimizer: lr_scheduler.StepLR(optimizer, 4),
    "SWALR": lambda optimizer: swa_utils.SWALR(optimizer, 0.001, anneal_epochs=8),
}


def test_a_transformer_resumes_exactly_under_fsdp2(tmp_path, pytestconfig):
    outputs = run_ranks([sys.executable, JOB, tmp_path], 2, timeout=240, env={"PYTHONPATH": str(pytestconfig.rootpath)})
    assert outputs == ["resumed\n"] * 2


def test_every_scheduler_is_covered():
    assert set(lr_scheduler.__all__) - set(SCHEDULERS) == {"LRScheduler"}


def build(scheduler, seed, as_rate):
    torch.manual_seed(seed)
    model = nn.Linear(3, 2)
    groups = [{"params": [model.weight], "lr": as_rate(0.02)}, {"params": [model.bias], "lr": as_rate(0.01)}]
    optimizer = torch.optim.AdamW(groups)
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))
    # The scheduler comes before the optimizer here, and after it in the FSDP2 job: the order must not matter.
    return {"scheduler": SCHEDULERS[scheduler](optimizer), "optimizer": optimizer, "model": model, "average": average}


def train(state, steps):
    scheduler, optimizer, model, average = state.values()
    history = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = (model(torch.ones(3)) - 9).square().sum()
        loss.backward()
        optimizer.step()
        scheduler.step(*[loss.item()] if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau) else [])
        average.update_parameters(model)
        history.append((loss.item(), average(torch.ones(3)).tolist(), [float(lr) for lr in scheduler.get_last_lr()]))
    return history


@pytest.mark.parametrize(("stop", "as_rate"), [(0, float), (3, float), (6, float), (3, torch.tensor)])
@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_a_scheduler_resumes_exactly(tmp_path, scheduler, stop, as_rate):
    unbroken = train(build(scheduler, 1, as_rate), 12)
    stopped = build(scheduler, 1, as_rate)
    before = train(stopped, stop)
    hp.save(tmp_path / "saved", stopped)
    assert before + train(hp.load(tmp_path / "saved", build(scheduler, 2, as_rate)), 12 - stop) == unbroken
    if stop:
        forgetful = hp.load(tmp_path / "saved", build(scheduler, 2, as_rate), ignore=["optimizer"])
        assert before + train(forgetful, 12 - stop) != unbroken
