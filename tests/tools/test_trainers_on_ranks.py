"""Runs that the Trainer and Lightning write on two ranks continue on three."""

import json
import shutil
import sys
from pathlib import Path

import peft
import pytest
import torch

import hyperpar as hp
from hyperpar.errors import DamagedError
from hyperpar.testing import run_ranks
from tests.tools.small_llama import GLOBAL_BATCH, SAVED_STEP, make_model, make_optimizer

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("trainers")
    environment = {"DS_ACCELERATOR": "cpu", "HOME": str(tmp_path_factory.mktemp("home"))}
    run_ranks([sys.executable, HERE / "job_trainers.py", root], 2, timeout=240, env=environment)
    return root


@pytest.mark.timeout(480)
def test_the_losses_are_those_of_an_unbroken_run(runs, tmp_path):
    unbroken = json.loads((runs / "losses.json").read_text())
    copies = [shutil.copytree(runs / name, tmp_path / name) for name in unbroken]
    theirs = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    output = run_ranks([sys.executable, HERE / "job_trainers_continued.py", *copies], 3, timeout=220)[0]
    continued = json.loads(output)
    for name, losses in unbroken.items():
        assert continued[name] == pytest.approx(losses[SAVED_STEP:], rel=1e-5), name
    assert {path: path.read_bytes() for path in theirs} == theirs


@pytest.mark.parametrize("name", ["trainer", "trainer_zero_3"])
def test_the_position_in_the_data_counts_all_ranks(runs, name):
    stored = hp.read(runs / name)
    position = [stored[key] for key in ("step", "data.epoch", "data.batches", "data.epoch_samples")]
    assert position == [SAVED_STEP, 1, 2, GLOBAL_BATCH]


def test_a_missing_file_of_deepspeed_is_named(runs, tmp_path):
    step = shutil.copytree(runs / "trainer_zero_3" / f"checkpoint-{SAVED_STEP}", tmp_path / f"checkpoint-{SAVED_STEP}")
    (lost,) = step.glob("*/zero_pp_rank_1_*optim_states.pt")
    lost.unlink()
    with pytest.raises(DamagedError, match=lost.name):
        hp.Checkpointer(tmp_path).resume({"model": make_model(seed=1)})
    with pytest.raises(DamagedError, match=lost.name):
        hp.load(step, {"model": make_model(seed=1)})


def test_a_sharded_lightning_checkpoint_keeps_the_names_of_its_dcp_files(runs):
    (step,) = (runs / "lightning_sharded").glob(f"*step={SAVED_STEP}.ckpt")
    model = make_model(seed=1)
    hp.load(step, {"state_dict": {"net": model}}, ignore=["optimizer_0"])
    assert (model.lm_head.weight.detach().numpy() == hp.read(step)["model.net.lm_head.weight"]).all()


def test_lora_under_deepspeed_leaves_the_frozen_tied_weight(runs):
    model = peft.get_peft_model(make_model(seed=0), peft.LoraConfig(r=2))
    state = {"model": hp.Trainable(model), "optimizer": make_optimizer(model.parameters())}
    resumed = hp.Checkpointer(runs / "lora_zero_2").resume(state)
    published = peft.PeftModel.from_pretrained(make_model(seed=0), resumed.path)
    torch.testing.assert_close(model.state_dict(), published.state_dict(), rtol=0, atol=0)
