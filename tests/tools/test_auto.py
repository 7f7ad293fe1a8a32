"""`rules="auto"` on the files, wrappers and states that programs really have."""

import json
import sys

import lightning
import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import hyperpar as hp
from hyperpar.checkpoint.rules import Cast, Offset, Rename
from hyperpar.errors import InvalidValueError, MismatchError
from hyperpar.testing import run_ranks
from tests.tools.tiny_models import assert_same_weights, contents, logits, published_contents, tiny, train_step

MIXTRAL = "MixtralForCausalLM"


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """On a busy machine, threads spend far longer waiting for each other than these tiny models compute."""
    count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(count)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixtral")
    tiny(MIXTRAL).save_pretrained(folder)
    return folder


def load(path, state, rules="auto", **options):
    reports = []
    hp.load(path, state, rules=rules, on_report=reports.append, **options)
    return reports[0]


def write(folder, tensors):
    safetensors.torch.save_file({name: own.clone() for name, own in tensors.items()}, folder / "model.safetensors")
    return folder


def training_state(seed):
    model = tiny(MIXTRAL, seed)
    return {"net": model, "optim": torch.optim.AdamW(model.parameters(), 0.01)}


def holding(holder, **modules):
    for name, module in modules.items():
        holder.add_module(name, module)
    return holder


def with_checkpointing(model):
    model.model.layers[1] = checkpoint_wrapper(model.model.layers[1])
    model.model = checkpoint_wrapper(model.model)
    return model


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))


STATES = {
    "model.": lambda model: {"model": model},
    "a.0.": lambda model: {"a": [model]},
    "odd {*} $key.": lambda model: {"odd {*} $key": model},
    "trainable.": lambda model: {"trainable": hp.Trainable(model)},
    "compiled.": lambda model: {"compiled": torch.compile(model, backend="eager")},
    "recomputed.": lambda model: {"recomputed": with_checkpointing(model)},
    "module.": lambda model: holding(torch.nn.Module(), module=model),
    "lit.llm.": lambda model: {"lit": holding(lightning.LightningModule(), llm=model)},
}


@pytest.mark.parametrize("prefix", STATES)
def test_a_model_is_found_wherever_it_is(prefix, published, tmp_path):
    state = STATES[prefix](tiny(MIXTRAL, seed=1))
    assert len(load(published, state).rules) <= 6
    hp.save(tmp_path / "saved", state, rules="auto")
    assert contents(tmp_path / "saved", prefix) == published_contents(published)

    model = tiny(MIXTRAL, seed=2)
    load(tmp_path / "saved", STATES[prefix](model))
    assert torch.equal(logits(model), logits(tiny(MIXTRAL)))


def test_two_models_keep_their_own_weights(tmp_path):
    def state(seed):
        return {"model": tiny(MIXTRAL, seed), "ema": tiny(MIXTRAL, seed + 1), "lm_head": torch.full((2,), seed)}

    hp.save(tmp_path / "both", state(0), rules="auto")
    loaded = hp.load(tmp_path / "both", state(5), rules="auto")
    assert_same_weights(loaded["model"], tiny(MIXTRAL, 0))
    assert_same_weights(loaded["ema"], tiny(MIXTRAL, 1))

    hp.save(tmp_path / "one", {"model": tiny(MIXTRAL)}, rules="auto")
    with pytest.raises(MismatchError, match="no name in the state matches"):
        load(tmp_path / "one", {"ema": tiny(MIXTRAL)})


def test_peft(published, tmp_path):
    model = with_lora(tiny(MIXTRAL, seed=1))
    load(published, model, ignore=["*.lora_*"])
    with model.disable_adapter():
        assert torch.equal(logits(model), logits(tiny(MIXTRAL)))

    hp.save(tmp_path / "whole", model, rules="auto")
    base = {name: own for name, own in contents(tmp_path / "whole", "base_model.model.").items() if "lora" not in name}
    assert base == published_contents(published)
    hp.save(tmp_path / "plain", model)
    hp.save(tmp_path / "adapter", hp.Trainable(model), rules="auto")
    for source in ("whole", "plain"):
        assert_same_weights(hp.load(tmp_path / source, with_lora(tiny(MIXTRAL, seed=2)), rules="auto"), model)
    fresh = with_lora(tiny(MIXTRAL))
    load(tmp_path / "adapter", hp.Trainable(fresh))
    assert_same_weights(fresh, model)


