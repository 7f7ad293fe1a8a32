"""`rules="auto"` between MindSpore's standard layers and PyTorch's."""

import subprocess
import sys
from contextlib import suppress

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import mint, nn

import hyperpar as hp
from hyperpar.checkpoint.rules import Rename, Reshape
from tests.interop.layer_pairs import TOLERANCE, assert_holds, inputs, load, randomised

VALID = {"pad_mode": "valid"}
# PyTorch's layer, MindSpore's, and an input.
LAYERS = {
    "embedding": (torch.nn.Embedding(4, 4), lambda: nn.Embedding(4, 4), np.array([[0, 3, 1]])),
    "conv1d": (torch.nn.Conv1d(3, 3, 3), lambda: nn.Conv1d(3, 3, 3, has_bias=True, **VALID), inputs(2, 3, 5)),
    "conv1d transpose": (
        torch.nn.ConvTranspose1d(3, 3, 3, bias=False),
        lambda: nn.Conv1dTranspose(3, 3, 3, **VALID),
        inputs(2, 3, 5),
    ),
    "conv2d of one row": (
        torch.nn.Conv2d(3, 3, (1, 3), bias=False),
        lambda: nn.Conv2d(3, 3, (1, 3), **VALID),
        inputs(1, 3, 2, 5),
    ),
    "layer norm": (torch.nn.LayerNorm(4), lambda: nn.LayerNorm([4], epsilon=1e-5), inputs(2, 4)),
    "batch norm": (torch.nn.BatchNorm2d(3), lambda: nn.BatchNorm2d(3), inputs(2, 3, 2, 2)),
    "group norm": (torch.nn.GroupNorm(2, 4), lambda: nn.GroupNorm(2, 4), inputs(2, 4, 2, 2)),
    "prelu": (torch.nn.PReLU(3), lambda: nn.PReLU(3), inputs(2, 3, 2)),
    "lstm": (torch.nn.LSTM(3, 3, bidirectional=True), lambda: nn.LSTM(3, 3, bidirectional=True), inputs(2, 1, 3)),
    "transformer": (
        torch.nn.TransformerEncoderLayer(4, 2, 4),
        lambda: nn.TransformerEncoderLayer(4, 2, 4),
        inputs(3, 1, 4),
    ),
}


@pytest.fixture(autouse=True, scope="module")
def _first_operation():
    with suppress(SystemError):  # beside JAX's NumPy 2, MindSpore's first operation with a number fails
        ms.Tensor([1.0]) * 2.0


def assert_computes_the_same(cell, twin, x):
    found = cell.set_train(False)(ms.Tensor(x))
    expected = twin(torch.from_numpy(x))
    if isinstance(expected, tuple):
        found, expected = found[0], expected[0]
    np.testing.assert_allclose(found.asnumpy(), expected.detach(), **TOLERANCE)


@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer_computes_the_same_and_goes_back(tmp_path, kind):
    twin, make_cell, x = LAYERS[kind]
    hp.save(tmp_path / "torch", randomised(twin))
    cell, report = load(tmp_path / "torch", make_cell())
    assert not report.notes
    assert_computes_the_same(cell, twin, x)
    hp.save(tmp_path / "saved", cell, rules="auto")
    assert_holds(tmp_path / "saved", twin)

    ms.save_checkpoint(cell, str(tmp_path / "own.ckpt"))
    again, report = load(tmp_path / "own.ckpt", make_cell())
    assert report.rules == ()
    assert_computes_the_same(again, twin, x)


def test_mints_layers_need_no_rules(tmp_path):
    twin = randomised(torch.nn.Sequential(torch.nn.Conv1d(2, 2, 1), torch.nn.BatchNorm1d(2), torch.nn.LayerNorm(2)))
    hp.save(tmp_path, twin)
    cell = nn.SequentialCell(mint.nn.Conv1d(2, 2, 1), mint.nn.BatchNorm1d(2), mint.nn.LayerNorm(2))
    _, report = load(tmp_path, cell)
    assert report.rules == ()
    assert sorted(report.exact) == sorted(twin.state_dict())


def test_parameters_that_pytorchs_norms_lack_are_left_as_built(tmp_path):
    twin = randomised(
        torch.nn.Sequential(torch.nn.BatchNorm2d(3, affine=False), torch.nn.InstanceNorm2d(3, affine=True))
    )
    hp.save(tmp_path, twin)
    cell, report = load(tmp_path, nn.SequentialCell(nn.BatchNorm2d(3, affine=False), nn.InstanceNorm2d(3)))
    assert "left as built" in report.notes[0]
    assert_computes_the_same(cell[0], twin[0], inputs(2, 3, 2, 2))
    with pytest.raises(hp.HyperparError, match=r"0\.gamma: missing"):
        load(tmp_path, nn.SequentialCell(nn.BatchNorm2d(3), nn.InstanceNorm2d(3)))


