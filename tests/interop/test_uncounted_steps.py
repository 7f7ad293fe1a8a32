"""A MindSpore Adam that advances its betas' powers, but not `global_step`, arrives elsewhere with its true count."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops

import hyperpar as hp
from hyperpar.platform.beta_powers import count_updates
from tests.interop.test_optimizers import BETAS, EPSILON, STEPS, MindSpore, Optax, Torch, arrays, saved


class UncountedAdam(nn.Optimizer):
    def __init__(self, weights, rate, betas=BETAS):
        super().__init__(rate, weights)
        self.beta1, self.beta2 = (ms.Tensor([beta], ms.float32) for beta in betas)
        self.moments1 = self.parameters.clone("adam_m", init="zeros")
        self.moments2 = self.parameters.clone("adam_v", init="zeros")
        self.beta1_power = ms.Parameter(ms.Tensor([1.0], ms.float32), name="beta1_power")
        self.beta2_power = ms.Parameter(ms.Tensor([1.0], ms.float32), name="beta2_power")

    def construct(self, gradients):
        self.beta1_power = self.beta1_power * self.beta1
        self.beta2_power = self.beta2_power * self.beta2
        for weight, mean, square, gradient in zip(
            self.parameters, self.moments1, self.moments2, gradients, strict=True
        ):
            ops.assign(mean, self.beta1 * mean + (1 - self.beta1) * gradient)
            ops.assign(square, self.beta2 * square + (1 - self.beta2) * gradient * gradient)
            direction = mean / (1 - self.beta1_power) / (ops.sqrt(square / (1 - self.beta2_power)) + EPSILON)
            ops.assign(weight, weight - self.get_lr() * direction)


class Uncounted(MindSpore):
    def build(self, rule, weights, rate):
        return UncountedAdam(weights, rate)


def assert_next_updates_match(original, resumed):
    expected, found = (trainer.update(arrays(20)) for trainer in (original, resumed))
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], rtol=0, atol=1e-6)


@pytest.mark.parametrize("target", [Torch, Optax, MindSpore, Uncounted])
def test_the_true_count_arrives(tmp_path, target):
    original, resumed = saved(Uncounted("adam", 0), tmp_path), target("adam", 1)
    assert hp.read(tmp_path)["optimizer.step.weight"] == STEPS
    resumed.state = hp.load(tmp_path, resumed.state)
    assert_next_updates_match(original, resumed)


def test_a_count_that_was_carried_in_does_not_go_stale(tmp_path):
    saved(Torch("adam", 0), tmp_path / "first")
    middle = Uncounted("adam", 1)
    hp.load(tmp_path / "first", middle.state)
    saved(middle, tmp_path / "second")
    assert hp.read(tmp_path / "second")["optimizer.step.weight"] == 2 * STEPS


def save_as_ckpt(trainer, path):
    ms.save_checkpoint(
        [{"name": item.name, "data": item} for item in trainer.state["optimizer"].get_parameters()], path
    )


def test_the_count_is_found_in_a_ckpt_or_warned_of(tmp_path, caplog):
    original, resumed, path = saved(Uncounted("adam", 0), tmp_path / "own"), Torch("adam", 1), str(tmp_path / "a.ckpt")
    save_as_ckpt(original, path)
    rules = [hp.rules.Rename("^model", "")]
    hp.load(path, resumed.state, rules=rules)
    assert_next_updates_match(original, resumed)
    assert "step count is 0" not in caplog.text
    # This Optax state does not show its betas, and they are not the usual ones.
    hp.load(path, Optax("adam", 1).state, rules=rules)
    assert "step count is 0" in caplog.text


def test_powers_that_have_underflowed_give_a_warning(tmp_path, caplog):
    trainer = Uncounted("adam", 0)
    trainer.state["optimizer"].beta1_power = ms.Tensor([0.0])
    trainer.state["optimizer"].beta2_power = ms.Tensor([1e-44])
    saved(trainer, tmp_path)
    hp.load(tmp_path, Uncounted("adam", 1).state)
    assert not caplog.text
    hp.load(tmp_path, Torch("adam", 1).state)
    assert "took at least 1702" in caplog.text


@pytest.mark.parametrize("beta2", [0.95, 0.999, 0.99999])
def test_the_count_is_exact_despite_rounding_until_the_powers_underflow(beta2):
    betas = {"beta1": 0.9, "beta2": beta2}
    powers = {name: np.cumprod(np.full(300_000, beta, "float32")) for name, beta in betas.items()}
    for step in (1, 2, 828, 829, 830, 1500, 1800, 20_000, 87_000, 88_000, 300_000):
        counters = {f"{name}_power": power[step - 1] for name, power in powers.items()}
        count = count_updates(0, counters, betas)
        assert count.is_exact == (counters["beta2_power"] >= np.finfo("float32").tiny)
        assert count.step == step if count.is_exact else 0 < count.step < step
        assert count_updates(step, counters, betas) == (step, True)
