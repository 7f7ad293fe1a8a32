"""Orbax's ordinary calls restore an export into the program's own objects."""

import json
import shutil

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from orbax.checkpoint import v1 as ocp_v1

import hyperpar as hp
from hyperpar.checkpoint.rules import Cast, Rename
from hyperpar.errors import DamagedError, MismatchError, NotFoundError, UnsupportedFormatError
from tests.plugins.jax.flax_programs import (
    CHAINS,
    abstract_state,
    assert_same,
    filled,
    linen_losses,
    linen_state,
    nnx_objects,
    nnx_states,
    nnx_step,
    orbax_save,
    restore,
)

META = {"epoch": 3, "name": "run", "losses": [0.5, 0.25], "by.layer": {"0": None}, "none": {}}


def export(folder, state, name="out", **options):
    hp.save(folder / "own", state, overwrite=True)
    return hp.convert(folder / "own", folder / name, to="orbax", **options)


def forget(folder, *fields):
    """Rewrites a checkpoint as an earlier release would have saved it."""
    manifest = json.loads((folder / "hyperpar-manifest.json").read_text())
    body = json.dumps({key: value for key, value in manifest["body"].items() if key not in fields})
    checksum = hp.formats.native.manifest.checksum(body.encode())
    text = f'{{"format": "hyperpar", "version": 2, "checksum": "{checksum}", "body": {body}}}'
    (folder / "hyperpar-manifest.json").write_text(text)


@pytest.mark.parametrize("chain", CHAINS)
def test_a_train_state_restores_with_any_chain(tmp_path, chain):
    state = linen_state(chain, is_boxed=chain != "adafactor")
    fresh = linen_state(chain, seed=1, is_boxed=chain != "adafactor")
    conversion = export(tmp_path, state)
    assert (conversion.left_out, conversion.notes) == ([], [])
    assert_same(restore(tmp_path / "out", fresh), state)
    assert_same(hp.load(tmp_path / "out", fresh), state)

    orbax_save(tmp_path / "fresh", fresh)
    assert hp.convert(tmp_path / "own", tmp_path / "like", like=tmp_path / "fresh").left_out == []
    assert_same(restore(tmp_path / "like", fresh), state)


def test_training_goes_on_from_an_abstract_target(tmp_path):
    state = {"run": linen_state("clipped"), "meta": META}
    (note,) = export(tmp_path, state).notes
    assert "meta.name would be. Restore with PyTreeCheckpointer" in note
    assert ocp.PyTreeCheckpointer().restore(tmp_path / "out", state)["meta"] == META

    export(tmp_path, state, "no_strings", ignore=["meta.name"])
    meta = {key: value for key, value in META.items() if key != "name"}
    restored = restore(tmp_path / "no_strings", {"run": abstract_state("clipped"), "meta": meta})
    assert restored["meta"] == meta
    assert linen_losses(restored["run"]) == linen_losses(state["run"])


def test_a_sharded_target_gets_its_sharding(tmp_path):
    mesh = Mesh(np.array(jax.devices()[:2]), ("x",))

    def sharded(leaf):
        spec = PartitionSpec("x") if leaf.shape else PartitionSpec()
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(mesh, spec))

    export(tmp_path, linen_state("adam"))
    restored = restore(tmp_path / "out", jax.tree.map(sharded, abstract_state("adam")))
    assert_same(restored, linen_state("adam"))
    assert restored.opt_state[0].mu["Dense_0"]["kernel"].value.sharding.spec == PartitionSpec("x")


@pytest.mark.parametrize("chain", ["sgd", "clipped", "injected", "masked"])
def test_nnx_objects_restore_as_their_states(tmp_path, chain):
    objects, fresh = nnx_objects(chain), nnx_objects(chain, seed=1)
    for name, saved in {"objects": objects, "states": nnx_states(objects)}.items():
        assert export(tmp_path, saved, name).left_out == []
        restored = restore(tmp_path / name, nnx_states(fresh))
        assert_same(restored, nnx_states(objects))
    assert_same(nnx_states(hp.load(tmp_path / "objects", fresh)), nnx_states(objects))


