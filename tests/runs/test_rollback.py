"""Going back to an earlier step."""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import hyperpar as hp
from hyperpar.checkpoint.naming import CosmosNaming
from hyperpar.errors import DamagedError, MismatchError, NotFoundError
from hyperpar.formats.run_record import RECORD_NAME
from hyperpar.formats.step_names import LATEST_POINTER, step_name
from hyperpar.storage import open_storage
from tests.support.puppets import Puppet, state_of
from tests.support.runs import blank, command, inspected, set_aside_stamps, steps_in, train
from tests.support.shards import data_files, rows
from tests.support.snippets import ROOT
from tests.support.world import run_world

STEPS = [100, 200, 300, 400, 500, 600]


def test_later_steps_are_set_aside_and_outlive_the_steps_that_replace_them(run):
    train(run, STEPS)
    with hp.Checkpointer(run, keep=1) as checkpoints:
        resumed = checkpoints.roll_back(blank(), step=300)
        assert (resumed.step, resumed.state["stamp"], hp.read(run)["stamp"]) == (300, 300, 300)
        assert "set aside" in resumed.report.notes[0]
        for step in (400, 500, 700):
            checkpoints.save(step, state_of(step + 1, step))
    assert (steps_in(run), set_aside_stamps(run)) == ([700], [400, 500, 600])
    assert [found["step"] for found in inspected(run)["rollbacks"]] == [300]


def test_a_script_that_is_run_again_resumes_but_the_command_always_acts(run):
    train(run, [300, 400])
    for expected_step in (300, 310):
        with Puppet(run) as job:
            reply = job.ask("roll_back", 300)
            assert reply.value[0] == expected_step
            job.do("save", expected_step + 10, expected_step + 10)
    assert "rolled back to step 300 before" in reply.warnings[0]
    result = json.loads(command("rollback", run, 300, "--json").stdout)
    assert [hp.read(found["path"])["stamp"] for found in result["set_aside"]] == [310, 320]
    assert hp.Checkpointer(run).resume(blank()).step == 300


def test_a_rollback_to_the_latest_step_counts_as_done(tmp_path):
    train(tmp_path, [300])
    with Puppet(tmp_path) as job:
        job.do("roll_back", 300)
        job.do("save", 400)
    assert hp.Checkpointer(tmp_path).roll_back(blank(), 300).step == 400


def test_the_command_stops_a_running_job_which_then_resumes_from_there(run):
    with Puppet(run) as job:
        for step in (300, 400):
            job.do("save", step, step)
        job.do("begin_save", 500)
        assert "1 step set aside" in command("rollback", run, 300).stdout
        reply = job.ask("end_save")
        assert (reply.outcome, "rolled back to step 300" in reply.value) == ("MismatchError", True)
        assert job.do("resume") == (300, 300)
        job.do("save", 310)
    assert steps_in(run) == [300, 310]


def test_ranks_roll_back_onto_another_world(tmp_path):
    def state_at(step, rank, size):
        return {"weight": rows(np.full((6, 2), step), rank, size)}

    def first(rank):
        with hp.Checkpointer(tmp_path) as checkpoints:
            for step in (1, 2, 3):
                checkpoints.save(step, state_at(step, rank, 3))

    def second(rank):
        with hp.Checkpointer(tmp_path) as checkpoints:
            resumed = checkpoints.roll_back(state_at(0, rank, 2), 1)
            checkpoints.save(2, state_at(20, rank, 2))
        return resumed.state["weight"].local.tolist()

    run_world(3, first)
    assert run_world(2, second) == [[[1, 1]] * 3] * 2
    assert hp.read(tmp_path)["weight"].tolist() == [[20, 20]] * 6


