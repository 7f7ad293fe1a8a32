"""The optimizers and wrappers of Accelerate, Lightning, schedulefree, torchao and bitsandbytes."""

import sys

import bitsandbytes
import pytest
import schedulefree
import torch
from accelerate import Accelerator
from lightning.pytorch.core.optimizer import LightningOptimizer
from torch import optim
from torchao import optim as low_bit

import hyperpar as hp
from hyperpar.testing import run_ranks
from tests.support import torch_optimizers as zoo
from tests.support.holder import Holder
from tests.support.torch_optimizers import load, network, train, weights


def accelerated(optimizer):
    return Accelerator(cpu=True).prepare(optimizer)


WRAPPERS = {
    "accelerate": accelerated,
    "lightning": LightningOptimizer,
    "both": lambda optimizer: LightningOptimizer(accelerated(optimizer)),
}
INNER = {
    "adam": lambda params: optim.AdamW(params, 0.1),
    "sgd": lambda params: optim.SGD(params, 0.1, momentum=0.9),
    "with an inner one": lambda params: zoo.RelinkingSharpnessAware(params, lr=0.1),
}


def build(make, wrap=lambda optimizer: optimizer, seed=0, order=1, width=zoo.WIDTH):
    """`optimizer` takes the steps, and `saved` is what goes into a checkpoint."""
    model = network(seed, width)
    optimizer = make(list(model.parameters())[::order])
    return {"model": model, "optimizer": optimizer}, {"model": model, "optimizer": wrap(optimizer)}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
@pytest.mark.parametrize("make", INNER.values(), ids=INNER)
def test_a_wrapped_optimizer_goes_by_name(tmp_path, wrap, make):
    unbroken, wrapped = build(make, wrap)
    train(unbroken)
    hp.save(tmp_path / "wrapped", wrapped)
    hp.save(tmp_path / "bare", unbroken)
    assert list(hp.read(tmp_path / "wrapped")) == list(hp.read(tmp_path / "bare"))

    resumed, wrapped = build(make, wrap, seed=1, order=-1)
    assert load(tmp_path / "wrapped", wrapped) == ()
    assert wrapped["optimizer"].param_groups is resumed["optimizer"].param_groups
    assert weights(train(resumed)) == weights(train(unbroken))


def test_accelerates_scheduler_and_optimizer_continue(tmp_path):
    def prepared(seed, order):
        model = network(seed)
        groups = [{"params": model.first.parameters(), "lr": 0.1}, {"params": model.second.parameters(), "lr": 0.2}]
        optimizer = optim.AdamW(groups[::order])
        scheduler = optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
        objects = Accelerator(cpu=True).prepare(model, optimizer, scheduler)
        return dict(zip(("model", "optimizer", "scheduler"), objects, strict=True))

    unbroken = train(prepared(0, 1))
    hp.save(tmp_path, unbroken)
    resumed = prepared(1, -1)
    assert load(tmp_path, resumed) == ()
    assert weights(train(resumed)) == weights(train(unbroken))


@pytest.mark.parametrize("stored_as", ["hyperpar", "torch.save"])
def test_a_state_dict_by_position_loads_into_accelerates_optimizer(tmp_path, stored_as):
    unbroken, _ = build(INNER["adam"])
    state_dicts = {key: own.state_dict() for key, own in train(unbroken).items()}
    if stored_as == "hyperpar":
        hp.save(tmp_path / "saved", {key: Holder(own) for key, own in state_dicts.items()})
    else:
        torch.save(state_dicts, tmp_path / "saved")
    resumed, wrapped = build(INNER["adam"], accelerated, seed=1)
    hp.load(tmp_path / "saved", wrapped)
    assert weights(train(resumed)) == weights(train(unbroken))


def in_training(make):
    def made(params):
        optimizer = make(params)
        optimizer.train()
        return optimizer

    return made


SCHEDULE_FREE = {
    "adamw": lambda params: schedulefree.AdamWScheduleFree(params, 0.05, warmup_steps=5),
    "radam": lambda params: schedulefree.RAdamScheduleFree(params, 0.05),
    "sgd": lambda params: schedulefree.SGDScheduleFree(params, 0.05, warmup_steps=5),
    "wrapper": lambda params: schedulefree.ScheduleFreeWrapper(optim.SGD(params, 0.05, 0.5)),
}