def test_training_goes_on_in_nnx(tmp_path):
    objects, fresh = nnx_objects("clipped"), nnx_objects("clipped", seed=1)
    export(tmp_path, objects)
    for key, state in restore(tmp_path / "out", nnx_states(fresh)).items():
        nnx.update(fresh[key], state)
    assert [nnx_step(**fresh) for _ in range(3)] == [nnx_step(**objects) for _ in range(3)]


def test_an_optimizer_within_a_module(tmp_path):
    trainer = nnx.Dict(nnx_objects("clipped"))
    trainer.chain = nnx.data(CHAINS["clipped"].init(nnx.state(trainer.model, nnx.Param)))
    export(tmp_path, trainer)
    assert_same(restore(tmp_path / "out", nnx.state(trainer)), nnx.state(trainer))


def test_nnx_state_in_other_forms(tmp_path):
    objects, fresh = nnx_objects("adam"), nnx_objects("adam", seed=1)
    pure, fresh_pure = (
        jax.tree.map(nnx.to_pure_dict, nnx_states(own), is_leaf=lambda node: isinstance(node, nnx.State))
        for own in (objects, fresh)
    )
    export(tmp_path, pure, "pure")
    assert_same(restore(tmp_path / "pure", fresh_pure), pure)
    export(tmp_path, objects, "like_pure", like=tmp_path / "pure")
    assert_same(restore(tmp_path / "like_pure", fresh_pure), pure)

    export(tmp_path, objects, "model", select="model")
    abstract = jax.eval_shape(lambda: nnx.state(fresh["model"]))
    assert_same(restore(tmp_path / "model", abstract), nnx.state(objects["model"]))
    export(tmp_path, hp.Trainable(objects["model"]), "trainable")
    assert_same(
        restore(tmp_path / "trainable", nnx.state(fresh["model"], nnx.Param)), nnx.state(objects["model"], nnx.Param)
    )


def odd_tree():
    array = jnp.arange(3, dtype="bfloat16")
    return {
        "numbered": {"0": array, "1": {2: array + 1}},
        "listed": [array, (None, {}, [], optax.EmptyState()), *range(10)],
        "mlp/~/linear.0": {"w.b": array, "key": jax.random.key(1, impl="rbg"), "raw": jax.random.PRNGKey(2)},
        "keys": [jax.random.split(jax.random.key(3))],
        "numbers": {"int": 2**40, "float": 0.1, "bool": True, "numpy": np.float32([2])},
        "empty": {"inner": {"nothing": None}},
    }


@pytest.mark.parametrize("route", [["hyperpar"], ["orbax"], ["orbax", "hyperpar"], ["hyperpar", "orbax", "hyperpar"]])
def test_every_kind_of_node_survives(tmp_path, route):
    first, *others = route
    (orbax_save if first == "orbax" else hp.save)(tmp_path / "a", odd_tree())
    source = tmp_path / "a"
    for name, to in zip("bcd", [*others, "orbax"], strict=False):
        conversion = hp.convert(source, tmp_path / name, to=to)
        assert (conversion.left_out, conversion.notes) == ([], [])
        source = tmp_path / name
    restored = restore(source, odd_tree())
    assert_same(restored, odd_tree())
    assert jax.tree.structure(restored) == jax.tree.structure(odd_tree())
    assert restore(source)["numbered"]["0"].dtype == "bfloat16"


def test_an_array_without_elements_is_kept(tmp_path):
    state = {"none": np.zeros((0, 3), "float32"), "one": np.ones(1)}
    export(tmp_path, state)
    assert restore(tmp_path / "out", state)["none"].shape == (0, 3)
    assert hp.read(tmp_path / "out")["none"].shape == (0, 3)