@pytest.mark.parametrize("file_system", ["ordinary", "no rename", "no rename or link"])
def test_a_crash_at_any_moment_leaves_the_run_before_or_after_the_rollback(tmp_path, monkeypatch, file_system):
    def refuse(*arguments):
        raise OSError(38, "Function not implemented")

    train(tmp_path / "original", [1, 2, 3])
    for name in {"ordinary": [], "no rename": ["rename"], "no rename or link": ["rename", "link"]}[file_system]:
        monkeypatch.setattr(os, name, refuse)
    latest_steps = []
    for moment in itertools.count():
        run = shutil.copytree(tmp_path / "original", tmp_path / str(moment))
        with Puppet(run) as person:
            reply = person.ask("command", "rollback", 1, crash_at=moment)
        latest_steps.append(hp.read(run)["step"])
        train(run, [4])
        assert (steps_in(run), set_aside_stamps(run)) == ([1, 4], [2, 3]) or latest_steps[-1] == 3
        assert steps_in(run) == [1, 2, 3, 4] or latest_steps[-1] == 1
        if reply.outcome == "ok":
            break
    assert latest_steps == sorted(latest_steps, reverse=True)
    assert set(latest_steps) == {3, 1}


def test_a_step_that_cannot_be_loaded_changes_nothing(tmp_path):
    train(tmp_path, [1, 2, 3])
    data_files(tmp_path / step_name(2))[0].unlink()
    checkpoints = hp.Checkpointer(tmp_path)
    with pytest.raises(DamagedError):
        checkpoints.roll_back(blank(), 2)
    with pytest.raises(MismatchError):
        checkpoints.roll_back({"other": 1}, 1)
    with pytest.raises(NotFoundError, match="The nearest that it has are 1, 2, 3"):
        checkpoints.roll_back(blank(), 7)
    for arguments in ([tmp_path, 2], [tmp_path, 7], [tmp_path / "typo", 1], [tmp_path / step_name(1), 1]):
        assert command("rollback", *arguments).exit_code == 2
    assert (steps_in(tmp_path), inspected(tmp_path)["rollbacks"]) == ([1, 2, 3], [])
    assert not (tmp_path / "typo").exists()


def test_a_rollback_is_undone_as_its_error_says(tmp_path):
    train(tmp_path, [1, 2, 3])
    command("rollback", tmp_path, 1)
    path = inspected(tmp_path)["set_aside"][-1]["path"]
    assert f"set aside as {path}" in command("rollback", tmp_path, 3).output
    shutil.move(path, tmp_path / step_name(3))
    assert command("rollback", tmp_path, 3).exit_code == 0
    resumed = hp.Checkpointer(tmp_path).resume(blank())
    assert (resumed.step, resumed.report.notes) == (3, ())


def test_a_rollback_outlives_the_record_and_a_partial_copy_of_it(tmp_path):
    train(tmp_path, [1, 2])
    command("rollback", tmp_path, 1)
    train(tmp_path, [2, 3])
    for file in (tmp_path / RECORD_NAME).rglob("*.done"):
        file.unlink()
    assert hp.read(tmp_path)["step"] == 3
    for _ in range(3):
        shutil.rmtree(tmp_path / RECORD_NAME)
        command("rollback", tmp_path, 1)
        assert hp.read(tmp_path)["step"] == 1
        train(tmp_path, [2])
    assert sorted(set_aside_stamps(tmp_path)) == [2, 2, 2, 2, 3]


def test_links_and_other_files_go_with_their_steps(tmp_path):
    run = tmp_path / "run"
    train(tmp_path / "base", [3])
    train(run, [1, 2])
    (run / step_name(2) / "notes.txt").write_text("mine")
    (run / step_name(3)).symlink_to(f"../base/{step_name(3)}")
    command("rollback", run, 1)
    assert set_aside_stamps(run) == [2, 3]
    assert "notes.txt" in open_storage(inspected(run)["set_aside"][0]["path"]).names()
    assert hp.read(tmp_path / "base")["stamp"] == 3


def test_a_run_at_any_url_rolls_back():
    run = f"memory://rollback/{os.urandom(4).hex()}"
    with hp.Checkpointer(run) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, state_of(step, step))
        checkpoints.roll_back(blank(), 1)
    assert (steps_in(run), set_aside_stamps(run)) == ([1], [2])


