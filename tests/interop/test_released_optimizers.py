"""Optimizer state that the release stored, or could store, still resumes real optimizers."""

from pathlib import Path

import numpy as np
import pytest
import torch

import hyperpar as hp
from hyperpar.checkpoint.rules import Rename
from hyperpar.errors import MismatchError
from tests.fixtures.release_1 import trainers
from tests.fixtures.release_1.trainers import SHAPES, STEPS, MindSpore, Optax, Torch, arrays, trained

FOLDER = Path(trainers.__file__).with_name("optimizers")
BY_NAME = (
    "converted_from_dcp",
    "converted_from_orbax",
    "converted_from_ckpt",
    "saved_by_torch",
    "saved_by_optax",
    "saved_by_mindspore",
)
BY_POSITION = ("converted_from_torch_save", "saved_as_state_dict")

each_rule = pytest.mark.parametrize("rule", ["adam", "sgd"])


def loaded(trainer, path, **options):
    if path.name.endswith("ckpt"):
        options["rules"] = [Rename("^model", "")]  # MindSpore's file has one flat list of names.
    trainer.state = hp.load(path, trainer.state, **options)
    return trainer


def assert_goes_on(resumed, uninterrupted, tolerance=1e-6):
    """The next updates depend on the weights, on every slot and on the step."""
    for gradients in (arrays(20), arrays(21)):
        found = resumed.update(gradients)
        expected = uninterrupted.update(gradients)
        for name in SHAPES:
            np.testing.assert_allclose(found[name], expected[name], rtol=0, atol=tolerance)


@each_rule
@pytest.mark.parametrize("target", [Torch, Optax, MindSpore])
@pytest.mark.parametrize("checkpoint", BY_NAME)
def test_state_by_name_resumes_in_any_framework(rule, checkpoint, target):
    assert_goes_on(loaded(target(rule, seed=1), FOLDER / f"{rule}_{checkpoint}"), trained(target(rule)))


@each_rule
def test_the_weights_alone_would_not_pass(rule):
    weights_only = loaded(Torch(rule, seed=1), FOLDER / f"{rule}_saved_by_torch", ignore=["optimizer"])
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_goes_on(weights_only, trained(Torch(rule)))


@each_rule
@pytest.mark.parametrize("checkpoint", [*BY_NAME, *BY_POSITION])
def test_each_slot_has_its_value(rule, checkpoint):
    found = loaded(Torch(rule, seed=1), FOLDER / f"{rule}_{checkpoint}").state["optimizer"].state_dict()
    expected = trained(Torch(rule)).state["optimizer"].state_dict()
    assert found["param_groups"][0]["lr"] == pytest.approx(trainers.RATE)
    for position, slots in expected["state"].items():
        for slot, value in slots.items():
            torch.testing.assert_close(found["state"][position][slot], value, rtol=0, atol=1e-6)
    if rule == "adam":
        assert [slots["step"].item() for slots in found["state"].values()] == [STEPS] * len(SHAPES)


@each_rule
@pytest.mark.parametrize("checkpoint", BY_POSITION)
def test_state_by_position_resumes_in_torch_alone(rule, checkpoint):
    path = FOLDER / f"{rule}_{checkpoint}"
    assert_goes_on(loaded(Torch(rule, seed=1), path), trained(Torch(rule)))
    for other in (Optax, MindSpore):
        with pytest.raises(MismatchError, match="by position"):
            loaded(other(rule), path)


@pytest.mark.parametrize("checkpoint", [*BY_NAME, *BY_POSITION])
def test_converting_again_keeps_the_optimizer(tmp_path, checkpoint):
    hp.convert(FOLDER / f"adam_{checkpoint}", tmp_path / checkpoint)
    assert_goes_on(loaded(Torch("adam", seed=1), tmp_path / checkpoint), trained(Torch("adam")))


