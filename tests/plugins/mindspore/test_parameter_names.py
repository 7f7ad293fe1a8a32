"""MindSpore's files go by `Parameter.name`, which need not be the attribute path."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn

import hyperpar as hp


class Appended(nn.Cell):
    def __init__(self):
        super().__init__()
        self.blocks = nn.CellList()
        for _ in range(2):
            self.blocks.append(nn.Dense(2, 2))
        self.gain = ms.Parameter(ms.Tensor([1.0, 1.0]), name="my_gain")


class Unprefixed(nn.Cell):
    def __init__(self):
        super().__init__(auto_prefix=False)
        self.encoder = nn.Dense(2, 2)


class Swapped(nn.Cell):
    def __init__(self):
        super().__init__()
        self.a = ms.Parameter(ms.Tensor([1.0, 1.0]), name="b")
        self.b = ms.Parameter(ms.Tensor([1.0, 1.0]), name="a")


class Shifted(nn.Cell):
    def __init__(self):
        super().__init__()
        self.a = ms.Parameter(ms.Tensor([1.0, 1.0]), name="b")
        self.b = ms.Parameter(ms.Tensor([1.0, 1.0]), name="c")


class OwnLoss(nn.Cell):
    def __init__(self, backbone):
        super().__init__()
        self.backbone = backbone


def filled(cell, start):
    for number, parameter in enumerate(cell.get_parameters()):
        parameter.set_data(ms.Tensor(np.full(parameter.shape, start + number), parameter.dtype))
    return cell


def values(cell):
    return [parameter.asnumpy().tolist() for parameter in cell.get_parameters()]


def with_adam(model):
    return {"model": model, "optimizer": nn.Adam(model.trainable_params())}


@pytest.mark.parametrize("suffix", ["ckpt", "safetensors"])
@pytest.mark.parametrize("make", [Appended, Unprefixed, Swapped, Shifted])
def test_weights_and_slots_load_as_with_load_param_into_net(tmp_path, make, suffix):
    original = with_adam(make())
    filled(original["optimizer"], 1)
    ms.save_checkpoint(original["model"], str(weights := tmp_path / f"weights.{suffix}"), format=suffix)
    ms.save_checkpoint(nn.TrainOneStepCell(*original.values()), str(run := tmp_path / f"run.{suffix}"), format=suffix)
    for path in (weights, run):
        assert values(hp.load(path, filled(make(), 50))) == values(original["model"])
    assert values(hp.load(run, with_adam(make()))["optimizer"]) == values(original["optimizer"])


@pytest.mark.parametrize("make", [Appended, Swapped, Shifted])
def test_files_that_go_by_path_still_do(tmp_path, make):
    original = filled(make(), 1)
    hp.save(tmp_path / "own", original)
    hp.convert(tmp_path / "own", tmp_path / "export.ckpt", to="mindspore")
    for name in ("own", "export.ckpt"):
        assert values(hp.load(tmp_path / name, make())) == values(original)
    assert values(hp.load(tmp_path / "export.ckpt", {"model": make()})["model"]) == values(original)


def test_a_path_that_is_anothers_name_is_not_taken(tmp_path):
    ms.save_checkpoint(
        [{"name": "b", "data": ms.Tensor([7.0, 7.0])}], str(tmp_path / "a.safetensors"), format="safetensors"
    )
    assert values(hp.load(tmp_path / "a.safetensors", Shifted(), strict=False)) == [[7, 7], [1, 1]]


def test_names_under_a_wrapper_were_made_from_paths(tmp_path):
    wrapper = nn.Cell()
    wrapper.network = filled(Swapped(), 1)
    ms.save_checkpoint(wrapper, str(tmp_path / "a.safetensors"), format="safetensors")
    assert values(hp.load(tmp_path / "a.safetensors", Swapped())) == values(wrapper)


def test_a_rule_outranks_the_names(tmp_path):
    ms.save_checkpoint(filled(Shifted(), 1), str(tmp_path / "a.ckpt"))
    rules = [hp.rules.Rename("^a$", "c")]
    assert values(hp.load(tmp_path / "a.ckpt", Shifted(), rules=rules, strict=False))[0] == [2, 2]


def test_ignore_takes_the_states_names(tmp_path):
    ms.save_checkpoint(filled(Appended(), 1), str(tmp_path / "a.ckpt"))
    loaded = hp.load(tmp_path / "a.ckpt", filled(Appended(), 50), ignore=["gain"])
    assert (loaded.gain.asnumpy()[0], loaded.blocks[1].bias.asnumpy()[0]) == (50, 5)


@pytest.mark.parametrize("make", [Appended, lambda: nn.SequentialCell(nn.Dense(2, 2), nn.Dense(2, 2))])
@pytest.mark.parametrize("is_wrapped_first", [True, False])
def test_the_prefix_of_a_programs_loss_cell(tmp_path, make, is_wrapped_first):
    model = make()
    early = None if is_wrapped_first else nn.Adam(model.trainable_params())
    loss = OwnLoss(model)
    optimizer = filled(early or nn.Adam(model.trainable_params()), 1)
    ms.save_checkpoint(nn.TrainOneStepCell(loss, optimizer), str(tmp_path / "a.ckpt"))
    assert values(hp.load(tmp_path / "a.ckpt", with_adam(make()))["optimizer"]) == values(optimizer)
    # The same script again, which has renamed its Parameters by the time that it loads.
    state = with_adam(make())
    OwnLoss(state["model"])
    assert values(hp.load(tmp_path / "a.ckpt", state)["optimizer"]) == values(optimizer)


@pytest.mark.parametrize("level", ["O0", "O2"])
def test_a_training_cell_with_a_loss_scale(tmp_path, level):
    def build():
        model = ms.amp.auto_mixed_precision(Appended(), level)
        scaler = nn.DynamicLossScaleUpdateCell(1024.0, 2, 100)
        loss = nn.WithLossCell(model, nn.MSELoss())
        return nn.TrainOneStepWithLossScaleCell(loss, nn.Adam(model.trainable_params()), scaler)

    original = filled(build(), 1)
    ms.save_checkpoint(original, str(tmp_path / "a.ckpt"))
    assert values(hp.load(tmp_path / "a.ckpt", build())) == values(original)
    assert values(hp.load(tmp_path / "a.ckpt", with_adam(Appended()))["optimizer"]) == values(original.optimizer)
    assert hp.read(tmp_path / "a.ckpt")["scaler.scale_sense"] == original.scale_sense.asnumpy()
