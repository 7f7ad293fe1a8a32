"""Checkpoints that Megatron-Core has written on four ranks, in `job_megatron_runs.py`.

Each state was saved in both formats. `torch_dist` records where every shard belongs, so it is the oracle for the other.
"""

import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import hyperpar as hp
from hyperpar.errors import DamagedError, MismatchError, UnsupportedFormatError
from hyperpar.testing import run_ranks
from tests.support.megatron_rules import merge_rules
from tests.support.runs import command
from tests.support.their_runs import check_left_untouched, names_read_without_frameworks

ITERATION = "iter_0000002"
TRACKER = "latest_checkpointed_iteration.txt"
FORMATS = ["torch", "torch_dist"]
WEIGHT = "decoder.layers.3.mlp.linear_fc1.weight"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The job also continues one run in three ways, and compares the losses with an unbroken run's."""
    folder = tmp_path_factory.mktemp("megatron")
    job = [sys.executable, "-m", "tests.tools.job_megatron_runs", folder]
    outputs = run_ranks(job, 4, timeout=560)
    assert {output.split()[-1] for output in outputs} == {"passed"}
    return folder


def copied(source, tmp_path):
    return Path(shutil.copytree(source, tmp_path / "run"))


def tensors_of(path):
    """With the norms' names as `torch_dist` has them."""
    contents = hp.read(path)
    tensors = {}
    for name in contents:
        if name.startswith(("model.", "optimizer.")) and not re.search("hyperparameters|_extra_state", name):
            fused = name.replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_")
            tensors[fused.replace("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_")] = contents[name]
    return tensors


def blank_model(path):
    contents = hp.read(path)
    weights = [name for name in contents if name.startswith("model.") and "_extra_state" not in name]
    return {name.removeprefix("model."): np.zeros_like(contents[name]) for name in weights}


@pytest.mark.parametrize(
    ("layout", "tp"),
    [
        ("trained", 2),
        ("pipeline", 2),
        ("experts", 1),
        ("distributed", 2),
        ("distributed_pipeline", 1),
        ("distributed_experts", 1),
    ],
)
def test_the_ranks_folders_hold_what_torch_dist_does(runs, tmp_path, layout, tp):
    hp.convert(runs / layout / "torch", tmp_path / "merged", rules=merge_rules(tp))
    merged = tensors_of(tmp_path / "merged")
    expected = tensors_of(runs / layout / "torch_dist")
    copies = {name for name in merged if layout == "pipeline" and "output_layer" in name}
    assert merged.keys() - copies == expected.keys()
    assert any(name.startswith("optimizer.exp_avg.decoder.layers.3.") for name in expected)
    for name, array in expected.items():
        assert np.array_equal(merged[name], array), name


@pytest.mark.parametrize("form", FORMATS)
def test_the_names_and_the_data_position_need_no_framework(runs, form):
    run = runs / "distributed_pipeline" / form
    expected = {f"model.{WEIGHT}", f"optimizer.exp_avg.{WEIGHT}", f"optimizer.master_copy.{WEIGHT}"}
    assert expected <= names_read_without_frameworks(run)
    contents = hp.read(run)
    assert contents["step"] == contents[f"optimizer.step.{WEIGHT}"] == 2
    assert contents["data.samples"] == contents["scheduler.num_steps"] == 8
    assert "args (a pickled argparse.Namespace) is not read" in " ".join(command("verify", run).output.split())


@pytest.mark.parametrize("form", FORMATS)
def test_a_float32_model_and_optax_take_the_master_weights_and_the_moments(runs, form):
    optax = pytest.importorskip("optax")
    run = runs / "distributed_pipeline" / form
    weights = {name: array.astype(np.float32) for name, array in blank_model(run).items()}
    state = hp.Checkpointer(run).resume({"model": weights, "optimizer": optax.adamw(0.01).init(weights)}).state
    contents = hp.read(run)
    assert np.array_equal(state["model"][WEIGHT], contents[f"optimizer.master_copy.{WEIGHT}"])
    assert np.array_equal(state["optimizer"][0].mu[WEIGHT], contents[f"optimizer.exp_avg.{WEIGHT}"])
    assert state["optimizer"][0].count == 2


def test_the_names_of_plain_dcp_still_load(runs):
    stack = {"decoder.layers.mlp.linear_fc1.weight": np.zeros((4, 48, 16), np.float32)}
    hp.load(runs / "trained/torch_dist" / ITERATION, stack, strict=False)
    assert np.array_equal(next(iter(stack.values()))[3], hp.read(runs / "trained/torch_dist")[f"model.{WEIGHT}"])