def test_what_orbax_cannot_hold_is_listed_or_refused(tmp_path):
    values = {"huge": 2**70, "twins": {1: "a", "1": "b"}, "set": {1}, "../up": 1}
    assert export(tmp_path, {"w": np.ones(1), "pair": (1, 2.5), **values}).left_out == list(values)
    assert hp.read(tmp_path / "out")["pair"] == (1, 2.5)
    for name in ("_METADATA", "checkpoint", "../w", "w/0", "x" * 300):
        with pytest.raises(UnsupportedFormatError, match="another name with a rule"):
            export(tmp_path, {"w": np.ones(1), name: np.ones(1)}, "refused", dry_run=True)
    export(tmp_path, {"_METADATA": np.ones(1)}, "renamed", rules=[Rename("_METADATA", "w")])
    assert_same(restore(tmp_path / "renamed"), {"w": np.ones(1)})


def renamed(tree):
    def is_layers(node):
        return isinstance(node, dict) and "Dense_1" in node

    def rename(node):
        return {key.replace("Dense_1", "head"): own for key, own in node.items()} if is_layers(node) else node

    return jax.tree.map(rename, tree, is_leaf=is_layers)


@pytest.mark.parametrize("chain", ["sgd", "clipped"])
def test_options_keep_the_structure(tmp_path, chain):
    state = linen_state(chain)
    export(tmp_path, {"state": state, "data": np.ones(2)}, "selected", select="state")
    assert_same(restore(tmp_path / "selected", state), state)
    export(
        tmp_path, {"state": state, "data": np.ones(2)}, "ignored", ignore=["data"], rules=[Cast("kernel", "float16")]
    )
    assert restore(tmp_path / "ignored", {"state": state})["state"].step == state.step

    export(tmp_path, state, "renamed", rules=[Rename("Dense_1", "head")])
    assert_same(restore(tmp_path / "renamed", renamed(state)), renamed(state))


def test_a_msgpack_file_restores(tmp_path):
    state = linen_state("clipped", is_boxed=False).replace(rng=jax.random.PRNGKey(0))
    (tmp_path / "state.msgpack").write_bytes(flax.serialization.to_bytes(state))
    assert hp.convert(tmp_path / "state.msgpack", tmp_path / "out", to="orbax").left_out == []
    assert_same(restore(tmp_path / "out", state), state)


@pytest.mark.parametrize("through_hyperpar", [False, True])
def test_a_managers_run_keeps_its_items(tmp_path, through_hyperpar):
    state = linen_state("grouped")
    options = ocp.CheckpointManagerOptions(
        step_prefix="at", step_format_fixed_length=4, best_fn=lambda own: own["loss"]
    )
    items = ocp.args.Composite(
        state=ocp.args.StandardSave(state),
        meta=ocp.args.JsonSave(META),
        key=ocp.args.JaxRandomKeySave(jax.random.key(4)),
        generator=ocp.args.NumpyRandomKeySave(np.random.RandomState(5).get_state()),
        array=ocp.args.ArraySave(np.arange(3)),
    )
    with ocp.CheckpointManager(tmp_path / "run", options=options) as manager:
        manager.save(3, args=items, metrics={"loss": 0.5}, custom_metadata={"git.commit": "abc"})
    source = tmp_path / "run"
    if through_hyperpar:
        hp.convert(source, source := tmp_path / "own")
    assert hp.convert(source, tmp_path / "out", to="orbax").left_out == []

    targets = ocp.args.Composite(
        state=ocp.args.StandardRestore(linen_state("grouped", seed=1)),
        meta=ocp.args.JsonRestore(),
        key=ocp.args.JaxRandomKeyRestore(),
        generator=ocp.args.NumpyRandomKeyRestore(),
        array=ocp.args.ArrayRestore(),
    )
    with ocp.CheckpointManager(tmp_path / "out", options=options) as manager:
        assert manager.latest_step() == manager.best_step() == 3
        restored = manager.restore(3, args=targets)
        assert manager.metadata(3).custom_metadata == {"git.commit": "abc"}
        manager.save(4, args=items, metrics={"loss": 0.25})
    assert_same([restored.state, restored.key, restored.array], [state, jax.random.key(4), np.arange(3)])
    assert restored.meta == META
    assert_same(restored.generator, np.random.RandomState(5).get_state())


