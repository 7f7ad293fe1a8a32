"""Every item of an Orbax checkpoint is under its name, or is said to be unread."""

import dataclasses
import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint import v1

import hyperpar as hp
from hyperpar.checkpoint.locate import open_checkpoint

args = ocp.args


class NotesHandler(ocp.CheckpointHandler):
    def save(self, directory, args):
        (directory / "notes.bin").write_bytes(b"\0")

    def restore(self, directory, args):
        raise NotImplementedError


@args.register_with_handler(NotesHandler, for_save=True, for_restore=True)
@dataclasses.dataclass
class NotesSave(args.CheckpointArgs):
    pass


def save(path, *, options=None, extras=None, **items):
    with ocp.CheckpointManager(path, options=options) as manager:
        manager.save(3, args=args.Composite(**items), **(extras or {}))
    return path


def weights(value):
    return {"w": np.full(2, float(value))}


def load(path, state, **options):
    reports = []
    return hp.load(path, state, on_report=reports.append, **options), " ".join(reports[0].notes)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    generator = np.random.RandomState(4)
    generator.standard_normal(3)
    return save(
        tmp_path_factory.mktemp("run"),
        options=ocp.CheckpointManagerOptions(best_fn=lambda metrics: metrics["loss"]),
        extras={"metrics": {"loss": 0.5}, "custom_metadata": {"best": math.inf}},
        state=args.StandardSave(weights(1)),
        meta=args.JsonSave({"epoch": 2, "loss": math.nan}),
        typed=args.JaxRandomKeySave(jax.random.key(1)),
        raw=args.JaxRandomKeySave(jax.random.PRNGKey(2)),
        legacy=args.NumpyRandomKeySave(generator.get_state()),
        modern=args.NumpyRandomKeySave(generator.get_state(legacy=False)),
        array=args.ArraySave(np.arange(3)),
        notes=NotesSave(),
    )


def target():
    return {
        "state": weights(0),
        "meta": {"epoch": 0, "loss": 0.0},
        "typed": jax.random.key(0),
        "raw": jax.random.PRNGKey(0),
        "legacy": np.random.RandomState(0).get_state(),
        "modern": np.random.RandomState(0).get_state(legacy=False),
        "array": np.zeros(3, int),
    }


def next_numbers(state):
    generator = np.random.RandomState()
    generator.set_state(state)
    return generator.standard_normal(3).tolist()


EXPECTED_NUMBERS = np.random.RandomState(4).standard_normal(6)[3:].tolist()


def test_every_item_loads_under_its_name(run):
    loaded, notes = load(run, target())
    assert loaded["state"]["w"].tolist() == [1, 1]
    assert loaded["meta"]["epoch"] == 2
    assert math.isnan(loaded["meta"]["loss"])
    assert loaded["typed"] == jax.random.key(1)
    assert loaded["raw"].tolist() == jax.random.PRNGKey(2).tolist()
    assert next_numbers(loaded["legacy"]) == next_numbers(loaded["modern"]) == EXPECTED_NUMBERS
    assert loaded["array"].tolist() == [0, 1, 2]
    assert "the item notes is not read" in notes
    assert "under metrics, custom_metadata" in notes
    assert (hp.read(run)["metrics.loss"], hp.read(run)["custom_metadata.best"]) == (0.5, math.inf)


def test_numpys_state_loads_into_a_generator(run):
    generators = {"legacy": np.random.RandomState(0), "modern": np.random.RandomState(0)}
    hp.load(run, target() | generators)
    assert [generator.standard_normal(3).tolist() for generator in generators.values()] == [EXPECTED_NUMBERS] * 2


def test_an_item_is_left_out_only_on_request(run):
    state = target()
    del state["typed"]
    with pytest.raises(hp.HyperparError, match=r"typed\.key_data: stored, but unused"):
        hp.load(run, state)
    assert hp.load(run, state, ignore=["typed"])["meta"]["epoch"] == 2


def test_an_array_keeps_the_name_that_it_was_first_shown_under(run):
    assert hp.load(run, target() | {"array": {"checkpoint": np.zeros(3, int)}})["array"]["checkpoint"][2] == 2


