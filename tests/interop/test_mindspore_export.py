"""A run from PyTorch, JAX or the first release continues in MindSpore, through MindSpore's own calls."""

from itertools import product
from pathlib import Path

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import mint

import hyperpar as hp
from tests.interop.test_optimizers import (
    BETAS,
    EPSILON,
    MOMENTUM,
    RATE,
    SHAPES,
    STEPS,
    MindSpore,
    Optax,
    OtherMindSpore,
    Torch,
    arrays,
    saved,
)
from tests.plugins.mindspore.exporting import load_into

RELEASED = Path(__file__).parents[1] / "fixtures" / "release_1" / "optimizers"


class Mint(MindSpore):
    def build(self, rule, weights, rate):
        if rule == "sgd":
            return mint.optim.SGD(weights, rate, MOMENTUM)
        return (mint.optim.Adam if rule == "adam" else mint.optim.AdamW)(weights, rate, BETAS, EPSILON)


@pytest.fixture
def in_place_operations(monkeypatch):
    """On a CPU, MindSpore's own do nothing, so mint's Adam and SGD would leave the weights as they are."""
    assign = ms.ops.assign
    monkeypatch.setattr(ms.Parameter, "copy_", lambda own, other: assign(own, other))
    monkeypatch.setattr(ms.Parameter, "mul_", lambda own, other: assign(own, own * other))
    monkeypatch.setattr(ms.Parameter, "add_", lambda own, other, alpha=1: assign(own, own + other * alpha))


def write_like(trainer, path, **options):
    ms.save_checkpoint(ms.nn.TrainOneStepCell(*trainer.state.values()), str(path), **options)
    return path


def check_continues(original, target, path):
    load_into(ms.load_checkpoint(str(path), crc_check=True), *target.state.values())
    for gradients in (arrays(20), arrays(21)):
        expected, found = original.update(gradients), target.update(gradients)
        for name in SHAPES:
            np.testing.assert_allclose(found[name], expected[name], rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("rule", "target"), [*product(["adam", "sgd"], [MindSpore, OtherMindSpore]), ("adamw", MindSpore)]
)
@pytest.mark.parametrize("source", [Torch, Optax])
@pytest.mark.parametrize("is_native", [False, True])
def test_like_gives_the_names_and_nothing_else(tmp_path, rule, source, target, is_native):
    original = saved(source(rule, 0), tmp_path / "source")
    other_run = target(rule, 1)
    other_run.update(arrays(5))
    like = tmp_path / "like.ckpt"
    hp.save(like, other_run.state) if is_native else write_like(other_run, like)
    result = hp.convert(tmp_path / "source", tmp_path / "a.ckpt", to="mindspore", like=like)
    assert not [name for name in result.left_out if ".shared." not in name]
    check_continues(original, target(rule, 2), tmp_path / "a.ckpt")

    back = source(rule, 3)
    back.state = hp.load(tmp_path / "a.ckpt", back.state)
    expected = saved(source(rule, 0), tmp_path / "again").update(arrays(20))
    np.testing.assert_array_equal(back.update(arrays(20))["weight"], expected["weight"])


@pytest.mark.parametrize(("rule", "kind"), [("adam", "nn.Adam"), ("adamw", "optim.AdamW"), ("sgd", "nn.Momentum")])
def test_without_like_the_usual_class_is_named(tmp_path, rule, kind):
    original = saved(Torch(rule, 0), tmp_path / "source")
    notes = hp.convert(tmp_path / "source", tmp_path / "a.ckpt", to="mindspore").notes
    assert kind in notes[0]
    assert "--like" in notes[0]
    check_continues(original, MindSpore(rule, 1), tmp_path / "a.ckpt")


def test_betas_that_nobody_shows_are_called_a_guess(tmp_path):
    saved(Optax("adam", 0), tmp_path / "source")
    like = write_like(MindSpore("adam", 1), tmp_path / "like.ckpt", append_dict={"step_num": 0, "epoch_num": 0})
    notes = "\n".join(hp.convert(tmp_path / "source", tmp_path / "a.ckpt", like=like).notes)
    assert "beta1_power is a GUESS" in notes
    assert "the values of --like: learning_rate, epoch_num" in notes
    assert int(ms.load_checkpoint(str(tmp_path / "a.ckpt"))["step_num"]) == STEPS


def test_the_rate_is_the_sources(tmp_path):
    original = saved(Torch("adam", 0), tmp_path / "source")
    like = write_like(MindSpore("adam", 1, rate=2 * RATE), tmp_path / "like.ckpt")
    hp.convert(tmp_path / "source", tmp_path / "a.ckpt", like=like)
    check_continues(original, MindSpore("adam", 2, rate=2 * RATE), tmp_path / "a.ckpt")


@pytest.mark.parametrize("rule", ["adam", "sgd"])
@pytest.mark.parametrize("is_native", [False, True])
@pytest.mark.usefixtures("in_place_operations")
def test_mints_optimizers_continue(tmp_path, rule, is_native):
    original = saved(Torch(rule, 0), tmp_path / "source")
    like = tmp_path / "like.ckpt"
    hp.save(like, Mint(rule, 1).state) if is_native else write_like(Mint(rule, 1), like)
    hp.convert(tmp_path / "source", tmp_path / "a.ckpt", to="mindspore", like=like)
    check_continues(original, Mint(rule, 2), tmp_path / "a.ckpt")


