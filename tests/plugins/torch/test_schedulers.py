"""A scheduler's rates follow the parameters into whatever groups they are now in."""

import pytest
from torch import optim

import hyperpar as hp
from tests.support import torch_stages as stages
from tests.support.torch_optimizers import load

ALL_LAYERS = range(stages.LAYER_COUNT)


@pytest.mark.parametrize("scheduler", stages.SCHEDULERS)
@pytest.mark.parametrize("layers", [[4], [5, 2, 3]])
def test_one_stage_takes_its_own_rates_from_the_whole(tmp_path, scheduler, layers):
    hp.save(tmp_path, stages.train(stages.stage(ALL_LAYERS, scheduler)))
    state = stages.stage(layers, scheduler, scale=0.5)
    load(tmp_path, state, strict=False)
    stages.assert_unbroken(stages.train(state), scheduler, 6)


@pytest.mark.parametrize("scheduler", ["lambda", "sequential", "cyclic"])
def test_groups_may_change_places(tmp_path, scheduler):
    hp.save(tmp_path, stages.train(stages.stage(ALL_LAYERS, scheduler)))
    state = stages.stage(ALL_LAYERS[::-1], scheduler, scale=0.5)
    assert load(tmp_path, state) == ()
    stages.assert_unbroken(stages.train(state), scheduler, 6)


def test_a_list_that_may_or_may_not_go_by_group_is_noted(tmp_path):
    hp.save(tmp_path, stages.train(stages.stage(ALL_LAYERS, "own")))
    assert load(tmp_path, stages.stage(ALL_LAYERS, "own")) == ()
    (note,) = load(tmp_path, stages.stage(ALL_LAYERS[::-1], "own"))
    assert "wrong groups" in note


def test_a_new_group_keeps_its_own_rate(tmp_path):
    hp.save(tmp_path, stages.train(stages.stage([0], "lambda")))
    state = hp.load(tmp_path, stages.stage([1, 0], "lambda", scale=0.5), strict=False)
    assert state["scheduler"].base_lrs == [0.5 * 2 / 64, 1 / 64, 1 / 128]


def test_rates_that_one_group_cannot_hold_are_refused(tmp_path):
    hp.save(tmp_path, stages.train(stages.stage([0], "lambda")))
    model = stages.stage([0], "lambda")["model"]
    optimizer = optim.Adam(model.parameters(), 0.25)
    state = {"model": model, "optimizer": optimizer, "scheduler": stages.SCHEDULERS["lambda"](optimizer)}
    with pytest.raises(hp.HyperparError, match=r"different items of scheduler\..*leave the scheduler out"):
        hp.load(tmp_path, state, ignore="optimizer.hyperparameters")
    hp.load(tmp_path, state, ignore=["optimizer.hyperparameters", "scheduler"])
    assert stages.train(state, 1)["scheduler"].get_last_lr() == [0.125]


@pytest.mark.parametrize("scheduler", stages.SCHEDULERS)
@pytest.mark.parametrize("layers", [ALL_LAYERS, [4]])
def test_the_last_group_may_be_empty(tmp_path, scheduler, layers):
    """So it is in a model without biases, whose group for the parameters that do not decay has none."""

    def built(layers):
        state = stages.stage(layers, "lambda")
        groups = [{"params": group["params"], "lr": group["lr"]} for group in state["optimizer"].param_groups]
        optimizer = optim.Adam([*groups, {"params": []}])
        return state | {"optimizer": optimizer, "scheduler": stages.SCHEDULERS[scheduler](optimizer)}

    hp.save(tmp_path, stages.train(built(ALL_LAYERS)))
    state = hp.load(tmp_path, built(layers), strict=False)
    stages.assert_unbroken(stages.train(state), scheduler, 6)