def test_base_weights_that_train_beside_an_adapter_reach_its_export(published, tmp_path):
    model = with_lora(tiny(MIXTRAL))
    router = model.get_base_model().model.layers[0].mlp.gate.weight
    router.data.neg_()
    router.requires_grad_()
    hp.save(tmp_path / "saved", model, rules="auto")
    assert_same_weights(hp.load(tmp_path / "saved", with_lora(tiny(MIXTRAL, seed=1)), rules="auto"), model)
    hp.convert(tmp_path / "saved", tmp_path / "adapter", to="peft")
    hp.save(tmp_path / "plain", model)
    hp.convert(tmp_path / "plain", tmp_path / "converted", to="peft", rules="auto", assets=published)
    for folder in ("adapter", "converted"):
        assert_same_weights(peft.PeftModel.from_pretrained(tiny(MIXTRAL), tmp_path / folder), model)


def test_resized_embeddings_beside_an_adapter_reach_its_export(tmp_path):
    def resized(value):
        model = tiny("LlavaForConditionalGeneration")
        model.resize_token_embeddings(60, mean_resizing=False)
        model.get_input_embeddings().weight.data.fill_(value)
        return model

    tiny("LlavaForConditionalGeneration").config.save_pretrained(tmp_path / "base")
    model = with_lora(resized(value=1))
    hp.save(tmp_path / "saved", model, rules="auto")
    hp.convert(tmp_path / "saved", tmp_path / "adapter", to="peft", assets=tmp_path / "base")
    assert_same_weights(peft.PeftModel.from_pretrained(resized(value=2), tmp_path / "adapter"), model)


@pytest.mark.parametrize("saved_with", ["auto", None])
def test_a_run_resumes_with_its_optimizer(saved_with, published, tmp_path):
    state = training_state(seed=1)
    start = hp.StartingPoint(published, weights="net")
    hp.Checkpointer(tmp_path, rules="auto").resume(state, start=start)
    assert_same_weights(state["net"], tiny(MIXTRAL))
    train_step(*state.values())
    with hp.Checkpointer(tmp_path, rules=saved_with) as checkpoints:
        checkpoints.save(1, state)
    expert = "optim.exp_avg.model.layers.1.block_sparse_moe.experts.3.w1.weight"
    assert (expert in hp.read(tmp_path)) == (saved_with == "auto")

    resumed = training_state(seed=2)
    assert hp.Checkpointer(tmp_path, rules="auto").resume(resumed, start=start).step == 1
    for _ in range(2):
        assert train_step(*resumed.values()) == train_step(*state.values())


@pytest.mark.parametrize("family", ["GPT2LMHeadModel", "Gemma2ForCausalLM"])
def test_a_start_from_a_larger_model_is_refused(family, tmp_path):
    model = tiny(family)
    tensors = {name: own for name, own in model.state_dict().items() if name != "lm_head.weight"}
    write(tmp_path, tensors | {"score.weight": torch.ones(2)})
    with pytest.raises(MismatchError, match=r"score\.weight: stored, but unused"):
        hp.Checkpointer(tmp_path / "run", rules="auto").resume({"model": model}, start=hp.StartingPoint(tmp_path))


def test_files_with_the_names_in_memory(tmp_path):
    tiny(MIXTRAL).save_pretrained(tmp_path, save_original_format=False)
    model = tiny(MIXTRAL, seed=1)
    assert load(tmp_path, model).rules == ()
    assert_same_weights(model, tiny(MIXTRAL))


def test_files_with_a_wrappers_prefix(published, tmp_path):
    tensors = safetensors.torch.load_file(published / "model.safetensors")
    torch.save({f"module.{name}": own for name, own in tensors.items()}, tmp_path / "model.pt")
    assert_same_weights(hp.load(tmp_path / "model.pt", tiny(MIXTRAL, seed=1), rules="auto"), tiny(MIXTRAL))


