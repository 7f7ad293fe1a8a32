"""`Trainable` and `ignore=` with peft's LoRA, on a plain base and on bitsandbytes' quantized ones."""

import sys
from pathlib import Path

import bitsandbytes as bnb
import pytest
import torch
from torch import nn

import hyperpar as hp
from hyperpar.checkpoint.naming import CosmosNaming
from hyperpar.checkpoint.rules import Rename, Transpose
from hyperpar.errors import InvalidValueError, MismatchError
from hyperpar.testing import run_ranks
from tests.objects.torch.small_llama import TOKENS, adam, llama, load, logits, on_meta, train, with_lora

JOB = Path(__file__).with_name("job_modules.py")
QUANTIZED_LAYERS = {
    "nf4": lambda: bnb.nn.Linear4bit(64, 64, bias=False, quant_type="nf4"),
    "fp4": lambda: bnb.nn.Linear4bit(64, 64, bias=False, compress_statistics=False),
    "int8": lambda: bnb.nn.Linear8bitLt(64, 64, bias=False, has_fp16_weights=False),
    "embedding": lambda: bnb.nn.Embedding4bit(31, 64),
}


def quantized(kind):
    model = llama()
    if kind == "embedding":
        model.model.embed_tokens = QUANTIZED_LAYERS[kind]().to("cpu")
        return model
    for layer in model.model.layers:
        layer.self_attn.q_proj = QUANTIZED_LAYERS[kind]().to("cpu")
    setattr(model, "is_loaded_in_8bit" if kind == "int8" else "is_loaded_in_4bit", True)
    return model


MODELS = {
    "lora": lambda seed: with_lora(llama(), seed),
    "modules to save": lambda seed: with_lora(llama(), seed, modules_to_save=["lm_head"]),
    "tied and frozen": lambda seed: with_lora(llama(tie_word_embeddings=True), seed),
    "tied and trained": lambda seed: with_lora(
        llama(tie_word_embeddings=True), seed, modules_to_save=["embed_tokens"], ensure_weight_tying=True
    ),
    **{kind: lambda seed, kind=kind: with_lora(quantized(kind), seed) for kind in QUANTIZED_LAYERS},
}


def check_resumes_exactly(path, build, *, wrap=hp.Trainable, with_frozen=False, **options):
    def start(seed):
        model = build(seed)
        return model, adam(model, with_frozen=with_frozen)

    unbroken = train(*start(1), 4)
    model, optimizer = start(1)
    before = train(model, optimizer, 2)
    hp.save(path, {"model": wrap(model), "optimizer": optimizer}, **options)
    model, optimizer = start(2)
    report = load(path, {"model": wrap(model), "optimizer": optimizer}, **options)
    assert before + train(model, optimizer, 2) == unbroken
    assert report.notes == ()
    return model, report


@pytest.mark.parametrize("with_frozen", [False, True], ids=["optimizer of some", "optimizer of all"])
@pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
def test_only_what_trains_is_saved_and_the_run_resumes_exactly(tmp_path, build, with_frozen):
    model, report = check_resumes_exactly(tmp_path, build, with_frozen=with_frozen)
    trains = {f"model.{name}": own.requires_grad for name, own in model.named_parameters(remove_duplicate=False)}
    assert {name for name in hp.read(tmp_path) if name.startswith("model.")} == set(filter(trains.get, trains))
    assert set(report.kept) >= {name for name in trains if not trains[name]}


@pytest.mark.parametrize("with_frozen", [False, True], ids=["optimizer of some", "optimizer of all"])
@pytest.mark.parametrize("kind", ["lora", *QUANTIZED_LAYERS])
def test_a_base_that_is_ignored_resumes_exactly(tmp_path, kind, with_frozen):
    ignore = ["*.base_layer.*", "*.embed_tokens.*"]
    check_resumes_exactly(tmp_path, MODELS[kind], wrap=lambda model: model, with_frozen=with_frozen, ignore=ignore)
    assert not [name for name in hp.read(tmp_path) if "base_layer" in name]


@pytest.mark.parametrize("kind", ["nf4", "fp4", "embedding"])
def test_a_quantized_layer_that_could_not_load_is_refused_at_the_save(tmp_path, kind):
    # Leaving out the scales alone is not enough, since the weight means nothing without them.
    for ignore in ((), "*.weight.*"):
        with pytest.raises(InvalidValueError, match=r"\.weight: .*hyperpar\.Trainable\(model\)"):
            hp.save(tmp_path, MODELS[kind](0), ignore=ignore)
    with pytest.raises(InvalidValueError, match="cannot be restored"):
        hp.Checkpointer(tmp_path, naming=CosmosNaming(hp.get_platform("torch")), on_sigterm=None).save(
            1, {"model": MODELS[kind](0)}
        )


@pytest.mark.parametrize("has_run", [False, True])
def test_an_8_bit_layer_loads_exactly(tmp_path, has_run):
    saved, fresh = (QUANTIZED_LAYERS["int8"]().to("cpu") for _ in range(2))
    inputs = torch.randn(2, 64)
    expected = saved(inputs)
    if has_run:
        fresh(inputs)
    hp.save(tmp_path, saved)
    hp.load(tmp_path, fresh)
    assert torch.equal(fresh(inputs), expected)


