"""verl's FSDP checkpoints, written on four ranks by `job_verl.py`."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import hyperpar as hp
from hyperpar.errors import DamagedError, MismatchError, UnsupportedFormatError
from hyperpar.testing import run_ranks
from tests.support.runs import command
from tests.support.their_runs import check_left_untouched, names_read_without_frameworks
from tests.tools import job_verl
from tests.tools.job_verl import KINDS, SAVED_STEP, Network, check_continues, train, trainer

STEP = f"global_step_{SAVED_STEP}"
TRACKER = "latest_checkpointed_iteration.txt"


def launch(phase, folder, world_size):
    outputs = run_ranks([sys.executable, job_verl.__file__, phase, folder], world_size, timeout=280)
    assert {output.split()[-1] for output in outputs} == {"passed"}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verl")
    launch("save", folder, 4)
    return folder


@pytest.fixture
def run(runs, tmp_path):
    return Path(shutil.copytree(runs / "fsdp2", tmp_path / "run"))


def fresh(kind="fsdp2"):
    return trainer(Network(kind, seed=1), kind)


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_continues_in_one_process(runs, kind):
    check_continues(runs / kind, kind)


def test_runs_continue_on_three_ranks(runs):
    launch("resume", runs, 3)


def test_fine_tuning_without_a_tracker_continues(runs):
    check_continues(runs / "fine_tuning", KINDS[-1])


def test_the_names_and_the_data_position_need_no_framework(runs):
    names = names_read_without_frameworks(runs / "fsdp1")
    assert {"model.head.weight", "optimizer.exp_avg.head.weight", "scheduler.last_epoch"} <= names
    contents = hp.read(runs / "fsdp1")
    assert contents["step"] == contents["data.batches"] == contents["data.loader._num_yielded"] == SAVED_STEP


def test_adam_continues_in_jax(runs):
    optax = pytest.importorskip("optax")
    contents = hp.read(runs / "fsdp1")
    weights = {name[6:]: np.zeros_like(contents[name]) for name in contents if name.startswith("model.")}
    trained = {name: array for name, array in weights.items() if not name.endswith("scale")}
    state = {"model": weights, "optimizer": optax.adamw(0.05).init(trained)}
    adam = hp.load(runs / "fsdp1", state)["optimizer"][0]
    assert adam.count == SAVED_STEP
    assert np.array_equal(adam.nu["head.weight"], contents["optimizer.exp_avg_sq.head.weight"])


def test_the_critic_loads_if_it_has_a_place_and_is_otherwise_named(runs, run, caplog):
    shutil.copytree(runs / "critic", run / STEP / "critic")
    state = fresh()
    hp.load(run, {"model": state["model"], "optimizer": state["optimizer"]})
    assert "critic" in caplog.text

    critic = fresh("fsdp1")
    hp.load(run, fresh() | {"critic": critic})
    unbroken = train(trainer(Network("fsdp1", seed=2), "fsdp1"), range(4))
    np.testing.assert_allclose(train(critic, range(1, 4)), unbroken[1:], rtol=2e-5)


def test_their_files_are_left_untouched(run):
    check_left_untouched(run, fresh(), SAVED_STEP)


@pytest.mark.parametrize("tracker", [b"2", b"2\r\n", b"\xef\xbb\xbf2\n"])
def test_unfinished_and_pruned_steps_are_passed_over(run, tracker):
    (run / TRACKER).write_bytes(tracker)
    shutil.copytree(run / STEP, run / "global_step_3")
    (run / "global_step_1").mkdir()
    shutil.copy(run / STEP / "data.pt", run / "global_step_1")
    (run / STEP / "actor/._model_world_size_4_rank_0.pt").write_bytes(b"\0")
    assert hp.Checkpointer(run).resume(fresh()).step == SAVED_STEP


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-50])])
def test_a_lost_rank_is_named_and_the_resume_falls_back(run, damage, caplog):
    shutil.copytree(run / STEP, run / "global_step_3")
    (run / TRACKER).write_text("3")
    damage(run / "global_step_3/actor/optim_world_size_4_rank_2.pt")
    with pytest.raises(DamagedError, match="optim_world_size_4_rank_2"):
        hp.load(run / "global_step_3", fresh())
    assert hp.Checkpointer(run).resume(fresh()).step == SAVED_STEP
    assert "optim_world_size_4_rank_2" in caplog.text


def test_a_file_of_another_rank_is_noticed(run):
    actor = run / STEP / "actor"
    shutil.copy(actor / "model_world_size_4_rank_0.pt", actor / "model_world_size_4_rank_1.pt")
    with pytest.raises(DamagedError, match="rank_1"):
        hp.load(run / STEP, fresh())


def test_one_ranks_file_is_not_the_model(runs):
    actor = runs / "fsdp1" / STEP / "actor"
    with pytest.raises(UnsupportedFormatError, match="give its directory"):
        hp.read(actor / "model_world_size_4_rank_0.pt")
    assert hp.read(actor)["model.head.weight"].shape == (7, 5)
    assert "one rank's slice" in command("inspect", actor / "optim_world_size_4_rank_0.pt").output


def test_what_is_not_read_is_listed(run):
    (run / STEP / "actor/lora_adapter").mkdir()
    (run / STEP / "actor/huggingface/model.safetensors").touch()
    output = " ".join(command("verify", run / STEP).output.split())
    assert "actor/lora_adapter is not read" in output
    assert "actor/huggingface/model.safetensors is not read" in output


def test_flat_arrays_that_do_not_fit_are_never_named(runs, tmp_path):
    run = Path(shutil.copytree(runs / "fsdp1", tmp_path / "run"))
    path = run / STEP / "actor/optim_world_size_4_rank_0.pt"
    saved = torch.load(path)
    saved["state"][1]["exp_avg"] = torch.zeros(99)
    torch.save(saved, path)
    assert not any(name.startswith("optimizer.") for name in hp.read(run))
    with pytest.raises(MismatchError, match="flat arrays"):
        hp.Checkpointer(run).resume(fresh())


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_run_of_megatron_workers_is_no_fresh_start(tmp_path):
    weights = tmp_path / STEP / "actor/dist_ckpt"
    dcp.save({"w": torch.ones(2)}, checkpoint_id=weights)
    torch.save({}, weights / "common.pt")
    (tmp_path / TRACKER).write_text(str(SAVED_STEP))
    with pytest.raises(UnsupportedFormatError, match="Megatron workers"):
        hp.Checkpointer(tmp_path).resume(fresh())
    state = {"model": {"w": torch.zeros(2)}}
    hp.Checkpointer(tmp_path / "new").resume(state, start=hp.StartingPoint(weights))
    assert state["model"]["w"].all()


def test_an_export_takes_the_config_from_the_actors_folder(runs, tmp_path):
    assert "config.json" in hp.convert(runs / "fsdp2", tmp_path / "out", to="hf", select="model").assets