def test_custom_metadata_is_kept_or_listed(tmp_path):
    orbax_save(tmp_path / "source", {"w": jnp.ones(2)}, custom_metadata={"seed": 1})
    hp.convert(tmp_path / "source", tmp_path / "out", to="orbax")
    assert ocp.StandardCheckpointer().metadata(tmp_path / "out").custom_metadata == {"seed": 1}
    assert_same(restore(tmp_path / "out"), {"w": np.ones(2)})
    for to in ("hyperpar", "hf"):
        conversion = hp.convert(tmp_path / "source", tmp_path / to, to=to)
        assert "custom_metadata.seed" in [*conversion.left_out, *hp.read(tmp_path / to)]


def test_a_numbered_destination_is_a_managers_step(tmp_path):
    state, fresh = linen_state("adam"), linen_state("adam", seed=1)
    with hp.Checkpointer(tmp_path / "own") as checkpoints:
        checkpoints.save(3, {"state": state, "meta": META})
    (note,) = hp.convert(tmp_path / "own", tmp_path / "items/3", to="orbax").notes
    assert "args=Composite(state=StandardRestore(...), meta=JsonRestore())" in note
    with ocp.CheckpointManager(tmp_path / "items") as manager:
        args = ocp.args.Composite(meta=ocp.args.JsonRestore(), state=ocp.args.StandardRestore(fresh))
        restored = manager.restore(manager.latest_step(), args=args)
    assert_same(restored.state, state)
    assert restored.meta == META
    with ocp.CheckpointManager(tmp_path / "items") as manager:
        assert set(manager.restore(3).keys()) == {"state", "meta"}
    assert_same(hp.load(tmp_path / "items", {"state": fresh, "meta": dict(META)})["state"], state)

    notes = hp.convert(tmp_path / "own", tmp_path / "lone/7", to="orbax", select="state").notes
    assert "is at step 3" in notes[0]
    hp.convert(tmp_path / "own", tmp_path / "like", like=tmp_path / "lone", ignore=["meta"])
    for run, step in (("lone", 7), ("like", 3)):
        with ocp.CheckpointManager(tmp_path / run) as manager:
            assert manager.latest_step() == step
            assert_same(manager.restore(step, args=ocp.args.StandardRestore(fresh)), state)


@pytest.mark.parametrize("destination", ["out", "out/3"])
def test_an_export_with_items_is_one_pytree_too(tmp_path, monkeypatch, destination):
    for module in ("tiles", "orbax.export.writing"):
        monkeypatch.setattr(f"hyperpar.formats.{module}.SLAB_BYTES", 48)
    state = {"w": jnp.arange(100, dtype="bfloat16"), "a/é": [np.arange(3), None], "step": 3}
    items = ocp.args.Composite(
        state=ocp.args.StandardSave(state),
        meta=ocp.args.JsonSave(META | {"huge": 2**70}),
        key=ocp.args.JaxRandomKeySave(jax.random.key(4)),
    )
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        manager.save(3, args=items)
    hp.convert(tmp_path / "run", tmp_path / destination, to="orbax")
    (tmp_path / "out").rename(tmp_path / "moved")
    shutil.copytree(tmp_path / "moved", tmp_path / "copied")
    shutil.rmtree(tmp_path / "moved")
    copied = tmp_path / destination.replace("out", "copied")

    key = {"key_data": np.uint32([0, 4]), "key_impl": "threefry2x32"}
    assert_same(restore(copied), {"state": state, "meta": META, "key": key})
    conversion = hp.convert(copied, tmp_path / "own", dry_run=True)
    assert (conversion.left_out, conversion.notes) == ([], [])

    with ocp.CheckpointManager(tmp_path / "copied", options=ocp.CheckpointManagerOptions(max_to_keep=2)) as manager:
        assert manager.restore(3).meta == META | {"huge": 2**70}
        manager.save(4, args=items)
        manager.wait_until_finished()
        assert_same(restore(copied)["state"], state)
        manager.save(5, args=ocp.args.Composite(state=ocp.args.StandardSave(state | {"step": 5})))
    assert manager.all_steps() == [4, 5]
    assert hp.read(tmp_path / "copied")["state.step"] == 5
    with pytest.raises((FileNotFoundError, ValueError)):
        restore(copied)


