"""What transformers' Trainer writes in one process. Its own optimizer, at the end of training, is the oracle."""

import json
import shutil

import jax.numpy as jnp
import numpy as np
import optax
import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict

import hyperpar as hp
from hyperpar.errors import DamagedError, InvalidValueError, MismatchError
from hyperpar.rules import Rename
from tests.support.runs import command
from tests.support.their_runs import check_left_untouched, names_read_without_frameworks
from tests.tools import module_orders
from tests.tools.small_llama import SAVED_STEP, make_model, make_optimizer, make_scheduler, make_trainer
from tests.tools.tiny_models import assert_same_weights, tiny

STEP = f"checkpoint-{SAVED_STEP}"


def train(model, directory, **options):
    """Returns each trained parameter's first moment, by name."""
    trainer = make_trainer(model, directory, **{"max_steps": SAVED_STEP, "save_steps": 2, **options})
    trainer.train()
    return moments_of(model, trainer.optimizer)


def moments_of(model, optimizer, key="exp_avg"):
    states = {name: optimizer.state.get(parameter, {}) for name, parameter in model.named_parameters()}
    return {name: state[key].tolist() for name, state in states.items() if key in state}


def stored_moments(path):
    stored = hp.read(path)
    prefix = "optimizer.exp_avg."
    return {name.removeprefix(prefix): stored[name].tolist() for name in stored if name.startswith(prefix)}


def reversed_state(model):
    optimizer = make_optimizer(list(model.parameters())[::-1])
    return {"model": model, "optimizer": optimizer, "scheduler": make_scheduler(optimizer)}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trainer")
    model = make_model(seed=0)
    return directory, model, train(model, directory)


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "run")


def test_the_optimizer_is_named_without_any_framework(trained):
    directory, _, moments = trained
    assert stored_moments(directory) == moments
    assert {f"optimizer.exp_avg_sq.{name}" for name in moments} <= names_read_without_frameworks(directory)


def test_their_files_are_left_untouched(run):
    check_left_untouched(run, reversed_state(make_model(seed=1)), SAVED_STEP)


SMALL = {"vocab_size": 32, "hidden_size": 8, "num_hidden_layers": 11, "num_attention_heads": 2}
FAMILIES = {
    "gpt2": (transformers.AutoModelForCausalLM, {"n_positions": 8}),
    "opt": (transformers.AutoModelForCausalLM, {"ffn_dim": 8, "word_embed_proj_dim": 8}),
    "bert": (transformers.AutoModelForMaskedLM, {"intermediate_size": 8}),
    "t5": (
        transformers.AutoModelForSeq2SeqLM,
        {"d_ff": 8, "d_kv": 4, "num_decoder_layers": 1, "decoder_start_token_id": 0},
    ),
    "gemma2": (transformers.AutoModelForCausalLM, {"intermediate_size": 8, "head_dim": 4, "num_key_value_heads": 2}),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_families_with_other_orders_are_named(family, tmp_path):
    auto_class, options = FAMILIES[family]
    model = auto_class.from_config(transformers.AutoConfig.for_model(family, **SMALL, **options))
    assert train(model, tmp_path, max_steps=2) == stored_moments(tmp_path)


@pytest.mark.parametrize("family", [*FAMILIES, "llama", "mistral", "qwen2", "qwen3", "whisper"])
def test_the_table_of_orders_is_up_to_date(family):
    found = module_orders.orders_of(family, module_orders.class_names_by_family()[family])
    assert found == json.loads(module_orders.TABLE.read_text())[family]


@pytest.mark.parametrize(("release", "is_known"), [("4.46.3", True), ("4.45.0", False)])
def test_an_earlier_release_built_some_families_in_another_order(release, is_known, tmp_path):
    auto_class, options = FAMILIES["gemma2"]
    model = auto_class.from_config(transformers.AutoConfig.for_model("gemma2", **SMALL, **options))
    for layer in model.model.layers:  # as transformers 4.46 did
        layer._modules["post_attention_layernorm"] = layer._modules.pop("post_attention_layernorm")
    moments = train(model, tmp_path, max_steps=2)
    config = tmp_path / "checkpoint-2" / "config.json"
    config.write_text(config.read_text().replace(transformers.__version__, release))
    assert stored_moments(tmp_path) == (moments if is_known else {})
    assert ("USE THAT RELEASE" in command("inspect", tmp_path).output) != is_known


def with_frozen_layer(seed):
    model = make_model(seed)
    model.model.layers[0].requires_grad_(False)
    return model


def with_lora(seed):
    options = {"target_modules": ["q_proj", "v_proj"], "modules_to_save": ["norm"], "use_dora": True}
    model = make_model(seed=0)
    torch.manual_seed(seed)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, **options))


