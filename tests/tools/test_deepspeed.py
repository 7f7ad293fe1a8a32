"""Runs that DeepSpeed has written on three ranks are read whole, and continue on other layouts."""

# ruff: noqa: F811 (fixtures)

import json
import sys

import fsspec
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import hyperpar as hp
from hyperpar.checkpoint.locate import open_checkpoint
from hyperpar.errors import MismatchError
from hyperpar.formats.reader import read_box
from hyperpar.layout import Box
from hyperpar.storage import open_storage
from hyperpar.testing import run_ranks
from tests.support.s3 import s3_server, s3_url  # noqa: F401
from tests.tools.deepspeed_model import (
    GLOBAL_BATCH,
    SAVED_STEP,
    Model,
    batch,
    groups_of,
    make_optimizer,
    make_scheduler,
)
from tests.tools.deepspeed_written import HERE, copy_of, expected_of, fresh_state, resume, runs  # noqa: F401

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
    "zero0_bf16": torch.bfloat16,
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
    if name in ("zero0_bf16", "zero0_fused_fp16"):  # their wrappers start with a step on zero gradients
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


@pytest.mark.parametrize("name", ["zero1_bf16_optimizer", "zero3_bf16"])
def test_a_bfloat16_model_with_a_plain_optimizer_is_told_of_the_master_weights(runs, name):
    state = fresh_state(dtype=torch.bfloat16)

    report = resume(runs / name, state).report

    master = torch.tensor(hp.read(runs / name)["model.down.weight"])
    assert torch.equal(state["model"].down.weight, master.bfloat16())
    moment = torch.tensor(hp.read(runs / name)["optimizer.exp_avg.down.weight"])
    assert torch.equal(state["optimizer"].state[state["model"].down.weight]["exp_avg"], moment.bfloat16())
    assert "under optimizer.master_copy" in report.notes[0]
    assert any("its state is rounded to bfloat16" in note for note in report.notes)


def test_float32_weights_beside_frozen_ones_in_bfloat16_load_as_stored(runs):
    state = fresh_state()
    state["model"].up.weight.data = state["model"].up.weight.data.bfloat16()

    hp.load(runs / "zero3_bf16", state)

    expected = expected_of(runs, "zero3_bf16")["fp32"]
    assert all(torch.equal(tensor, expected[key]) for key, tensor in state["model"].state_dict().items())


def test_the_loss_scale_goes_into_pytorchs_scaler(runs):
    scaler = torch.amp.GradScaler("cpu")

    hp.load(runs / "zero2_fp16", fresh_state() | {"scaler": scaler})

    assert (scaler.get_scale(), scaler.get_growth_interval()) == (16, 10)
    assert scaler.state_dict()["_growth_tracker"] == SAVED_STEP


@pytest.mark.parametrize("name", ["zero0", "zero2", "zero3", "zero3_universal"])
def test_client_state_is_read_and_its_objects_are_named(runs, name):
    state = fresh_state() | {"trainer": {"epoch": 0, "order": torch.zeros(4, dtype=torch.int64)}}
    del state["scheduler"]

    resumed = resume(runs / name, state)

    assert (resumed.step, resumed.state["trainer"]["epoch"]) == (SAVED_STEP, 2)
    assert resumed.state["trainer"]["order"].tolist() == [0, 1, 2, 3]
    assert any("trainer.shuffler" in note and "not read" in note for note in resumed.report.notes)
    assert any("no place" in note and "scheduler" in note for note in resumed.report.notes)


def test_a_compiled_model_with_other_groups_takes_the_state_by_name(runs):
    model = Model(seed=1)
    compiled = torch.compile(model)
    optimizer = torch.optim.AdamW(groups_of(compiled)[::-1], weight_decay=0.1)
    scheduler = make_scheduler(optimizer)

    hp.load(runs / "zero3", {"model": compiled, "optimizer": optimizer, "scheduler": scheduler})

    stored = hp.read(runs / "zero3")
    np.testing.assert_array_equal(optimizer.state[model.gain]["exp_avg"], stored["optimizer.exp_avg.gain"])
    assert scheduler.base_lrs == [0.02, 0.05]


