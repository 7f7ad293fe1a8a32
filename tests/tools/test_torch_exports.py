"""Exports to DCP and to DeepSpeed from other frameworks and trainers, and what a universal checkpoint cannot hold."""

from pathlib import Path

import jax.numpy as jnp
import mindspore as ms
import numpy as np
import optax
import pytest
import torch
import torch.distributed.checkpoint as dcp

import hyperpar as hp
from hyperpar.checkpoint.rules import Rename
from hyperpar.errors import UnsupportedFormatError
from tests.fixtures.release_1 import trainers
from tests.fixtures.release_1.trainers import STEPS, Torch, trained
from tests.interop import test_optimizers as frameworks
from tests.support.dcp_programs import AppState, dcp_load
from tests.tools import small_llama
from tests.tools.deepspeed_model import Model, batch
from tests.tools.deepspeed_written import fresh_state
from tests.tools.test_lightning import Module, assert_alike, fit

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

RELEASED = Path(trainers.__file__).with_name("optimizers")


def assert_goes_on(resumed, original, arrays=trainers.arrays):
    for seed in (20, 21):
        found, expected = (trainer.update(arrays(seed)) for trainer in (resumed, original))
        for name in expected:
            np.testing.assert_allclose(found[name], expected[name], atol=2e-6)


def universal_file(export, name):
    return torch.load(export / (export / "latest_universal").read_text() / name)


@pytest.mark.parametrize("rule", ["adam", "adamw", "sgd"])
@pytest.mark.parametrize("framework", [frameworks.Optax, frameworks.MindSpore])
def test_another_frameworks_run_continues_like_the_program(tmp_path, framework, rule):
    original = framework(rule, seed=0)
    for step in range(STEPS):
        original.update(frameworks.arrays(step + 10))
    state = {"params": original.state["model"], "opt_state": original.state["optimizer"], "step": jnp.array(STEPS)}
    hp.save(tmp_path / "own", state)
    dcp.save(
        {"app": AppState(*frameworks.Torch(rule, seed=1).state.values()), "step": 0}, checkpoint_id=tmp_path / "like"
    )
    hp.convert(tmp_path / "own", tmp_path / "dcp", like=tmp_path / "like")
    hp.convert(tmp_path / "own", tmp_path / "deepspeed", to="deepspeed", like=tmp_path / "like")

    resumed = frameworks.Torch(rule, seed=2)
    target = {"app": AppState(*resumed.state.values()), "step": 0}
    dcp.load(target, checkpoint_id=tmp_path / "dcp")
    assert (target["step"], type(target["step"])) == (STEPS, int)
    assert universal_file(tmp_path / "deepspeed", "mp_rank_00_model_states.pt")["global_steps"] == STEPS
    for key, slot in resumed.state["optimizer"].state[resumed.model["weight"]].items():
        stored = universal_file(tmp_path / "deepspeed", f"zero/weight/{key}.pt")
        assert torch.equal(stored if key == "step" else stored["param"], slot)
    assert_goes_on(resumed, original, frameworks.arrays)


@pytest.mark.parametrize("rule", ["adam", "sgd"])
@pytest.mark.parametrize(
    "source", ["saved_by_torch", "saved_by_optax", "saved_by_mindspore", "converted_from_dcp", "converted_from_orbax"]
)
def test_the_first_releases_checkpoints_continue(tmp_path, source, rule):
    hp.save(tmp_path / "like", Torch(rule, seed=1).state)
    hp.convert(RELEASED / f"{rule}_{source}", tmp_path / "dcp", to="dcp", like=tmp_path / "like")
    resumed = Torch(rule, seed=2)
    dcp_load(tmp_path / "dcp", resumed.state)
    assert_goes_on(resumed, trained(Torch(rule)))


