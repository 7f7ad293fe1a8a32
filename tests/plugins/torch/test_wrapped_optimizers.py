"""Optimizers that hold more than a dict of slots for each of a model's parameters."""

import sys
from enum import Enum
from pathlib import Path

import pytest
import torch
from torch import nn, optim

import hyperpar as hp
from hyperpar.checkpoint.rules import Rename
from hyperpar.testing import run_ranks
from tests.support import torch_optimizers as zoo
from tests.support.holder import Holder
from tests.support.torch_optimizers import load, network, train, weights

MAKERS = {
    "inner optimizer": lambda params: zoo.SharpnessAware(params, lr=0.1),
    "inner optimizer, relinked": lambda params: zoo.RelinkingSharpnessAware(params, lr=0.1),
    "state outside the state_dict": lambda params: zoo.Lookahead(optim.Adam(params, 0.1)),
    "renamed state": lambda params: zoo.RenamingLookahead(optim.Adam(params, 0.1)),
    "shared state": lambda params: zoo.Clipping(optim.RMSprop(params)),
    "nested state_dict": lambda params: zoo.Warmup(optim.Adam(params)),
    "wrapper of a wrapper": lambda params: zoo.Warmup(zoo.Lookahead(zoo.SharpnessAware(params))),
    "several optimizers": zoo.Combined,
    "a list of state_dicts": zoo.Chained,
    "state of no parameter": lambda params: zoo.Counting(params, 0.1, momentum=0.9),
    "rewritten slots": lambda params: zoo.Compressing(params, 0.1),
    "lists of slots": zoo.Preconditioned,
    "objects in slots": zoo.Projecting,
}


def build(make, seed=0, order=1, dtype=torch.float32):
    model = network(seed, dtype=dtype)
    return {"model": model, "optimizer": make(list(model.parameters())[::order])}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
@pytest.mark.parametrize(("saved_steps", "target_steps"), [(3, 0), (3, 2), (0, 0)])
def test_the_run_continues_though_the_parameters_swap_places(tmp_path, make, saved_steps, target_steps):
    unbroken = train(build(make), saved_steps)
    hp.save(tmp_path, unbroken)
    resumed = train(build(make, seed=1, order=-1), target_steps)
    optimizer = resumed["optimizer"]

    assert load(tmp_path, resumed) == ()

    assert resumed["optimizer"] is optimizer
    assert weights(train(resumed)) == weights(train(unbroken)) == weights(train(build(make), saved_steps + 3))


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_rules_and_a_conversion_reach_inner_optimizers(tmp_path, make):
    rules = [Rename("model.first.{rest}", "model.input.{rest}")]
    unbroken = train(build(make))
    hp.save(tmp_path / "saved", unbroken, rules=rules)
    hp.convert(tmp_path / "saved", tmp_path / "converted")
    resumed = hp.load(tmp_path / "converted", build(make, seed=1), rules=rules)
    assert weights(train(resumed)) == weights(train(unbroken))


def test_a_wrapper_still_shares_its_groups_after_a_load(tmp_path):
    make = MAKERS["state outside the state_dict"]
    hp.save(tmp_path, train(build(make)))
    optimizer = hp.load(tmp_path, build(make))["optimizer"]
    optimizer.param_groups[0]["lr"] = 0.5
    assert optimizer.inner.param_groups[0]["lr"] == 0.5


def test_a_wrappers_load_does_not_cast_the_slots(tmp_path):
    def built():
        return build(lambda params: zoo.Warmup(zoo.Preconditioned(params)), dtype=torch.bfloat16)

    unbroken = train(built())
    hp.save(tmp_path, unbroken)
    resumed = hp.load(tmp_path, built())
    assert {slots["factors"][0].dtype for slots in resumed["optimizer"].inner.state.values()} == {torch.float32}
    assert weights(train(resumed)) == weights(train(unbroken))


@pytest.mark.parametrize("name", ["nested state_dict", "several optimizers", "a list of state_dicts"])
@pytest.mark.parametrize("wrap", [lambda state: state, hp.PerRank], ids=["plain", "PerRank"])
def test_a_checkpoint_of_the_wrappers_own_state_dict_still_loads(tmp_path, name, wrap):
    """That is how the first release stored every wrapper."""
    unbroken = train(build(MAKERS[name]))
    hp.save(tmp_path, {"all": wrap(unbroken | {"optimizer": Holder(unbroken["optimizer"].state_dict())})})
    resumed = build(MAKERS[name], seed=1)
    notes = load(tmp_path, {"all": wrap(resumed)})
    assert weights(train(resumed)) == weights(train(unbroken))
    assert wrap is hp.PerRank or "by position" in notes[0]