def test_rules_apply_to_what_trains(tmp_path):
    rules = [Transpose("lora_A.default.weight"), Rename("default", "adapter")]
    check_resumes_exactly(tmp_path, MODELS["lora"], rules=rules)
    stored = hp.read(tmp_path)
    assert stored["model.base_model.model.model.layers.0.self_attn.q_proj.lora_A.adapter.weight"].shape == (64, 3)


@pytest.mark.parametrize("is_cosmos", [False, True], ids=["native", "cosmos"])
def test_a_run_resumes_and_another_starts_from_its_adapter(tmp_path, is_cosmos):
    model, resumed, started = map(MODELS["lora"], range(3))
    optimizer = adam(model)
    train(model, optimizer, 1)
    with hp.Checkpointer(
        tmp_path / "run", naming=CosmosNaming(hp.get_platform("torch")) if is_cosmos else None
    ) as checkpoints:
        checkpoints.save(1, {"model": hp.Trainable(model), "optimizer": optimizer})
        assert checkpoints.resume({"model": hp.Trainable(resumed), "optimizer": adam(resumed)}).step == 1
    with hp.Checkpointer(tmp_path / "next") as checkpoints:
        checkpoints.resume({"model": hp.Trainable(started)}, start=hp.StartingPoint(tmp_path / "run"))
    assert torch.equal(logits(resumed), logits(model))
    assert torch.equal(logits(started), logits(model))


def test_a_stored_tensor_that_is_frozen_now_is_unused(tmp_path):
    model = MODELS["lora"](0)
    hp.save(tmp_path, hp.Trainable(model))
    model.base_model.model.model.layers[0].requires_grad_(False)
    with pytest.raises(MismatchError, match=r"layers\.0.*stored, but unused"):
        hp.load(tmp_path, hp.Trainable(model))


def test_a_layout_lists_only_what_trains():
    model = MODELS["nf4"](0)
    trainable = [name for name, own in model.named_parameters() if own.requires_grad]
    assert list(hp.get_global_layout(hp.Trainable(model))["0"]) == trainable


def test_a_frozen_base_that_was_never_loaded_is_warned_of(tmp_path):
    model = MODELS["lora"](0)
    train(model, adam(model), 1)
    hp.save(tmp_path / "adapter", hp.Trainable(model))
    hp.save(tmp_path / "base", llama())

    base = on_meta().to_empty(device="cpu")
    for weight in base.parameters():
        weight.data.zero_()
    assert "frozen weights" in load(tmp_path / "adapter", hp.Trainable(with_lora(base, 1))).notes[0]

    base = on_meta().to_empty(device="cpu")
    base.initialize_weights()
    fresh = with_lora(hp.load(tmp_path / "base", base), 1)
    assert load(tmp_path / "adapter", hp.Trainable(fresh)).notes == ()
    assert torch.equal(logits(fresh), logits(model))


def test_buffers_are_warned_of_until_they_are_in_the_state(tmp_path):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(12, 2).requires_grad_(False), nn.BatchNorm1d(2))

    model, fresh = build(), build()
    model(TOKENS.float())
    hp.save(tmp_path / "without", hp.Trainable(model))
    [note] = load(tmp_path / "without", hp.Trainable(fresh)).notes
    assert note.startswith("1.running_mean, 1.running_var, 1.num_batches_tracked: Trainable does not restore")

    hp.save(tmp_path / "with", {"model": hp.Trainable(model), "buffers": dict(model.named_buffers())})
    report = load(tmp_path / "with", {"model": hp.Trainable(fresh), "buffers": dict(fresh.named_buffers())})
    assert (report.kept, report.notes) == (("model.0.weight", "model.0.bias"), ())
    assert torch.equal(fresh.eval()(TOKENS.float()), model.eval()(TOKENS.float()))


def test_frozen_tensors_may_be_of_any_kind(tmp_path):
    def build(value):
        frozen = [torch.eye(2).to_sparse(), torch.empty(2, device="meta")]
        return nn.ParameterList([torch.full((2,), value), *(nn.Parameter(own, requires_grad=False) for own in frozen)])

    hp.save(tmp_path, hp.Trainable(build(1.0)))
    fresh = build(0.0)
    [note] = load(tmp_path, hp.Trainable(fresh)).notes
    assert note.startswith("2: Trainable does not restore these frozen weights, and they are still on meta")
    assert fresh[0].tolist() == [1, 1]


@pytest.mark.parametrize("ignore", ["optimizer.hyperparameters", "model"])
def test_an_optimizer_keeps_its_names_and_its_records(tmp_path, ignore):
    def build(seed):
        model = MODELS["lora"](seed)
        return {"model": model, "optimizer": adam(model)}

    saved, fresh = build(1), build(2)
    train(*saved.values(), 2)
    hp.save(tmp_path, saved, ignore=ignore)
    hp.load(tmp_path, fresh, ignore=ignore)
    assert "optimizer.exp_avg.base_model.model.model.layers.0.self_attn.q_proj.lora_A.default.weight" in hp.read(
        tmp_path
    )
    found, expected = (state["optimizer"].state_dict()["state"] for state in (fresh, saved))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_sharded_models_resume_on_another_number_of_ranks(tmp_path):
    for stage, ranks in (("save", 2), ("load", 3)):
        assert run_ranks([sys.executable, str(JOB), stage, str(tmp_path)], ranks, timeout=300) == ["ok\n"] * ranks
