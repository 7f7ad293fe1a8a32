"""Names that a load settles by looking at the state: an old weight_norm's, and those that save_model dropped."""

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from click.testing import CliRunner
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.nn.utils import parametrizations

import hyperpar as hp
from hyperpar.checkpoint.rules import Rename
from hyperpar.cli import main
from hyperpar.errors import MismatchError

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:`torch.nn.utils.weight_norm`")


def normed(weight_norm, steps):
    model = nn.Sequential(weight_norm(nn.Linear(3, 4)), weight_norm(nn.Linear(4, 2), dim=None))
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters(), 0.1)}
    for _ in range(steps):
        step(state)
    return state


def step(state):
    state["optimizer"].zero_grad()
    loss = state["model"](torch.ones(3)).square().sum()
    loss.backward()
    state["optimizer"].step()
    return loss.item()


def save_by_name(path, state):
    model, optimizer = get_state_dict(state["model"], state["optimizer"])
    dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=path)


def save_by_position(path, state):
    torch.save({key: value.state_dict() for key, value in state.items()}, path)


@pytest.mark.parametrize("weight_norm", [parametrizations.weight_norm, nn.utils.weight_norm])
@pytest.mark.parametrize("save", [save_by_position, save_by_name, hp.save])
def test_a_run_with_the_old_weight_norm_continues(tmp_path, save, weight_norm):
    original = normed(nn.utils.weight_norm, 2)
    save(tmp_path / "old", original)
    resumed = hp.load(tmp_path / "old", normed(weight_norm, 0))
    assert [step(resumed) for _ in range(3)] == pytest.approx([step(original) for _ in range(3)])


@pytest.mark.parametrize(
    ("prefix", "rules"), [("", []), ("module.", []), ("net.", [Rename("^0", "net.0"), Rename("^1", "net.1")])]
)
def test_old_weights_load_as_through_pytorchs_hook(tmp_path, prefix, rules):
    old = normed(nn.utils.weight_norm, 1)["model"].state_dict()
    safetensors.torch.save_file({prefix + name: tensor for name, tensor in old.items()}, tmp_path / "w.safetensors")
    ours, theirs = (normed(parametrizations.weight_norm, 0)["model"] for _ in range(2))
    hp.load(tmp_path / "w.safetensors", ours, rules=rules)
    theirs.load_state_dict(old)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


def sharing(view, names=("qkv", "v")):
    kept = nn.Linear(6, 6, bias=False)
    other = nn.Linear(6, 6, bias=False)
    if view is not None:
        other.weight = nn.Parameter(view(kept.weight.data))
    return nn.ModuleDict(zip(names, (kept, other), strict=True))


def test_a_view_is_not_taken_for_a_tie(tmp_path):
    def view(weight):
        return weight[4:]

    path = tmp_path / "w.safetensors"
    safetensors.torch.save_model(saved := sharing(view), path)
    conversion = hp.convert(path, tmp_path / "out")
    assert list(conversion.tensors) == list(hp.read(path)) == list(hp.read(tmp_path / "out")) == ["qkv.weight"]
    assert "leaves out v.weight" in conversion.notes[0]
    assert "tied to" not in CliRunner().invoke(main, ["inspect", str(path)]).output

    with pytest.raises(MismatchError, match=r"(?s)v\.weight: missing.*leave a view out with ignore="):
        hp.load(path, sharing(view))
    torch.testing.assert_close(hp.load(path, sharing(view), ignore=["v.weight"]).state_dict(), saved.state_dict())


@pytest.mark.parametrize("view", [None, lambda weight: weight])
def test_a_true_tie_loads_with_a_note(tmp_path, caplog, view):
    safetensors.torch.save_model(saved := sharing(lambda weight: weight), tmp_path / "model.safetensors")
    torch.testing.assert_close(hp.load(tmp_path, sharing(view)).state_dict(), saved.state_dict())
    assert "leaves out v.weight" in caplog.text
    assert hp.read(tmp_path)["v.weight"].tolist() == saved["v"].weight.tolist()
    assert "v.weight is not stored" in caplog.text


@pytest.mark.parametrize("to", ["hyperpar", "hf"])
def test_a_conversion_passes_a_guessed_tie_on_as_a_guess(tmp_path, caplog, to):
    safetensors.torch.save_model(saved := sharing(lambda weight: weight), tmp_path / "w.safetensors")
    hp.convert(tmp_path / "w.safetensors", tmp_path / "once", to=to)
    assert list(hp.convert(tmp_path / "once", tmp_path / "twice").tensors) == ["qkv.weight"]
    assert list(hp.read(tmp_path / "twice")) == ["qkv.weight"]
    torch.testing.assert_close(hp.load(tmp_path / "twice", sharing(None)).state_dict(), saved.state_dict())
    assert "leaves out v.weight" in caplog.text
    with pytest.raises(MismatchError, match=r"v\.weight: missing"):
        hp.load(tmp_path / "twice", sharing(lambda weight: weight[4:]))


@pytest.mark.parametrize("options", [{"to": "dcp"}, {"rules": [Rename("qkv", "fused")]}])
def test_other_conversions_say_that_they_drop_a_guessed_tie(tmp_path, options):
    safetensors.torch.save_model(sharing(lambda weight: weight), tmp_path / "w.safetensors")
    assert "v.weight is left out" in hp.convert(tmp_path / "w.safetensors", tmp_path / "out", **options).notes[0]
    with pytest.raises(KeyError):
        hp.read(tmp_path / "out")["v.weight"]


def test_an_output_layer_stays_tied_to_its_embedding(tmp_path):
    saved = sharing(lambda weight: weight, ("wte", "lm_head"))
    safetensors.torch.save_model(saved, tmp_path / "w.safetensors")
    conversion = hp.convert(tmp_path / "w.safetensors", tmp_path / "hf", to="hf")
    assert "taken to be tied" in conversion.notes[0]
    again = hp.convert(tmp_path / "hf", tmp_path / "own")
    assert (sorted(again.tensors), again.notes) == (["lm_head.weight", "wte.weight"], [])
