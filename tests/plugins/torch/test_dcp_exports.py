"""PyTorch opens an export to DCP with its ordinary calls, and trains on as an unbroken run does."""

import pickle
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim import lr_scheduler

import hyperpar as hp
from hyperpar.checkpoint.rules import Rename
from hyperpar.errors import DamagedError, MismatchError
from tests.support.dcp_programs import AppState, dcp_load
from tests.tools.deepspeed_model import Model, batch, groups_of

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

OPTIMIZERS = {
    "adamw": lambda model: torch.optim.AdamW(groups_of(model), 0.05, weight_decay=0.1),
    "named": lambda model: torch.optim.Adam(model.named_parameters(), 0.05, amsgrad=True, weight_decay=0.1),
    "fused": lambda model: torch.optim.AdamW(model.parameters(), torch.tensor(0.05), fused=True),
    "empty_group": lambda model: torch.optim.AdamW([{"params": model.parameters()}, {"params": []}], 0.05),
    "sgd": lambda model: torch.optim.SGD(groups_of(model), 0.05, momentum=0.9, nesterov=True),
    "plain_sgd": lambda model: torch.optim.SGD(model.parameters(), 0.05),
    "rmsprop": lambda model: torch.optim.RMSprop(model.parameters(), 0.01, momentum=0.5, centered=True),
    "adagrad": lambda model: torch.optim.Adagrad(model.parameters(), 0.05),
}


class WithLateLayer(Model):
    """One layer has no gradient, and so no state, until step 4."""

    def __init__(self, seed):
        super().__init__(seed)
        self.late = nn.Linear(2, 2)

    def loss(self, step):
        return self(batch(step)) + (self.late(torch.ones(2)).square().sum() if step >= 4 else 0)


def scale(step, period):
    return 1 / (1 + step / period)


def program(kind="adamw", seed=1):
    model = WithLateLayer(seed)
    optimizer = OPTIMIZERS[kind](model)
    phases = [lr_scheduler.LambdaLR(optimizer, partial(scale, period=2)), lr_scheduler.StepLR(optimizer, 3)]
    return {"model": model, "optimizer": optimizer, "scheduler": lr_scheduler.SequentialLR(optimizer, phases, [2])}


def train(state, steps=range(3, 7)):
    losses = []
    for step in steps:
        loss = state["model"].loss(step)
        loss.backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["scheduler"].step()
        losses.append(loss.item())
    return losses


def saved(path, kind="adamw", steps=3, **others):
    """Returns the losses with which the run goes on."""
    state = program(kind, seed=0)
    train(state, range(steps))
    hp.save(path, state | others)
    return train(state)


@pytest.mark.parametrize(("kind", "steps"), [*((kind, 3) for kind in OPTIMIZERS), ("named", 0), ("sgd", 0)])
def test_training_continues(tmp_path, kind, steps):
    losses = saved(tmp_path / "own", kind, steps)
    conversion = hp.convert(tmp_path / "own", tmp_path / "dcp", to="dcp")
    assert (conversion.left_out, conversion.notes) == ([], [])
    resumed = dcp_load(tmp_path / "dcp", program(kind))
    assert resumed["optimizer"].param_groups[0].get("fused") == (True if kind == "fused" else None)
    assert train(resumed) == losses
    assert train(hp.load(tmp_path / "dcp", program(kind))) == losses


def test_both_sets_of_names_are_read(tmp_path):
    saved(tmp_path / "own")
    conversion = hp.convert(tmp_path / "own", tmp_path / "dcp", to="dcp")
    source = hp.read(tmp_path / "own")
    export = hp.read(tmp_path / "dcp")
    assert conversion.renamed["optimizer.exp_avg.gain"] == "optimizer.state.gain.exp_avg"
    assert list(export) == list(source)
    for name in source:
        np.testing.assert_equal([export[name], export[conversion.renamed.get(name, name)]], [source[name]] * 2)
    assert not export["optimizer.state.late.weight.exp_avg"].any()


