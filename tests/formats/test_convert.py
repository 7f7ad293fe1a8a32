"""Hugging Face files, per-rank files and the convert command, with no framework."""

import json
import subprocess
import sys

import fsspec
import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.numpy import load_file, save_file

import hyperpar as hp
from hyperpar.checkpoint.naming import CosmosNaming
from hyperpar.checkpoint.rules import Cast, Fuse, Transpose
from hyperpar.cli import main

ARRAYS = {"a.weight": np.arange(12, dtype="float32").reshape(3, 4), "b": np.arange(5, dtype="int8"), "c": np.array(2.0)}
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def lists(arrays):
    return {name: array.tolist() for name, array in arrays.items()}


@pytest.fixture
def model(tmp_path):
    (folder := tmp_path / "model").mkdir()
    weight_map = {name: f"model-{number:05}-of-00003.safetensors" for number, name in enumerate(ARRAYS, 1)}
    for name, file in weight_map.items():
        save_file({name: ARRAYS[name]}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text("{}")
    return folder


@pytest.mark.parametrize("form", ["hyperpar", "hf", "dcp", "mindspore"])
def test_a_conversion_is_identical(model, tmp_path, form):
    assert run("convert", model, tmp_path / "out", "--to", form).exit_code == 0
    assert run("diff", model, tmp_path / "out").exit_code == 0
    assert json.loads(run("inspect", tmp_path / "out", "--json").stdout)["format"] == form
    assert (tmp_path / "out" / "config.json").exists() == (form != "mindspore")
    again = run("convert", model, tmp_path / "out", "--to", form)
    assert (again.exit_code, "already exists" in again.stderr) == (2, True)


def test_an_export_is_selected_sharded_and_untied(tmp_path):
    table = np.ones((10, 10), "float32")
    hp.save(tmp_path / "own", {"model": {"lm_head.weight": table, "wte.weight": table, "x": table + 1, "n": 1}, "y": 2})
    result = run(
        "convert", tmp_path / "own", tmp_path / "hf", "--to", "hf", "--select", "model", "--shard-size", "500B"
    )
    assert "no place for them: n" in result.stdout
    assert "100% of" in result.stderr
    assert [list(load_file(path)) for path in sorted(tmp_path.glob("hf/*.safetensors"))] == [["x"], ["wte.weight"]]
    assert np.array_equal(hp.read(tmp_path / "hf")["lm_head.weight"], table)


def test_rules_apply_and_per_rank_state_survives(tmp_path):
    hp.save(tmp_path / "a", {"q": np.ones((1, 2)), "k": np.zeros((1, 2)), "cursor": hp.PerRank(5)})
    hp.convert(tmp_path / "a", tmp_path / "b", rules=[Fuse(["q", "k"], "qk"), Transpose("qk"), Cast("qk", "float16")])
    loaded = hp.load(tmp_path / "b", {"qk": np.empty((2, 2), "float16"), "cursor": hp.PerRank(0)})
    assert (loaded["qk"].tolist(), loaded["cursor"].value) == ([[1, 0], [1, 0]], 5)


@pytest.mark.parametrize("form", ["hyperpar", "hf", "dcp", "mindspore"])
def test_a_dry_run_and_a_failure_leave_nothing(tmp_path, form):
    hp.save(tmp_path / "own", {"a": np.ones(3), "b": np.full(3, 1e300)})
    assert "would write" in run("convert", tmp_path / "own", tmp_path / "out", "--to", form, "--dry-run").stdout
    with pytest.raises(hp.HyperparError, match="does not fit"):
        hp.convert(tmp_path / "own", tmp_path / "out", to=form, rules=[Cast("*", "float32")])
    assert [path.name for path in tmp_path.iterdir()] == ["own"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: None, "is missing"),
        (lambda data: LFS_POINTER, "Git LFS pointer"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:20], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: b"<html>Not found</html>", "unknown format"),
    ],
)
@pytest.mark.parametrize("index", [True, False])
def test_a_bad_shard_is_named(model, change, cause, index):
    shard = model / "model-00002-of-00003.safetensors"
    data = change(shard.read_bytes())
    shard.unlink() if data is None else shard.write_bytes(data)
    if not index:
        (model / "model.safetensors.index.json").unlink()
    with pytest.raises(hp.HyperparError, match=f"{shard.name}.*{cause}"):
        hp.read(model)


