"""Runs of distributed checkpoints: torchtitan's, as PyTorch writes them, and hyper-parallel's."""

import pickle
import sys
from importlib.util import find_spec

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict

import hyperpar as hp
from hyperpar.errors import MismatchError
from hyperpar.testing import run_ranks
from tests.support.their_runs import check_left_untouched
from tests.tools.job_verl import SAVED_STEP, Network, check_continues, train, trainer

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def trained(kind):
    state = trainer(Network(kind, seed=0), kind)
    train(state, range(SAVED_STEP))
    return state


def save_as_torchtitan(folder, kind, step=SAVED_STEP):
    state = trained(kind)
    flat = StateDictOptions(flatten_optimizer_state_dict=True)
    others = {
        "optimizer": get_optimizer_state_dict(state["model"], state["optimizer"], options=flat),
        "lr_scheduler": state["scheduler"].state_dict(),
        "dataloader": {"dp_rank_0": pickle.dumps({"_num_yielded": 2}), "world_size": 1},
        "train_state": {"step": step, "ntokens_seen": 18},
    }
    dcp.save(state["model"].state_dict() | others, checkpoint_id=folder)


@pytest.mark.parametrize("kind", ["plain", "tied", "groups", "frozen"])
@pytest.mark.parametrize("step", [SAVED_STEP, torch.tensor(SAVED_STEP)])
def test_torchtitans_run_continues(tmp_path, kind, step):
    save_as_torchtitan(tmp_path / f"step-{SAVED_STEP}", kind, step)
    save_as_torchtitan(tmp_path / "step-9", kind)
    (tmp_path / "step-9/.metadata").unlink()
    check_continues(tmp_path, kind)


def test_torchtitans_checkpoint_has_both_its_own_names_and_hyperpars(tmp_path):
    save_as_torchtitan(tmp_path / "step-2", "plain")
    contents = hp.read(tmp_path / "step-2")
    moment = contents["optimizer.state.head.weight.exp_avg"]
    hp.convert(tmp_path / "step-2", tmp_path / "weights", select="model")
    assert np.array_equal(hp.read(tmp_path / "weights")["head.weight"], contents["head.weight"])

    optax = pytest.importorskip("optax")
    weights = {name: tensor.numpy() for name, tensor in Network("plain", seed=1).state_dict().items()}
    parameters = {name: array for name, array in weights.items() if not name.endswith("scale")}
    adam = hp.load(tmp_path, {"model": weights, "optimizer": optax.adamw(0.05).init(parameters)})["optimizer"][0]
    assert adam.count == SAVED_STEP
    assert np.array_equal(adam.mu["head.weight"], moment)


@pytest.mark.parametrize("name", ["step-2", "step_2", "checkpoint-2", "dcp-2", "iter_0000002"])
def test_a_run_of_plain_dcp_continues(tmp_path, name):
    state = trained("plain")
    saved = {"model": state["model"].state_dict(), "scheduler": state["scheduler"].state_dict()}
    saved["optimizer"] = get_optimizer_state_dict(state["model"], state["optimizer"])
    dcp.save(saved, checkpoint_id=tmp_path / name)
    check_continues(tmp_path, "plain")
    with pytest.raises(MismatchError):
        hp.Checkpointer(tmp_path).resume({"network": state["model"]})
    check_left_untouched(tmp_path, state, SAVED_STEP)


# Importing it here would pick its platform for the whole test process.
@pytest.mark.skipif(find_spec("hyper_parallel") is None, reason="hyper-parallel is not installed")
def test_what_hyper_parallel_itself_has_saved(tmp_path):
    job = [sys.executable, "-m", "tests.tools.job_hyper_parallel_save", tmp_path]
    run_ranks(job, 2, timeout=240, env={"HYPER_PARALLEL_PLATFORM": "torch"})
    for name in "together", "apart":
        state = {"rows": torch.zeros(8, 4), "columns": torch.zeros(8, 4), "whole": torch.zeros(3), "step": 0}
        state = hp.load(tmp_path / name, state)
        assert state["rows"].tolist() == state["columns"].tolist() == torch.arange(32).reshape(8, 4).tolist()
        assert (state["whole"].tolist(), state["step"]) == ([1, 1, 1], 7)