def test_pytorch_still_finds_the_names_that_earlier_releases_wrote(tmp_path):
    saved(tmp_path / "own", pair=(torch.ones(1), 2))
    hp.convert(tmp_path / "own", tmp_path / "dcp", to="dcp")
    source = hp.read(tmp_path / "own")
    target = {"optimizer": {"exp_avg.gain": torch.zeros(1), "step.gain": 0}, "pair": [torch.zeros(1), 0]}
    dcp.load(target, checkpoint_id=tmp_path / "dcp")
    assert target["optimizer"] == {"exp_avg.gain": source["optimizer.exp_avg.gain"].item(), "step.gain": 3}
    assert target["pair"] == [1, 2]

    dcp_to_torch_save(tmp_path / "dcp", tmp_path / "run.pt")
    stored = torch.load(tmp_path / "run.pt")
    for name in ("model.down.weight", "optimizer.exp_avg_sq.down.weight"):
        assert stored[name].tolist() == source[name].tolist()
    assert stored["optimizer"]["step"]["gain"] == 3

    state = program()
    model, optimizer = get_state_dict(state["model"], state["optimizer"])
    ignored = ["pair", "scheduler", "optimizer.state.up.weight"]
    loaded = hp.load(tmp_path / "dcp", {"model": model, "optimizer": optimizer}, ignore=ignored)
    assert loaded["optimizer"]["state"]["gain"]["exp_avg"] == target["optimizer"]["exp_avg.gain"]


def test_a_torch_file_made_of_it_loads(tmp_path):
    losses = saved(tmp_path / "own")
    hp.convert(tmp_path / "own", tmp_path / "dcp", to="dcp", like=tmp_path / "own")
    dcp_to_torch_save(tmp_path / "dcp", tmp_path / "run.pt")
    stored = torch.load(tmp_path / "run.pt")
    state = program()
    set_state_dict(
        state["model"], state["optimizer"], model_state_dict=stored["model"], optim_state_dict=stored["optimizer"]
    )
    state["scheduler"] = lr_scheduler.StepLR(state["optimizer"], 2)  # the stored one has no entry for its empty dicts
    assert train(state) == losses


def test_two_optimizers_keep_their_keys(tmp_path):
    def build(seed):
        first, second = program("adamw", seed), program("sgd", seed + 1)
        return first, second, {"net": first["model"], "optim": first["optimizer"], "critic": second}

    first, second, state = build(0)
    train(first, range(3))
    train(second, range(2))
    hp.save(tmp_path / "own", state | {"rate": first["scheduler"]})
    hp.convert(tmp_path / "own", tmp_path / "dcp", to="dcp")
    hp.convert(tmp_path / "own", tmp_path / "critic", to="dcp", select="critic")
    new_first, new_second, _ = build(5)
    keyed = {"net": new_first["model"], "optim": new_first["optimizer"], "rate": new_first["scheduler"]}
    dcp_load(tmp_path / "dcp", keyed, "net", "optim")
    dcp_load(tmp_path / "critic", new_second)
    assert [train(new_first), train(new_second)] == [train(first), train(second)]


def test_plain_values_are_kept_or_listed(tmp_path):
    def values(seed):
        kept = {"huge": 2**70 + seed, "set": {seed}, "none": None, "rows": [[{"a": seed}]], "dtype": torch.float16}
        return kept | {"pair": (torch.full((2,), seed), seed), "numpy": np.random.RandomState(seed).get_state()}

    losses = saved(tmp_path / "own", **values(3), odd={"v": {}}, clash={1: "a", "1": "b"}, rate=np.float32(0.5))
    conversion = hp.convert(tmp_path / "own", tmp_path / "dcp", to="dcp")
    assert conversion.left_out == ["odd.v", "clash"]
    assert conversion.notes == ["PyTorch gets Python's numbers in place of NumPy's in rate"]
    resumed = dcp_load(tmp_path / "dcp", program() | values(4) | {"odd": {"v": {}}, "rate": 0})
    assert repr({key: resumed[key] for key in values(3)}) == repr(values(3))
    assert (resumed["rate"], type(hp.read(tmp_path / "dcp")["rate"])) == (0.5, np.float32)
    assert train(resumed) == losses


def wrapped(state):
    return {"app": AppState(state["model"], state["optimizer"]), "lr": state["scheduler"], "step": 0}


class Flat(AppState):
    """torchtitan keeps the model's names at the top, and flattens its optimizer."""

    def state_dict(self):
        return super().state_dict()["optim"]

    def load_state_dict(self, state):
        super().load_state_dict({"model": {}, "optim": state})


def as_torchtitan(state):
    optimizer = Flat(state["model"], state["optimizer"], is_flat=True)
    others = {"optimizer": optimizer, "lr_scheduler": state["scheduler"], "train_state": {"step": 0}}
    return state["model"].state_dict() | others


