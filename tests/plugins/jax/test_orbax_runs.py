"""A Checkpointer continues a run that Orbax's manager or Flax has written, and leaves their files alone."""

import json
import logging
import shutil

import flax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax.training import checkpoints
from orbax.checkpoint import v1
from orbax.checkpoint.path import atomicity

import hyperpar as hp

COMMIT_FILE = {"temporary_path_class": atomicity.CommitFileTemporaryPath}


def state(step):
    return {"params": {"w": np.full(300, float(step))}, "step": step}


def manager(path, **options):
    return ocp.CheckpointManager(path, options=ocp.CheckpointManagerOptions(**options))


def write_with_manager(path, steps=(9, 100), **options):
    with manager(path, **options) as saver:
        for step in steps:
            saver.save(step, args=ocp.args.StandardSave(state(step)))


def write_with_v1(path):
    with v1.training.Checkpointer(path) as saver:
        for step in (9, 100):
            saver.save(step, state(step))


def write_with_flax(path, *, uses_orbax, **options):
    flax.config.update("flax_use_orbax_checkpointing", uses_orbax)
    try:
        for step in (9, 100):
            checkpoints.save_checkpoint(path, state(step), step, keep=2, **options)
    finally:
        flax.config.update("flax_use_orbax_checkpointing", True)