def test_channels_last_filters_are_transposed_even_in_a_cube(tmp_path):
    twin = randomised(torch.nn.Sequential(torch.nn.Conv2d(3, 3, 3, bias=False), torch.nn.LayerNorm(3)))
    twin.gamma = torch.nn.Parameter(torch.ones(3))  # a name of MindSpore's, but in PyTorch's checkpoint
    hp.save(tmp_path, twin)
    cell = nn.SequentialCell(nn.Conv2d(3, 3, 3), nn.LayerNorm([3]))
    cell.gamma = ms.Parameter(np.zeros(3, "float32"))
    cell[0].data_format = "NHWC"  # the constructor takes this only on a GPU
    hp.load(tmp_path, cell, rules="auto")
    np.testing.assert_array_equal(cell[0].weight.asnumpy(), twin[0].weight.detach().permute(0, 2, 3, 1))


def net():
    layers = [nn.Conv1d(3, 3, 2, **VALID), nn.PReLU(3), nn.LayerNorm([4], epsilon=1e-5), nn.Dense(4, 4)]
    return nn.SequentialCell(layers)


def torch_net():
    layers = [torch.nn.Conv1d(3, 3, 2, bias=False), torch.nn.PReLU(3), torch.nn.LayerNorm(4), torch.nn.Linear(4, 4)]
    return randomised(torch.nn.Sequential(*layers))


def test_training_moves_from_pytorch_and_resumes(tmp_path):
    x = inputs(2, 3, 5)
    twin = torch_net()
    sgd = torch.optim.SGD(twin.parameters(), 0.1, momentum=0.9)
    expected = []
    for step in range(4):
        if step == 1:
            hp.save(tmp_path / "torch", {"net": twin, "optimizer": sgd})
        sgd.zero_grad()
        loss = twin(torch.from_numpy(x)).square().mean()
        loss.backward()
        sgd.step()
        expected.append(loss.item())

    def build():
        model = net()
        return {"model": model, "optimizer": nn.Momentum(model.trainable_params(), 0.1, 0.9)}

    def train(model, optimizer):
        loss, gradients = ms.value_and_grad(lambda: model(ms.Tensor(x)).square().mean(), None, optimizer.parameters)()
        optimizer(gradients)
        return loss.item()

    rules = [Rename("^model", "net"), "auto"]
    state = hp.load(tmp_path / "torch", build(), rules=rules)
    losses = [train(**state)]
    with hp.Checkpointer(tmp_path / "run", rules=rules) as checkpoints:
        checkpoints.save(2, state)
        resumed = checkpoints.resume(build()).state
    np.testing.assert_allclose([*losses, train(**resumed), train(**resumed)], expected[1:], rtol=1e-4)


def test_a_conversion_needs_no_mindspore_and_reports_its_guesses(tmp_path):
    twin = torch_net()
    hp.save(tmp_path / "torch", twin)
    ms.save_checkpoint(hp.load(tmp_path / "torch", net(), rules="auto"), str(tmp_path / "own.ckpt"))
    program = (
        "import sys; sys.modules.update(mindspore=None, jax=None, flax=None, torch=None); import hyperpar as hp;"
        "print(hp.convert('own.ckpt', 'converted', rules='auto').notes)"
    )
    notes = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True, timeout=120)
    assert_holds(tmp_path / "converted", twin)
    assert "0.weight: taken for Conv1d" in notes
    assert "1.w: taken for PReLU" in notes

    corrected = ["auto", Reshape("0.weight", (3, 3, 1, 2)), Rename("1.weight", "1.w")]
    tensors = hp.convert(tmp_path / "own.ckpt", tmp_path / "unused", rules=corrected, dry_run=True).tensors
    assert (tensors["0.weight"][0], tensors["1.w"][0]) == ((3, 3, 1, 2), (3,))
    assert not hp.convert(tmp_path / "own.ckpt", tmp_path / "like", rules="auto", like=tmp_path / "torch").notes


def test_a_lone_gamma_goes_by_what_is_stored(tmp_path):
    class Scaling(nn.Cell):
        def __init__(self):
            super().__init__()
            self.gamma = ms.Parameter(ms.Tensor(np.zeros(2, "float32")))

    hp.save(tmp_path / "saved", Scaling(), rules="auto")
    assert list(hp.read(tmp_path / "saved")) == ["gamma"]
    hp.save(tmp_path / "torch", torch.nn.RMSNorm(2))
    assert hp.load(tmp_path / "torch", Scaling(), rules="auto").gamma.asnumpy().tolist() == [1, 1]