def test_a_checkpoint_that_names_the_wrappers_class_still_loads(tmp_path):
    """That is how the first release stored a wrapper without a `state_dict` of its own."""
    unbroken = train(build(MAKERS["shared state"]))
    wrapper = unbroken["optimizer"]
    inner = vars(wrapper).pop("inner")
    hp.save(tmp_path, unbroken)
    wrapper.inner = inner
    resumed = build(MAKERS["shared state"], seed=1)
    assert "torch.Clipping" in hp.read(tmp_path)["optimizer.hyperparameters.first.weight"]
    assert load(tmp_path, resumed) == ()
    assert weights(train(resumed)) == weights(train(unbroken))


def test_an_inner_optimizer_that_was_not_saved_is_named(tmp_path):
    saved = train(build(MAKERS["inner optimizer"]))
    del saved["optimizer"].base_optimizer
    hp.save(tmp_path, saved)
    (note,) = load(tmp_path, build(MAKERS["inner optimizer"]))
    assert note.startswith("optimizer.base_optimizer: the checkpoint has nothing for")


def test_a_wrappers_own_state_is_not_dropped_by_a_bare_optimizer(tmp_path):
    hp.save(tmp_path, train(build(MAKERS["state outside the state_dict"])))
    with pytest.raises(hp.HyperparError, match=r"optimizer\.outer\.slow\.first\.weight: stored, but unused"):
        hp.load(tmp_path, build(optim.Adam))


def test_state_in_attributes_is_named(tmp_path):
    class Forgetful(optim.SGD):
        def __init__(self, params):
            super().__init__(params, 0.1)
            self.averages = [own.detach().clone() for own in params]
            self.count = 0
            self.setting = 3

        def step(self):
            self.advance()
            super().step()

        def advance(self):
            self.count += 1

    hp.save(tmp_path, train(build(Forgetful)))
    (note,) = load(tmp_path, build(Forgetful))
    assert note.startswith("optimizer.averages, optimizer.count: the optimizer changes this as it runs")
    assert load(tmp_path, build(Forgetful), ignore=["optimizer.averages", "optimizer.count"]) == ()


class OnMasters:
    """The loop of a program that keeps float32 copies of its weights itself."""

    def __init__(self, seed, make_copy=lambda tensor: tensor):
        self.model = network(seed, dtype=torch.bfloat16)
        named = self.model.named_parameters()
        self.optimizer = optim.AdamW([(name, make_copy(own.detach().float())) for name, own in named], 1e-3)
        self.state = {"model": self.model, "optimizer": self.optimizer}

    def train(self):
        for _ in range(4):
            zoo.backward(self.model)
            zoo.step_on_masters(self.optimizer, self.model.parameters())
        return [master.tolist() for master in self.optimizer.param_groups[0]["params"]]


@pytest.mark.parametrize("make_copy", [lambda tensor: tensor, nn.Parameter], ids=["tensor", "Parameter"])
@pytest.mark.parametrize("has_trained", [False, True])
def test_master_copies_are_saved_with_the_optimizer(tmp_path, make_copy, has_trained):
    unbroken = OnMasters(0, make_copy)
    if has_trained:
        unbroken.train()
    hp.save(tmp_path, unbroken.state)
    resumed = OnMasters(1, make_copy)
    assert load(tmp_path, resumed.state) == ()
    assert hp.read(tmp_path)["optimizer.master_copy.first.weight"].dtype == "float32"
    assert resumed.train() == unbroken.train()


def test_master_copies_that_the_checkpoint_lacks_are_named(tmp_path):
    saved = OnMasters(0)
    saved.train()
    hp.save(tmp_path, saved.state, ignore="optimizer.master_copy")
    (note,) = load(tmp_path, OnMasters(1).state)
    assert "neither in the state nor in the checkpoint, so they are as they were: first.weight" in note


def test_an_optimizer_that_is_saved_apart_leaves_the_model_alone(tmp_path):
    hp.save(tmp_path, optim.Adagrad(network(0).named_parameters()))
    model = network(1)
    assert load(tmp_path, optim.Adagrad(model.named_parameters())) == ()
    assert weights({"model": model}) == weights({"model": network(1)})