def test_buckets_are_listed_with_their_remedy(runs):
    run = runs / "buckets/torch_dist"
    weights = {name: torch.zeros(array.shape, dtype=torch.bfloat16) for name, array in blank_model(run).items()}
    state = {"model": weights, "optimizer": torch.optim.AdamW(weights.values())}
    with pytest.raises(MismatchError, match="--dist-ckpt-optim-fully-reshardable"):
        hp.Checkpointer(run).resume(state)
    hp.load(run, {"model": weights})
    assert weights[WEIGHT].any()


def test_the_printed_rules_work_once_they_are_filled_in(runs, tmp_path):
    with pytest.raises(MismatchError, match="mp_rank_NN") as refusal:
        hp.convert(runs / "trained/torch", tmp_path / "merged")
    text = str(refusal.value).partition("\n\n")[2]
    assert "exp_avg" not in text
    by_columns = re.sub(r'((linear_proj|linear_fc2)\.weight\$"\ndim = )"\?"', r"\g<1>1", text)
    (tmp_path / "rules.toml").write_text(by_columns.replace('"?"', "0"))
    hp.convert(runs / "trained/torch", tmp_path / "merged", rules=tmp_path / "rules.toml")
    merged = tensors_of(tmp_path / "merged")
    assert all(np.array_equal(merged[name], array) for name, array in tensors_of(runs / "trained/torch_dist").items())


def test_a_gated_mlp_that_is_only_merged_is_warned_of(runs, tmp_path):
    conversion = hp.convert(runs / "trained/torch", tmp_path / "merged", rules=merge_rules(2)[:-1])
    assert any("Interleave" in note for note in conversion.notes)


def test_a_start_from_the_weights_alone(runs, tmp_path):
    hp.convert(runs / "trained/torch", tmp_path / "merged", rules=merge_rules(2))
    state = {"model": blank_model(tmp_path / "merged")}
    start = hp.StartingPoint(runs / "trained/torch", rules=merge_rules(2))
    assert hp.Checkpointer(tmp_path / "new").resume(state, start=start).step is None
    assert np.array_equal(state["model"][WEIGHT], hp.read(tmp_path / "merged")[f"model.{WEIGHT}"])


@pytest.mark.parametrize("form", FORMATS)
def test_their_files_are_left_untouched_and_unfinished_steps_are_passed_over(runs, tmp_path, form):
    run = copied(runs / "experts" / form, tmp_path)
    shutil.copytree(run / ITERATION, run / "iter_0000009")
    (run / TRACKER).write_bytes(b"2\r\n")
    check_left_untouched(run, {"model": blank_model(run)}, 2, ignore=["optimizer"])


@pytest.mark.parametrize("form", FORMATS)
def test_a_release_is_weights_and_no_step(runs, tmp_path, form):
    run = copied(runs / "experts" / form, tmp_path)
    (run / ITERATION).rename(run / "release")
    (run / TRACKER).write_text("release\n")
    state = {"model": blank_model(run)}
    assert "step" not in hp.read(run)
    assert hp.Checkpointer(tmp_path / "new").resume(state, start=hp.StartingPoint(run)).step is None
    assert all(array.any() for name, array in state["model"].items() if name.endswith("weight"))


@pytest.mark.parametrize(
    ("layout", "lost"),
    [
        ("pipeline/torch", "mp_rank_01_001"),
        ("experts/torch", "mp_rank_00_001_001"),
        ("distributed/torch", "mp_rank_01/distrib_optim.pt"),
        ("distributed/torch", "mp_rank_01/model_optim_rng.pt"),
        ("trained/torch_dist", "__1_0.distcp"),
        ("trained/torch_dist", ".metadata"),
    ],
)
def test_what_is_missing_is_named(runs, tmp_path, layout, lost):
    run = copied(runs / layout, tmp_path)
    (run / ITERATION / lost).rename(tmp_path / "lost")
    with pytest.raises(DamagedError, match=lost):
        hp.Checkpointer(run).resume({"model": {}})


def test_one_ranks_folder_or_file_is_not_the_model(runs):
    folder = runs / "trained/torch" / ITERATION / "mp_rank_00"
    with pytest.raises(UnsupportedFormatError, match=f"give the one around it, .*{ITERATION}$"):
        hp.read(folder)
    assert "one rank's slice" in " ".join(command("inspect", folder / "model_optim_rng.pt").output.split())


def test_a_buffer_in_another_order_is_never_named(runs, tmp_path):
    run = copied(runs / "buckets/torch", tmp_path)
    path = run / ITERATION / "mp_rank_00/distrib_optim.pt"
    saved = torch.load(path)
    (buffer,) = saved[0].values()
    buffer["param"] = buffer["param"].roll(64)
    torch.save(saved, path)
    assert not any(name.startswith("optimizer.") for name in hp.read(run))
    assert "the optimizer (what mp_rank_00 has" in " ".join(command("inspect", run).output.split())
