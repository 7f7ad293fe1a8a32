"""Every reader takes the same step for a run's latest, and `inspect` lists them all."""

import json
import os
import shutil
import time

import pytest

import hyperpar as hp
from hyperpar.errors import DamagedError, MismatchError
from hyperpar.formats.native.manifest import MANIFEST_NAME
from hyperpar.formats.native.reader import NativeReader
from hyperpar.formats.step_names import step_name
from tests.support.puppets import Puppet
from tests.support.runs import blank, command, inspected, set_aside_stamps, steps_in, train
from tests.support.shards import data_files, flip_bit

DAMAGE = {
    "a flipped bit": lambda folder: flip_bit(data_files(folder)[0], data_files(folder)[0].read_bytes().index(b"i@")),
    "a lost file": lambda folder: data_files(folder)[0].unlink(),
    "a lost manifest": lambda folder: (folder / MANIFEST_NAME).unlink(),
    "a cut manifest": lambda folder: os.truncate(folder / MANIFEST_NAME, 40),
    "a lost directory": shutil.rmtree,
}


def step_of_each_reader(run, scratch):
    command("convert", run, scratch, "--to", "hyperpar")
    return {
        hp.Checkpointer(run).resume(blank()).step,
        hp.load(run, blank())["step"],
        hp.read(run)["step"],
        hp.read(scratch)["step"],
        inspected(run)["latest_step"],
        hp.read(json.loads(command("verify", run, "--json").stdout)["path"])["step"],
    }


@pytest.mark.parametrize("damage", DAMAGE)
def test_readers_agree_around_a_damaged_step(tmp_path, caplog, damage):
    run = tmp_path / "run"
    train(run, [100, 200])
    DAMAGE[damage](run / step_name(200))
    assert hp.load(run, blank())["step"] == 100
    assert "PASSING OVER" in caplog.text
    assert command("verify", run).exit_code == 1
    if damage == "a flipped bit":  # only a reader that reads all the data can see that, and tell the others
        hp.Checkpointer(run).resume(blank())
    assert step_of_each_reader(run, tmp_path / "before") == {100}
    assert inspected(run)["steps"][-1]["health"] in ("damaged", "unfinished")

    train(run, [150])
    assert step_of_each_reader(run, tmp_path / "after") == {150}
    assert command("verify", run).exit_code == 0
    assert command("diff", run, run / step_name(150)).exit_code == 0


def test_a_later_job_knows_that_a_step_was_found_damaged(tmp_path):
    train(tmp_path, [100, 200])
    DAMAGE["a flipped bit"](tmp_path / step_name(200))
    train(tmp_path, [300])
    train(tmp_path, [400], keep=3)
    health = [(found["step"], found["health"]) for found in inspected(tmp_path)["steps"]]
    assert health == [(100, "finite"), (200, "damaged"), (300, "finite"), (400, "finite")]


def test_a_step_that_has_been_repaired_is_the_latest_again(tmp_path):
    run = tmp_path / "run"
    train(run, [100, 200])
    shutil.copytree(run / step_name(200), tmp_path / "copy")
    DAMAGE["a flipped bit"](run / step_name(200))
    assert hp.Checkpointer(run).resume(blank()).step == 100
    shutil.copytree(tmp_path / "copy", run / step_name(200), dirs_exist_ok=True)
    assert inspected(run)["steps"][-1]["health"] == "finite"
    assert step_of_each_reader(run, tmp_path / "after") == {200}
    train(run, [300], keep=2)
    assert steps_in(run) == [200, 300]


def test_a_step_under_anothers_name_is_an_error_that_gives_both_numbers(tmp_path):
    train(tmp_path, [100, 200])
    copy = shutil.copytree(tmp_path / step_name(100), tmp_path / step_name(500))
    message = "has the name of step 500, but was saved as step 100"
    checkpoints = hp.Checkpointer(tmp_path)
    for call in (checkpoints.resume, lambda state: hp.load(tmp_path, state), lambda _: hp.read(tmp_path)):
        with pytest.raises(MismatchError, match=message):
            call(blank())
    with pytest.raises(FileExistsError, match=message):
        checkpoints.save(300, blank())
    for path in (tmp_path, copy):
        result = command("verify", path)
        assert (result.exit_code, message in result.stdout) == (1, True)
    result = command("inspect", tmp_path)
    assert (result.exit_code, "misnamed" in result.stdout) == (2, True)

    command("rollback", tmp_path, 200)
    assert (checkpoints.resume(blank()).step, set_aside_stamps(tmp_path)) == (200, [100])


@pytest.mark.parametrize("change", ["pruned", "replaced"])
def test_a_step_that_goes_while_it_is_open_is_not_called_damaged(run, change):
    with Puppet(run, keep=1) as trainer:
        trainer.do("save", 10)
        stored = hp.read(run)
        trainer.do("save", 20 if change == "pruned" else 10)
    with pytest.raises(DamagedError, match=f"was {change}.* after it was opened") as raised:
        stored["weight"]
    assert "damaged" not in str(raised.value).replace(run, "")


def test_a_load_whose_step_is_pruned_takes_the_newer_one(tmp_path, monkeypatch, caplog):
    with Puppet(tmp_path, keep=1) as trainer:
        trainer.do("save", 10)
        check_files = NativeReader.check_files

        def prune_first(*arguments):
            if steps_in(tmp_path) == [10]:
                trainer.do("save", 20)
            check_files(*arguments)

        monkeypatch.setattr(NativeReader, "check_files", prune_first)
        assert (hp.load(tmp_path, blank())["step"], caplog.text) == (20, "")


def test_inspect_lists_a_runs_steps(run):
    started = time.time()
    with Puppet(run, keep_best=1) as job:
        for step, is_finite, metric in ((1, True, 0.25), (2, False, float("nan")), (3, True, None), (4, True, None)):
            job.do("save", step, is_finite=is_finite, metric=metric)
    command("rollback", run, 3)

    listing = inspected(run)
    rows = [(found["step"], found["bytes"], found["metric"], found["health"]) for found in listing["steps"]]
    assert rows == [(1, 64, 0.25, "finite"), (2, 64, "nan", "non-finite"), (3, 64, None, "finite")]
    assert all(started <= found["time"] <= time.time() for found in listing["steps"])
    assert (listing["latest_step"], listing["best_step"], listing["values"]["step"]) == (3, 1, 3)

    lines = [" ".join(line.split()) for line in command("inspect", run).stdout.splitlines()]
    for ending in ("64 B 0.25 finite best", "64 B finite latest", f"finite {listing['set_aside'][0]['path']}"):
        assert any(line.endswith(ending) for line in lines), lines
    assert "step 2: there is a NaN or +inf in weight" in lines
