"""An optimizer's state moves between frameworks, and the next update is the one that its source would have made."""

import itertools

import jax
import mindspore as ms
import numpy as np
import optax
import pytest
import torch
from mindspore.experimental import optim

import hyperpar as hp

SHAPES = {"weight": (5, 3), "bias": (3,)}
RATE, BETAS, EPSILON, DECAY, MOMENTUM = 0.05, (0.8, 0.95), 1e-8, 0.1, 0.7
STEPS = 4


def arrays(seed):
    generator = np.random.default_rng(seed)
    return {name: generator.normal(size=shape).astype("float32") for name, shape in SHAPES.items()}


class Torch:
    def __init__(self, rule, seed, rate=RATE):
        self.model = torch.nn.ParameterDict({name: torch.tensor(array) for name, array in arrays(seed).items()})
        weights = self.model.parameters()
        if rule == "sgd":
            optimizer = torch.optim.SGD(weights, rate, MOMENTUM)
        else:
            decay = DECAY if rule == "adamw" else 0
            optimizer = (torch.optim.AdamW if decay else torch.optim.Adam)(weights, rate, BETAS, EPSILON, decay)
        self.state = {"model": self.model, "optimizer": optimizer}

    def update(self, gradients):
        for name, gradient in gradients.items():
            self.model[name].grad = torch.tensor(gradient)
        self.state["optimizer"].step()
        return {name: weight.numpy(force=True).copy() for name, weight in self.model.items()}


class Optax:
    def __init__(self, rule, seed, rate=RATE):
        self.transform = {
            "adam": optax.adam(rate, *BETAS, EPSILON),
            "adamw": optax.inject_hyperparams(optax.adamw)(rate, *BETAS, EPSILON, weight_decay=DECAY),
            "sgd": optax.sgd(rate, MOMENTUM),
        }[rule]
        model = jax.tree.map(jax.numpy.asarray, arrays(seed))
        self.state = {"model": model, "optimizer": self.transform.init(model)}

    def update(self, gradients):
        updates, optimizer = self.transform.update(gradients, self.state["optimizer"], self.state["model"])
        self.state = {"model": optax.apply_updates(self.state["model"], updates), "optimizer": optimizer}
        return jax.tree.map(np.array, self.state["model"])


class MindSpore:
    def __init__(self, rule, seed, rate=RATE):
        self.model = ms.nn.Cell()
        for name, array in arrays(seed).items():
            setattr(self.model, name, ms.Parameter(ms.Tensor(array), name=name))
        self.state = {"model": self.model, "optimizer": self.build(rule, self.model.trainable_params(), rate)}

    def build(self, rule, weights, rate):
        if rule == "sgd":
            return ms.nn.Momentum(weights, rate, MOMENTUM)
        if rule == "adam":
            return ms.nn.Adam(weights, rate, *BETAS, EPSILON)
        return optim.AdamW(weights, rate, BETAS, EPSILON, DECAY)

    def update(self, gradients):
        self.state["optimizer"](tuple(ms.Tensor(gradients[name]) for name in SHAPES))
        return {name: getattr(self.model, name).asnumpy().copy() for name in SHAPES}


class OtherMindSpore(MindSpore):
    def build(self, rule, weights, rate):
        if rule == "sgd":
            return ms.nn.SGD(weights, rate, MOMENTUM)
        return optim.Adam(weights, rate, BETAS, EPSILON) if rule == "adam" else super().build(rule, weights, rate)


def saved(trainer, path):
    for step in range(STEPS):
        trainer.update(arrays(10 + step))
    hp.save(path, trainer.state)
    return trainer


@pytest.mark.parametrize("rule", ["adam", "adamw", "sgd"])
@pytest.mark.parametrize(
    ("source", "target"), [*itertools.product([Torch, Optax, MindSpore, OtherMindSpore], repeat=2)]
)
def test_the_next_updates_match(tmp_path, rule, source, target):
    original, resumed, weights_only = saved(source(rule, 0), tmp_path), target(rule, 1), target(rule, 1)
    resumed.state = hp.load(tmp_path, resumed.state)
    weights_only.state = hp.load(tmp_path, weights_only.state, ignore=["optimizer"])
    for gradients in (arrays(20), arrays(21)):
        expected, found, without = (trainer.update(gradients) for trainer in (original, resumed, weights_only))
        for name in SHAPES:
            np.testing.assert_allclose(found[name], expected[name], rtol=0, atol=0 if source is target else 1e-6)
            assert np.abs(without[name] - expected[name]).max() > 1e-3


@pytest.mark.parametrize("target", [Optax, MindSpore])
def test_differing_hyperparameters_are_reported_and_kept(tmp_path, target):
    saved(Torch("adamw", 0), tmp_path)
    reports = []
    hp.load(tmp_path, target("adamw", 1, rate=0.25).state, on_report=reports.append)
    assert "optimizer: lr is 0.25 here and 0.05 in the checkpoint" in reports[0].notes


@pytest.mark.parametrize("target", [Torch, Optax, MindSpore])
def test_adam_does_not_take_sgd_state(tmp_path, target):
    saved(Optax("sgd", 0), tmp_path)
    with pytest.raises(hp.HyperparError, match=r"optimizer\.exp_avg\.bias: missing"):
        hp.load(tmp_path, target("adam", 1).state)