def test_a_run_under_cosmos_names_rolls_back(tmp_path):
    def checkpointer():
        return hp.Checkpointer(tmp_path, naming=CosmosNaming(hp.get_platform("numpy")))

    def state_at(mark):
        return {"model": {"weight": np.full(2, float(mark))}}

    with checkpointer() as checkpoints:
        for step in (1, 2, 3):
            checkpoints.save(step, state_at(step), metric=step)
    assert [(found["metric"], found["health"]) for found in inspected(tmp_path)["steps"]][-1] == (3.0, "finite")
    assert command("rollback", tmp_path, 2).exit_code == 0
    with checkpointer() as checkpoints:
        assert checkpoints.roll_back(state_at(0), 1).state["model"]["weight"].tolist() == [1, 1]
        checkpoints.save(2, state_at(20))
    assert hp.read(tmp_path)["model.weight"].tolist() == [20, 20]
    assert [hp.read(found["path"])["model.weight"][0] for found in inspected(tmp_path)["set_aside"]] == [3, 2]

    for mark in (21, 22):
        shutil.rmtree(tmp_path / RECORD_NAME)
        (tmp_path / LATEST_POINTER).unlink()
        assert command("rollback", tmp_path, 1).exit_code == 0
        with checkpointer() as checkpoints:
            checkpoints.resume(state_at(0))
            checkpoints.save(2, state_at(mark))
    marks = [hp.read(found["path"])["model.weight"][0] for found in inspected(tmp_path)["set_aside"]]
    assert sorted(marks) == [2, 3, 20, 21]

    for file in tmp_path.glob("iter_000000002*"):
        shutil.copy(file, file.with_name(file.name.replace("002", "005")))
    (tmp_path / LATEST_POINTER).write_text("iter_000000005.pt")
    with pytest.raises(MismatchError, match="has the name of step 5, but was saved as step 2"):
        checkpointer().resume(state_at(0))


@pytest.mark.parametrize("way", ["start", "start everything", "pointer", "pointer by number", "delete", "load"])
def test_the_other_ways_back_name_the_one_that_works(tmp_path, caplog, way):
    train(tmp_path, STEPS)
    checkpoints = hp.Checkpointer(tmp_path)
    target = tmp_path / step_name(300)
    start = {"start": target, "start everything": hp.StartingPoint(target, everything=True)}.get(way)
    if way.startswith("pointer"):
        (tmp_path / LATEST_POINTER).write_text(step_name(300) if way == "pointer" else "300\n")
    if way == "delete":
        for step in (400, 500, 600):
            shutil.rmtree(tmp_path / step_name(step))

    if way == "load":
        with pytest.raises(FileExistsError, match="hyperpar rollback"):
            checkpoints.save(310, hp.load(target, blank()))
    else:
        resumed = checkpoints.resume(blank(), start=start)
        assert resumed.step == (300 if way == "delete" else 600)
        assert "hyperpar rollback" in caplog.text
        assert "roll_back" in resumed.report.notes[0]

    assert command("rollback", tmp_path, 300).exit_code == 0
    resumed = checkpoints.resume(blank(), start=start)
    assert (resumed.step, resumed.report.notes) == (300, ())


ROUNDS_PROGRAM = """
import hyperpar as hp
from hyperpar.cli import main

for step in (1, 2, 3):
    hp.save(f"run/round-{step}", {"step": step})
    open(f"run/round-{step}/DONE", "w").close()
main(["rollback", "run", "1"], standalone_mode=False)
assert hp.read("run")["step"] == 1
for step in (2, 3):
    with hp.Checkpointer("run", keep=1) as checkpoints:
        assert checkpoints.resume({"step": 0}).step == step - 1
        checkpoints.save(step, {"step": -step})
    assert hp.read("run")["step"] == -step
assert hp.Checkpointer("run").roll_back({"step": 0}, 1).step == 3
main(["rollback", "run", "1"], standalone_mode=False)
assert hp.Checkpointer("run").resume({"step": 0}).report.notes == ()
"""


def test_another_tools_steps_are_set_aside_where_they_lie(tmp_path, install):
    section = (ROOT / "docs" / "plugins.md").read_text().partition("\n## Run directories\n")[2]
    install("rounds", re.search(r"```python\n(.*?)```", section, re.DOTALL)[1])
    subprocess.run([sys.executable, "-c", ROUNDS_PROGRAM], cwd=tmp_path, check=True, timeout=60)
    listing = inspected(tmp_path / "run")
    assert [found["path"] for found in listing["steps"]] == [str(tmp_path / "run" / "round-1")]
    assert sorted(hp.read(found["path"])["step"] for found in listing["set_aside"]) == [-3, 2, 3]
    assert command("rollback", tmp_path / "run", 2).exit_code == 0
    assert hp.read(tmp_path / "run")["step"] == 2