def test_a_step_restores_into_a_target_without_a_manager(tmp_path):
    state, fresh = (linen_state("clipped", seed).replace(rng=jax.random.PRNGKey(seed)) for seed in (0, 1))
    export(tmp_path, state, "run/100")
    assert_same(restore(tmp_path / "run/100", fresh), state)
    assert_same(restore(tmp_path / "run/100/default", fresh), state)
    (tmp_path / "run/100/default/params.Dense_1.bias/0").unlink()
    with pytest.raises(Exception, match=r"Dense_1\.bias"):
        restore(tmp_path / "run/100", fresh)

    export(tmp_path, {"meta": {"name": "only a string"}}, "run/101")
    assert restore(tmp_path / "run/101") == {"meta": {"name": "only a string"}}


def test_a_long_json_list_is_only_in_its_item(tmp_path):
    meta = {"epoch": 3, "order": list(range(50_001))}
    notes = export(tmp_path, {"meta": meta}, "run/3").notes
    assert "only a CheckpointManager restores them: meta.order" in notes[-1]
    assert restore(tmp_path / "run/3") == {"meta": {"epoch": 3}}
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        assert manager.restore(3).meta == meta


def test_an_exported_run_is_no_step_of_the_folder_around_it(tmp_path):
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        manager.save(3, args=ocp.args.StandardSave({"w": np.ones(1)}))
    hp.convert(tmp_path / "run", tmp_path / "exports/trial_1", to="orbax")
    assert hp.read(tmp_path / "exports/trial_1")["w"] == 1
    with pytest.raises(NotFoundError, match="there is no checkpoint"):
        hp.read(tmp_path / "exports")


@pytest.mark.parametrize("destination", ["out", "out/3"])
def test_a_run_of_orbax_v1_opens_there(tmp_path, destination):
    items = {"state": {"w": np.arange(3)}, "meta": {"epoch": 3}}
    with ocp_v1.training.Checkpointer(tmp_path / "run") as checkpointer:
        checkpointer.save_checkpointables(3, items)
    hp.convert(tmp_path / "run", tmp_path / destination, to="orbax")
    with ocp_v1.training.Checkpointer(tmp_path / "out") as checkpointer:
        assert_same(checkpointer.load_checkpointables(3), items)
    assert_same(restore(tmp_path / destination), items)


@pytest.mark.parametrize("chain", ["adam", "momentum", "injected", "accumulated"])
def test_a_usual_chain_is_guessed_without_an_outline(tmp_path, chain):
    state, objects = linen_state(chain), nnx_objects(chain)
    for name, saved, target in (("linen", state, state), ("nnx", objects, nnx_states(objects))):
        hp.save(tmp_path / name, saved)
        forget(tmp_path / name, "outlines")
        (note,) = hp.convert(tmp_path / name, tmp_path / f"{name}_out", to="orbax").notes
        assert "another chain will not restore" in note
        assert_same(restore(tmp_path / f"{name}_out", target), target)


def test_links_without_state_need_a_like_if_there_is_no_outline(tmp_path):
    state, fresh = linen_state("clipped"), linen_state("clipped", seed=1)
    hp.save(tmp_path / "old", state)
    forget(tmp_path / "old", "outlines")
    (note,) = hp.convert(tmp_path / "old", tmp_path / "guessed", to="orbax").notes
    assert "weight decay or clipping. For such a chain, pass --like" in note
    with pytest.raises(ValueError, match="opt_state"):
        restore(tmp_path / "guessed", fresh)

    hp.save(tmp_path / "fresh", fresh)
    assert hp.convert(tmp_path / "old", tmp_path / "out", to="orbax", like=tmp_path / "fresh").notes == []
    assert_same(restore(tmp_path / "out", fresh), state)


