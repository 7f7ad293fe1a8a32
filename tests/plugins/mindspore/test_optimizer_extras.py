"""Nothing that an optimizer holds is dropped: inner optimizers, master copies, and state in plain attributes."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops
from mindspore.experimental import optim

import hyperpar as hp


def copy_of(weight):
    return ms.Parameter(ms.Tensor(weight.asnumpy().astype("float32")), name=f"master.{weight.name}")


def step_with_copies(weights, copies, inner, gradients):
    inner(tuple(gradient.astype(ms.float32) for gradient in gradients))
    for weight, copy in zip(weights, copies, strict=True):
        ops.assign(weight, copy.astype(weight.dtype))


class MixedPrecision(nn.Optimizer):
    """Its inner Adam trains float32 copies, which it lists with `keep`, or not at all."""

    def __init__(self, weights, keep):
        super().__init__(0.0, weights)
        copies = [copy_of(weight) if weight.dtype == ms.float16 else weight for weight in weights]
        self.copies = keep(copies)
        self.inner = nn.Adam(copies, 1e-3)

    def construct(self, gradients):
        step_with_copies(self.parameters, self.inner.parameters, self.inner, gradients)


class Lookahead(nn.Optimizer):
    def __init__(self, weights):
        super().__init__(0.0, weights)
        self.fast = [optim.AdamW(weights[:1], 0.1), nn.Momentum(weights[1:], 0.1, 0.9)]
        self.slow = {"of": {weight.name: copy_of(weight) for weight in weights}}
        self.updates = 0

    def construct(self, gradients):
        self.fast[0](gradients[:1])
        self.fast[1](gradients[1:])
        self._count()
        for weight in self.parameters if self.updates % 2 == 0 else ():
            slow = self.slow["of"][weight.name]
            ops.assign(slow, (slow + weight) / 2)
            ops.assign(weight, slow)

    def _count(self):
        self.updates += 1


class PlainTensors(nn.Optimizer):
    def __init__(self, weights):
        super().__init__(0.1, weights)
        self.sums = [ops.zeros_like(weight) for weight in weights]
        self.register_buffer("norm", ms.Tensor([1.0]))
        self.beta1 = 0.9

    def construct(self, gradients):
        self.beta1 *= 0.9
        self.norm.add_(gradients[0].abs().sum())
        previous = getattr(self, "previous", None) or gradients
        self.previous = list(gradients)
        for weight, total, gradient, last in zip(self.parameters, self.sums, gradients, previous, strict=True):
            total.add_(gradient + last)
            ops.assign(weight, weight - self.beta1 * total / self.norm)


class SingleNumbers(nn.Optimizer):
    def __init__(self, weights):
        super().__init__(0.1, weights)
        self.count, self.total, self.last, self.floor = (ms.Tensor([1.0]) for _ in range(4))
        self.norms = [ms.Tensor([1.0]) for _ in weights]

    def construct(self, gradients):
        self.count.add_(self.floor)
        ops.assign(self.total, self.total + self.last)
        self.last[0] = gradients[0].sum()
        for weight, norm, gradient in zip(self.parameters, self.norms, gradients, strict=True):
            norm.add_(gradient.abs().sum())
            ops.assign(weight, weight - gradient * self.total / (norm * self.count))


class Averager(nn.Cell):
    def __init__(self):
        super().__init__()
        self.total = ms.Parameter(ms.Tensor(np.zeros(2, "float32")), name="total")


class WithChild(nn.Optimizer):
    def __init__(self, weights):
        super().__init__(0.1, weights)
        self.averager = Averager()

    def construct(self, gradients):
        ops.assign_add(self.averager.total, gradients[1])
        ops.assign_sub(self.parameters[1], self.averager.total)


OPTIMIZERS = {
    "LARS": (ms.float32, lambda weights: nn.LARS(nn.Momentum(weights, 0.1, 0.9), lars_filter=lambda weight: False)),
    "copies in a tuple": (ms.float16, lambda weights: MixedPrecision(weights, ms.ParameterTuple)),
    "copies in a list": (ms.float16, lambda weights: MixedPrecision(weights, list)),
    "copies only inside": (ms.float16, lambda weights: MixedPrecision(weights, lambda copies: None)),
    "copies of some weights": (None, lambda weights: MixedPrecision(weights, list)),
    "several inner optimizers": (ms.float32, Lookahead),
    "plain tensors": (ms.float32, PlainTensors),
    "single numbers": (ms.float32, SingleNumbers),
    "a child": (ms.float32, WithChild),
}


def dense(dtype, seed):
    model = nn.Dense(3, 2)
    generator = np.random.default_rng(seed)
    model.weight = ms.Parameter(ms.Tensor(generator.normal(size=(2, 3)), dtype or ms.float16), name="weight")
    model.bias = ms.Parameter(ms.Tensor(generator.normal(size=2), dtype or ms.float32), name="bias")
    return model


def built(name, seed):
    dtype, make = OPTIMIZERS[name]
    model = dense(dtype, seed)
    return {"model": model, "optimizer": make(model.trainable_params())}


def train(state, seeds, step=None):
    weights = state["model"].trainable_params()
    for seed in seeds:
        generator = np.random.default_rng(seed)
        gradients = tuple(ms.Tensor(generator.normal(size=weight.shape), ms.float32) for weight in weights)
        (step or state["optimizer"])(gradients)
    return [weight.asnumpy().tobytes() for weight in weights]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_fresh_optimizer_continues_exactly(tmp_path, name):
    original, resumed = built(name, 1), built(name, 2)
    optimizer, reports = resumed["optimizer"], []
    train(original, range(3))
    hp.save(tmp_path, original)
    assert hp.load(tmp_path, resumed, on_report=reports.append)["optimizer"] is optimizer
    assert not reports[0].notes
    assert train(resumed, range(3, 9)) == train(original, range(3, 9))


def test_an_inner_optimizers_slots_are_named_after_the_models_weights(tmp_path):
    hp.save(tmp_path, built("copies in a tuple", 1))
    assert {"optimizer.copies.weight", "optimizer.inner.exp_avg.weight"} <= hp.read(tmp_path).keys()


def test_an_optimizer_over_copies_that_the_state_lacks_stores_them(tmp_path):
    def with_copies(seed):
        model = dense(ms.float16, seed)
        weights = model.trainable_params()
        optimizer = nn.Adam(list(map(copy_of, weights)), 1e-3)
        state = {"model": model, "optimizer": optimizer}
        return state, lambda gradients: step_with_copies(weights, optimizer.parameters, optimizer, gradients)

    (original, step), (resumed, resumed_step) = with_copies(1), with_copies(2)
    train(original, range(3), step)
    hp.save(tmp_path, original)
    hp.load(tmp_path, resumed)
    assert train(resumed, range(3, 9), resumed_step) == train(original, range(3, 9), step)


def test_optimizers_in_a_cells_plain_list_are_stored(tmp_path):
    def trainer(seed):
        cell = nn.Cell()
        cell.net = dense(ms.float32, seed)
        cell.optimizers = [nn.Adam(cell.net.trainable_params())]
        return cell, {"model": cell.net, "optimizer": cell.optimizers[0]}

    (original, original_parts), (resumed, resumed_parts) = trainer(1), trainer(2)
    train(original_parts, range(3))
    hp.save(tmp_path, original)
    hp.load(tmp_path, resumed)
    assert train(resumed_parts, [5]) == train(original_parts, [5])


def test_a_table_of_rates_stays_the_programs(tmp_path):
    model = dense(ms.float32, 1)
    hp.save(tmp_path, {"model": model, "optimizer": nn.Adam(model.trainable_params(), [0.1, 0.2])})
    assert not [name for name in hp.read(tmp_path) if "learning_rate" in name]


def test_a_number_that_no_update_changes_stays_the_programs(tmp_path):
    hp.save(tmp_path, built("single numbers", 1))
    assert "optimizer.count" in hp.read(tmp_path)
    assert "optimizer.floor" not in hp.read(tmp_path)
