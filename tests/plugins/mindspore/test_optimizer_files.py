"""Every optimizer that comes with MindSpore continues from a file that MindSpore wrote."""

import inspect

import mindspore as ms
import numpy as np
import pytest
from mindspore import mint, nn
from mindspore.experimental import optim

import hyperpar as hp
from hyperpar.rules import Rename

# FusedAdamW cannot be built on a CPU, and OptTFTWrapper needs Ascend's MindIO.
CLASSES = {
    f"{module.__name__.removeprefix('mindspore.')}.{name}": found
    for module in (nn, optim, mint.optim)
    for name, found in inspect.getmembers(module, inspect.isclass)
    if issubclass(found, nn.Optimizer | optim.Optimizer) and name not in ("Optimizer", "FusedAdamW", "OptTFTWrapper")
}
WITHOUT_CPU_KERNELS = {"nn.Lamb", "nn.LARS", "mint.optim.Adam", "mint.optim.AdamW", "mint.optim.SGD"}
OPTIONS = {
    "nn.Momentum": {"momentum": 0.9},
    "nn.SGD": {"momentum": 0.9, "dampening": 0.5},
    "nn.AdaFactor": {"relative_step": False},
    "nn.RMSProp": {"centered": True, "momentum": 0.5},
    "nn.ASGD": {"t0": 1.0},
    "experimental.optim.ASGD": {"t0": 1.0, "lambd": 0.1},
    "experimental.optim.SGD": {"momentum": 0.9, "dampening": 0.5},
    "mint.optim.SGD": {"momentum": 0.9},
}


class Net(nn.Cell):
    """Its Parameters' names are not their paths."""

    def __init__(self, seed):
        super().__init__()
        random = np.random.default_rng(seed)
        self.matrix = ms.Parameter(random.normal(size=(3, 4)).astype("float32"), name="kernel")
        self.vector = ms.Parameter(random.normal(size=4).astype("float32"), name="offset")

    def construct(self, x):
        return x @ self.matrix + self.vector


def make_default(name, weights):
    if name == "nn.LARS":
        return nn.LARS(nn.Momentum(weights, 0.01, 0.9))
    rate = {"learning_rate" if name.startswith("nn.") else "lr": 0.01}
    return CLASSES[name](weights, **rate, **OPTIONS.get(name, {}))


def built(make, seed):
    model = Net(seed)
    return {"model": model, "optimizer": make(model.trainable_params())}


def update(state, step):
    weights = state["model"].trainable_params()
    state["optimizer"](tuple(ms.Tensor(np.sin(weight.asnumpy() * (step + 2))) for weight in weights))
    return np.concatenate([weight.asnumpy().ravel() for weight in weights])


def fill_optimizer(optimizer):
    """Gives each Parameter a value of its own, in place of the updates that cannot run on a CPU."""
    for number, parameter in enumerate(optimizer.get_parameters()):
        if not parameter.name.startswith("fake_"):
            parameter.set_data(ms.Tensor(np.full(parameter.shape, number + 2), parameter.dtype))


def save(state, path):
    ms.save_checkpoint(nn.TrainOneStepCell(state["model"], state["optimizer"]), str(path), format=path.suffix[1:])


def saved_values(state):
    return {parameter.name: parameter.asnumpy().tolist() for parameter in state["optimizer"].get_parameters()}


def check_continues(make, path, rules=None, rtol=0.0):
    original = built(make, 0)
    for step in range(3):
        update(original, step)
    save(original, path)
    resumed = hp.load(path, built(make, 1), rules=rules)
    assert saved_values(resumed) == saved_values(original)
    for step in (3, 4):
        np.testing.assert_allclose(update(resumed, step), update(original, step), rtol=rtol)


@pytest.mark.parametrize("name", sorted(CLASSES.keys() - WITHOUT_CPU_KERNELS))
def test_the_next_updates_are_those_of_an_unbroken_run(tmp_path, name):
    # MindSpore leaves some of these two's state out of its files, so it is worked out again.
    rtol = 1e-5 if name in ("experimental.optim.ASGD", "experimental.optim.NAdam") else 0.0
    check_continues(lambda weights: make_default(name, weights), tmp_path / "a.ckpt", rtol=rtol)