@pytest.mark.parametrize("make", SCHEDULE_FREE.values(), ids=SCHEDULE_FREE)
@pytest.mark.parametrize("ignore", [[], ["optimizer.hyperparameters"]])
def test_running_state_in_the_groups_is_restored(tmp_path, make, ignore):
    unbroken, _ = build(in_training(make))
    train(unbroken)["optimizer"].eval()
    hp.save(tmp_path, unbroken)
    resumed, _ = build(make, seed=1)

    notes = load(tmp_path, resumed, ignore=ignore)

    assert any("running state" in note and "weight_sum" in note for note in notes) == bool(ignore)
    for state in (resumed, unbroken):
        state["optimizer"].train()
    assert weights(train(resumed)) == weights(train(unbroken))


def test_the_settings_stay_the_programs(tmp_path):
    hp.save(tmp_path, train(build(in_training(SCHEDULE_FREE["adamw"]))[0]))
    resumed, _ = build(lambda params: schedulefree.AdamWScheduleFree(params, 0.5, (0.7, 0.8), warmup_steps=9, r=2))
    hp.load(tmp_path, resumed, ignore=["optimizer.hyperparameters"])
    (group,) = resumed["optimizer"].param_groups
    assert [group[key] for key in ("lr", "betas", "warmup_steps", "r")] == [0.5, (0.7, 0.8), 9, 2]
    assert [group[key] for key in ("k", "train_mode")] == [3, True]


def test_a_mode_that_only_an_attribute_holds_is_named(tmp_path):
    hp.save(tmp_path, train(build(in_training(SCHEDULE_FREE["wrapper"]))[0]))
    (note,) = load(tmp_path, build(SCHEDULE_FREE["wrapper"])[0])
    assert note.startswith("optimizer.train_mode: ")


LOW_BIT = [low_bit.AdamW8bit, low_bit.AdamW4bit, low_bit.AdamWFp8, bitsandbytes.optim.AdamW8bit]


@pytest.mark.parametrize("make", LOW_BIT, ids=lambda make: f"{make.__module__}.{make.__name__}")
@pytest.mark.parametrize("wrap", [lambda optimizer: optimizer, accelerated], ids=["bare", "accelerate"])
@torch.compiler.set_stance("force_eager")  # torchao would need a C++ compiler, and a minute
def test_low_bit_slots_continue_exactly(tmp_path, make, wrap):
    unbroken, saved = build(make, wrap, width=64)
    train(unbroken)
    hp.save(tmp_path, saved)
    resumed, target = build(make, wrap, seed=1, order=-1, width=64)
    random_state = torch.get_rng_state()

    hp.load(tmp_path, target)

    assert torch.equal(torch.get_rng_state(), random_state)
    assert weights(train(resumed)) == weights(train(unbroken))


@torch.compiler.set_stance("force_eager")
def test_an_ignored_low_bit_slot_is_zero(tmp_path):
    hp.save(tmp_path, train(build(low_bit.AdamW8bit, width=64)[0]))
    state = hp.load(tmp_path, build(low_bit.AdamW8bit, width=64)[0], ignore="optimizer.exp_avg")
    slots = state["optimizer"].state[state["model"].first.weight]
    assert not slots["exp_avg"].dequantize().any()
    assert slots["exp_avg_sq"].dequantize().any()


@torch.compiler.set_stance("force_eager")
def test_a_refused_load_leaves_a_low_bit_optimizer_as_it_was(tmp_path):
    hp.save(tmp_path, train(build(low_bit.AdamW8bit, width=64)[0]))
    state, _ = build(lambda params: low_bit.AdamW8bit(params, block_size=128), seed=1, width=64)
    before = weights(state)
    with pytest.raises(hp.HyperparError, match=r"exp_avg\.first\.weight"):
        hp.load(tmp_path, state)
    assert (weights(state), dict(state["optimizer"].state)) == (before, {})


@torch.compiler.set_stance("force_eager")
def test_an_optimizer_that_cannot_take_a_trial_step_loads_after_a_real_one(tmp_path):
    class Scaled(low_bit.AdamW8bit):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.grad /= self.param_groups[0]["params"][-2].numel()
            super().step()

    unbroken = train(build(Scaled, width=64)[0])
    hp.save(tmp_path, unbroken)
    resumed, _ = build(Scaled, seed=1, width=64)
    with pytest.raises(hp.HyperparError, match="take one step on any batch"):
        hp.load(tmp_path, resumed)
    hp.load(tmp_path, train(resumed, 1))
    assert weights(train(resumed)) == weights(train(unbroken))


def test_under_fsdp2_on_two_ranks_then_four(tmp_path):
    job = [sys.executable, "-m", "tests.objects.torch.job_optimizers", tmp_path]
    for world_size, checks in (2, ["save", "load"]), (4, ["load"]):
        outputs = run_ranks([*job, *checks], world_size, timeout=280)
        assert [output.split()[-len(checks) :] for output in outputs] == [checks] * world_size