def test_the_base_models_prefix_comes_and_goes(published, tmp_path):
    base = tiny("MixtralModel", seed=1)
    assert load(published, base, strict=False).unused == ("lm_head.weight",)
    assert_same_weights(base, tiny(MIXTRAL).model)

    base.save_pretrained(tmp_path)
    classifier = tiny("MixtralForSequenceClassification", seed=2)
    assert load(tmp_path, classifier, strict=False).missing == ("score.weight",)
    assert_same_weights(classifier.model, base)


def test_old_files_of_bert(tmp_path):
    original = tiny("BertForMaskedLM")
    tensors = {"bert.embeddings.position_ids": torch.arange(4)}
    for name, tensor in original.state_dict().items():
        if "decoder" not in name:
            tensors[name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")] = tensor
    model = tiny("BertForMaskedLM", seed=1)
    assert load(write(tmp_path, tensors), model).unused == ("bert.embeddings.position_ids",)
    assert_same_weights(model, original)


def test_old_files_of_gpt2(tmp_path):
    original = tiny("GPT2LMHeadModel")
    write(tmp_path, original.transformer.state_dict() | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)})
    model = tiny("GPT2LMHeadModel", seed=1)
    report = load(tmp_path, model)
    assert (report.unused, report.notes) == (("h.0.attn.bias",), ())
    assert_same_weights(model, original)


def test_a_tie_that_the_model_has_lost(tmp_path):
    original = tiny("Gemma2ForCausalLM")
    original.to(torch.bfloat16).save_pretrained(tmp_path)
    model = tiny("Gemma2ForCausalLM", seed=1)
    model.lm_head.weight = torch.nn.Parameter(torch.zeros_like(model.lm_head.weight))
    assert "call tie_weights() first" in load(tmp_path, model).notes[0]
    assert_same_weights(model, original.float())
    hp.save(tmp_path / "saved", model, rules="auto")
    assert "lm_head.weight" in hp.read(tmp_path / "saved")
    model.tie_weights()
    assert load(tmp_path / "model.safetensors", model).notes == ()


def test_a_tied_tensor_stays_if_its_other_name_is_ignored(tmp_path):
    hp.save(tmp_path / "saved", tiny("Gemma2ForCausalLM"), rules="auto", ignore=["*.embed_tokens.*"])
    assert "lm_head.weight" in hp.read(tmp_path / "saved")


def test_what_the_files_need_not_have_is_noted(tmp_path):
    tensors = tiny("BartForConditionalGeneration").state_dict()
    del tensors["final_logits_bias"]
    report = load(write(tmp_path, tensors), tiny("BartForConditionalGeneration", seed=1))
    assert report.notes == ("final_logits_bias: left as built, since such a model's files need not have them",)


def test_a_missing_expert_is_refused(published, tmp_path):
    tensors = safetensors.torch.load_file(published / "model.safetensors")
    del tensors["model.layers.0.block_sparse_moe.experts.2.w3.weight"]
    with pytest.raises(MismatchError, match=r"some of its parts, but not .*experts\.2\.w3"):
        load(write(tmp_path, tensors), tiny(MIXTRAL), strict=False)


def test_a_load_widens_but_never_rounds_unasked(published, tmp_path):
    narrow = tiny(MIXTRAL).to(torch.bfloat16)
    narrow.save_pretrained(tmp_path)
    model = tiny(MIXTRAL, seed=1)
    assert load(tmp_path, {"model": model}).cast["model.lm_head.weight"] == ("bfloat16", "float32")
    assert_same_weights(model, tiny(MIXTRAL).to(torch.bfloat16).float())

    model = tiny(MIXTRAL, seed=1).to(torch.bfloat16)
    with pytest.raises(MismatchError, match="ask for a cast with a rule"):
        load(published, model)
    load(published, model, ["auto", Cast("*")])
    assert_same_weights(model, narrow)


def test_quantized_files_are_refused(published, tmp_path):
    tensors = safetensors.torch.load_file(published / "model.safetensors")
    tensors["lm_head.weight"] = tensors["lm_head.weight"].to(torch.float8_e4m3fn)
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": "fp8"}}))
    with pytest.raises(InvalidValueError, match="is quantized with fp8"):
        load(write(tmp_path, tensors), tiny(MIXTRAL))