@pytest.mark.parametrize("kind", ["adamw", "sgd"])
@pytest.mark.parametrize("arrange", [wrapped, as_torchtitan])
def test_like_gives_the_keys_and_the_form(tmp_path, arrange, kind):
    losses = saved(tmp_path / "own", kind, step=3)
    dcp.save(arrange(program(kind, seed=2)) | {"random": torch.get_rng_state()}, checkpoint_id=tmp_path / "like")
    conversion = hp.convert(tmp_path / "own", tmp_path / "dcp", like=tmp_path / "like")
    assert any("so they are from" in note and "random" in note for note in conversion.notes)
    state = program(kind)
    target = arrange(state)
    dcp.load(target, checkpoint_id=tmp_path / "dcp")
    assert target.get("train_state", target)["step"] == 3
    assert train(state) == losses

    # The way back starts from PyTorch's own names.
    hp.save(tmp_path / "plain", program(kind, seed=2))
    hp.convert(tmp_path / "dcp", tmp_path / "back", to="dcp", like=tmp_path / "plain")
    assert train(dcp_load(tmp_path / "back", program(kind))) == losses


@pytest.mark.parametrize("arrange", [wrapped, as_torchtitan])
def test_a_dcp_checkpoint_keeps_its_structure(tmp_path, arrange):
    state = program(seed=0)
    train(state, range(5))
    dcp.save(arrange(state), checkpoint_id=tmp_path / "theirs")
    assert hp.convert(tmp_path / "theirs", tmp_path / "dcp", to="dcp").renamed == {}
    resumed = program()
    dcp.load(arrange(resumed), checkpoint_id=tmp_path / "dcp")
    assert train(resumed) == train(state)
    keys = [dcp.FileSystemReader(tmp_path / name).read_metadata().planner_data for name in ("theirs", "dcp")]
    assert keys[0] == keys[1]


def test_like_reorders_the_groups_and_the_schedulers_rates(tmp_path, monkeypatch):
    losses = saved(tmp_path / "own")
    monkeypatch.setitem(OPTIMIZERS, "reversed", lambda model: torch.optim.AdamW(groups_of(model)[::-1]))
    hp.save(tmp_path / "like", program("reversed"))
    hp.convert(tmp_path / "own", tmp_path / "dcp", to="dcp", like=tmp_path / "like")
    resumed = dcp_load(tmp_path / "dcp", program("reversed"))
    assert resumed["scheduler"].state_dict()["_schedulers"][1]["base_lrs"] == [0.02, 0.05]
    assert train(resumed) == losses


def test_a_pipelines_rates_come_from_its_parameters(tmp_path, monkeypatch):
    losses = saved(tmp_path / "own")
    # Where the stages' lists differ, a save leaves them empty, and only the parameters' records have the items.
    emptied = {"scheduler._last_lr": [], "scheduler.lists_by_parameter": ["_last_lr"]}
    hp.save(tmp_path / "stages", {**hp.read(tmp_path / "own"), **emptied})
    assert hp.convert(tmp_path / "stages", tmp_path / "dcp", to="dcp").left_out == []
    rates = hp.read(tmp_path / "own")["scheduler._last_lr"]
    resumed = dcp_load(tmp_path / "dcp", program())
    assert resumed["scheduler"].get_last_lr() == rates
    assert train(resumed) == losses
    monkeypatch.setitem(OPTIMIZERS, "reversed", lambda model: torch.optim.AdamW(groups_of(model)[::-1]))
    assert hp.load(tmp_path / "dcp", program("reversed"))["scheduler"].get_last_lr() == rates[::-1]


def test_like_never_lends_its_weights(tmp_path):
    losses = saved(tmp_path / "own")
    dcp.save(wrapped(program(seed=2)), checkpoint_id=tmp_path / "like")
    hp.convert(tmp_path / "own", tmp_path / "other", rules=[Rename("down", "lower")], ignore=["model.head.weight"])
    with pytest.raises(MismatchError, match=r"app.model.down.weight: expected float32\[5, 4\], found no tensor"):
        hp.convert(tmp_path / "other", tmp_path / "dcp", like=tmp_path / "like", dry_run=True)
    conversion = hp.convert(
        tmp_path / "other", tmp_path / "dcp", like=tmp_path / "like", rules=[Rename("lower", "down")]
    )
    assert any("app.model.head.weight is app.model.embedding.weight again" in note for note in conversion.notes)
    state = program()
    dcp.load(wrapped(state), checkpoint_id=tmp_path / "dcp")
    assert train(state) == losses