def test_without_like_the_guessed_settings_are_named(tmp_path):
    (note,) = hp.convert(RELEASED / "adam_saved_by_optax", tmp_path / "dcp", to="dcp").notes
    assert "lr=0.001" in note
    assert "--like" in note
    resumed = Torch("adam", seed=2)
    dcp_load(tmp_path / "dcp", resumed.state)
    resumed.state["optimizer"].param_groups[0].update(lr=trainers.RATE, betas=trainers.BETAS)
    assert_goes_on(resumed, trained(Torch("adam")))
    loaded = trainers.Optax("adam", seed=2)
    loaded.state = hp.load(tmp_path / "dcp", loaded.state)
    assert_goes_on(loaded, trained(Torch("adam")))

    hp.convert(RELEASED / "adam_saved_by_optax", tmp_path / "deepspeed", to="deepspeed")
    groups = universal_file(tmp_path / "deepspeed", "zero/optimizer_state.pt")["param_groups"]
    assert {key for group in groups for key in group} == {"params"}


def test_a_trainers_run_continues_from_dcp(tmp_path):
    model = small_llama.make_model(seed=0)
    trainer = small_llama.make_trainer(model, tmp_path / "run")
    trainer.train()
    step = tmp_path / "run" / f"checkpoint-{small_llama.SAVED_STEP}"
    hp.convert(step, tmp_path / "dcp", to="dcp")
    resumed = small_llama.make_model(seed=1)
    optimizer = small_llama.make_optimizer(resumed.parameters())
    scheduler = small_llama.make_scheduler(optimizer)
    dcp_load(tmp_path / "dcp", {"model": resumed, "optimizer": optimizer, "scheduler": scheduler})
    batches = small_llama.TOKENS.split(trainer.args.train_batch_size)
    for number in range(small_llama.SAVED_STEP, small_llama.LAST_STEP):
        tokens = batches[number % len(batches)]
        resumed(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=1e-4)

    hp.convert(step, tmp_path / "weights", to="dcp", select="model")
    assert dcp.FileSystemReader(tmp_path / "weights").read_metadata().planner_data.keys() == model.state_dict().keys()

    hp.convert(step, tmp_path / "deepspeed", to="deepspeed")
    stored = universal_file(tmp_path / "deepspeed", "mp_rank_00_model_states.pt")
    assert stored["module"].keys() == model.state_dict().keys()
    assert stored["lr_scheduler"]["last_epoch"] == stored["global_steps"] == small_llama.SAVED_STEP
    names = universal_file(tmp_path / "deepspeed", "zero/optimizer_state.pt")["param_group_param_names"]
    assert {name for group in names for name in group} == dict(model.named_parameters()).keys()


def test_a_lightning_run_opens_from_dcp(tmp_path):
    module = fit(Module(), tmp_path / "run")
    hp.convert(tmp_path / "run", tmp_path / "dcp", to="dcp")
    assert_alike(dcp_load(tmp_path / "dcp", Module().state())["model"], module)
    hp.convert(tmp_path / "run", tmp_path / "deepspeed", to="deepspeed")
    assert_alike(hp.load(tmp_path / "deepspeed", Module().state())["model"], module)


def stepped(state):
    state["model"](batch(0)).backward()
    for key in [key for key in state if key.startswith("optimizer")]:
        state[key].step()
    return state


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["adamw", "sgd"])
def test_hyperpar_reads_its_universal_checkpoint(tmp_path, name, dtype):
    state = stepped(fresh_state(name, dtype)) | {"odd": {"v": {}}, "clash": {1: "a", "1": "b"}, "module": 1}
    hp.save(tmp_path / "own", state)
    conversion = hp.convert(tmp_path / "own", tmp_path / "export", to="deepspeed")
    assert conversion.left_out == ["module"]
    assert any("no frozen parameter" in note and "up.weight" in note for note in conversion.notes)
    source, export = hp.read(tmp_path / "own"), hp.read(tmp_path / "export")
    assert {key: repr(export[key]) for key in export} == {key: repr(source[key]) for key in source if key != "module"}
    stored = universal_file(tmp_path / "export", "mp_rank_00_model_states.pt")
    assert (stored["odd"], stored["clash"]) == (state["odd"], state["clash"])
    assert universal_file(tmp_path / "export", "zero/gain/fp32.pt")["param"].dtype == torch.float32

    with hp.Checkpointer(tmp_path / "export") as checkpoints:
        resumed = checkpoints.resume(fresh_state(name, dtype), ignore=["odd", "clash"]).state
    for key in ("model", "optimizer"):
        expected = state[key].state_dict()
        found = resumed[key].state_dict()
        torch.testing.assert_close(found.get("state", found), expected.get("state", expected), rtol=0, atol=0)