def test_a_bare_model_takes_the_weights_and_the_export_has_them(runs, tmp_path):
    model = Model(seed=1)

    hp.load(runs / "zero3", model)
    hp.convert(runs / "zero3", tmp_path / "export", to="hf")

    exported = hp.read(tmp_path / "export")
    for key, tensor in expected_of(runs, "zero3")["fp32"].items():
        assert torch.equal(model.state_dict()[key], tensor)
        np.testing.assert_array_equal(exported[key], tensor.detach())


def test_excluded_frozen_parameters_are_an_error_whose_remedy_works(runs):
    state = fresh_state()
    frozen = state["model"].up.weight.clone()

    with pytest.raises(MismatchError, match=r"(?s)model\.up\.weight: missing.*exclude_frozen_parameters"):
        resume(runs / "without_frozen", state)
    resumed = resume(runs / "without_frozen", state, strict=False)

    assert (resumed.step, resumed.report.missing) == (SAVED_STEP, ("model.up.weight",))
    assert torch.equal(state["model"].up.weight, frozen)
    assert torch.equal(state["model"].down.weight, expected_of(runs, "zero3")["fp32"]["down.weight"])


def test_optax_takes_the_weights_and_the_moments(runs):
    stored = hp.read(runs / "zero3")
    shapes = {key: tensor.shape for key, tensor in Model(0).state_dict().items() if key != "head.weight"}
    weights = {key: jnp.zeros(shape) for key, shape in shapes.items()}
    trained = {key: weight for key, weight in weights.items() if key != "shift"}

    loaded = hp.load(runs / "zero3", {"model": weights, "optimizer": optax.adamw(0.1).init(trained)})

    adam = loaded["optimizer"][0]
    assert adam.count == SAVED_STEP
    assert not adam.mu["up.weight"].any()
    np.testing.assert_array_equal(loaded["model"]["mix.weight"], stored["model.mix.weight"])
    np.testing.assert_array_equal(adam.nu["mix.weight"], stored["optimizer.exp_avg_sq.mix.weight"])


def test_reading_needs_neither_deepspeed_nor_a_framework(runs):
    script = f"""
import sys, hyperpar as hp
print(hp.read({str(runs / "zero3_bf16")!r})["model.gain"].item())
print(sorted({{"deepspeed", "torch", "jax", "mindspore"}} & set(sys.modules)))
"""
    gain, imported = run_ranks([sys.executable, "-c", script], 1)[0].splitlines()

    assert (float(gain), imported) == (expected_of(runs, "zero3_bf16")["fp32"]["gain"].item(), "[]")


@pytest.mark.parametrize("name", ["zero2", "zero3", "zero3_universal"])
def test_a_load_fetches_no_byte_twice(runs, name):
    (tag,) = (runs / name).glob("global_step*")
    storage = open_storage(tag)

    hp.load(storage, fresh_state())

    assert storage.traffic.totals().bytes_read <= sum(map(len, file_bytes(tag).values()))


@pytest.mark.parametrize("name", ["zero2", "zero3"])
def test_any_box_reads_as_that_part_of_the_whole(runs, name):
    reader = open_checkpoint(runs / name)
    whole = expected_of(runs, name)["fp32"]["mix.weight"].detach().numpy()

    for offset in np.ndindex(whole.shape):
        box = Box(offset, tuple(min(3, length - start) for length, start in zip(whole.shape, offset, strict=True)))
        np.testing.assert_array_equal(read_box(reader, "model.mix.weight", box).view("float32"), whole[box.slices()])


def test_a_run_continues_from_an_object_store(runs, s3_url):
    fsspec.filesystem("s3").put(str(runs / "zero3"), s3_url, recursive=True)
    state = fresh_state()

    resumed = resume(s3_url, state)

    assert resumed.step == SAVED_STEP
    assert torch.equal(state["model"].up.weight, expected_of(runs, "zero3")["fp32"]["up.weight"])