def test_a_checkpoint_without_its_structure_takes_a_like(tmp_path):
    state = linen_state("grouped")
    hp.save(tmp_path / "old", state)
    forget(tmp_path / "old", "outlines", "containers")
    assert "--like" in hp.convert(tmp_path / "old", tmp_path / "plain", to="orbax").notes[0]
    assert_same(hp.load(tmp_path / "plain", linen_state("grouped")), state)
    hp.save(tmp_path / "fresh", linen_state("grouped", seed=1))
    hp.convert(tmp_path / "old", tmp_path / "out", to="orbax", like=tmp_path / "fresh")
    assert_same(restore(tmp_path / "out", state), state)


def test_nothing_of_the_like_gets_in_unnamed(tmp_path):
    state = linen_state("adam")
    state = state.replace(step=state.opt_state[0].count)
    orbax_save(tmp_path / "like", {"state": linen_state("adam", seed=2)})
    source = {"model": state.params, "batch_stats": state.batch_stats, "optimizer": state.opt_state, "extra": 1}
    conversion = export(tmp_path, source, like=tmp_path / "like")
    assert conversion.left_out == ["extra"]
    assert "these are taken from --like's checkpoint, since the source lacks them: state.rng" in conversion.notes
    assert_same(restore(tmp_path / "out", {"state": state})["state"].replace(rng=state.rng), state)

    def refusal(source):
        with pytest.raises(MismatchError) as raised:
            export(tmp_path, source, "refused", like=tmp_path / "like", dry_run=True)
        return str(raised.value)

    layers = {key: own for key, own in state.params.items() if key != "Dense_1"}
    assert "state.params.Dense_1.bias: not in the source" in refusal(source | {"model": layers})
    wide = layers | {"Dense_1": {"kernel": jnp.ones((2, 4)), "bias": jnp.ones(2)}}
    assert "Dense_1.kernel: expected float32[4, 2], found float32[2, 4]" in refusal(source | {"model": wide})
    assert "mu.Dense_1.bias: not in the source" in refusal(source | {"optimizer": None})
    assert "has no exp_avg" in refusal(source | {"optimizer": linen_state("momentum").opt_state})
    assert "cannot tell" in refusal({"a": state.params, "b": state.params})


def test_two_optimizers_find_their_own_models(tmp_path):
    first, second = linen_state("adam"), linen_state("adam", seed=1)
    source = {
        "actor": first.params,
        "critic": second.params,
        "critic_opt": second.opt_state,
        "actor_opt": first.opt_state,
    }
    expected = {
        key: {"params": own.params, "opt_state": own.opt_state} for key, own in (("actor", first), ("critic", second))
    }
    orbax_save(tmp_path / "like", jax.tree.map(jnp.zeros_like, expected))
    export(tmp_path, source, like=tmp_path / "like")
    assert_same(restore(tmp_path / "out", expected), expected)


def test_a_like_may_have_several_kinds_of_optimizer(tmp_path):
    first, second = linen_state("adam"), linen_state("adam", seed=1)
    state = {"pair": (first.params, first.opt_state), "other": second, "plain": linen_state("scheduled_sgd", seed=3)}
    orbax_save(tmp_path / "like", filled(state, seed=2))
    assert export(tmp_path, state, like=tmp_path / "like").left_out == []
    assert_same(restore(tmp_path / "out", state), state)


def test_a_damaged_record_of_names_says_what_to_do(tmp_path):
    export(tmp_path, {"w": np.ones(1)})
    (tmp_path / "out/_hyperpar.json").write_text('{"tensors": {"w": "other"}}')
    with pytest.raises(DamagedError, match="delete that file"):
        hp.read(tmp_path / "out")
    (tmp_path / "out/_hyperpar.json").unlink()
    assert hp.read(tmp_path / "out")["w"] == 1