class Custom(torch.nn.Module):
    """No table knows this model, its names sort against their order, and one parameter never gets a gradient."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.tokens = torch.nn.Embedding(32, 4)
        self.second = torch.nn.Linear(4, 4)
        self.idle = torch.nn.Linear(4, 4)
        self.first = torch.nn.Linear(4, 4)

    def forward(self, input_ids, labels):
        return {"loss": self.first(self.second(self.tokens(input_ids))).square().mean()}


@pytest.mark.parametrize("make", [with_frozen_layer, with_lora, Custom])
def test_what_the_files_cannot_name_is_matched_with_the_model(make, tmp_path):
    trained_model = make(0)
    moments = train(trained_model, tmp_path / "run", weight_decay=0.0)
    assert stored_moments(tmp_path / "run") == {}
    conversion = hp.convert(tmp_path / "run", tmp_path / "converted")
    assert any("only by position" in note for note in conversion.notes)

    for path in (tmp_path / "run", tmp_path / "converted"):
        model = make(1)
        state = reversed_state(model)
        hp.load(
            path,
            state | {"model": hp.Trainable(model) if make is with_lora else model},
            ignore=["trainer", "data", "step"],
        )
        assert moments_of(model, state["optimizer"]) == moments
        torch.testing.assert_close(list(model.parameters()), list(trained_model.parameters()), rtol=0, atol=0)


def test_one_group_takes_the_optimizer_and_scheduler_of_two(tmp_path):
    moments = train(make_model(seed=0), tmp_path, weight_decay=0.0)
    model = make_model(seed=1)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = make_scheduler(optimizer)
    hp.Checkpointer(tmp_path).resume({"model": model, "optimizer": optimizer, "scheduler": scheduler})
    assert moments_of(model, optimizer) == moments
    assert (scheduler.last_epoch, scheduler.base_lrs) == (SAVED_STEP, [0.01])


def test_adafactor_is_named_by_its_factors(tmp_path):
    model = make_model(seed=0, intermediate_size=24)
    trainer = make_trainer(model, tmp_path, max_steps=SAVED_STEP, optim="adafactor")
    trainer.train()
    rows = moments_of(model, trainer.optimizer, "exp_avg_sq_row")
    stored = hp.read(tmp_path)
    assert rows
    assert {name: stored[f"optimizer.exp_avg_sq_row.{name}"].tolist() for name in rows} == rows


def test_the_state_goes_into_jax(trained):
    directory, model, moments = trained
    weights = {name: jnp.zeros(parameter.shape) for name, parameter in model.named_parameters()}
    state = {"model": weights, "optimizer": optax.adamw(0.01).init(weights)}
    adam = hp.Checkpointer(directory).resume(state).state["optimizer"][0]
    assert {name: moment.tolist() for name, moment in adam.mu.items()} == moments
    assert adam.count == SAVED_STEP


@pytest.mark.parametrize("is_sharded", [False, True])
def test_the_files_that_accelerate_writes_for_fsdp(run, trained, is_sharded):
    """The Trainer turns FSDP off on a CPU, so these are the calls that Accelerate would make."""
    state = reversed_state(make_model(seed=1))
    hp.load(run, state)
    weights, optimizer = get_state_dict(state["model"], state["optimizer"])
    (run / STEP / "optimizer.pt").unlink()
    if is_sharded:
        (run / STEP / "model.safetensors").unlink()
        dcp.save({"model": weights}, checkpoint_id=run / STEP / "pytorch_model_fsdp_0", no_dist=True)
        dcp.save({"optimizer": optimizer}, checkpoint_id=run / STEP / "optimizer_0", no_dist=True)
    else:
        torch.save(weights, run / STEP / "pytorch_model_fsdp.bin")
        torch.save(optimizer, run / STEP / "optimizer.bin")

    state = reversed_state(make_model(seed=2))
    assert hp.Checkpointer(run).resume(state).step == SAVED_STEP
    assert moments_of(state["model"], state["optimizer"]) == trained[2]


def test_a_step_still_opens_as_a_model(run, trained, tmp_path, caplog):
    expected = trained[1].model.norm.weight.detach().numpy()
    assert np.array_equal(hp.read(run / STEP)["model.norm.weight"], expected)
    bare, renamed, started = (make_model(seed=1) for _ in range(3))
    hp.load(run / STEP, bare)
    assert "optimizer.pt is not read" in caplog.text
    hp.load(run / STEP, {"net": renamed}, rules=[Rename("^net", "")])
    hp.Checkpointer(tmp_path / "other").resume({"model": started}, start=run / STEP)
    hp.convert(run / STEP, tmp_path / "native")
    converted = hp.load(tmp_path / "native", make_model(seed=1))
    hp.convert(run / STEP, tmp_path / "plain", to="hf")
    hp.convert(run, tmp_path / "selected", to="hf", select="model")
    assert command("diff", run / STEP, tmp_path / "plain").exit_code == 0
    served = [transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("plain", "selected")]
    for model in (bare, renamed, started, converted, *served):
        assert np.array_equal(model.model.norm.weight.detach().numpy(), expected)


def test_the_finished_model_beside_the_steps_is_what_a_load_means(run):
    final = make_model(seed=5)
    final.save_pretrained(run)
    model = make_model(seed=1)
    hp.load(run, model)
    assert torch.equal(model.lm_head.weight, final.lm_head.weight)
    assert hp.Checkpointer(run).resume(reversed_state(model)).step == SAVED_STEP


def test_every_verb_names_what_is_not_read(run, tmp_path):
    (run / STEP / "ema.pt").write_bytes(b"anything")
    outputs = [
        command(*words).output for words in (("inspect", run), ("verify", run), ("convert", run, tmp_path / "out"))
    ]
    outputs.append(str(hp.Checkpointer(run).resume(reversed_state(make_model(seed=1))).report.notes))
    for output in outputs:
        assert "ema.pt" in output
        assert "rng_state.pth" in output
    assert json.loads(command("inspect", run / STEP, "--json").output)["step"] == SAVED_STEP


def test_an_unfinished_step_is_passed_over(run):
    (run / STEP / "trainer_state.json").unlink()
    assert hp.Checkpointer(run).resume(reversed_state(make_model(seed=1))).step == 2


def test_a_damaged_optimizer_spoils_the_step_but_not_its_weights(run, caplog):
    with open(run / STEP / "optimizer.pt", "r+b") as file:
        file.truncate(1000)
    assert hp.Checkpointer(run).resume(reversed_state(make_model(seed=1))).step == 2
    assert "optimizer.pt is truncated" in caplog.text
    assert command("verify", run / STEP).exit_code == 1
    with pytest.raises(DamagedError, match=r"optimizer\.pt"):
        hp.load(run / STEP, reversed_state(make_model(seed=1)))
    hp.load(run / STEP, make_model(seed=1))


def test_a_state_that_does_not_fit_is_never_a_fresh_start(run):
    with pytest.raises(MismatchError, match="does not fit"):
        hp.Checkpointer(run).resume(reversed_state(make_model(seed=1, num_hidden_layers=3)))
    state = reversed_state(make_model(seed=1))
    with pytest.raises(InvalidValueError, match="one checkpoint of a training run"):
        hp.Checkpointer(run / STEP).resume(state)
    start = hp.StartingPoint(run / STEP, everything=True)
    assert hp.Checkpointer(run / STEP).resume(state, start=start).step == SAVED_STEP


def test_a_run_that_saved_only_its_model_says_so(tmp_path):
    train(make_model(seed=0), tmp_path, save_only_model=True)
    state = reversed_state(make_model(seed=1))
    with pytest.raises(MismatchError, match="no optimizer"):
        hp.Checkpointer(tmp_path).resume(state)
    assert hp.Checkpointer(tmp_path).resume(state, ignore=["optimizer", "scheduler"]).step == SAVED_STEP


def test_a_published_model_is_no_run(run, tmp_path):
    make_model(seed=0).save_pretrained(tmp_path / "published")
    shutil.copy(run / STEP / "trainer_state.json", tmp_path / "published")
    assert hp.Checkpointer(tmp_path / "published").resume({"model": make_model(seed=1)}).step is None


@pytest.mark.parametrize(("batch_size", "accumulation"), [(5, 3), (4, 2), (36, 1)])
def test_the_position_is_the_one_at_which_the_trainer_would_resume(batch_size, accumulation, tmp_path):
    sizes = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": accumulation}
    train(Custom(0), tmp_path, max_steps=11, save_steps=1, **sizes)
    epoch_updates = -(-36 // (batch_size * accumulation))
    for step in range(1, 12):
        stored = hp.read(tmp_path / f"checkpoint-{step}")
        epochs, updates = divmod(step, epoch_updates)
        assert (stored["data.epoch"], stored["data.batches"]) == (epochs, updates * accumulation)


@pytest.mark.parametrize(
    "config",
    [
        peft.IA3Config(task_type="CAUSAL_LM"),
        peft.LoKrConfig(target_modules=["q_proj"]),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ],
    ids=lambda config: config.peft_type.value,
)
def test_adapters_other_than_lora(config, tmp_path):
    trained_model = peft.get_peft_model(make_model(seed=0), config)
    moments = train(trained_model, tmp_path, weight_decay=0.0)
    model = peft.get_peft_model(make_model(seed=0), config)
    state = reversed_state(model)
    hp.Checkpointer(tmp_path).resume(state | {"model": hp.Trainable(model)})
    assert moments_of(model, state["optimizer"]) == moments
    torch.testing.assert_close(model.state_dict(), trained_model.state_dict(), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapter_that_comes_with_frozen_embeddings(tmp_path):
    config = peft.LoraConfig(r=2, target_modules=["embed_tokens", "q_proj"])
    trained_model, model = (peft.get_peft_model(make_model(0, tie_word_embeddings=False), config) for _ in range(2))
    moments = train(trained_model, tmp_path)
    state = reversed_state(model)
    with pytest.raises(MismatchError, match="into the whole model with strict=False"):
        hp.Checkpointer(tmp_path).resume(state | {"model": hp.Trainable(model)})
    hp.Checkpointer(tmp_path).resume(state, strict=False)
    assert moments_of(model, state["optimizer"]) == moments
    torch.testing.assert_close(model.state_dict(), trained_model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("family", ["MixtralForCausalLM", "Qwen3MoeForCausalLM", "GPTNeoXForCausalLM"])
def test_weights_that_were_converted_as_they_were_saved(family, tmp_path):
    trained_model = tiny(family)
    moments = train(trained_model, tmp_path)
    model = tiny(family, seed=1)
    state = reversed_state(model)
    with pytest.raises(MismatchError, match='rules="auto"'):
        hp.Checkpointer(tmp_path).resume(state)
    checkpoints = hp.Checkpointer(tmp_path, rules="auto")
    assert checkpoints.resume(state).step == SAVED_STEP
    assert moments_of(model, state["optimizer"]) == moments
    assert_same_weights(model, trained_model)
    assert_same_weights(hp.load(tmp_path / STEP, tiny(family, seed=2), rules="auto"), trained_model)

    checkpoints.save(SAVED_STEP + 1, state)
    checkpoints.wait()
    state = reversed_state(tiny(family, seed=2))
    assert hp.Checkpointer(tmp_path, rules="auto").resume(state).step == SAVED_STEP + 1
    assert moments_of(state["model"], state["optimizer"]) == moments


def test_converted_weights_also_load_with_from_pretrained(tmp_path):
    moments = train(tiny("MixtralForCausalLM"), tmp_path)
    model = transformers.MixtralForCausalLM.from_pretrained(tmp_path / STEP)
    state = reversed_state(model)
    start = hp.StartingPoint(tmp_path / STEP, everything=True, ignore=["model"])
    assert hp.Checkpointer(tmp_path / "new").resume(state, start=start).step == SAVED_STEP
    assert moments_of(model, state["optimizer"]) == moments


def test_an_export_of_an_adapter_keeps_the_names_of_its_file(tmp_path):
    train(with_lora(seed=0), tmp_path / "run")
    step = tmp_path / "run" / STEP
    exported = hp.convert(step, tmp_path / "exported", to="hf")
    assert set(exported.tensors) == set(hp.read(step / "adapter_model.safetensors"))


def test_the_warning_names_only_the_part_of_the_position_that_was_left(run):
    resumed = hp.Checkpointer(run).resume(reversed_state(make_model(seed=1)) | {"data": {"epoch": 0}})
    assert "under step, data.batches, " in str(resumed.report.notes)


def test_an_export_of_a_run_carries_its_steps_config(run, tmp_path):
    assert "config.json" in hp.convert(run, tmp_path / "exported", to="hf").assets