def test_master_copies_become_deepspeeds_weights(tmp_path):
    model = torch.nn.Linear(2, 2).bfloat16()
    masters = {name: weight.detach().float() + 1e-4 for name, weight in model.named_parameters()}
    hp.save(tmp_path / "own", {"net": model, "optim": torch.optim.AdamW(masters.items())})
    assert hp.convert(tmp_path / "own", tmp_path / "export", to="deepspeed").left_out == []
    assert torch.equal(universal_file(tmp_path / "export", "zero/weight/fp32.pt")["param"], masters["weight"])
    assert hp.read(tmp_path / "export")["optim.master_copy.weight"].tolist() == masters["weight"].tolist()


def test_a_state_of_only_what_trains_is_exported(tmp_path):
    state = stepped(fresh_state())
    hp.save(tmp_path / "own", state | {"model": hp.Trainable(state["model"])})
    assert hp.convert(tmp_path / "own", tmp_path / "export", to="deepspeed").left_out == []
    matrices, _ = universal_file(tmp_path / "export", "zero/optimizer_state.pt")["param_group_param_names"]
    assert matrices == ["embedding.weight", "mix.weight", "down.weight"]


def test_counts_that_differ_in_a_group_are_reported(tmp_path):
    state = stepped(fresh_state())
    state["model"].gain.grad = None
    state["optimizer"].step()
    hp.save(tmp_path / "own", state)
    notes = hp.convert(tmp_path / "own", tmp_path / "export", to="deepspeed").notes
    assert any("from 1 to 2" in note for note in notes)
    assert universal_file(tmp_path / "export", "zero/gain/step.pt") == 2


def test_the_trained_one_of_two_like_models_is_deepspeeds(tmp_path):
    state = stepped(fresh_state())
    hp.save(tmp_path / "own", {"best": Model(seed=0), "g": state["model"], "o": state["optimizer"]})
    hp.convert(tmp_path / "own", tmp_path / "export", to="deepspeed")
    assert torch.equal(universal_file(tmp_path / "export", "zero/gain/fp32.pt")["param"], state["model"].gain)

    notes = hp.convert(tmp_path / "own", tmp_path / "renamed", to="deepspeed", rules=[Rename("g", "h")]).notes
    assert any("would fit too" in note for note in notes)

    # Earlier releases did not record the model, and neither does this copy.
    hp.save(tmp_path / "bare", dict(hp.read(tmp_path / "own")))
    notes = hp.convert(tmp_path / "bare", tmp_path / "guess", to="deepspeed").notes
    assert any("is taken to train best.*, though g.* would fit too" in note for note in notes)
    notes = hp.convert(tmp_path / "bare", tmp_path / "named", to="deepspeed", rules=[Rename("o", "g_optimizer")]).notes
    assert not any("would fit too" in note for note in notes)
    assert torch.equal(universal_file(tmp_path / "named", "zero/gain/fp32.pt")["param"], state["model"].gain)


def test_a_tensor_beside_two_models_is_client_state(tmp_path):
    models = torch.nn.ModuleDict({"encoder": torch.nn.Linear(2, 2), "decoder": torch.nn.Linear(2, 2)})
    hp.save(tmp_path / "own", {**models, "optimizer": torch.optim.Adam(models.parameters()), "order": torch.arange(3)})
    hp.convert(tmp_path / "own", tmp_path / "export", to="deepspeed")
    stored = universal_file(tmp_path / "export", "mp_rank_00_model_states.pt")
    assert (stored["module"].keys(), stored["order"].tolist()) == (models.state_dict().keys(), [0, 1, 2])


def test_the_weights_of_a_torch_file_lose_their_key(tmp_path):
    torch.save({"model_state_dict": torch.nn.Linear(2, 2).state_dict(), "epoch": 1}, tmp_path / "run.pt")
    hp.convert(tmp_path / "run.pt", tmp_path / "export", to="deepspeed")
    assert list(universal_file(tmp_path / "export", "mp_rank_00_model_states.pt")["module"]) == ["weight", "bias"]


