"""Optimizers come back exactly, and so does a whole run."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import mint, nn, ops
from mindspore.experimental import optim

import hyperpar as hp
from tests.support.training import LENGTH, VOCABULARY, WIDTH, Loader, check_resumes_exactly


def grouped(weights):
    return [{"params": weights[:1], "lr": 0.02, "weight_decay": 0.1}, {"params": weights[1:]}]


OPTIMIZERS = {
    "Adam": lambda weights: nn.Adam(weights, 0.01),
    "Adam in groups": lambda weights: nn.Adam(grouped(weights), 0.01),
    "Adam on a schedule": lambda weights: nn.Adam(weights, nn.CosineDecayLR(0.001, 0.1, 8)),
    "AdamWeightDecay": lambda weights: nn.AdamWeightDecay(weights, 0.01, weight_decay=0.1),
    "SGD with dampening": lambda weights: nn.SGD(weights, 0.1, 0.9, dampening=0.3),
    "RMSProp": lambda weights: nn.RMSProp(weights, 0.01, momentum=0.5),
    "AMSGrad in groups": lambda weights: optim.AdamW(grouped(weights), 0.01, amsgrad=True),
    "experimental SGD": lambda weights: optim.SGD(weights, 0.1, 0.9),
    "NAdam": lambda weights: optim.NAdam(weights, 0.1),
    "ASGD": lambda weights: optim.ASGD(weights, 0.1),
}


def built(make, seed):
    ms.set_seed(seed)
    model = nn.Dense(3, 2)
    return {"model": model, "optimizer": make(model.trainable_params())}


def update(state, seed):
    generator, weights = np.random.default_rng(seed), state["optimizer"].parameters
    state["optimizer"](tuple(ms.Tensor(generator.normal(size=weight.shape), ms.float32) for weight in weights))
    return [weight.asnumpy().tobytes() for weight in weights]


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_fresh_optimizer_continues_exactly(tmp_path, name, steps):
    original, resumed = built(OPTIMIZERS[name], 1), built(OPTIMIZERS[name], 2)
    for step in range(steps):
        update(original, step)
    update(resumed, 99)
    hp.save(tmp_path, original)
    hp.load(tmp_path, resumed)
    assert [update(resumed, step) for step in (7, 8)] == [update(original, step) for step in (7, 8)]


@pytest.mark.parametrize("make", [mint.optim.AdamW, lambda weights, lr: mint.optim.SGD(weights, lr, momentum=0.9)])
def test_mint_optimizers_get_their_rate_back(tmp_path, make):
    """They have no CPU kernels, so no update is run."""
    hp.save(tmp_path, built(lambda weights: make(weights, lr=0.5), 1))
    resumed = hp.load(tmp_path, built(lambda weights: make(weights, lr=0.25), 2))["optimizer"]
    assert float(resumed.param_groups[0]["lr"]) == 0.5
    assert resumed.param_groups[0].get("lr_float", 0.5) == 0.5


def test_a_constant_that_differs_is_refused(tmp_path):
    hp.save(tmp_path, built(lambda weights: nn.Adam(weights, beta1=0.5), 1))
    with pytest.raises(hp.HyperparError, match=r"beta1 is 0\.9 here and 0\.5 in the checkpoint"):
        hp.load(tmp_path, built(nn.Adam, 1))


def test_an_optimizer_inside_a_training_cell_is_keyed_by_parameter(tmp_path):
    state = built(nn.Adam, 1)
    hp.save(tmp_path, nn.TrainOneStepCell(nn.WithLossCell(state["model"], nn.MSELoss()), state["optimizer"]))
    assert {"weight", "optimizer.exp_avg.weight", "optimizer.step.bias"} <= hp.read(tmp_path).keys()


class Transformer(nn.Cell):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.norm, self.qkv = nn.LayerNorm((WIDTH,)), nn.Dense(WIDTH, 3 * WIDTH)
        self.up, self.head = nn.Dense(WIDTH, WIDTH), nn.Dense(WIDTH, VOCABULARY)

    def construct(self, tokens):
        x = self.tokens(tokens) + self.positions.embedding_table
        query, key, value = ops.chunk(self.qkv(self.norm(x)), 3, -1)
        x = x + ops.softmax(query @ key.swapaxes(1, 2)) @ value
        return self.head(x + ops.relu(self.up(x)))


def test_a_run_resumes_exactly(tmp_path):
    """Without dropout: MindSpore's CPU kernel keeps its random state where no program can reach it."""

    def build(seed):
        ms.set_seed(seed)
        model = Transformer()
        optimizer = optim.AdamW(model.trainable_params(), 0.05)
        schedule = optim.lr_scheduler.StepLR(optimizer, 2, 0.7)
        return {"model": model, "optimizer": optimizer, "schedule": schedule, "data": Loader(seed)}

    def train_step(state):
        def loss_of(tokens, targets):
            return ops.cross_entropy(state["model"](tokens).reshape(-1, VOCABULARY), targets.flatten())

        batch = map(ms.Tensor, next(state["data"]))
        loss, gradients = ms.value_and_grad(loss_of, None, state["optimizer"].parameters)(*batch)
        state["optimizer"](gradients)
        state["schedule"].step()
        return state, [loss.item()]

    check_resumes_exactly(tmp_path, build, train_step)


def test_a_generator_comes_back(tmp_path):
    generator = ms.Generator().manual_seed(5)
    hp.save(tmp_path, {"rng": generator})
    resumed = hp.load(tmp_path, {"rng": ms.Generator().manual_seed(6)})["rng"]
    assert resumed.initial_seed() == 5
    assert resumed.get_state().asnumpy().tobytes() == generator.get_state().asnumpy().tobytes()


def test_loss_scalers_come_back(tmp_path):
    def scalers():
        return {"scaler": ms.amp.DynamicLossScaler(1024, 2, 10), "manager": ms.amp.DynamicLossScaleManager(64)}

    saved = scalers()
    saved["scaler"].adjust(ms.Tensor(False))
    saved["manager"].update_loss_scale(overflow=True)
    hp.save(tmp_path, saved)
    loaded = hp.load(tmp_path, scalers())
    assert (float(loaded["scaler"].scale_value), loaded["manager"].get_loss_scale()) == (512, 32)


def test_a_key_called_moments_is_not_taken_for_an_optimizers(tmp_path):
    model = nn.Dense(2, 1, has_bias=False)
    hp.save(tmp_path, {"model": model, "moments": {"low": ms.Tensor([7.0, 7.0])}})
    optimizer = nn.Momentum(model.trainable_params(), 0.1, 0.9)
    target = {"model": model, "moments": {"low": ms.Tensor([0.0, 0.0])}, "optimizer": optimizer}
    assert hp.load(tmp_path, target, strict=False)["moments"]["low"].asnumpy().tolist() == [7, 7]
