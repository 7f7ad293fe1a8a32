"""MindSpore's own calls open an export, and training goes on there as in an unbroken run."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn
from mindspore.experimental import optim

import hyperpar as hp
from hyperpar.rules import Cast, Rename
from tests.plugins.mindspore import training
from tests.plugins.mindspore.exporting import Net, forget, load_into, parameters_of, train
from tests.plugins.mindspore.test_optimizer_files import (
    CLASSES,
    VARIANTS,
    WITHOUT_CPU_KERNELS,
    built,
    fill_optimizer,
    in_groups,
    make_default,
    save,
    update,
)
from tests.plugins.mindspore.test_rank_folders import layout, write_strategy

MAKERS = {name: lambda weights, name=name: make_default(name, weights) for name in CLASSES} | VARIANTS
MAKERS["a rate for a group"] = lambda weights: nn.SGD(in_groups(weights, 0.5), 0.01, 0.9, dampening=0.5)
MAKERS["groups in experimental"] = lambda weights: optim.AdamW(in_groups(weights, 0.5), 0.01)
# Only the scaling of the gradients has no kernel for a CPU, and that has no state.
MAKERS["LARS that scales nothing"] = lambda weights: nn.LARS(
    nn.Momentum(weights, [0.1, 0.2, 0.3, 0.4], 0.9), lars_filter=lambda _: False
)
# MindSpore keeps some of their state where its own calls do not look.
NEVER_WHOLE = {"experimental.optim.ASGD", "experimental.optim.NAdam"}
WITH_NAMED_RATES = {"table of rates", "table for a group", "a rate for a group", "LARS that scales nothing"}


def exported(source, path, **options):
    result = hp.convert(source, path, to="mindspore", **options)
    return ms.load_checkpoint(str(path), crc_check=True, format=path.suffix[1:]), result


def adam(model, rate=0.05):
    return nn.Adam(model.trainable_params(), rate)


@pytest.mark.parametrize("name", MAKERS)
def test_every_optimizer_has_what_mindspore_would_have_saved(tmp_path, name):
    original = built(MAKERS[name], 0)
    if name in WITHOUT_CPU_KERNELS:
        fill_optimizer(original["optimizer"])
    else:
        update(original, 0)
        update(original, 1)
    save(original, tmp_path / "theirs.ckpt")
    theirs = parameters_of(ms.load_checkpoint(str(tmp_path / "theirs.ckpt")))
    hp.save(tmp_path / "own", original)

    loaded, result = exported(tmp_path / "own", tmp_path / "a.ckpt")
    assert result.left_out == []
    if name in NEVER_WHOLE:
        assert theirs.items() < parameters_of(loaded).items()
        assert "never restores" in result.notes[0]
        return
    assert parameters_of(loaded) == theirs
    resumed = built(MAKERS[name], 1)
    load_into(loaded, *resumed.values())
    if name not in WITHOUT_CPU_KERNELS:
        np.testing.assert_array_equal(update(resumed, 3), update(original, 3))

    # The last release recorded neither the rates' names nor their tables.
    forget(tmp_path / "own", "native_optimizers")
    older, result = exported(tmp_path / "own", tmp_path / "older.ckpt")
    if name in WITH_NAMED_RATES:
        assert "--like" in result.notes[0]
        assert parameters_of(older) == {key: own for key, own in theirs.items() if "learning_rate" not in key}
        older, _ = exported(tmp_path / "own", tmp_path / "like.ckpt", like=tmp_path / "theirs.ckpt")
    assert parameters_of(older) == theirs


@pytest.mark.parametrize(("keys", "suffix"), [(("model", "optimizer"), "safetensors"), (("net", "optim"), "ckpt")])
def test_a_loop_continues_and_hyperpar_reads_the_export(tmp_path, keys, suffix):
    def build(seed):
        model = Net(seed)
        return dict(zip(keys, (model, adam(model)), strict=True))

    original = build(0)
    train(*original.values(), range(3))
    with hp.Checkpointer(tmp_path / "run") as checkpoints:
        checkpoints.save(3, original | {"epoch_num": 1, "global_step": 7})
    loaded, _ = exported(tmp_path / "run", path := tmp_path / f"a.{suffix}")
    assert (int(loaded["epoch_num"]), int(loaded["global_step"]), int(loaded["global_step@state"])) == (1, 3, 7)
    stored = parameters_of(loaded)
    expected = train(*original.values(), range(3, 6))

    resumed = build(1)
    load_into(loaded, *resumed.values())
    assert train(*resumed.values(), range(3, 6)) == expected

    again = hp.load(path, build(2) | {"epoch_num": 0, "global_step": 0})
    assert (again["epoch_num"], again["global_step"]) == (1, 7)
    assert train(*(again[key] for key in keys), range(3, 6)) == expected
    source, export = hp.read(tmp_path / "run"), hp.read(path)
    assert set(export) == set(source)
    for name in source:
        np.testing.assert_array_equal(export[name], source[name], strict=True)
    np.testing.assert_array_equal(export["moment1.gain"], source[f"{keys[1]}.exp_avg.scale"])
    assert parameters_of(hp.load(path, Net(3)).parameters_dict()).items() < stored.items()


@pytest.fixture
def graph_mode():
    ms.set_context(mode=ms.GRAPH_MODE)
    yield
    ms.set_context(mode=ms.PYNATIVE_MODE)


@pytest.mark.usefixtures("graph_mode")
def test_model_train_continues_in_graph_mode(tmp_path):
    expected = training.train(training.build(), 2)
    state = training.build()
    training.train(
        state, 2, training.saving(tmp_path / "theirs", append_info=["step_num", {"note": "é"}]), fail_after=8
    )
    hp.save(tmp_path / "own", state | {"step_num": 8})
    hp.convert(tmp_path / "theirs", tmp_path / "converted")
    theirs = parameters_of(ms.load_checkpoint(str(tmp_path / "theirs" / "net-2_2.ckpt")))
    for source in ("own", "theirs", "converted"):
        loaded, result = exported(tmp_path / source, tmp_path / f"{source}.ckpt")
        assert result.left_out == []
        assert parameters_of(loaded) | {"note": "é"} == theirs
        resumed = training.build(seed=1)
        load_into(loaded, *resumed.values())
        assert training.train(resumed, 2, step=int(loaded["step_num"])) == expected[8:]
    assert loaded["note"] == "é"
    assert hp.read(tmp_path / "converted.ckpt")["data.epoch"] == 1


@pytest.mark.parametrize("key", [None, "train"])
def test_a_training_cell_with_a_loss_scale(tmp_path, key):
    def build(seed):
        model = ms.amp.auto_mixed_precision(Net(seed), "O2")
        scaler = nn.DynamicLossScaleUpdateCell(8.0 + seed, 2, 100)
        return nn.TrainOneStepWithLossScaleCell(nn.WithLossCell(model, nn.MSELoss()), adam(model), scaler)

    original = build(0)
    ms.ops.assign(original.loss_scaling_manager.cur_iter, ms.Tensor(9, ms.int32))
    hp.save(tmp_path / "own", original if key is None else {key: original})
    loaded, _ = exported(tmp_path / "own", tmp_path / "a.ckpt")
    assert parameters_of(loaded) == parameters_of(original.parameters_dict())
    load_into(loaded, resumed := build(1))
    assert parameters_of(resumed.parameters_dict()) == parameters_of(loaded)


def test_a_scheduler_is_restored_as_the_note_says(tmp_path):
    def build(seed):
        state = built(lambda weights: optim.AdamW(in_groups(weights, 0.5), 0.1), seed)
        return state | {"scheduler": optim.lr_scheduler.StepLR(state["optimizer"], 2, 0.5)}

    def steps(state, numbers):
        for step in numbers:
            weights = update(state, step)
            state["scheduler"].step()
        return weights

    steps(original := build(0), range(3))
    hp.save(tmp_path / "own", original)
    loaded, result = exported(tmp_path / "own", tmp_path / "a.ckpt")
    assert "Assign their Parameters" in result.notes[0]
    resumed = build(1)
    load_into(loaded, resumed["model"], resumed["optimizer"])
    for parameter in (resumed["scheduler"].last_epoch, *(group["lr"] for group in resumed["optimizer"].param_groups)):
        ms.ops.assign(parameter, loaded[parameter.name])
    np.testing.assert_array_equal(steps(resumed, range(3, 6)), steps(original, range(3, 6)))


def test_a_long_list_of_rates_is_left_to_the_program(tmp_path):
    hp.save(tmp_path / "own", state := built(lambda weights: nn.Adam(weights, ms.Tensor(np.ones(140_000, "f"))), 0))
    loaded, result = exported(tmp_path / "own", tmp_path / "a.ckpt")
    assert "learning_rate was not recorded" in result.notes[0]
    assert ms.load_param_into_net(state["optimizer"], loaded)[0] == ["learning_rate"]


def test_a_programs_own_optimizer(tmp_path):
    class Averaging(nn.Optimizer):
        def __init__(self, weights):
            super().__init__(0.1, weights)
            self.averages = self.parameters.clone("running", init="ones")
            self.calls = ms.Parameter(ms.Tensor([5.0]), name="call_count")
            self.table = ms.Parameter(ms.Tensor([0.0, 1.0]), name="history")

    hp.save(tmp_path / "own", state := built(Averaging, 0))
    loaded, _ = exported(tmp_path / "own", tmp_path / "a.ckpt")
    assert parameters_of(loaded) == parameters_of(state["optimizer"].parameters_dict())


def test_two_nets_with_two_optimizers_are_never_mixed_up(tmp_path):
    def build(seed):
        actor, critic = Net(seed), Net(seed + 1)
        return {"actor": actor, "actor_opt": adam(actor), "critic": critic, "critic_opt": adam(critic, 0.01)}

    def critic_losses(state):
        return train(state["critic"], state["critic_opt"], range(2, 4))

    original = build(0)
    train(original["critic"], original["critic_opt"], range(2))
    hp.save(tmp_path / "own", original)
    expected = critic_losses(original)
    loaded, result = exported(tmp_path / "own", tmp_path / "both.ckpt")
    assert "will not find them" in result.notes[0]
    assert len(ms.load_param_into_net(critic := Net(2), loaded)[0]) == len(critic.parameters_dict())
    assert critic_losses(hp.load(tmp_path / "both.ckpt", build(2))) == expected

    without_endings = {name.partition("@critic")[0]: parameter for name, parameter in loaded.items()}
    alone, _ = exported(tmp_path / "own", tmp_path / "critic.ckpt", ignore=["actor", "actor_opt"])
    for found in (without_endings, alone):
        resumed = build(2)
        load_into(found, resumed["critic"], resumed["critic_opt"])
        assert critic_losses(resumed) == expected


def test_only_what_clashes_is_marked(tmp_path):
    model = Net(0)
    first, *rest = model.trainable_params()
    optimizers = {"slow": nn.Momentum([first], 0.01, 0.9), "fast": nn.Adam(rest, 0.1)}
    hp.save(tmp_path / "own", {"average": Net(1), "trained": model, **optimizers})
    loaded, result = exported(tmp_path / "own", tmp_path / "a.ckpt")
    assert parameters_of(model.parameters_dict()).items() < parameters_of(loaded).items()
    assert {"gain@average", "learning_rate@slow", "learning_rate@fast", "global_step"} < loaded.keys()
    assert "would give them the weights of trained" in result.notes[0]
    assert ms.load_param_into_net(optimizers["fast"], loaded)[0] == ["learning_rate"]


def test_a_cell_whose_names_repeat(tmp_path):
    def build():
        cell = nn.Cell(auto_prefix=False)
        cell.first, cell.second = nn.Dense(2, 2), nn.Dense(2, 2)
        return cell

    hp.save(tmp_path / "own", {"model": (original := build())})
    loaded, result = exported(tmp_path / "own", tmp_path / "a.ckpt")
    assert "update_parameters_name()" in result.notes[0]
    (resumed := build()).update_parameters_name()
    load_into(loaded, resumed)
    np.testing.assert_array_equal(resumed.second.weight.asnumpy(), original.second.weight.asnumpy())


def test_select_and_rules(tmp_path):
    model = Net(0)
    hp.save(tmp_path / "own", {"model": model, "optimizer": (optimizer := adam(model))})
    loaded, _ = exported(tmp_path / "own", tmp_path / "net.ckpt", select="model", rules=[Cast("*", "float64")])
    assert loaded.keys() == model.parameters_dict().keys()
    alone, _ = exported(tmp_path / "own", tmp_path / "optimizer.ckpt", select="optimizer")
    load_into(loaded | alone, optimizer)

    ms.save_checkpoint(nn.TrainOneStepCell(model, optimizer), str(tmp_path / "theirs.ckpt"))
    for source, rule in (("own", Rename("^model.norm", "model.bn")), ("theirs.ckpt", Rename("norm", "bn"))):
        renamed, _ = exported(tmp_path / source, tmp_path / f"{source}-renamed.ckpt", rules=[rule])
        assert renamed.keys() == {name.replace("norm", "bn") for name in loaded | alone}


@pytest.mark.parametrize(
    ("rule", "new_name"),
    [(Rename("^model", "backbone"), "backbone.norm.gamma"), (Rename("^model.norm", "bn"), "bn.gamma")],
)
def test_a_name_that_a_rule_gives_outside_the_models_key_is_written(tmp_path, rule, new_name):
    model = Net(0)
    hp.save(tmp_path / "own", {"model": model, "optimizer": (optimizer := adam(model))})
    ms.save_checkpoint(nn.TrainOneStepCell(model, optimizer), str(tmp_path / "theirs.ckpt"))
    for source in ("own", "theirs.ckpt"):
        loaded, _ = exported(tmp_path / source, tmp_path / f"{source}-renamed.ckpt", rules=[rule])
        assert "norm.gamma" not in loaded
        np.testing.assert_array_equal(loaded[new_name].asnumpy(), model.norm.gamma.asnumpy())


def test_a_new_key_on_the_way_leaves_the_parameters_names(tmp_path):
    hp.save(tmp_path / "own", {"model": (model := Net(0))})
    hp.convert(tmp_path / "own", tmp_path / "moved", rules=[Rename("^model", "actor")])
    loaded, _ = exported(tmp_path / "moved", tmp_path / "a.ckpt")
    assert loaded.keys() == model.parameters_dict().keys()


def test_mindspores_other_tools_pass_over_the_index(tmp_path):
    hp.save(tmp_path / "own", state := built(lambda weights: nn.Adam(weights), 0))
    loaded, _ = exported(tmp_path / "own", path := tmp_path / "a.ckpt")
    assert b'"tensors"' in path.read_bytes()
    expected = parameters_of(loaded)
    assert parameters_of(ms.load_checkpoint(str(path), crc_check=False)) == expected

    ms.ckpt_to_safetensors(str(path), str(tmp_path / "turned"))
    turned = ms.load_checkpoint(str(tmp_path / "turned" / "a.safetensors"), format="safetensors")
    assert parameters_of(turned) == expected

    strategy = write_strategy(tmp_path / "strategy.ckpt", {"kernel": layout([1], [-1, -1])})
    model = built(lambda weights: None, 1)["model"]
    ms.load_distributed_checkpoint(model, [str(path)], train_strategy_filename=strategy)
    np.testing.assert_array_equal(model.matrix.asnumpy(), state["model"].matrix.asnumpy())


@pytest.mark.parametrize(("suffix", "left_out"), [("ckpt", ["empty"]), ("safetensors", ["text", "blank"])])
def test_odd_values_are_kept_or_listed(tmp_path, suffix, left_out):
    arrays = {"empty": np.zeros(0, "float32"), "rows": np.zeros((0, 3)), "format": np.array(2), "flag": np.array(True)}
    values = {"text": "é", "blank": "", "on": True, "best": 5, "loss": float("inf")}
    refused = {"none": None, "huge": 2**70, "padded": "a\0"}
    hp.save(tmp_path / "own", arrays | values | refused)
    loaded, result = exported(tmp_path / "own", path := tmp_path / f"a.{suffix}")
    assert result.left_out == [*left_out, *refused]
    for name, expected in (arrays | values).items():
        np.testing.assert_array_equal(hp.read(path)[name], expected, strict=True)
        assert type(hp.read(path)[name]) is type(expected)
        if name not in left_out:
            found = loaded.pop(result.renamed.get(name, name))
            np.testing.assert_array_equal(found if isinstance(found, str) else found.asnumpy(), expected, strict=True)
    assert not loaded


def test_a_negative_count_leaves_safetensors_without_the_crc_that_mindspore_cannot_compute(tmp_path):
    hp.save(tmp_path / "own", {"best": -1, "big": 2**63})
    hp.convert(tmp_path / "own", path := tmp_path / "a.safetensors", to="mindspore")
    assert int(ms.load_checkpoint(str(path), format="safetensors")["best"]) == hp.read(path)["best"] == -1


def test_a_destination_without_a_suffix_gets_a_note(tmp_path):
    hp.save(tmp_path / "own", model := Net(0))
    assert "rename it to out.ckpt" in hp.convert(tmp_path / "own", tmp_path / "out", to="mindspore").notes[-1]
    load_into(ms.load_checkpoint(str((tmp_path / "out").rename(tmp_path / "out.ckpt"))), model)


def test_an_export_of_nothing_is_refused(tmp_path):
    hp.save(tmp_path / "own", {"none": None})
    with pytest.raises(hp.HyperparError, match="refuses an empty one"):
        hp.convert(tmp_path / "own", tmp_path / "a.ckpt", to="mindspore", dry_run=True)


@pytest.mark.parametrize(("old", "new"), [(b':"gain"', b':"lost"'), (b'{"tensors"', b'["tensors"')])
def test_a_damaged_index_is_named(tmp_path, old, new):
    hp.save(tmp_path / "own", Net(0))
    hp.convert(tmp_path / "own", path := tmp_path / "a.ckpt", to="mindspore")
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(hp.HyperparError, match="damaged"):
        hp.read(path)


@pytest.mark.parametrize("name", ["nn.Adam", "nn.SGD", "experimental.optim.AdamW"])
def test_a_source_without_names_takes_those_of_like(tmp_path, name):
    def build(seed):
        model = Net(seed)
        return {"net": model, "optim": MAKERS[name](model.trainable_params())}

    train(*(original := build(0)).values(), range(2))
    hp.save(tmp_path / "own", original)
    forget(tmp_path / "own", "native_optimizers", "native_names", "containers")  # as in format 1
    fresh = build(1)
    ms.save_checkpoint(nn.TrainOneStepCell(*fresh.values()), str(tmp_path / "theirs.ckpt"), append_dict={"step_num": 0})
    hp.save(tmp_path / "saved", {"model": fresh["net"], "optimizer": fresh["optim"], "step_num": 0})

    exports = []
    for like in ("theirs.ckpt", "saved"):
        loaded, result = exported(tmp_path / "own", tmp_path / f"like-{like}.ckpt", like=tmp_path / like)
        assert (result.left_out, int(loaded["step_num"])) == ([], 2)
        assert any("paired by their order" in note for note in result.notes) == (like == "theirs.ckpt")
        exports.append(parameters_of(loaded))
    assert exports[0] == exports[1]
    load_into(loaded, *fresh.values())
    assert train(*fresh.values(), range(2, 4)) == train(*original.values(), range(2, 4))


def test_lars_and_its_inner_optimizer_each_find_their_own_in_like(tmp_path):
    original = built(MAKERS["LARS that scales nothing"], 0)
    update(original, 0)
    hp.save(tmp_path / "own", original)
    fresh = built(MAKERS["LARS that scales nothing"], 1)
    hp.save(tmp_path / "like", {"net": fresh["model"], "lars": fresh["optimizer"]})
    loaded, result = exported(tmp_path / "own", tmp_path / "a.ckpt", like=tmp_path / "like")
    assert (result.left_out, result.notes) == ([], [])
    load_into(loaded, *fresh.values())
    np.testing.assert_array_equal(update(fresh, 1), update(original, 1))


def test_a_count_that_goes_into_like_is_not_listed_as_left_out(tmp_path):
    for name, steps in (("source", 2), ("like", 0)):
        state = built(optim.AdamW, steps)
        for step in range(steps):
            update(state, step)
        save(state, tmp_path / f"{name}.ckpt")
    loaded, result = exported(tmp_path / "source.ckpt", tmp_path / "a.ckpt", like=tmp_path / "like.ckpt")
    assert (result.left_out, int(loaded["state_step"])) == ([], 2)