@pytest.mark.parametrize("name", sorted(WITHOUT_CPU_KERNELS))
def test_what_cannot_run_here_gets_every_parameter_back(tmp_path, name):
    original = built(lambda weights: make_default(name, weights), 0)
    fill_optimizer(original["optimizer"])
    save(original, tmp_path / "a.safetensors")
    resumed = hp.load(tmp_path / "a.safetensors", built(lambda weights: make_default(name, weights), 1))
    assert saved_values(resumed) == saved_values(original)


def in_groups(weights, rate):
    return [{"params": weights[:1], "lr": rate}, {"params": weights[1:], "weight_decay": 0.1}]


VARIANTS = {
    "table of rates": lambda weights: nn.Adam(weights, [0.1, 0.2, 0.3, 0.4, 0.5]),
    "schedule": lambda weights: nn.AdamWeightDecay(weights, nn.CosineDecayLR(0.0, 0.1, 6)),
    "table for a group": lambda weights: nn.Momentum(in_groups(weights, [0.1, 0.2, 0.3, 0.4, 0.5]), 0.01, 0.9),
    "amsgrad": lambda weights: optim.AdamW(weights, 0.1, amsgrad=True),
    "amsgrad in nn": lambda weights: nn.Adam(weights, 0.1, use_amsgrad=True),
    "first moment": lambda weights: nn.AdaFactor(weights, beta1=0.9),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variants(tmp_path, name):
    check_continues(VARIANTS[name], tmp_path / "a.ckpt")


@pytest.mark.parametrize("rules", [None, [Rename("^model", "")]])
def test_each_group_gets_its_own_rate(tmp_path, rules):
    rates = iter([0.5, 0.125])
    check_continues(lambda weights: nn.Adam(in_groups(weights, next(rates)), 0.01), tmp_path / "a.ckpt", rules)


def test_a_converted_run_continues_too(tmp_path):
    original = built(lambda weights: nn.SGD(in_groups(weights, 0.5), 0.01, 0.9, dampening=0.5), 0)
    update(original, 0)
    save(original, tmp_path / "a.ckpt")
    hp.convert(tmp_path / "a.ckpt", tmp_path / "own", to="hyperpar")
    resumed = built(lambda weights: nn.SGD(in_groups(weights, 0.1), 0.01, 0.9, dampening=0.5), 1)
    hp.load(tmp_path / "own", resumed, strict=False)
    np.testing.assert_array_equal(update(resumed, 1), update(original, 1))


def test_a_programs_own_optimizer_is_found_by_its_parameters_names(tmp_path):
    class Averaging(nn.Optimizer):
        def __init__(self, weights):
            super().__init__(0.1, weights)
            self.averages = self.parameters.clone("running", init="zeros")
            self.calls = ms.Parameter(ms.Tensor([0.0]), name="call_count")
            self.table = ms.Parameter(ms.Tensor([0.0, 1.0]), name="history")

        def construct(self, gradients):
            ms.ops.assign(self.calls, self.calls + 1)
            ms.ops.assign(self.table, self.table * 2)
            for weight, average, gradient in zip(self.parameters, self.averages, gradients, strict=True):
                ms.ops.assign(average, average + gradient)
                ms.ops.assign(weight, weight - average * self.table[1] / self.calls)

    check_continues(Averaging, tmp_path / "a.ckpt")


def test_another_kind_takes_the_moments_and_says_so(tmp_path, caplog):
    original = built(lambda weights: nn.Adam(weights, 0.1), 0)
    update(original, 0)
    save(original, tmp_path / "a.ckpt")
    optimizer = hp.load(tmp_path / "a.ckpt", built(optim.AdamW, 1))["optimizer"]
    np.testing.assert_array_equal(optimizer.exp_avg[1].asnumpy(), original["optimizer"].moment1[1].asnumpy())
    assert int(optimizer.state_step) == 1
    assert "keeps its own update rule" in caplog.text
    with pytest.raises(hp.HyperparError, match=r"optimizer\.accum\.matrix: missing"):
        hp.load(tmp_path / "a.ckpt", built(nn.Adagrad, 1))


def test_mints_adamw_counts_from_minus_one(tmp_path):
    original = built(nn.Adam, 0)
    update(original, 0)
    hp.save(tmp_path / "first", original)
    carried = hp.load(tmp_path / "first", built(mint.optim.AdamW, 1))
    assert carried["optimizer"].state_step.asnumpy().tolist() == [0]
    hp.save(tmp_path / "second", carried)
    assert hp.read(tmp_path / "second")["optimizer.step.matrix"] == 1