@pytest.mark.parametrize(
    "rules",
    [
        ["auto", Rename("^net", "student"), Rename("w1", "gate")],
        [Rename("^net", "student"), Offset("layers.{i}", 3), "auto"],
        ["auto", Rename("layers.{i}", "blocks.{i}")],
    ],
)
def test_the_users_own_rules_stand_on_either_side(rules, tmp_path):
    state = training_state(seed=0)
    train_step(*state.values())
    hp.save(tmp_path / "saved", state, rules=rules)
    assert any("experts.3" in name for name in hp.read(tmp_path / "saved"))
    resumed = hp.load(tmp_path / "saved", training_state(seed=1), rules=rules)
    for _ in range(2):
        assert train_step(*resumed.values()) == train_step(*state.values())


@pytest.mark.parametrize("saved_with", ["auto", None])
def test_a_conversion_gives_the_published_names(saved_with, published, tmp_path):
    state = training_state(seed=0)
    hp.save(tmp_path / "saved", state | {"net": holding(torch.nn.Module(), llm=state["net"])}, rules=saved_with)
    conversion = hp.convert(tmp_path / "saved", tmp_path / "hf", to="hf", select="net.llm", rules="auto")
    assert published_contents(tmp_path / "hf") == published_contents(published)
    assert bool(conversion.rules) == (saved_with is None)
    assert_same_weights(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf"), state["net"])


def test_tied_weights_have_one_name_and_keep_their_optimizer(tmp_path):
    def state(seed):
        model = tiny("BartForConditionalGeneration", seed)
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 0.01)}

    unbroken = state(seed=0)
    train_step(*unbroken.values())
    unbroken["model"].save_pretrained(tmp_path / "published")
    hp.save(tmp_path / "plain", unbroken)
    hp.convert(tmp_path / "plain", tmp_path / "hf", to="hf", rules="auto")
    assert published_contents(tmp_path / "hf") == published_contents(tmp_path / "published")

    hp.save(tmp_path / "saved", unbroken, rules="auto")
    resumed = hp.load(tmp_path / "saved", state(seed=1))
    for _ in range(2):
        assert train_step(*resumed.values()) == train_step(*unbroken.values())


def test_a_conversion_moves_the_optimizer_too(tmp_path):
    state = training_state(seed=0)
    train_step(*state.values())
    hp.save(tmp_path / "plain", state)
    hp.save(tmp_path / "expected", state, rules="auto")
    hp.convert(tmp_path / "plain", tmp_path / "converted", rules="auto")
    for prefix in ("net.", "optim.exp_avg."):
        assert contents(tmp_path / "converted", prefix) == contents(tmp_path / "expected", prefix)


def test_a_conversion_of_bare_tensors_needs_a_config_and_transformers(published, tmp_path, monkeypatch):
    torch.save(tiny(MIXTRAL).state_dict(), tmp_path / "model.pt")
    options = {"to": "hf", "rules": "auto", "assets": published}
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "transformers", None)
        with pytest.raises(InvalidValueError, match="pip install transformers"):
            hp.convert(tmp_path / "model.pt", tmp_path / "hf", **options)
    hp.convert(tmp_path / "model.pt", tmp_path / "hf", **options)
    assert published_contents(tmp_path / "hf") == published_contents(published)


def test_a_conversion_runs_no_code_of_the_models(published, tmp_path):
    source = write(tmp_path, tiny(MIXTRAL).state_dict())
    (source / "own.py").write_text("raise SystemExit('it ran')")
    config = json.loads((published / "config.json").read_text())
    config |= {"auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}, "architectures": ["pipeline"]}

    def convert(**settings):
        (source / "config.json").write_text(json.dumps(config | settings))
        return hp.convert(source, tmp_path / "hf", to="hf", rules="auto", dry_run=True)

    assert convert(attn_implementation="someone/kernel").rules
    assert "code of its own, which is not run" in convert(model_type="own").notes[0]
    with pytest.raises(InvalidValueError, match="cannot build the 'newer' model"):
        convert(model_type="newer", auto_map=None)
    with pytest.raises(InvalidValueError, match="at most 10000"):
        convert(num_hidden_layers=10**9)


def test_on_several_ranks(tmp_path):
    outputs = run_ranks([sys.executable, "-m", "tests.tools.job_auto", tmp_path], 2, timeout=240)
    assert all(output.endswith("done\n") for output in outputs)