def test_like_with_another_kind_of_optimizer_is_refused(tmp_path):
    saved(tmp_path / "own", "sgd")
    dcp.save(wrapped(program(seed=2)), checkpoint_id=tmp_path / "like")
    with pytest.raises(MismatchError, match=r"needs exp_avg, exp_avg_sq .* --ignore"):
        hp.convert(tmp_path / "own", tmp_path / "dcp", like=tmp_path / "like")
    conversion = hp.convert(tmp_path / "own", tmp_path / "dcp", like=tmp_path / "like", ignore=["optimizer"])
    assert any("app.optim starts anew" in note for note in conversion.notes)
    state = program()
    dcp.load(wrapped(state), checkpoint_id=tmp_path / "dcp")
    assert not any(slot.any() for slots in state["optimizer"].state.values() for slot in slots.values())


@pytest.mark.parametrize("kind", ["plain_sgd", "rmsprop"])
def test_like_shows_its_kind_before_its_first_step(tmp_path, kind):
    saved(tmp_path / "own")
    hp.save(tmp_path / "like", program(kind))
    with pytest.raises(MismatchError, match="the same kind of optimizer"):
        hp.convert(tmp_path / "own", tmp_path / "dcp", to="dcp", like=tmp_path / "like")


def test_like_that_numbers_its_parameters_is_refused(tmp_path):
    saved(tmp_path / "own")
    dcp.save(program(), checkpoint_id=tmp_path / "like")
    with pytest.raises(MismatchError, match=r"numbers its parameters.*get_state_dict"):
        hp.convert(tmp_path / "own", tmp_path / "dcp", like=tmp_path / "like")


def small(make_optimizer=torch.optim.AdamW, make_scheduler=lr_scheduler.LinearLR):
    model = nn.Linear(2, 2)
    model.loss = lambda step: model(torch.ones(2)).square().sum()
    optimizer = make_optimizer(model.parameters(), 0.1)
    return {"model": model, "optimizer": optimizer, "scheduler": make_scheduler(optimizer)}


def save_as_dcp(path, state):
    model, optimizer = get_state_dict(state["model"], state["optimizer"])
    dcp.save(state | {"model": model, "optimizer": optimizer}, checkpoint_id=path)


def test_like_may_have_other_slots_for_each_parameter(tmp_path):
    state = small(torch.optim.Adafactor)
    train(state)
    hp.save(tmp_path / "own", state)
    save_as_dcp(tmp_path / "like", small(torch.optim.Adafactor))
    hp.convert(tmp_path / "own", tmp_path / "dcp", like=tmp_path / "like")
    assert train(dcp_load(tmp_path / "dcp", small(torch.optim.Adafactor))) == train(state)


def warm_up_then_cosine(optimizer):
    phases = [lr_scheduler.LinearLR(optimizer, total_iters=2), lr_scheduler.CosineAnnealingLR(optimizer, 8)]
    return lr_scheduler.SequentialLR(optimizer, phases, [2])


def shrinking(optimizer):
    return lr_scheduler.MultiplicativeLR(optimizer, lambda step: 0.5)


def like_conversion(tmp_path, source, make_scheduler):
    """Returns the program that has loaded the export, and the warnings."""
    hp.save(tmp_path / "own", source)
    save_as_dcp(tmp_path / "like", small(make_scheduler=make_scheduler))
    notes = hp.convert(tmp_path / "own", tmp_path / "dcp", like=tmp_path / "like").notes
    resumed = dcp_load(tmp_path / "dcp", small(make_scheduler=make_scheduler))
    return resumed, [note for note in notes if note.startswith("warning")]