def files_in(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


def resumed_step(path):
    resumed = hp.Checkpointer(path).resume(state(0))
    assert resumed.state["params"]["w"][0] == resumed.state["step"] == (resumed.step or 0)
    return resumed.step


def continue_and_check(path):
    theirs = files_in(path)
    assert hp.read(path)["step"] == 100
    with hp.Checkpointer(path, keep=1) as run:
        resumed = run.resume(state(0))
        assert (resumed.step, resumed.state["step"], resumed.state["params"]["w"][0]) == (100, 100, 100)
        for step in (101, 102):
            run.save(step, state(step))
    assert resumed_step(path) == 102
    assert files_in(path).items() >= theirs.items()


@pytest.mark.parametrize(
    "options",
    [
        {},
        COMMIT_FILE,
        {"step_prefix": "step"},
        {"step_prefix": "my-model", "step_format_fixed_length": 8},
    ],
    ids=str,
)
def test_a_managers_run_continues_and_stays_its_own(tmp_path, options):
    write_with_manager(tmp_path, **options)
    continue_and_check(tmp_path)
    with manager(tmp_path, max_to_keep=1, **options) as theirs:
        assert list(theirs.all_steps()) == [9, 100]
        assert theirs.restore(100, args=ocp.args.StandardRestore(state(0)))["step"] == 100
        theirs.save(200, args=ocp.args.StandardSave(state(200)))
    assert hp.read(tmp_path / "step_000000102")["step"] == 102
    assert resumed_step(tmp_path) == 200


def test_a_manager_that_uses_our_own_names(tmp_path):
    write_with_manager(tmp_path, step_prefix="step", step_format_fixed_length=9)
    continue_and_check(tmp_path)


@pytest.mark.parametrize(
    "write",
    [
        write_with_v1,
        lambda path: write_with_flax(path, uses_orbax=True),
        lambda path: write_with_flax(path, uses_orbax=True, prefix="ckpt"),
        lambda path: write_with_flax(path, uses_orbax=False),
    ],
    ids=["v1", "flax", "flax with a prefix", "flax msgpack"],
)
def test_other_writers_runs_continue(tmp_path, write):
    write(tmp_path)
    (tmp_path / "checkpoint_tmp").write_bytes(b"\x82\xa6par")
    continue_and_check(tmp_path)


def test_a_truncated_msgpack_step_is_passed_over(tmp_path, caplog):
    write_with_flax(tmp_path, uses_orbax=False)
    file = tmp_path / "checkpoint_100"
    file.write_bytes(file.read_bytes()[:-100])
    assert resumed_step(tmp_path) == 9
    assert "checkpoint_100 is truncated" in caplog.text


def interrupt(path, step, monkeypatch, **options):
    """Orbax writes all of a step, and is stopped before it commits."""

    async def stop(self):
        raise KeyError("stopped")

    with monkeypatch.context() as patch:
        patch.setattr(options.get("temporary_path_class", atomicity.AtomicRenameTemporaryPath), "finalize", stop)
        with pytest.raises(KeyError, match="stopped"):
            write_with_manager(path, [step], enable_async_checkpointing=False, **options)


@pytest.mark.parametrize("options", [{}, COMMIT_FILE], ids=["rename", "commit file"])
def test_an_unfinished_step_is_passed_over(tmp_path, monkeypatch, caplog, options):
    write_with_manager(tmp_path, [100], **options)
    interrupt(tmp_path, 200, monkeypatch, **options)
    (unfinished,) = tmp_path.glob("200*")
    assert hp.read(tmp_path)["step"] == resumed_step(tmp_path) == 100
    assert f"passed over {unfinished.name}, which Orbax did not commit" in caplog.text
    with pytest.raises(hp.HyperparError, match="did not finish"):
        hp.read(unfinished)

    shutil.rmtree(tmp_path / "100")
    assert resumed_step(tmp_path) is None
    assert "STARTING AFRESH" in caplog.text
    with pytest.raises(hp.HyperparError, match="did not finish"):
        hp.read(tmp_path)


def test_steps_from_before_the_commit_file(tmp_path):
    write_with_manager(tmp_path)
    (tmp_path / "100/commit_success.txt").unlink()
    assert resumed_step(tmp_path) == 9
    (tmp_path / "9/commit_success.txt").unlink()
    assert resumed_step(tmp_path) == 100
    for step in (9, 100):
        (tmp_path / f"{step}/_CHECKPOINT_METADATA").unlink()
    assert resumed_step(tmp_path) == 100
    assert hp.read(tmp_path / "100")["step"] == 100


@pytest.mark.parametrize("lost", ["default/_METADATA", "default/manifest.ocdbt", "default/d", "default"])
def test_a_damaged_step_is_named_and_never_means_a_fresh_start(tmp_path, caplog, lost):
    write_with_manager(tmp_path)
    for step, expected in ((100, 9), (9, None)):
        path = tmp_path / str(step) / lost
        shutil.rmtree(path) if path.is_dir() else path.unlink()
        if expected is None:
            with pytest.raises(hp.HyperparError, match="none is whole"):
                resumed_step(tmp_path)
        else:
            assert resumed_step(tmp_path) == expected
    assert f"PASSING OVER the damaged checkpoint {tmp_path / '100'}" in caplog.text


def test_the_managers_own_metadata_is_named(tmp_path):
    with ocp.CheckpointManager(tmp_path, metadata={"seed": 1}) as saver:
        saver.save(1, args=ocp.args.StandardSave(state(1)))
    assert hp.Checkpointer(tmp_path).resume(state(0)).report.notes == ("the manager's own metadata/ is not read",)


def test_a_state_that_does_not_fit_is_an_error(tmp_path):
    write_with_manager(tmp_path, [1])
    with pytest.raises(hp.HyperparError, match="Rename with rules="):
        hp.Checkpointer(tmp_path).resume({"weights": np.zeros(300)})


def test_one_step_is_a_starting_point(tmp_path):
    for name in ("actor", "critic"):
        write_with_manager(tmp_path / "two", [7], step_prefix=name)
    with pytest.raises(hp.HyperparError, match=r"several series.*StartingPoint"):
        resumed_step(tmp_path / "two")
    with pytest.raises(hp.HyperparError, match="is one checkpoint of a training run"):
        resumed_step(tmp_path / "two/actor_7")
    start = hp.StartingPoint(tmp_path / "two/actor_7", everything=True)
    assert hp.Checkpointer(tmp_path / "new").resume(state(0), start=start).step == 7
    start = hp.StartingPoint(tmp_path / "two/actor_7")
    assert (
        hp.Checkpointer(tmp_path / "new").resume({"model": state(0)["params"]}, start=start).state["model"]["w"][0] == 7
    )


@pytest.mark.parametrize("name", ["state-{}.msgpack", "{}.msgpack"])
def test_msgpack_files_that_are_named_by_their_own_steps(tmp_path, name):
    for step in (9, 100):
        (tmp_path / name.format(step)).write_bytes(flax.serialization.to_bytes(state(step)))
    continue_and_check(tmp_path)


@pytest.mark.parametrize("name", ["state.msgpack", "gpt-2.msgpack", "model7", "checkpoint_2.5"])
def test_a_state_whose_name_has_no_step_gives_its_own(tmp_path, name, caplog):
    if name.endswith(".msgpack"):
        (tmp_path / name).write_bytes(flax.serialization.to_bytes(state(100)))
    else:
        ocp.PyTreeCheckpointer().save(tmp_path / name, state(100))
        with pytest.raises(hp.HyperparError, match="is one checkpoint of a training run"):
            resumed_step(tmp_path / name)
    assert resumed_step(tmp_path) is None
    assert f"STARTING AFRESH, although {tmp_path} holds {name}" in caplog.text
    start = hp.StartingPoint(tmp_path / name, everything=True)
    assert hp.Checkpointer(tmp_path).resume(state(0), start=start).step == 100


def test_weights_start_from_a_state_that_was_saved_without_a_name(tmp_path):
    write_with_manager(tmp_path / "theirs", [7])
    start = hp.StartingPoint(tmp_path / "theirs", weights="state.params")
    loaded = hp.Checkpointer(tmp_path / "new").resume({"state": state(0)}, start=start).state["state"]
    assert (loaded["params"]["w"][0], loaded["step"]) == (7, 0)


def test_a_converted_step_lacks_the_same_empty_nodes(tmp_path):
    with manager(tmp_path / "run") as saver:
        saver.save(1, args=ocp.args.StandardSave({**state(1), "skip_state": ()}))
    hp.convert(tmp_path / "run", tmp_path / "converted")
    assert hp.load(tmp_path / "converted", {**state(0), "skip_state": ()})["step"] == 1

    hp.save(tmp_path / "own", state(1))
    hp.convert(tmp_path / "own", tmp_path / "copy")
    with pytest.raises(hp.HyperparError, match="skip_state: missing"):
        hp.load(tmp_path / "copy", {**state(0), "skip_state": ()})


def test_pretrained_weights_are_no_run(tmp_path, caplog):
    caplog.set_level(logging.WARNING, "hyperpar")
    ocp.PyTreeCheckpointer().save(tmp_path / "gemma_2", {"params": {"w": jnp.ones(2)}})
    (tmp_path / "resnet_50").write_bytes(flax.serialization.to_bytes({"w": np.ones(2)}))
    assert resumed_step(tmp_path) is None
    assert hp.read(tmp_path)["params.w"].tolist() == [1, 1]


def test_a_checkpoint_of_an_early_release(tmp_path):
    """Its structure and small leaves were in a msgpack file. Today's Orbax still reads one, which checks the layout."""
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False)).save(tmp_path / "new", state(5))
    old = tmp_path / "run/5/default"
    shutil.copytree(tmp_path / "new/params.w", old / "params.w")
    tree = {"params": {"w": "PLACEHOLDER://params.w"}, "step": 5}
    (old / "checkpoint").write_bytes(ocp.msgpack_utils.msgpack_serialize(tree))
    assert ocp.PyTreeCheckpointer().restore(old)["params"]["w"][0] == 5
    assert resumed_step(tmp_path / "run") == 5

    described = json.loads((tmp_path / "new/_METADATA").read_text())
    described["tree_metadata"]["('step',)"]["value_metadata"]["skip_deserialize"] = True
    (old / "_METADATA").write_text(json.dumps(described))
    assert resumed_step(tmp_path / "run") == 5
