"""Runs that DeepSpeed has written on three ranks are read whole, and continue on other layouts."""

# ruff: noqa: F811 (fixtures)

import json
import sys

import numpy as np
import pytest
import torch

import hyperpar as hp
from hyperpar.testing import run_ranks
from tests.tools.deepspeed_model import GLOBAL_BATCH, SAVED_STEP, Model, batch, make_optimizer, make_scheduler
from tests.tools.deepspeed_written import HERE, TAG, copy_of, expected_of, fresh_state, runs  # noqa: F401

FLOAT32_RUNS = [
    "zero0",
    "zero1",
    "zero1_sgd",
    "zero2",
    "zero2_elastic",
    "zero2_fused",
    "zero2_offload",
    "zero2_universal",
    "zero3",
    "zero3_sgd",
    "zero3_offload",
    "zero3_universal",
]
MIXED_RUNS = {
    "zero0_fused_fp16": torch.float16,
    "zero1_bf16_optimizer": torch.bfloat16,
    "zero2_fp16": torch.float16,
    "zero3_bf16": torch.bfloat16,
    "zero3_bf16_universal": torch.bfloat16,
}
ALL_RUNS = [*FLOAT32_RUNS, *MIXED_RUNS]


def plain_run(name):
    """The same steps in one process, without DeepSpeed."""
    model = Model(seed=0)
    optimizer = make_optimizer(name, model)
    scheduler = make_scheduler(optimizer)
    if name == "zero0_fused_fp16":  # FP16_Optimizer starts with a step on zero gradients
        (0 * model(batch(0))).backward()
        optimizer.step()
    for step in range(SAVED_STEP):
        optimizer.zero_grad()
        model(batch(step)).backward()
        optimizer.step()
        scheduler.step()
    return model, optimizer


def file_bytes(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", [name for name in ALL_RUNS if "zero0" not in name and "bf16_optimizer" not in name])
def test_the_model_is_what_zero_to_fp32_gives(runs, name):
    stored = hp.read(runs / name)

    expected = expected_of(runs, name)["fp32"]
    assert len(expected) >= len(Model(0).state_dict()) - 1  # in stage 1, that script loses the frozen weight
    for key, tensor in expected.items():
        np.testing.assert_array_equal(stored[f"model.{key}"], tensor.detach().float().numpy(), key, strict=True)


@pytest.mark.parametrize("name", ALL_RUNS)
def test_a_fresh_state_gets_what_a_plain_run_has(runs, name):
    state = fresh_state(name) | {"step": 0, "data": {"samples": 0}}

    loaded = hp.load(runs / name, state)

    model, optimizer = plain_run(name)
    tolerance = 0.08 if name in MIXED_RUNS else 1e-5
    assert (loaded["step"], loaded["data"]["samples"]) == (SAVED_STEP, SAVED_STEP * GLOBAL_BATCH)
    assert state["scheduler"].last_epoch == SAVED_STEP
    assert state["optimizer"].state_dict()["param_groups"] == optimizer.state_dict()["param_groups"]
    for own, plain in zip(state["model"].parameters(), model.parameters(), strict=True):
        found = {"weight": own, **state["optimizer"].state.get(own, {})}
        expected = {"weight": plain, **optimizer.state.get(plain, {})}
        assert found.keys() == expected.keys()
        for key, tensor in expected.items():
            assert (found[key] - tensor).norm() <= tolerance * tensor.norm(), key


def test_runs_continue_under_fsdp2_on_two_ranks_and_keep_their_files(runs, copy_of):
    directories = [copy_of(name) for name in FLOAT32_RUNS]
    before = [file_bytes(directory) for directory in directories]

    output = run_ranks([sys.executable, HERE / "job_deepspeed_continued.py", *directories], 2, timeout=280)[0]

    losses = json.loads(output.splitlines()[-1])
    for directory, files in zip(directories, before, strict=True):
        assert losses[directory.name] == pytest.approx(expected_of(runs, directory.name)["losses"], rel=1e-5)
        assert files.items() <= file_bytes(directory).items()
        assert [path.name for path in directory.glob("step_*")] == ["step_000000006"]


@pytest.mark.parametrize(("name", "dtype"), MIXED_RUNS.items())
def test_a_low_precision_model_and_its_master_copies_load_exactly(runs, name, dtype):
    model = Model(seed=1).to(dtype)
    masters = {key: weight.detach().float() for key, weight in model.named_parameters() if weight.requires_grad}
    optimizer = torch.optim.AdamW(list(masters.items()))

    hp.load(runs / name, {"model": model, "optimizer": optimizer}, ignore=["optimizer.hyperparameters"])

    stored = hp.read(runs / name)
    for key, master in masters.items():
        np.testing.assert_array_equal(master, stored[f"model.{key}"])
        np.testing.assert_array_equal(optimizer.state[master]["exp_avg"], stored[f"optimizer.exp_avg.{key}"])
        assert torch.equal(model.get_parameter(key), master.to(dtype))
    assert not torch.equal(masters["down.weight"], model.down.weight.float())
