"""Checkpoints that the release wrote still open whole, and its runs go on."""

import json
import pprint
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

import hyperpar as hp
from hyperpar.checkpoint.rules import Rename, Transpose
from hyperpar.cli import main
from hyperpar.errors import DamagedError, MismatchError
from tests.fixtures.release_1 import contents
from tests.fixtures.release_1.contents import CUBE, ODD_KEYS, RUN, SHARDED, TABLE, run_state, sharded_state, split
from tests.support.world import run_world

OPTIMIZERS = sorted(SHARDED.with_name("optimizers").iterdir())


def command(*words):
    result = CliRunner().invoke(main, [*map(str, words), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def assert_same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)


def text(value):
    """Shows the types of keys, containers and arrays as well as their values, whatever the order of a dict's keys."""
    return pprint.pformat(value, sort_dicts=True)


def damage(checkpoint):
    file = min(checkpoint.glob("*.safetensors"))
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)


@pytest.fixture
def run(tmp_path):
    """A copy, since resuming may write to a run."""
    return shutil.copytree(RUN, tmp_path / "run")


@pytest.mark.parametrize("path", [SHARDED, RUN, *OPTIMIZERS], ids=lambda path: path.name)
def test_each_checkpoint_verifies_and_converts_unchanged(tmp_path, path):
    verdict = command("verify", path)
    assert (verdict["ok"], verdict["unchecked"]) == (True, None)
    hp.convert(path, tmp_path / "copy")
    assert command("diff", path, tmp_path / "copy")["identical"]


def test_the_names_that_the_release_showed_are_still_shown():
    released = json.loads(SHARDED.with_name("names.json").read_text())
    assert len(released) == len(OPTIMIZERS) + 2
    for path, names in released.items():
        stored = hp.read(SHARDED.parent / path)
        assert [name for name in names if name not in stored] == [], path


def test_read():
    stored = hp.read(SHARDED)
    assert_same(stored["model.head"], TABLE)
    assert_same(stored["model.same_cube"], CUBE)
    assert_same(stored["model.blocks.2.bias"], np.arange(3.0))
    assert_same(stored["empty.split"], np.zeros((4, 0), "float16"))
    assert [stored[f"odd.{key}"][0] for key in ODD_KEYS] == list(range(1, len(ODD_KEYS) + 1))
    assert stored["seed"] == [100, 101, 102, 103]
    assert_same(stored["noise"][3], np.full((2, 2), 3.5, "float32"))
    assert [own["rows"].tolist() for own in stored["buffer"]] == [[], [0], [0, 1], [0, 1, 2]]


def test_inspect_shows_ties_and_writers():
    tensors = command("inspect", SHARDED)["tensors"]
    ties = {name: tensor["tied_to"] for name, tensor in tensors.items() if "tied_to" in tensor}
    assert ties == {
        "model.same_cube": "model.cube",
        "model.blocks.1.bias": "model.blocks.0.bias",
        "model.blocks.2.bias": "model.blocks.0.bias",
    }
    assert tensors["model.embedding"]["ranks"] == [0, 1, 2]
    assert tensors["noise"]["per_rank"] == 4


@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.parametrize("world_size", [1, 3, 4])
def test_load(tmp_path, world_size, converted):
    path = SHARDED
    if converted:
        path = tmp_path / "converted"
        hp.convert(SHARDED, path)

    def load(rank):
        state = hp.load(path, sharded_state(rank, world_size, fresh=True))
        saved = sharded_state(rank, contents.SHARDED_WORLD_SIZE)
        assert_same(state["model"]["head"].local, split(TABLE, rank, world_size, dim=1).local)
        assert_same(state["model"]["same_cube"].local, split(CUBE, rank, world_size, dim=2).local)
        assert_same(state["model"]["blocks"][2]["bias"], np.arange(3.0))
        for key in ("odd", "odd_values", "lookalikes"):
            assert text(state[key]) == text(saved[key])
        for key in ("seed", "noise", "buffer"):
            assert text(state[key].value) == text(saved[key].value)
        assert state["empty"]["containers"] == saved["empty"]["containers"]
        assert text(state["history"].entries) == text(saved["history"].entries)

    run_world(world_size, load)


def test_an_alias_loads_alone_through_rules():
    rules = [Transpose("output", (2, 1, 0)), Rename("output", "model.same_cube")]
    state = hp.load(SHARDED, {"output": np.zeros_like(CUBE.T)}, rules=rules, strict=False)
    assert_same(state["output"], CUBE.T)


def test_per_rank_values_of_another_world_size_need_a_policy():
    with pytest.raises(MismatchError, match="4 ranks"):
        hp.load(SHARDED, {"seed": hp.PerRank(0)}, strict=False)
    total = hp.PerRank(0, resize=lambda seeds, rank, world_size: sum(seeds))
    assert hp.load(SHARDED, {"seed": total}, strict=False)["seed"].value == 406


def test_the_run_resumes_and_goes_on(run):
    def train(rank):
        with hp.Checkpointer(run, keep=2) as checkpoints:
            resumed = checkpoints.resume(run_state(0, rank, 2))
            assert_same(resumed.state["model"]["weight"].local, split(TABLE * 40, rank, 2, dim=1).local)
            checkpoints.save(50, run_state(50, rank, 2))
        return resumed.step, resumed.state["tokens"], resumed.state["cursor"].value

    assert run_world(2, train) == [(40, 40_000, 40), (40, 40_000, 41)]
    assert sorted(path.name for path in run.glob("step_*")) == ["step_000000040", "step_000000050"]
    assert_same(hp.read(run)["model.weight"], TABLE * 50)


def test_the_run_falls_back_past_a_damaged_step(run):
    damage(run / "step_000000040")
    with pytest.raises(DamagedError):
        hp.load(run / "step_000000040", run_state(0, 0, 1), ignore=["cursor"])
    with hp.Checkpointer(run) as checkpoints:
        resumed = checkpoints.resume(run_state(0, 0, 1))
    assert resumed.step == 30
    assert_same(resumed.state["model"]["weight"].local, TABLE * 30)


def test_a_released_checkpoint_is_overwritten_only_on_request(tmp_path):
    path = shutil.copytree(SHARDED, tmp_path / "sharded")
    with pytest.raises(FileExistsError):
        hp.save(path, {"weight": TABLE})
    hp.save(path, {"weight": TABLE}, overwrite=True)
    assert list(hp.read(path)) == ["weight"]
    assert not {file.name for file in SHARDED.glob("*.safetensors")} & {file.name for file in path.iterdir()}
