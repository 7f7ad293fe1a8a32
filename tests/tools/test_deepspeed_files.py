"""DeepSpeed's files when they are damaged, incomplete, split among model-parallel ranks, old, or given alone."""

# ruff: noqa: F811 (fixtures)

import argparse
import pickle
import re
import shutil

import numpy as np
import pytest
import torch

import hyperpar as hp
from hyperpar.errors import DamagedError, MismatchError, UnsupportedFormatError
from tests.support.runs import command
from tests.tools.deepspeed_model import SAVED_STEP, Model
from tests.tools.deepspeed_written import TAG, copy_of, expected_of, fresh_state, resume, runs  # noqa: F401

MODEL_FILE = "mp_rank_00_model_states.pt"
FLAT_MASTERS = "fp32_flat_groups"
UNIVERSAL_TAG = f"{TAG}_universal"


def optimizer_file(rank):
    return f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"


class WithoutDeepSpeed:
    """Stands in for `pickle`. Importing DeepSpeed would patch PyTorch for the tests that follow."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            if not module.startswith("deepspeed"):
                return super().find_class(module, name)
            return int if name == "ZeroStageEnum" else argparse.Namespace


def contents_of(path):
    return torch.load(path, pickle_module=WithoutDeepSpeed, weights_only=False)


def edit(path, change):
    contents = contents_of(path)
    change(contents)
    torch.save(contents, path)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("zero2", optimizer_file(0)),
        ("zero2", optimizer_file(2)),
        ("zero2", MODEL_FILE),
        ("zero1_bf16_optimizer", f"bf16_{optimizer_file(2)}"),
        ("zero3", optimizer_file(2)),
        ("zero3", f"zero_pp_rank_0_{MODEL_FILE}"),
        ("zero3", f"zero_pp_rank_2_{MODEL_FILE}"),
        ("zero2_universal", "zero/gain/exp_avg.pt"),
        ("zero2_universal", "zero/optimizer_state.pt"),
        ("zero3_universal", "zero/mix.weight/fp32.pt"),
        ("pipeline_universal", "mp_rank_02_model_states.pt"),
    ],
)
def test_a_missing_file_is_named(copy_of, name, file):
    (tag,) = copy_of(name).glob("global_step*")
    (tag / file).unlink()

    with pytest.raises(DamagedError, match=re.escape(file)):
        hp.read(tag)


@pytest.mark.parametrize("name", ["zero2", "zero3"])
def test_a_slice_from_another_save_is_refused(copy_of, name):
    run = copy_of(name)
    shutil.copy(run / "first" / optimizer_file(1), run / TAG)

    with pytest.raises(DamagedError, match=r"expected 3\S* as the step, found 1"):
        hp.read(run / TAG)


@pytest.mark.parametrize(("name", "file"), [("zero3", optimizer_file(1)), ("zero2_fp16", MODEL_FILE)])
def test_verify_finds_a_flipped_bit(copy_of, name, file):
    path = copy_of(name) / TAG / file
    contents = contents_of(path)
    tensor = contents["module"]["gain"] if file == MODEL_FILE else contents["optimizer_state_dict"][FLAT_MASTERS][0]
    data = bytearray(path.read_bytes())
    assert command("verify", path.parent).exit_code == 0
    data[data.index(bytes(tensor.untyped_storage()))] ^= 1
    path.write_bytes(data)

    result = command("verify", path.parent)

    assert result.exit_code == 1
    assert file in result.output


def test_a_resume_falls_back_from_a_damaged_tag_and_fails_without_one(copy_of):
    run = copy_of("zero3")
    (run / TAG / optimizer_file(1)).write_bytes(b"PK\x03\x04")

    resumed = resume(run, fresh_state())

    assert (resumed.step, resumed.path) == (1, str(run / "first"))
    assert optimizer_file(1) in resumed.report.notes[0]
    shutil.rmtree(run / "first")
    with pytest.raises(DamagedError, match="none is whole"):
        resume(run, fresh_state())


@pytest.mark.parametrize("damage", [shutil.rmtree, lambda tag: (tag / f"zero_pp_rank_0_{MODEL_FILE}").write_bytes(b"")])
def test_a_tag_of_the_users_choice_that_cannot_be_read_is_no_fresh_start(copy_of, damage):
    run = copy_of("without_frozen")
    damage(run / "best-1.5")

    with pytest.raises(DamagedError, match=r"best-1\.5"):
        resume(run, fresh_state())


@pytest.mark.parametrize("pointer", [b"first", b"first\n", b"\xef\xbb\xbffirst\r\n", b"./first/"])
def test_a_tag_after_latest_counts_as_unfinished(copy_of, pointer):
    run = copy_of("zero2")
    (run / "latest").write_bytes(pointer)

    resumed = resume(run, fresh_state())

    assert resumed.step == 1
    assert any(f"{TAG}: passed over" in note for note in resumed.report.notes)


def test_without_latest_the_last_whole_tag_is_used_and_an_earlier_one_can_be(copy_of):
    run = copy_of("zero2")
    (run / "latest").unlink()
    (run / "global_step9").mkdir()
    shutil.copy(run / TAG / MODEL_FILE, run / "global_step9")

    assert resume(run, fresh_state()).step == SAVED_STEP
    with hp.Checkpointer(run) as checkpoints:
        assert checkpoints.roll_back(fresh_state(), step=1).state["scheduler"].last_epoch == 1


def test_the_universal_form_stands_in_for_a_damaged_tag(runs, copy_of):
    run = copy_of("zero3")
    shutil.copytree(runs / "zero3_universal", run, dirs_exist_ok=True)
    (run / TAG / optimizer_file(0)).unlink()

    resumed = resume(run, fresh_state())

    assert resumed.step == SAVED_STEP
    assert any(f"passed over {TAG} for {UNIVERSAL_TAG}" in note for note in resumed.report.notes)


def test_a_latest_of_the_users_own_is_not_deepspeeds(tmp_path):
    with hp.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(5, {"x": np.ones(2)})
    (tmp_path / "latest").write_text("epoch_7")
    (tmp_path / "global_step9").mkdir()

    assert resume(tmp_path, {"x": np.zeros(2)}).report.notes == ()


def test_other_files_are_named_by_every_command(copy_of, tmp_path):
    tag = copy_of("zero3") / TAG
    (tag / "ema.pt").write_bytes(b"0")
    (tag / f"._{optimizer_file(0)}").write_bytes(b"0")
    shutil.copy(tag / optimizer_file(2), tag / optimizer_file(3))

    for arguments in (["inspect", tag], ["verify", tag], ["convert", tag, tmp_path / "converted"]):
        output = command(*arguments).output
        assert "ema.pt" in output
        assert optimizer_file(3) in output
        assert "._zero" not in output


@pytest.mark.parametrize(
    ("name", "file"),
    [("zero3", f"zero_pp_rank_0_{MODEL_FILE}"), ("zero3", optimizer_file(1)), ("zero2", optimizer_file(0))],
)
def test_a_file_of_slices_or_placeholders_points_to_the_directory(runs, name, file):
    with pytest.raises(UnsupportedFormatError, match=f"Give the directory.*{name}/{TAG}$"):
        hp.read(runs / name / TAG / file)


@pytest.mark.parametrize("path", [f"zero2/{TAG}/{MODEL_FILE}", f"zero0/{TAG}", f"zero2_universal/{UNIVERSAL_TAG}"])
def test_what_once_opened_as_one_file_still_loads_under_those_names(runs, path):
    state = {"module": Model(seed=1), "global_steps": 0}

    loaded = hp.load(runs / path, state, strict=False)

    assert loaded["global_steps"] == SAVED_STEP
    expected = expected_of(runs, path.partition("/")[0])["module"]
    assert all(torch.equal(tensor, expected[key]) for key, tensor in state["module"].state_dict().items())


def test_a_tag_whose_optimizer_files_were_deleted_gives_its_weights_and_says_so(runs, copy_of):
    run = copy_of("zero2")
    shutil.rmtree(run / "first")
    for rank in range(3):
        (run / TAG / optimizer_file(rank)).unlink()

    assert optimizer_file(0) in command("inspect", run / TAG).output
    with pytest.raises(DamagedError, match=f"give the path of {MODEL_FILE}"):
        resume(run, fresh_state())
    model = hp.load(run / TAG / MODEL_FILE, Model(seed=1))
    assert torch.equal(model.gain, expected_of(runs, "zero2")["module"]["gain"])


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("pipeline", "pipeline.*ds_to_universal"),
        ("tensor_parallel", "tensor.*ds_to_universal"),
        ("experts", "expert"),
    ],
)
def test_a_split_model_is_refused_and_one_file_of_it_says_what_it_is(runs, name, reason):
    with pytest.raises(UnsupportedFormatError, match=reason):
        resume(runs / name, fresh_state())
    assert "not the whole model" in command("inspect", runs / name / TAG / MODEL_FILE).output


def test_a_checkpointer_that_is_given_a_refused_tag_does_not_start_afresh_in_silence(copy_of, caplog):
    resume(copy_of("experts") / TAG, fresh_state())

    assert "STARTING AFRESH" in caplog.text


def test_one_tensor_parallel_ranks_files_are_not_taken_for_the_model(copy_of):
    tag = copy_of("tensor_parallel") / TAG
    for path in tag.glob("*mp_rank_0[12]*"):
        path.unlink()

    with pytest.raises(UnsupportedFormatError, match="tensor parallelism"):
        hp.read(tag)


@pytest.mark.parametrize("name", ["pipeline_universal", "tensor_parallel_universal"])
def test_a_split_model_is_whole_in_its_universal_form(runs, name):
    stored = hp.read(runs / name)

    expected = expected_of(runs, name)["fp32"]
    assert {key for key in stored if key.startswith("model.")} == {f"model.{key}" for key in expected}
    for key, tensor in expected.items():
        np.testing.assert_array_equal(stored[f"model.{key}"], tensor)
        assert stored[f"optimizer.exp_avg.{key}"].shape == tensor.shape
        assert stored[f"optimizer.step.{key}"] == 1


def test_slots_that_are_not_elementwise_leave_the_optimizer_unread(copy_of):
    tag = copy_of("zero3") / TAG
    for rank in range(3):
        scales = {"absmax": torch.ones(1)}
        edit(tag / optimizer_file(rank), lambda file, scales=scales: inner_of(file)["state"][0].update(scales))

    with pytest.raises(MismatchError, match=r"optimizer's state \(its absmax"):
        hp.load(tag, fresh_state())
    assert hp.load(tag, fresh_state(), ignore=["optimizer"])["scheduler"].last_epoch == SAVED_STEP


def inner_of(file):
    wrapper = file["optimizer_state_dict"]
    return wrapper.get("optimizer_state_dict") or wrapper["base_optimizer_state"]


def test_a_step_that_only_the_group_counts_goes_to_each_parameter(copy_of):
    def as_apex_has_it(file):
        for group, slots in zip(inner_of(file)["param_groups"], inner_of(file)["state"].values(), strict=True):
            group["step"] = slots.pop("step") + 4

    tag = copy_of("zero2_fused") / TAG
    for rank in range(3):
        edit(tag / optimizer_file(rank), as_apex_has_it)

    assert hp.read(tag)["optimizer.step.gain"] == SAVED_STEP + 4


def test_one_of_deepspeeds_own_schedulers_is_not_taken_for_pytorchs(copy_of):
    tag = copy_of("zero2") / TAG
    edit(tag / MODEL_FILE, lambda file: file.update(lr_scheduler={"last_batch_iteration": 2}))
    state = fresh_state()

    with pytest.raises(MismatchError, match="one of DeepSpeed's own"):
        hp.load(tag, state)
    hp.load(tag, state, ignore=["scheduler"])

    assert state["optimizer"].param_groups[0]["lr"] == pytest.approx(0.05 * 0.8**SAVED_STEP)


def test_a_nested_state_dict_has_the_usual_names(copy_of):
    def nest(file):
        module = file["module"]
        module["up"] = {"weight": module.pop("up.weight"), "bias": module.pop("up.bias")}

    tag = copy_of("zero1") / TAG
    names = set(hp.read(tag))
    edit(tag / MODEL_FILE, nest)

    assert set(hp.read(tag)) == names


def test_a_frozen_parameter_is_not_tied_because_its_placeholder_has_anothers_address(runs, copy_of):
    tag = copy_of("zero3") / TAG
    edit(tag / f"zero_pp_rank_0_{MODEL_FILE}", lambda file: file["shared_params"].update({"up.weight": "gain"}))

    np.testing.assert_array_equal(hp.read(tag)["model.up.weight"], expected_of(runs, "zero3")["fp32"]["up.weight"])


def test_wrappers_leave_no_trace_in_the_names(copy_of):
    def wrap(file):
        def wrapped(table):
            return {f"_forward_module.{key}": value for key, value in table.items()}

        file.update(module=wrapped(file["module"]), param_shapes=list(map(wrapped, file["param_shapes"])))
        file.update(buffer_names=["_forward_module.shift"], shared_params={})

    tag = copy_of("zero1") / TAG
    names = set(hp.read(tag))
    edit(tag / MODEL_FILE, wrap)

    assert set(hp.read(tag)) == names


@pytest.mark.parametrize("key", ["module", "param_shapes", "shared_params", "mp_world_size", "frozen_param_shapes"])
@pytest.mark.parametrize("value", [[7], "text", {"gain": (-1,)}])
def test_an_odd_entry_gives_no_bare_exception(copy_of, key, value):
    tag = copy_of("zero3") / TAG
    edit(tag / f"zero_pp_rank_0_{MODEL_FILE}", lambda file: file.update({key: value}))

    assert command("verify", tag).exit_code in (0, 1, 2)
