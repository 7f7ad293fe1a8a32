"""How a run starts while its directory has no steps."""

import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pytest

import hyperpar as hp
from hyperpar.errors import InvalidValueError


class Training(NamedTuple):
    params: dict
    count: int


@pytest.mark.parametrize("stored", [{"w": np.ones(2)}, {"state": {"params": {"w": np.ones(2)}, "count": 9}}])
def test_the_weights_may_lie_deeper_in_the_state(stored, tmp_path):
    hp.save(tmp_path / "start", stored)
    frozen = np.zeros(2)
    frozen.flags.writeable = False
    state = {"state": Training({"w": frozen}, count=0), "epoch": 3}
    start = hp.StartingPoint(tmp_path / "start", weights="state.params")
    loaded = hp.Checkpointer(tmp_path / "run").resume(state, start=start).state
    assert (loaded["state"].params["w"].tolist(), loaded["state"].count, loaded["epoch"]) == ([1, 1], 0, 3)


def test_a_name_that_leads_nowhere_shows_the_keys_there(tmp_path):
    hp.save(tmp_path / "start", {"w": np.ones(2)})
    start = hp.StartingPoint(tmp_path / "start", weights="state.weights")
    with pytest.raises(InvalidValueError, match=r"'state\.weights'.*\['params', 'count'\]"):
        hp.Checkpointer(tmp_path / "run").resume({"state": Training({"w": np.zeros(2)}, 0)}, start=start)


@pytest.mark.parametrize("name", ["epoch_3.pt", "ckpt-100", "last.pth", "epoch=3-loss=0.5.pt", "checkpoints"])
def test_a_fresh_start_beside_steps_of_an_unknown_tool_warns(name, tmp_path, caplog):
    hp.save(tmp_path / "elsewhere", {"w": np.ones(2)})
    (tmp_path / "run").mkdir()
    hp.convert(tmp_path / "elsewhere", tmp_path / "run" / name, to="hf")
    checkpoints = hp.Checkpointer(tmp_path / "run")
    assert checkpoints.resume({"w": np.zeros(2)}).step is None
    assert f"STARTING AFRESH, although {tmp_path / 'run'} holds {name}" in caplog.text

    resumed = checkpoints.resume({"w": np.zeros(2)}, start=hp.StartingPoint(tmp_path / "run" / name, everything=True))
    assert (resumed.state["w"].tolist(), resumed.report.notes) == ([1, 1], ())


def test_logs_and_pretrained_weights_are_no_cause_for_a_warning(tmp_path):
    hp.save(tmp_path / "elsewhere", {"w": np.ones(2)})
    hp.convert(tmp_path / "elsewhere", tmp_path / "run", to="hf")
    for name in ("rank0.log", "events.out.tfevents.1700000000", "resnet50.onnx"):
        (tmp_path / "run" / name).touch()
    resumed = hp.Checkpointer(tmp_path / "run").resume({"w": np.zeros(2)})
    assert (resumed.step, resumed.report.notes) == (None, ())


def test_a_run_of_our_own_imports_nothing_that_only_other_runs_need(tmp_path):
    program = """
import sys
import hyperpar as hp
for step in (1, 2):
    with hp.Checkpointer(sys.argv[1]) as checkpoints:
        checkpoints.save(step, checkpoints.resume({"count": 0}).state)
print([name for name in ("fsspec", "hyperpar.formats.deepspeed") if name in sys.modules])
"""
    result = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True, timeout=60)
    assert (result.stdout, result.stderr) == ("[]\n", "")