def test_a_wrappers_nameless_master_copies_go_by_position(tmp_path):
    unbroken = train(build(zoo.WithMasters, dtype=torch.bfloat16))
    hp.save(tmp_path, unbroken)
    resumed = build(zoo.WithMasters, seed=1, dtype=torch.bfloat16)
    (note,) = load(tmp_path, resumed)
    assert "by position" in note
    assert weights(train(resumed)) == weights(train(unbroken))


def test_an_optimizer_may_list_frozen_parameters_beside_trainable(tmp_path):
    def built():
        state = build(optim.Adam)
        state["model"].first.requires_grad_(False)
        return state

    def trainable(state):
        return state | {"model": hp.Trainable(state["model"])}

    unbroken = built()
    hp.save(tmp_path, trainable(train(unbroken)))
    resumed = built()
    hp.load(tmp_path, trainable(resumed))
    assert [name for name in hp.read(tmp_path) if "first.weight" in name] == ["optimizer.hyperparameters.first.weight"]
    assert weights(train(resumed)) == weights(train(unbroken))


def test_two_ranks_then_three(tmp_path):
    job = ["-m", "tests.plugins.torch.job_wrapped_optimizers"]
    saving = ["save_sharded_lists", "save_owned_slots", "save_sharded_masters", "save_stages", "stages_must_agree"]
    saving += ["save_inner_under_zero", "follow_remedy_for_factored_shards", "resume_state_by_id"]
    loading = ["load_sharded_lists", "load_owned_slots", "load_sharded_masters", "load_stages", "load_inner_under_zero"]
    for world_size, checks in (2, saving + loading), (3, loading):
        outputs = run_ranks([sys.executable, *job, tmp_path, *checks], world_size, timeout=240)
        assert [output.split() for output in outputs] == [checks] * world_size

    for name, make in ("lists", zoo.Preconditioned), ("owned", zoo.Owned):
        resumed = hp.load(Path(tmp_path, name), build(make, seed=1))
        assert weights(train(resumed)) == weights(train(build(make), 6))


def test_a_group_may_hold_a_dtype_a_device_and_an_enum(tmp_path):
    def built(dtype, rounding):
        settings = {"momentum_dtype": dtype, "device": torch.device("cpu"), "rounding": rounding}
        return build(lambda params: optim.Adam([{"params": params, **settings}]))

    rounding = Enum("Rounding", "NEAREST STOCHASTIC")
    hp.save(tmp_path, train(built(torch.bfloat16, rounding.STOCHASTIC)))
    (group,) = hp.load(tmp_path, built(torch.float32, rounding.NEAREST))["optimizer"].param_groups
    assert (group["momentum_dtype"], group["device"]) == (torch.bfloat16, torch.device("cpu"))
    assert group["rounding"] is rounding.STOCHASTIC


def test_a_slots_matrices_keep_their_order_in_memory(tmp_path):
    """SOAP multiplies by what `qr` returns, and the product's last bits depend on that order."""
    saved = build(optim.Adam)
    basis = torch.linalg.qr(torch.rand(2, 3, 3)).Q
    saved["optimizer"].state[saved["model"].first.weight] = {"bases": [basis[0], basis[0].contiguous()], "all": basis}
    hp.save(tmp_path, saved)
    resumed = hp.load(tmp_path, build(optim.Adam))
    (found,), (expected,) = (state["optimizer"].state.values() for state in (resumed, saved))
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_stride=True)


def test_a_trainer_with_a_list_of_models_is_no_optimizer(tmp_path):
    class Trainer:
        def __init__(self, seed):
            self.models = [network(seed)]
            self.optimizer = optim.Adam(self.models[0].parameters())

        def step(self):
            return weights(train({"model": self.models[0], "optimizer": self.optimizer}))

        def state_dict(self):
            return {"model": self.models[0].state_dict(), "optimizer": self.optimizer.state_dict()}

        def load_state_dict(self, state_dict):
            self.models[0].load_state_dict(state_dict["model"])
            self.optimizer.load_state_dict(state_dict["optimizer"])

    unbroken, resumed = Trainer(0), Trainer(1)
    unbroken.step()
    hp.save(tmp_path, {"trainer": unbroken})
    assert load(tmp_path, {"trainer": resumed}) == ()
    assert not any("hyperparameters" in name for name in hp.read(tmp_path))
    assert resumed.step() == unbroken.step()