def test_what_optaxs_mask_spares_gets_no_decay(tmp_path):
    original = frameworks.Optax("adamw", seed=0)
    options = {"weight_decay": 0.5, "mask": {"weight": True, "bias": False}}
    original.transform = optax.inject_hyperparams(optax.adamw, static_args="mask")(0.1, **options)
    original.state["optimizer"] = original.transform.init(original.state["model"])
    frameworks.saved(original, tmp_path / "own")
    resumed = frameworks.Torch("adamw", seed=1)
    groups = [{"params": resumed.model["weight"]}, {"params": resumed.model["bias"], "weight_decay": 0.0}]
    resumed.state["optimizer"] = torch.optim.AdamW(groups)
    hp.save(tmp_path / "like", resumed.state)
    hp.convert(tmp_path / "own", tmp_path / "dcp", to="dcp", like=tmp_path / "like")
    dcp_load(tmp_path / "dcp", resumed.state)
    assert_goes_on(resumed, original, frameworks.arrays)


class MindSporeWithGroups(frameworks.MindSpore):
    def build(self, rule, weights, rate):
        return ms.nn.Adam([{"params": weights[:1], "lr": 0.25}, {"params": weights[1:]}], rate)


@pytest.mark.parametrize("to", ["dcp", "deepspeed"])
def test_mindspores_groups_keep_their_rates(tmp_path, to):
    original = frameworks.saved(MindSporeWithGroups("adam", seed=0), tmp_path / "own")
    assert hp.convert(tmp_path / "own", tmp_path / "export", to=to).left_out == []
    if to == "deepspeed":
        groups = universal_file(tmp_path / "export", "zero/optimizer_state.pt")["param_groups"]
        assert [group["lr"] for group in groups] == [0.25, frameworks.RATE]
    resumed = MindSporeWithGroups("adam", seed=1)
    hp.load(tmp_path / "export", resumed.state)
    assert_goes_on(resumed, original, frameworks.arrays)


def test_mindspores_scheduled_rate_keeps_its_start(tmp_path):
    original = frameworks.MindSpore("adamw", seed=0)
    scheduler = frameworks.optim.lr_scheduler.ExponentialLR(original.state["optimizer"], 0.5)
    scheduler.step()
    frameworks.saved(original, tmp_path / "own")
    hp.convert(tmp_path / "own", tmp_path / "export", to="deepspeed")
    group = universal_file(tmp_path / "export", "zero/optimizer_state.pt")["param_groups"][0]
    assert (group["lr"], group["initial_lr"]) == (frameworks.RATE / 2, frameworks.RATE)


def with_rmsprop():
    model = Model(seed=0)
    return stepped({"model": model, "optimizer": torch.optim.RMSprop(model.parameters())})


def with_two_optimizers():
    state = fresh_state()
    return stepped(state | {"optimizer_2": torch.optim.SGD(state["model"].parameters(), momentum=0.5)})


@pytest.mark.parametrize(
    ("make_state", "message", "remedy"),
    [
        (with_rmsprop, "Adam, AdamW or SGD.*square_avg.*--ignore", {"ignore": ["optimizer"]}),
        (with_two_optimizers, "one optimizer.*--ignore", {"ignore": ["optimizer_2"]}),
        (lambda: {"model": {"a/gain": torch.ones(1)}}, "folder.*rule", {"rules": [Rename("a/gain", "gain")]}),
    ],
)
def test_what_deepspeed_cannot_load_is_refused(tmp_path, make_state, message, remedy):
    hp.save(tmp_path / "own", make_state())
    with pytest.raises(UnsupportedFormatError, match=message):
        hp.convert(tmp_path / "own", tmp_path / "export", to="deepspeed", dry_run=True)
    hp.convert(tmp_path / "own", tmp_path / "export", to="deepspeed", **remedy)
    assert universal_file(tmp_path / "export", "zero/gain/fp32.pt")["param"].shape == (1,)