@pytest.mark.parametrize(
    ("checkpoint", "to"),
    [
        ("converted_from_dcp", "orbax"),
        ("saved_as_state_dict", "orbax"),
        ("converted_from_orbax", "dcp"),
        ("converted_from_orbax", "mindspore"),
        ("converted_from_ckpt", "dcp"),
        ("converted_from_ckpt", "orbax"),
    ],
)
def test_an_export_to_a_third_format_keeps_the_optimizer(tmp_path, checkpoint, to):
    hp.convert(FOLDER / f"adam_{checkpoint}", tmp_path / checkpoint, to=to)
    assert_goes_on(loaded(Torch("adam", seed=1), tmp_path / checkpoint), trained(Torch("adam")))


@each_rule
@pytest.mark.parametrize("framework", [Torch, MindSpore])
def test_a_saved_state_dict_loads_into_the_optimizer(tmp_path, rule, framework):
    original = trained(framework(rule))
    hp.save(tmp_path, {key: value.state_dict() for key, value in original.state.items()})
    assert_goes_on(loaded(framework(rule, seed=1), tmp_path), original, tolerance=0)


def test_a_saved_state_dict_brings_its_groups_and_their_settings(tmp_path):
    def with_two_groups(seed):
        trainer = Torch("adam", seed)
        model = trainer.state["model"]
        groups = [{"params": [model.bias]}, {"params": [model.gain, model.weight], "weight_decay": 0.1}]
        trainer.state["optimizer"] = torch.optim.AdamW(groups, trainers.RATE)
        return trainer

    original = trained(with_two_groups(0))
    original.state["optimizer"].param_groups[1]["lr"] = 0.3
    hp.save(tmp_path, original.state | {"optimizer": original.state["optimizer"].state_dict()})
    assert_goes_on(loaded(with_two_groups(1), tmp_path), original, tolerance=0)
    with pytest.raises(MismatchError, match="same groups"):
        loaded(Torch("adam"), tmp_path)


def test_a_saved_state_dict_with_names_resumes_in_another_framework(tmp_path):
    original = Torch("adam")
    parameters = original.state["model"].named_parameters()
    original.state["optimizer"] = torch.optim.Adam(parameters, trainers.RATE, trainers.BETAS, trainers.EPSILON)
    hp.save(tmp_path, {key: value.state_dict() for key, value in trained(original).state.items()})
    assert_goes_on(loaded(Optax("adam", seed=1), tmp_path), original)


def test_a_saved_state_dict_resumes_through_a_checkpointer_and_into_a_dict(tmp_path):
    original = trained(Torch("adam"))
    with hp.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(STEPS, {key: value.state_dict() for key, value in original.state.items()})

    resumed = Torch("adam", seed=1)
    with hp.Checkpointer(tmp_path) as checkpoints:
        assert checkpoints.resume(resumed.state).step == STEPS
    assert_goes_on(resumed, original, tolerance=0)

    by_hand = Torch("adam", seed=1)
    by_hand.update(arrays(30))  # A dict has places for the slots only once they exist.
    dicts = hp.load(tmp_path, {key: value.state_dict() for key, value in by_hand.state.items()})
    for key, value in by_hand.state.items():
        value.load_state_dict(dicts[key])
    assert_goes_on(by_hand, trained(Torch("adam")), tolerance=0)


def test_an_optimizer_for_each_parameter_takes_only_its_own_saved_state_dict(tmp_path):
    def build():
        weights = {str(number): torch.nn.Parameter(torch.zeros(2)) for number in (1, 10, 11)}
        return weights, {name: torch.optim.SGD([weight], lr=0.1, momentum=0.9) for name, weight in weights.items()}

    weights, optimizers = build()
    for name, weight in weights.items():
        weight.grad = torch.full((2,), float(name))
        optimizers[name].step()
    state_dicts = {name: optimizer.state_dict() for name, optimizer in optimizers.items()}
    hp.save(tmp_path, {"model": weights, "optimizers": state_dicts})

    weights, optimizers = build()
    hp.load(tmp_path, {"model": weights, "optimizers": optimizers})

    for name, weight in weights.items():
        assert optimizers[name].state[weight]["momentum_buffer"].tolist() == [float(name)] * 2