def test_other_formats_are_read_from_an_object_store(model, tmp_path):
    url = f"memory://{tmp_path.name}"
    for form in ("hf", "dcp", "mindspore"):
        hp.convert(model, tmp_path / form, to=form)
        fsspec.filesystem("memory").put(str(tmp_path / form), f"{url}/{form}", recursive=True)
        hp.convert(f"{url}/{form}", f"{url}/from-{form}")
        assert lists(hp.read(f"{url}/from-{form}")) == lists(ARRAYS)


def test_a_cosmos_run_keeps_files_that_it_did_not_write(tmp_path):
    with hp.Checkpointer(tmp_path, keep=1, naming=CosmosNaming(hp.get_platform("numpy"))) as checkpoints:
        checkpoints.save(1, {"model": ARRAYS}, wait=True)
        (tmp_path / "iter_000000001_ema.pt").touch()
        checkpoints.save(2, {"model": ARRAYS})
    kept = ["iter_000000001_ema.pt", "iter_000000002.pt", "iter_000000002_model.pt"]
    assert sorted(path.name for path in tmp_path.glob("*.pt")) == kept
    assert hp.read(tmp_path)["model.b"].tolist() == ARRAYS["b"].tolist()


def test_an_index_cannot_point_outside(model):
    (model / "model.safetensors.index.json").write_text('{"weight_map": {"b": "../x"}}')
    with pytest.raises(hp.HyperparError, match="outside its directory"):
        hp.read(model)


def test_verify_says_what_it_cannot_check(model):
    result = run("verify", model)
    assert (result.exit_code, "no checksums" in result.stdout) == (0, True)


def test_ranks_files_must_be_whole_and_agree(tmp_path):
    whole = np.arange(32, dtype="float32").reshape(8, 4)
    entry = {"type": "float32", "full_shape": [8, 4], "device_matrix": [2, 2], "tensor_map": [0, -1]}
    for rank in range(4):
        save_file({"w": np.split(whole, 2)[rank % 2]}, tmp_path / f"{rank}.safetensors")
        hp.save_layout({rank: {"w": entry | {"rank_list": [0, 1, 2, 3]}}}, tmp_path / f"{rank}.layout")
    assert np.array_equal(hp.read(tmp_path)["w"], whole)
    save_file({"w": whole[:4]}, tmp_path / "3.safetensors")
    with pytest.raises(hp.HyperparError, match=r"1\.safetensors and 3\.safetensors differ"):
        hp.read(tmp_path)["w"]
    (tmp_path / "3.safetensors").unlink()
    with pytest.raises(hp.HyperparError, match="rank 3 is missing"):
        hp.read(tmp_path)


def test_a_plugin_adds_a_format(tmp_path):
    (tmp_path / "counts.py").write_text(
        "from hyperpar.formats.api import Format\n"
        "from hyperpar.platform import hookimpl\n"
        "def write(export):\n"
        "    export.path.write_text(str(len(export.source.tensors)))\n"
        "@hookimpl\n"
        "def hyperpar_formats():\n"
        "    return [Format('count', lambda storage, file: None, write, is_one_file=True)]\n"
    )
    (info := tmp_path / "counts-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: counts\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[hyperpar]\ncounts = counts\n")
    hp.save(tmp_path / "own", ARRAYS)
    command = [sys.executable, "-m", "hyperpar", "convert", "own", "out", "--to", "count"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=60)
    assert (tmp_path / "out").read_text() == "3"


def test_one_file_beside_shards_is_refused_unless_they_are_gone(model):
    save_file({"new": np.ones(1)}, model / "model.safetensors")
    with pytest.raises(hp.HyperparError, match="from different saves"):
        hp.read(model)
    (model / "model-00001-of-00003.safetensors").unlink()
    assert list(hp.read(model)) == ["new"]


@pytest.mark.parametrize(("kind", "is_kept"), [("llama", True), ("gpt2", False)])
def test_an_output_layer_is_dropped_only_if_it_will_be_tied_again(tmp_path, kind, is_kept):
    hp.save(tmp_path / "own", dict.fromkeys(("embed.weight", "lm_head.weight"), np.ones(2)))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind}))
    hp.convert(tmp_path / "own", tmp_path / "hf", to="hf", assets=tmp_path)
    assert ("lm_head.weight" in load_file(tmp_path / "hf/model.safetensors")) == is_kept


def test_metadata_is_no_tensor_and_a_wrappers_prefix_is_noted(tmp_path):
    save_file({"_orig_mod.w": np.ones(2)}, tmp_path / "m.safetensors", metadata={"quantized": "_orig_mod.w"})
    result = hp.convert(tmp_path / "m.safetensors", tmp_path / "hf", to="hf")
    assert list(result.tensors) == ["_orig_mod.w"]
    assert "'_orig_mod'" in result.notes[0]
