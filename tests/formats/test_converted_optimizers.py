"""In a conversion, an optimizer follows its parameters, and is renamed where an export needs that."""

import numpy as np
import pytest

import hyperpar as hp
from hyperpar.checkpoint.converting.optimizers import prepare_optimizers
from hyperpar.checkpoint.locate import open_checkpoint
from hyperpar.checkpoint.rules import Fuse, Rename, Transpose
from hyperpar.errors import MismatchError
from hyperpar.formats.reader import read_tensor
from hyperpar.formats.saved_optimizers import find_optimizers

SQUARE = np.arange(4, dtype="float32").reshape(2, 2)
RECORD = '{"optimizer":"torch.optim.Adam","slots":{"exp_avg":"like_parameter"}}'
TORCH = {
    "net": {"w": SQUARE},
    "optim": {
        "state": {"w": {"step": np.array(7, "float32"), "exp_avg": SQUARE + 1, "exp_avg_sq": SQUARE + 2}},
        "param_groups": [{"params": ["w"], "lr": 0.5, "betas": (0.9, 0.99)}],
    },
}
OPTAX = {
    "params": {"w": SQUARE},
    "opt_state": [{"count": np.array(7, "int32"), "mu": {"w": SQUARE + 1}, "nu": {"w": SQUARE + 2}}],
}
MINDSPORE = {"w": SQUARE, "moment1.w": SQUARE + 1, "moment2.w": SQUARE + 2, "global_step": np.array([7], "int32")}


def run_with(*parameters, model="model", optimizer="optimizer"):
    entries = {
        "exp_avg": {name: np.add(SQUARE, 10) for name in parameters},
        "step": dict.fromkeys(parameters, 7),
        "hyperparameters": dict.fromkeys(parameters, RECORD),
    }
    return {model: {name: SQUARE.copy() for name in parameters}, optimizer: entries}


def as_another_tool_names_it(state, tmp_path):
    """Only another format's checkpoint, and a conversion of one, is searched for other tools' names."""
    hp.save(tmp_path / "saved", state)
    hp.convert(tmp_path / "saved", tmp_path / "dcp", to="dcp")
    hp.convert(tmp_path / "dcp", tmp_path / "converted")
    return open_checkpoint(tmp_path / "converted")


def test_a_rule_on_a_parameter_moves_its_slots_and_its_record(tmp_path):
    hp.save(tmp_path / "run", run_with("q", "k"))
    rules = [Fuse(["^model.q", "^model.k"], "model.qk"), Transpose("^model.qk")]
    hp.convert(tmp_path / "run", tmp_path / "fused", rules=rules)
    found = hp.read(tmp_path / "fused")
    assert set(found) == {"model.qk", *(f"optimizer.{key}.qk" for key in ("exp_avg", "step", "hyperparameters"))}
    assert np.array_equal(found["optimizer.exp_avg.qk"], np.concatenate([SQUARE, SQUARE]).T + 10)


def test_rules_that_move_the_slots_themselves_move_them_once(tmp_path):
    hp.save(tmp_path / "run", run_with("w"))
    hp.convert(tmp_path / "run", tmp_path / "out", rules=[Transpose("^model.w"), Transpose("^optimizer.exp_avg.w")])
    assert np.array_equal(hp.read(tmp_path / "out")["optimizer.exp_avg.w"], SQUARE.T + 10)


@pytest.mark.parametrize(
    ("state", "to", "tool"), [(TORCH, "orbax", "PyTorch"), (OPTAX, "dcp", "Optax"), (MINDSPORE, "orbax", "MindSpore")]
)
def test_another_tools_optimizer_is_renamed_for_like_and_noted_without(tmp_path, state, to, tool):
    reader = as_another_tool_names_it(state, tmp_path)
    kept, notes = prepare_optimizers(reader, to, has_like=False)
    assert kept is reader
    assert [f"{tool}'s names" in note and "--like" in note for note in notes] == [True]

    view, notes = prepare_optimizers(reader, to, has_like=True)
    (optimizer,) = find_optimizers(view.metadata)
    entries = optimizer.parameters["w"].entries
    assert np.array_equal(read_tensor(view, f"{optimizer.model_prefix}w"), SQUARE)
    assert np.array_equal(read_tensor(view, entries["exp_avg"]), SQUARE + 1)
    assert np.array_equal(read_tensor(view, entries["exp_avg_sq"]), SQUARE + 2)
    assert view.metadata.values[entries["step"]] == 7
    assert "use hyperpar's in their place" in notes[0]


def test_an_optimizer_that_numbers_its_parameters_is_not_guessed(tmp_path):
    optimizer = {"state": {0: TORCH["optim"]["state"]["w"]}, "param_groups": [{"params": [0], "lr": 0.5}]}
    reader = as_another_tool_names_it({**TORCH, "optim": optimizer}, tmp_path)
    with pytest.raises(MismatchError, match=r"optim\.state is stored by position.*--ignore optim$"):
        prepare_optimizers(reader, "orbax", has_like=True)


def test_a_native_conversion_takes_the_keys_of_the_checkpoint_that_it_is_like(tmp_path):
    hp.save(tmp_path / "run", run_with("w"))
    hp.save(tmp_path / "like", {**run_with("kernel", model="params", optimizer="opt_state"), "epoch": 0})
    with pytest.raises(MismatchError, match=r"params\.kernel: expected float32\[2, 2\], found nothing"):
        hp.convert(tmp_path / "run", tmp_path / "out", like=tmp_path / "like")
    result = hp.convert(tmp_path / "run", tmp_path / "out", like=tmp_path / "like", rules=[Rename("w", "kernel")])
    assert set(result.tensors) == {"params.kernel", "opt_state.exp_avg.kernel"}
    assert (result.left_out, "has epoch, which the source lacks" in result.notes[0]) == ([], True)
    assert np.array_equal(hp.read(tmp_path / "out")["opt_state.exp_avg.kernel"], SQUARE + 10)


def test_two_optimizers_are_not_both_given_one_of_two_like_models(tmp_path):
    hp.save(tmp_path / "run", run_with("w", model="G", optimizer="optG") | run_with("w", model="D", optimizer="optD"))
    optimizers = find_optimizers(open_checkpoint(tmp_path / "run").metadata)
    assert {own.name: own.model_prefix for own in optimizers} == {"optG": "G.", "optD": "D."}

    guessed = hp.convert(tmp_path / "run", tmp_path / "guessed.ckpt", to="mindspore")
    assert (guessed.renamed["G.w"], guessed.renamed["D.w"]) == ("w@G", "w@D")
    assert any("is taken to train D.*, though G.* would fit too" in note for note in guessed.notes)

    rules = [Rename("optG", "G_optimizer"), Rename("optD", "D_optimizer")]
    named = hp.convert(tmp_path / "run", tmp_path / "named.ckpt", to="mindspore", rules=rules)
    assert not any("would fit too" in note for note in named.notes)
