"""Runs that `Model.train` wrote with `ModelCheckpoint` continue under hyperpar."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import mindspore as ms
import numpy as np
import psutil
import pytest

import hyperpar as hp
from hyperpar.formats.mindspore_runs.finding import find_mindspore_steps
from hyperpar.storage import open_storage
from tests.plugins.mindspore import training
from tests.plugins.mindspore.training import build, saving, train
from tests.support.ports import quiet_port


@pytest.fixture(scope="module")
def unbroken():
    return train(build(), 3)


def resume(directory, state=None, **options):
    with hp.Checkpointer(directory) as checkpoints:
        return checkpoints.resume(state or build(seed=1), **options)


def contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("net*")}


def notes(resumed):
    return "\n".join(resumed.report.notes)


@pytest.mark.parametrize(
    "options",
    [
        {"crc_check": True},
        {"format": "safetensors", "append_info": ["epoch_num", "step_num", {"best": 0.5}]},
        {"append_info": ["step_num", {"note": "text", "flag": True}], "async_save": "thread"},
    ],
)
def test_the_run_continues_in_mid_epoch_and_its_files_stay(tmp_path, unbroken, options):
    train(build(), 2, saving(tmp_path, **options), fail_after=11)
    (tmp_path / "net-2_6.tmp").write_bytes(b"\n")
    (tmp_path / "._net-2_6.ckpt").write_bytes(b"\0")
    before = contents(tmp_path)
    state = build(seed=1)
    with hp.Checkpointer(tmp_path, keep=1) as checkpoints:
        resumed = checkpoints.resume(state)
        assert resumed.step == 8
        assert len(resumed.report.notes) == 1  # on what the state has no place for
        assert train(state, 3, step=resumed.step) == unbroken[8:]
        checkpoints.save(18, state)
        checkpoints.save(19, state)
    assert resume(tmp_path).step == 19
    assert contents(tmp_path) == before


def test_the_names_the_step_and_the_position(tmp_path):
    state = build()
    train(state, 2, saving(tmp_path))
    assert sorted(path.name for path in tmp_path.glob("*.ckpt")) == ["net-1_4.ckpt", "net-2_2.ckpt", "net-2_6.ckpt"]
    stored = hp.read(tmp_path / "net-2_2.ckpt")
    assert (stored["step"], stored["data.epoch"], stored["data.batches"], stored["optimizer.step.0.bias"]) == (
        8,
        1,
        2,
        8,
    )
    latest = hp.read(tmp_path)
    assert latest["step"] == 12
    for name in ("optimizer.exp_avg.0.weight", "moment1.0.weight"):
        np.testing.assert_array_equal(latest[name], state["optimizer"].moment1[0].asnumpy())
    assert hp.load(tmp_path, build() | {"step": 0, "data": {"epoch": 0}})["data"] == {"epoch": 2}
    start = hp.StartingPoint(tmp_path / "net-2_2.ckpt", everything=True)
    assert resume(tmp_path / "new", start=start).step == 8


def test_a_convert_to_mindspore_keeps_mindspores_names(tmp_path):
    train(build(), 1, saving(tmp_path))
    hp.convert(tmp_path / "net-1_4.ckpt", tmp_path / "copy.ckpt", to="mindspore")
    assert (
        ms.load_checkpoint(str(tmp_path / "copy.ckpt")).keys()
        == ms.load_checkpoint(str(tmp_path / "net-1_4.ckpt")).keys()
    )


def test_a_rerun_that_continued_has_its_true_step(tmp_path, unbroken):
    train(build(), 2, saving(tmp_path, append_info=["step_num"]), fail_after=9)
    state = build(seed=1)
    ms.load_param_into_net(state["optimizer"], ms.load_checkpoint(str(tmp_path / "net-2_2.ckpt")))
    train(state, 3, saving(tmp_path, append_info=["step_num"]), step=8, fail_after=6)
    resumed = resume(tmp_path)
    assert (resumed.step, Path(resumed.path).name) == (12, "net_1-2_4.ckpt")
    assert "step_num gives 4" in notes(resumed)
    assert train(resumed.state, 3, step=12) == unbroken[12:]


def test_a_rerun_from_the_start_replaces_the_earlier_run(tmp_path):
    train(build(), 2, saving(tmp_path))
    train(build(), 1, saving(tmp_path), fail_after=5)
    resumed = resume(tmp_path)
    assert (resumed.step, Path(resumed.path).name) == (4, "net_1-1_4.ckpt")
    assert "passed over: net-2_6.ckpt" in notes(resumed)


def test_a_breakpoint_counts_only_finished_steps(tmp_path, unbroken):
    train(build(), 2, saving(tmp_path, exception_save=True, append_info=["step_num"]), fail_after=10)
    resumed = resume(tmp_path)
    assert (resumed.step, Path(resumed.path).name) == (10, "net-2_5_breakpoint.ckpt")
    assert train(resumed.state, 3, step=10) == unbroken[10:]


@pytest.mark.parametrize("size", [0, 100])
def test_a_damaged_file_is_passed_over_with_a_warning(tmp_path, size):
    train(build(), 2, saving(tmp_path))
    latest = tmp_path / "net-2_6.ckpt"
    latest.chmod(0o600)
    os.truncate(latest, size)
    resumed = resume(tmp_path)
    assert resumed.step == 8
    assert "passed over step 12" in notes(resumed)


def test_a_run_of_weights_alone_is_no_fresh_start(tmp_path):
    state = build()
    train(state, 2, saving(tmp_path, saved_network=state["model"]))
    assert "0.weight" in list(hp.read(tmp_path))
    with pytest.raises(hp.HyperparError, match=r"(?s)optimizer.*missing.*ignore="):
        resume(tmp_path)
    resumed = resume(tmp_path, ignore=["optimizer"])
    assert resumed.step == 12
    assert "step 12 is a GUESS" in notes(resumed)


def test_two_prefixes_are_an_error_with_a_remedy(tmp_path):
    train(build(), 1, saving(tmp_path / "run", "generator"), saving(tmp_path / "run", "critic"))
    with pytest.raises(hp.HyperparError, match="several prefixes"):
        resume(tmp_path / "run")
    start = hp.StartingPoint(tmp_path / "run" / "critic-1_6.ckpt", everything=True)
    assert resume(tmp_path / "new", start=start).step == 6


def test_a_run_whose_training_cell_renamed_everything(tmp_path, unbroken):
    """MindSpore does that if two Parameters have one name."""

    def with_clash(seed):
        state = build(seed)
        state["model"].count = ms.Parameter(ms.Tensor([1.0, 2.0]), name="global_step", requires_grad=False)
        return state

    train(with_clash(0), 2, saving(tmp_path), fail_after=9)
    assert "optimizer.global_step" in hp.read(tmp_path)
    resumed = resume(tmp_path, with_clash(1))
    assert resumed.step == 8
    assert train(resumed.state, 3, step=8) == unbroken[8:]


def test_a_long_run_is_listed_without_opening_every_file(tmp_path):
    train(build(), 3, saving(tmp_path, save_checkpoint_steps=1, keep_checkpoint_max=100))
    storage = open_storage(tmp_path)
    assert sorted(found.step for found in find_mindspore_steps(storage, storage.names())) == list(range(1, 19))
    assert 0 < storage.traffic.totals().bytes_read < 12 * (tmp_path / "net-1_1.ckpt").stat().st_size


def test_pretrained_weights_are_no_run(tmp_path):
    ms.save_checkpoint(build()["model"], str(tmp_path / "pretrained.ckpt"))
    assert resume(tmp_path).step is None


def test_pretrained_weights_under_a_steps_name_are_no_run(tmp_path, caplog):
    pretrained = build(seed=5)["model"]
    ms.save_checkpoint(pretrained, str(file := tmp_path / "resnet-90_625.ckpt"))
    resumed = resume(tmp_path, start=file)
    assert resumed.step is None
    assert "STARTING AFRESH" not in caplog.text
    assert (resumed.state["model"].layers[0].weight == pretrained.layers[0].weight).all()
    assert resume(tmp_path).step is None
    assert f"STARTING AFRESH, although {tmp_path} holds {file.name}" in caplog.text

    train(build(), 1, saving(tmp_path))
    resumed = resume(tmp_path)
    assert resumed.step == 6
    assert f"{file.name} is not read" in notes(resumed)


def test_a_whole_state_under_another_name_is_a_start_or_a_warning(tmp_path, caplog):
    train(build(), 1, saving(tmp_path))
    assert "ALL OF IT WAS LOADED, as step 6" in notes(resume(tmp_path, start=tmp_path / "net-1_6.ckpt"))
    (run := tmp_path / "run").mkdir()
    shutil.copy(tmp_path / "net-1_4.ckpt", run / "net-1.ckpt")
    assert resume(run, start=run / "net-1.ckpt").step is None
    assert "STARTING AFRESH" not in caplog.text
    shutil.copy(tmp_path / "net-1_6.ckpt", run / "net-2.ckpt")
    assert resume(run).step is None
    assert f"STARTING AFRESH, although {run} holds net-1.ckpt, net-2.ckpt" in caplog.text


def test_an_encrypted_run_is_no_fresh_start(tmp_path):
    train(build(), 1, saving(tmp_path, enc_key=b"0123456789abcdef"))
    with pytest.raises(hp.HyperparError, match="encrypted"):
        resume(tmp_path)


def test_it_is_read_without_a_framework_and_at_a_url(tmp_path):
    train(build(), 2, saving(tmp_path))
    code = f"""
