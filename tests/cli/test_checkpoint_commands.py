import json

import numpy as np
import pytest
from click.testing import CliRunner

import hyperpar as hp
from hyperpar.cli import main
from hyperpar.formats.native.manifest import MANIFEST_NAME
from tests.support.shards import data_files, flip_bit, rows
from tests.support.world import run_world

WEIGHT = np.arange(24, dtype=np.float32).reshape(4, 6)


def run(*arguments):
    return CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)


@pytest.fixture
def saved(tmp_path):
    def save(rank):
        shard = rows(WEIGHT, rank, 2)
        hp.save(tmp_path / "a", {"w": shard, "tied": shard, "loss": float("nan")})

    run_world(2, save)
    return tmp_path / "a"


def test_inspect(saved):
    text = run("inspect", saved, "--boxes").stdout
    for part in ("2 tensors, 96 B; 1 value", "[4, 6]", "2 boxes from ranks 0-1", "tied to w", "[2:4, 0:6] in data-"):
        assert part in text
    result = json.loads(run("inspect", saved, "--json").stdout)
    assert result["tensors"]["w"] == {"shape": [4, 6], "dtype": "float32", "bytes": 96, "ranks": [0, 1]}


def test_inspect_tells_each_ranks_own_values_from_tensors(tmp_path):
    run_world(2, lambda rank: hp.save(tmp_path, {"position": hp.PerRank(rank)}))
    assert "values of 2 ranks" in run("inspect", tmp_path).stdout
    assert json.loads(run("inspect", tmp_path, "--json").stdout)["tensors"]["position"]["per_rank"] == 2


def test_names_stay_text(tmp_path):
    hp.save(tmp_path, {"[bold]x[/nope] :smile:\x1b[2J": np.ones(1)})
    assert r"[bold]x[/nope] :smile:\x1b[2J" in run("inspect", tmp_path).stdout


def test_verify(saved):
    assert run("verify", saved).exit_code == 0
    file = data_files(saved)[1]
    flip_bit(file, file.read_bytes().index(WEIGHT[2:].tobytes()))
    result = run("verify", saved)
    assert result.exit_code == 1
    assert "tensor 'w' at [2:4, 0:6]" in result.stdout
    flip_bit(saved / MANIFEST_NAME, 200)
    result = run("verify", saved, "--json")
    assert (result.exit_code, json.loads(result.stdout)["ok"]) == (1, False)


def test_diff_ignores_layouts_and_ties(saved, tmp_path):
    hp.save(tmp_path / "b", {"w": WEIGHT, "tied": WEIGHT.copy(), "loss": float("nan")})
    result = run("diff", saved, tmp_path / "b")
    assert (result.exit_code, result.stdout) == (0, "identical: 2 tensors and 1 value\n")


def test_diff_lists_every_difference(saved, tmp_path):
    changed = WEIGHT.copy()
    changed[3, 1] += 0.5
    hp.save(tmp_path / "b", {"w": changed, "tied": WEIGHT.T, "step": 1})
    result = run("diff", saved, tmp_path / "b", "--json")
    found = {item["name"]: item for item in json.loads(result.stdout)["differences"]}
    assert result.exit_code == 1
    assert {name: item["kind"] for name, item in found.items()} == {
        "w": "value",
        "tied": "type",
        "loss": "only_in_a",
        "step": "only_in_b",
    }
    assert found["w"]["detail"] == "1 of 24 elements differ, first at [3, 1], by at most 0.5"


def test_diff_of_scalars_and_large_integers(tmp_path):
    for name, step in {"a": 0, "b": 1}.items():
        hp.save(tmp_path / name, {"n": np.array(2**62 + step)})
    assert "by at most 1" in run("diff", tmp_path / "a", tmp_path / "b").stdout


@pytest.mark.parametrize("command", ["inspect", "verify", "diff"])
def test_unreadable_input_exits_with_2(tmp_path, command):
    result = run(command, *[tmp_path / "absent"] * (2 if command == "diff" else 1))
    assert (result.exit_code, result.stdout) == (2, "")
    assert "does not exist" in result.stderr


def test_doctor_reports_backends_and_a_bad_launcher(monkeypatch):
    monkeypatch.setenv("RANK", "one")
    result = json.loads(run("doctor", "--json").stdout)
    assert result["backends"]["numpy"]["devices"] == ["cpu"]
    assert {"torch", "jax", "mindspore"} <= result["backends"].keys()
    assert "RANK" in result["launcher"] or "WORLD_SIZE" in result["launcher"]
