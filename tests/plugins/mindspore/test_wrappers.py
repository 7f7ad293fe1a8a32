"""No wrapper's name reaches a checkpoint, and checkpoints that have such names still load."""

import sys
from collections import OrderedDict

import mindspore as ms
import numpy as np
import pytest
from mindspore import amp, nn
from mindspore.nn.wrap.cell_wrapper import _VirtualDatasetCell
from mindspore.parallel import nn as parallel_nn
from mindspore.parallel.auto_parallel import AutoParallel

import hyperpar as hp

NAMES = {"fc.weight", "fc.bias", *(f"norm.{name}" for name in ("gamma", "beta", "moving_mean", "moving_variance"))}


class Net(nn.Cell):
    def __init__(self):
        super().__init__()
        self.fc = nn.Dense(3, 2)
        self.norm = nn.BatchNorm1d(2)

    def construct(self, x):
        return self.norm(self.fc(x))


class OwnWrapper(nn.Cell):
    def __init__(self, network):
        super().__init__(auto_prefix=False)
        self.network = network
        self.weights = ms.ParameterTuple(network.trainable_params())


class OwnChild(nn.Cell):
    def __init__(self, auto_prefix=True):
        super().__init__(auto_prefix=auto_prefix)
        self.network = nn.Dense(2, 2, has_bias=False)
        self.weight = ms.Parameter(ms.Tensor(np.full((2, 2), 7, "f4")), name="own")


def with_loss(net):
    return nn.WithLossCell(net, nn.MSELoss())


def recomputed(net):
    net.fc.recompute()
    return net


WRAPPERS = {
    "O1": lambda net: amp.auto_mixed_precision(net, "O1"),
    "O2": lambda net: amp.auto_mixed_precision(net, "O2"),
    "O3": lambda net: amp.auto_mixed_precision(net, "O3"),
    "auto": lambda net: amp.auto_mixed_precision(net, "auto"),
    "black list": lambda net: amp.custom_mixed_precision(net, black_list=[nn.Dense]),
    "PipelineCell": lambda net: nn.PipelineCell(net, 2),
    "GradAccumulationCell": lambda net: nn.GradAccumulationCell(net, 2),
    "MicroBatchInterleaved": lambda net: nn.MicroBatchInterleaved(net, 2),
    "_VirtualDatasetCell": _VirtualDatasetCell,
    "WithEvalCell": lambda net: nn.WithEvalCell(net, nn.MSELoss()),
    "ForwardValueAndGrad": lambda net: nn.ForwardValueAndGrad(
        net, ms.ParameterTuple(net.trainable_params()), False, True
    ),
    "LessBN": ms.boost.LessBN,
    "parallel": lambda net: AutoParallel(parallel_nn.Pipeline(parallel_nn.MicroBatchInterleaved(net), 2)),
    "recompute": recomputed,
    "the program's own": OwnWrapper,
    "nested": lambda net: _VirtualDatasetCell(
        nn.PipelineCell(OwnWrapper(with_loss(amp.auto_mixed_precision(net, "O2"))), 2)
    ),
}


@pytest.fixture(autouse=True)
def _contain_rewriting(tmp_path_factory, monkeypatch):
    """Level O1 writes source files into the working directory, and adds to `sys.path`."""
    monkeypatch.chdir(tmp_path_factory.mktemp("rewritten"))
    monkeypatch.setattr(sys, "path", list(sys.path))


def weights(net):
    return [weight.asnumpy().tobytes() for weight in net.get_parameters()]


def trained(wrap, seed):
    ms.set_seed(seed)
    net = Net()
    model = wrap(net)
    optimizer = nn.Adam(net.trainable_params())
    update(optimizer, seed)
    return net, {"model": model, "optimizer": optimizer}


def update(optimizer, seed):
    generator = np.random.default_rng(seed)
    optimizer(tuple(ms.Tensor(generator.normal(size=weight.shape), ms.float32) for weight in optimizer.parameters))


def assert_continues_alike(first, second):
    for _, state in (first, second):
        update(state["optimizer"], 9)
    assert weights(first[0]) == weights(second[0])


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapped_net_is_saved_as_the_plain_one(tmp_path, name):
    wrapped, plain, wrapped_again = trained(WRAPPERS[name], 1), trained(lambda net: net, 2), trained(WRAPPERS[name], 3)
    hp.save(tmp_path / "wrapped", wrapped[1])
    hp.save(tmp_path / "plain", plain[1])
    assert hp.read(tmp_path / "wrapped").keys() == hp.read(tmp_path / "plain").keys()
    assert hp.get_current_layout(wrapped[1]["model"])["0"].keys() == NAMES
    hp.load(tmp_path / "wrapped", plain[1])
    hp.save(tmp_path / "back", plain[1])
    hp.load(tmp_path / "back", wrapped_again[1])
    assert_continues_alike(wrapped, wrapped_again)


@pytest.mark.parametrize("level", ["O0", "O2", "O3"])
def test_a_built_training_network_has_plain_names(tmp_path, level):
    net = Net()
    optimizer = nn.Adam(net.trainable_params())
    hp.save(tmp_path, amp.build_train_network(net, optimizer, nn.MSELoss(), level=level, loss_scale_manager=None))
    names = hp.read(tmp_path).keys()
    assert {name for name in names if not name.startswith("optimizer.")} == NAMES
    assert "optimizer.exp_avg.norm.gamma" in names