import pathlib, sys, fsspec, hyperpar as hp
for path in pathlib.Path({str(tmp_path)!r}).iterdir():
    fsspec.filesystem("memory").pipe(f"/run/rank_0/{{path.name}}", path.read_bytes())
assert hp.read("memory://run")["step"] == 12
assert not {{"mindspore", "torch", "jax", "google.protobuf"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=100)


def test_between_one_process_and_two_ranks_under_msrun(tmp_path, unbroken):
    train(build(), 2, saving(tmp_path / "alone"), fail_after=9)
    folder = Path(sys.executable).parent
    command = [folder / "msrun", "--worker_num=2", "--local_worker_num=2", "--join=True", "--master_addr=127.0.0.1"]
    command += [f"--master_port={quiet_port()}", "--log_dir=logs", training.__file__, tmp_path]
    env = os.environ | {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}", "MS_WORKER_IP": "127.0.0.1"}
    with subprocess.Popen(command, cwd=tmp_path, env=env, start_new_session=True) as msrun:
        try:
            assert msrun.wait(300) == 0
        except subprocess.TimeoutExpired:
            for process in [*psutil.Process(msrun.pid).children(recursive=True), msrun]:
                process.kill()
            raise

    by_rank = [json.loads((tmp_path / f"losses-{rank}.json").read_text()) for rank in range(2)]
    np.testing.assert_allclose(np.mean(by_rank, axis=0), unbroken[8:], rtol=1e-4)
    for name in ("replicas", "deduplicated"):
        resumed = resume(tmp_path / name)
        assert resumed.step == 8
        np.testing.assert_allclose(train(resumed.state, 3, step=8), unbroken[8:], rtol=1e-4)

    (tmp_path / "replicas/rank_1/net-2_2.ckpt").unlink()
    resumed = resume(tmp_path / "replicas")
    assert resumed.step == 4
    assert "rank_1/net-2_2.ckpt is missing" in notes(resumed)
    shutil.rmtree(tmp_path / "replicas/rank_0")
    with pytest.raises(hp.HyperparError, match=r"rank_0/net-1_4\.ckpt is missing"):
        resume(tmp_path / "replicas")