@pytest.mark.usefixtures("in_place_operations")
def test_a_load_too_keeps_a_momentum_without_a_count_in_mints_sgd(tmp_path):
    original = saved(Torch("sgd", 0), tmp_path)
    target = Mint("sgd", 1)
    hp.load(tmp_path, target.state)
    np.testing.assert_allclose(target.update(arrays(20))["weight"], original.update(arrays(20))["weight"], atol=1e-6)


def test_mints_adamw_counts_from_minus_one(tmp_path):
    saved(Torch("adam", 0), tmp_path / "source")
    target = Mint("adamw", 1)
    hp.convert(tmp_path / "source", tmp_path / "a.ckpt", like=write_like(target, tmp_path / "like.ckpt"))
    load_into(ms.load_checkpoint(str(tmp_path / "a.ckpt")), *target.state.values())
    assert target.state["optimizer"].state_step.asnumpy().tolist() == [STEPS - 1]


def test_what_does_not_fit_like_is_refused_and_the_remedies_work(tmp_path):
    def convert(**options):
        return hp.convert(tmp_path / "source", tmp_path / "a.ckpt", like=like, dry_run=True, **options)

    like = write_like(MindSpore("adam", 1), tmp_path / "like.ckpt")
    model = torch.nn.ParameterDict({"weight": torch.ones(3, 5), "offset": torch.ones(3)})
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    sum(map(torch.sum, model.parameters())).backward()
    optimizer.step()
    hp.save(tmp_path / "source", {"params": model, "opt_state": optimizer})
    with pytest.raises(hp.HyperparError, match=r"(?s)weight: expected the shape \[5, 3\].*bias: missing"):
        convert()
    rules = [hp.rules.Rename("offset", "bias"), hp.rules.Transpose("weight")]
    with pytest.raises(hp.HyperparError, match=r"moment1\.weight: the source has no exp_avg"):
        convert(rules=rules)
    result = convert(rules=rules, ignore=["opt_state"])
    assert list(result.tensors) == ["weight", "bias"]
    assert "start afresh" in result.notes[0]


def test_two_models_that_fit_are_refused(tmp_path):
    hp.save(tmp_path / "source", {"actor": arrays(0), "critic": arrays(1)})
    like = write_like(MindSpore("adam", 1), tmp_path / "like.ckpt")
    with pytest.raises(hp.HyperparError, match="found actor, critic"):
        hp.convert(tmp_path / "source", tmp_path / "a.ckpt", like=like)
    hp.convert(tmp_path / "source", tmp_path / "a.ckpt", like=like, ignore=["actor"])
    np.testing.assert_array_equal(ms.load_checkpoint(str(tmp_path / "a.ckpt"))["bias"].asnumpy(), arrays(1)["bias"])


def test_a_model_and_its_average_keep_their_parts(tmp_path):
    original = Torch("adam", 0)
    original.update(arrays(5))
    hp.save(tmp_path / "source", {"ema": arrays(1)} | original.state)
    target = MindSpore("adam", 2)
    like = {"ema_net": MindSpore("adam", 3).model, "net": target.model, "optim": target.state["optimizer"]}
    hp.save(tmp_path / "like", like)
    hp.convert(tmp_path / "source", path := tmp_path / "a.ckpt", to="mindspore", like=tmp_path / "like")
    np.testing.assert_array_equal(ms.load_checkpoint(str(path))["bias@ema_net"].asnumpy(), arrays(1)["bias"])
    check_continues(original, target, path)


@pytest.mark.parametrize(("rule", "slot", "key"), [("adam", "moment2", "exp_avg_sq"), ("sgd", "moments", "momentum")])
def test_format_1_needs_no_like_if_names_are_paths(tmp_path, rule, slot, key):
    source = RELEASED / f"{rule}_saved_by_mindspore"
    hp.convert(source, tmp_path / "a.ckpt", to="mindspore")
    stored = hp.read(source)
    model = ms.nn.Cell()
    for name in ("weight", "gain", "bias"):
        setattr(model, name, ms.Parameter(ms.Tensor(np.zeros_like(stored[f"model.{name}"])), name=name))
    optimizer = MindSpore(rule, 0).build(rule, model.trainable_params(), RATE)
    load_into(ms.load_checkpoint(str(tmp_path / "a.ckpt")), model, optimizer)
    np.testing.assert_array_equal(getattr(optimizer, slot)[1].asnumpy(), stored[f"optimizer.{key}.gain"])
    assert int(optimizer.global_step) == stored["optimizer.step.gain"]


def test_weights_alone_keep_the_names_that_earlier_releases_gave_them(tmp_path):
    saved(Torch("adam", 0), tmp_path / "source")
    result = hp.convert(tmp_path / "source", tmp_path / "a.ckpt", to="mindspore", ignore=["optimizer"])
    assert "--select takes off a key" in result.notes[0]
    loaded = ms.load_checkpoint(str(tmp_path / "a.ckpt"))
    assert sorted(loaded) == ["model.bias", "model.weight"]
    model = MindSpore("adam", 1).model
    assert ms.load_param_into_net(model, loaded)[0] == []
    np.testing.assert_array_equal(model.weight.asnumpy(), hp.read(tmp_path / "source")["model.weight"])