@pytest.mark.parametrize("target", ["O2", "PipelineCell", "recompute"])
@pytest.mark.parametrize("prefix", ["_backbone.", "network.", "network._backbone."])
def test_names_with_wrappers_still_load(tmp_path, prefix, target):
    original, resumed = trained(lambda net: net, 1), trained(WRAPPERS[target], 2)
    hp.save(tmp_path / "plain", original[1])
    renamed = {
        name.replace("norm.", f"{prefix}norm._backbone.").replace("fc.", f"{prefix}fc."): value
        for name, value in hp.read(tmp_path / "plain").items()
    }
    hp.save(tmp_path / "old", renamed)
    hp.load(tmp_path / "old", resumed[1])
    assert_continues_alike(original, resumed)


def test_a_training_cell_for_one_layer_loads_its_older_slots(tmp_path):
    """The slots' names leave out the first part that all parameters share, which used to be the wrapper's."""

    def built(seed):
        ms.set_seed(seed)
        net = Net()
        optimizer = nn.Adam(net.fc.trainable_params())
        update(optimizer, seed)
        return net, {"optimizer": optimizer, "_backbone": net}

    original, resumed = built(1), built(2)
    hp.save(tmp_path, original[1])
    assert "optimizer.exp_avg.fc.weight" in hp.read(tmp_path)
    hp.load(tmp_path, nn.TrainOneStepCell(amp.auto_mixed_precision(resumed[0], "O3"), resumed[1]["optimizer"]))
    assert_continues_alike(original, resumed)


def test_a_child_called_network_keeps_its_name():
    def names(cell):
        return set(hp.get_current_layout(cell)["0"])

    assert names(nn.SequentialCell(OrderedDict(network=nn.Dense(2, 2)))) == {"network.weight", "network.bias"}
    for cell in OwnChild(), nn.PipelineCell(OwnChild(), 2), OwnChild(auto_prefix=False):
        assert names(cell) == {"weight", "network.weight"}


def test_a_child_called_network_is_not_mistaken_for_an_old_wrapper(tmp_path):
    outer, inner = np.full((2, 2), 1, "f4"), np.full((2, 2), 2, "f4")
    hp.save(tmp_path / "amp", {"_backbone.weight": outer, "_backbone.network.weight": inner})
    cell = hp.load(tmp_path / "amp", OwnChild())
    assert (cell.weight.asnumpy()[0, 0], cell.network.weight.asnumpy()[0, 0]) == (1, 2)

    hp.save(tmp_path / "pipeline", {"network.weight": outer, "network.network.weight": inner})
    with pytest.raises(hp.HyperparError, match="Rename with rules="):
        hp.load(tmp_path / "pipeline", OwnChild())
    cell = hp.load(tmp_path / "pipeline", OwnChild(), rules=[hp.rules.Rename("^{first}", "network.{first}")])
    assert (cell.weight.asnumpy()[0, 0], cell.network.weight.asnumpy()[0, 0]) == (1, 2)


def test_a_tuple_that_repeats_the_names_of_another_loses_nothing(tmp_path):
    cell = nn.Cell()
    cell.copies = ms.ParameterTuple([ms.Parameter(ms.Tensor([1.0]), name="w")])
    cell.others = ms.ParameterTuple([ms.Parameter(ms.Tensor([2.0]), name="w")])
    hp.save(tmp_path, cell)
    assert {name: float(array[0]) for name, array in hp.read(tmp_path).items()} == {"w": 2, "copies.0": 1}


def partly_frozen(seed):
    ms.set_seed(0)
    net = Net()
    net.fc.weight.requires_grad = False
    state = {"model": hp.Trainable(with_loss(net)), "optimizer": nn.Adam(net.trainable_params())}
    update(state["optimizer"], seed)
    return net, state


def test_trainable_stores_only_what_trains(tmp_path):
    original, resumed, reports = partly_frozen(1), partly_frozen(2), []
    hp.save(tmp_path, original[1])
    stored = {name for name in hp.read(tmp_path) if name.startswith("model.")}
    assert stored == {"model.fc.bias", "model.norm.gamma", "model.norm.beta"}
    hp.load(tmp_path, resumed[1], on_report=reports.append)
    assert_continues_alike(original, resumed)
    assert set(reports[0].kept) == {"model.fc.weight", "model.norm.moving_mean", "model.norm.moving_variance"}
    (note,) = reports[0].notes
    assert note.startswith("model.norm.moving_mean, model.norm.moving_variance: ")


def test_the_remedy_for_statistics_restores_them(tmp_path):
    (net, _), (fresh, _) = partly_frozen(1), partly_frozen(2)
    net.set_train()(ms.Tensor(np.arange(6, dtype="f4").reshape(2, 3)))
    hp.save(tmp_path, {"model": net}, ignore=["model.fc.weight"])
    hp.load(tmp_path, {"model": fresh}, ignore=["model.fc.weight"])
    assert weights(fresh) == weights(net)


def test_trainable_refuses_a_cell_that_is_all_frozen(tmp_path):
    net = nn.Dense(2, 2, has_bias=False)
    net.weight.requires_grad = False
    with pytest.raises(hp.HyperparError, match="would store nothing"):
        hp.save(tmp_path, {"model": hp.Trainable(net)})