def test_the_phases_of_likes_scheduler_count_from_their_milestones(tmp_path):
    state = small(make_scheduler=warm_up_then_cosine)
    train(state)
    resumed, _ = like_conversion(tmp_path, {key: state[key] for key in ("model", "optimizer")}, warm_up_then_cosine)
    assert train(resumed) == train(state)


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize(
    "make_scheduler", [warm_up_then_cosine, shrinking, partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=3)]
)
@pytest.mark.parametrize("kept", [["optimizer"], ["scheduler"], []], ids=str)
def test_rates_that_are_not_the_sources_can_be_replayed(tmp_path, kept, make_scheduler):
    state = small(make_scheduler=make_scheduler)
    steps = len(train(state))
    resumed, (warning,) = like_conversion(tmp_path, {key: state[key] for key in ("model", *kept)}, make_scheduler)
    assert "make the scheduler anew" in warning
    (group,) = resumed["optimizer"].param_groups
    group["lr"] = group["initial_lr"]
    resumed["scheduler"] = make_scheduler(resumed["optimizer"])
    for _ in range(steps):
        resumed["scheduler"].step()
    train(resumed)
    train(state)
    assert group["lr"] == state["optimizer"].param_groups[0]["lr"]


@pytest.mark.parametrize(
    ("make_scheduler", "remedies"),
    [(lr_scheduler.LinearLR, []), (shrinking, ["anew"]), (lr_scheduler.ReduceLROnPlateau, ["Set the optimizer's"])],
)
def test_like_with_another_kind_of_scheduler_gets_a_warning(tmp_path, make_scheduler, remedies):
    state = small()
    train(state)
    _, warnings = like_conversion(tmp_path, state, make_scheduler)
    assert all(remedy in warning for remedy, warning in zip(remedies, warnings, strict=True))


def test_likes_constant_buffer_can_be_left_out(tmp_path):
    state, other = small(), small()
    train(state)
    hp.save(tmp_path / "own", state)
    other["model"].register_buffer("table", torch.ones(2))
    save_as_dcp(tmp_path / "like", other)
    with pytest.raises(MismatchError, match=r"--ignore for it:\s+- model.table"):
        hp.convert(tmp_path / "own", tmp_path / "dcp", like=tmp_path / "like")
    hp.convert(tmp_path / "like", tmp_path / "copy", to="dcp", ignore=["model.table"])
    hp.convert(tmp_path / "own", tmp_path / "dcp", like=tmp_path / "copy")
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    assert train(dcp_load(tmp_path / "dcp", other, planner=planner)) == train(state)


def test_twin_models_keep_their_own_optimizers(tmp_path):
    def as_state_dicts(first, second):
        pairs = [get_state_dict(own["model"], own["optimizer"]) for own in (first, second)]
        return dict(zip(["G", "optG", "D", "optD"], [*pairs[0], *pairs[1]], strict=True))

    first, second = small(), small()
    train(first)
    train(second, range(2))
    state = {"G": first["model"], "optG": first["optimizer"], "D": second["model"], "optD": second["optimizer"]}
    hp.save(tmp_path / "own", state)
    dcp.save(as_state_dicts(small(), small()), checkpoint_id=tmp_path / "like")
    assert hp.convert(tmp_path / "own", tmp_path / "dcp", like=tmp_path / "like").notes == []
    loaded = as_state_dicts(small(), small())
    dcp.load(loaded, checkpoint_id=tmp_path / "dcp")
    for key, expected in as_state_dicts(first, second).items():
        torch.testing.assert_close(loaded[key].get("state", loaded[key]), expected.get("state", expected))


def test_state_that_does_not_start_at_zero_is_not_made_up(tmp_path, monkeypatch):
    monkeypatch.setitem(OPTIMIZERS, "nadam", lambda model: torch.optim.NAdam(model.parameters()))
    losses = saved(tmp_path / "own", "nadam")
    (note,) = hp.convert(tmp_path / "own", tmp_path / "dcp", to="dcp").notes
    assert "late.weight" in note
    assert "allow_partial_load=True" in note
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    assert train(dcp_load(tmp_path / "dcp", program("nadam"), planner=planner))[:2] == losses[:2]


@pytest.mark.parametrize("text", [5, "{", '{"stored_names": {"a": "gone"}, "values": {}, "is_main_view": true}'])
def test_a_damaged_note_of_the_source_is_named(tmp_path, text):
    saved(tmp_path / "own")
    hp.convert(tmp_path / "own", tmp_path / "dcp", to="dcp")
    metadata = dcp.FileSystemReader(tmp_path / "dcp").read_metadata()
    metadata.hyperpar_source = text
    (tmp_path / "dcp" / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(DamagedError, match=r"hyperpar_source in .* is damaged"):
        hp.read(tmp_path / "dcp")