def test_a_lone_pytree_keeps_its_prefix_and_loads_without_it(tmp_path):
    with jax.default_prng_impl("rbg"):
        save(tmp_path, state=args.StandardSave(weights(1)), rng=args.JaxRandomKeySave(jax.random.key(1)))
    assert set(hp.read(tmp_path)) == {"state.w", "rng.key_data", "rng.key_impl"}
    loaded, notes = load(tmp_path, {"state": weights(0), "rng": jax.random.key(0, impl="rbg")})
    assert loaded["rng"] == jax.random.key(1, impl="rbg")
    assert "by its size, it is rbg" in notes
    loaded, notes = load(tmp_path, weights(0))
    assert loaded["w"].tolist() == [1, 1]
    assert "the item rng is not read" in notes


def test_v1s_items(tmp_path):
    with v1.training.Checkpointer(tmp_path) as saver:
        saver.save(1, weights(1), metrics={"loss": 1.5})
        saver.save_checkpointables(2, {"state": weights(2), "config": {"name": "small"}})
    assert set(hp.read(tmp_path / "1")) == {"w", "metrics.loss"}
    assert hp.load(tmp_path / "1", {"state": weights(0)})["state"]["w"][0] == 1
    assert hp.load(tmp_path, {"state": weights(0), "config": {"name": ""}})["config"] == {"name": "small"}


def test_the_states_own_names_come_before_orbaxs(tmp_path):
    options = ocp.CheckpointManagerOptions(best_fn=lambda metrics: metrics["loss"])
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        manager.save(1, args=args.StandardSave({"metrics": {"loss": jnp.ones(())}}), metrics={"loss": 2.0})
    loaded, notes = load(tmp_path, {"metrics": {"loss": jnp.zeros(())}})
    assert loaded["metrics"]["loss"] == 1
    assert "Orbax's own metrics is not read" in notes


def test_files_that_people_add_or_edit(tmp_path):
    save(tmp_path, state=args.StandardSave(weights(1)), meta=args.JsonSave({"epoch": 2}))
    (tmp_path / "3/meta/metadata").write_bytes(b"\xef\xbb\xbf" + json.dumps({"epoch": 4}).encode() + b"\r\n")
    for name in ("._state", "meta/._metadata", "README.md", "ema.npz", "state/extra.npy"):
        (tmp_path / "3" / name).write_bytes(b"\0")
    assert hp.read(tmp_path)["meta.epoch"] == 4
    assert open_checkpoint(tmp_path).metadata.unread == ("ema.npz", "state/extra.npy")
    (tmp_path / "3/meta/metadata").unlink()
    with pytest.raises(hp.HyperparError, match=r"the files of the item .*meta are missing"):
        hp.read(tmp_path)


PARAMS = {"dense": {"w": np.ones(2)}}
MOMENTUM = ({"trace": PARAMS}, {"count": np.array(7)})


@pytest.mark.parametrize(
    ("tree", "names"),
    [
        (
            {"params": PARAMS, "opt_state": MOMENTUM, "batch_stats": {"norm": {"mean": np.ones(2)}}, "step": 7},
            {"model.dense.w", "model.norm.mean", "optimizer.momentum.dense.w"},
        ),
        ({"optimizer": {"model": PARAMS, "opt_state": MOMENTUM, "step": 7}}, {"optimizer.momentum.dense.w"}),
        ({"params": PARAMS, "step": 7}, {"model.dense.w"}),
        ({"params": PARAMS}, set()),
        ({name: {"params": PARAMS, "opt_state": MOMENTUM} for name in ("actor", "critic")}, set()),
    ],
    ids=["statistics", "an optimizer that holds its model", "plain SGD", "weights", "two states"],
)
def test_only_one_plain_training_state_gets_our_names(tmp_path, tree, names):
    ocp.PyTreeCheckpointer().save(tmp_path / "o", tree)
    contents = hp.read(tmp_path / "o")
    assert all(name in contents for name in names)
    assert ("model.dense.w" in contents) == bool(names)
    assert contents.get("step") == (7 if names else None)
