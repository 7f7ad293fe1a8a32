"""transformers opens an export with `from_pretrained`. The model that was saved is the oracle."""

import json
import re

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM

import hyperpar as hp
from hyperpar.rules import Cast, Rename, Transpose
from tests.support.runs import command
from tests.tools import tiny_models
from tests.tools.hf_models import logits, train
from tests.tools.small_llama import make_model, make_optimizer

GPT2 = {"vocab_size": 32, "n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 8}


def opened(path, model_class=AutoModelForCausalLM):
    model, report = model_class.from_pretrained(path, output_loading_info=True)
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    return model


def plain(model):
    """Weights of which nothing says whose they are."""
    return dict(model.state_dict())


@pytest.fixture
def base(tmp_path):
    make_model(seed=9).save_pretrained(tmp_path / "base")
    return tmp_path / "base"


@pytest.mark.parametrize("key", ["model", "net"])
def test_a_run_needs_no_options_and_training_continues(tmp_path, key):
    model = make_model(seed=0)
    model.generation_config.max_new_tokens = 7
    optimizer = make_optimizer(model.parameters())
    train(model, optimizer)
    with hp.Checkpointer(tmp_path / "run") as checkpoints:
        checkpoints.save(2, {key: torch.compile(model), "optimizer": optimizer, "seen": torch.ones(2)})
    result = hp.convert(tmp_path / "run", tmp_path / "out", to="hf", shard_bytes=9000)
    assert [note for note in result.notes if f"--select {key}" not in note] == []

    served = opened(tmp_path / "out")
    assert torch.equal(logits(served), logits(model))
    assert served.generation_config.max_new_tokens == 7
    assert served.lm_head.weight is served.model.embed_tokens.weight

    # hyperpar still finds the state's own names there, and so does another export.
    again = make_model(seed=1)
    assert hp.load(tmp_path / "out", {key: again, "seen": torch.zeros(2)}, ignore=["optimizer"])["seen"].sum() == 2
    assert torch.equal(logits(again), logits(model))
    moment = optimizer.state[model.model.norm.weight]["exp_avg"]
    assert np.array_equal(hp.read(tmp_path / "out")["optimizer.exp_avg.model.norm.weight"], moment)
    assert torch.equal(logits(hp.load(tmp_path / "out", make_model(seed=1))), logits(model))
    hp.convert(tmp_path / "out", tmp_path / "twice", to="hf")
    assert torch.equal(logits(opened(tmp_path / "twice")), logits(model))
    assert command("diff", tmp_path / "out", tmp_path / "twice").exit_code == 0

    served_optimizer = make_optimizer(served.parameters())
    hp.load(tmp_path / "run", {key: served, "optimizer": served_optimizer}, ignore=["seen"])
    assert train(served, served_optimizer) == train(model, optimizer)


class Holder(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner


def test_a_config_follows_its_model(tmp_path):
    model = make_model(seed=0)
    hp.save(tmp_path / "own", {"module": Holder(model)}, rules=[Rename("^module", "student")])
    hp.convert(tmp_path / "own", tmp_path / "native", ignore=["*.lm_head"], rules=[Cast("*", "bfloat16")])
    assert hp.convert(tmp_path / "native", tmp_path / "out", to="hf", select="student.inner").notes == []
    torch.testing.assert_close(plain(opened(tmp_path / "out")), plain(model.to(torch.bfloat16)), rtol=0, atol=0)


def test_two_models_need_select_and_a_part_of_one_is_named(tmp_path):
    student, teacher = make_model(seed=0), make_model(seed=1)
    student.model.norm.requires_grad_(False)
    hp.save(tmp_path / "own", {"student": hp.Trainable(student), "teacher": teacher})
    (note,) = hp.convert(tmp_path / "own", tmp_path / "both", to="hf").notes
    assert "--select student or --select teacher" in note
    assert hp.convert(tmp_path / "own", tmp_path / "out", to="hf", select="teacher").notes == []
    assert torch.equal(logits(opened(tmp_path / "out")), logits(teacher))
    assert "frozen weights" in hp.convert(tmp_path / "own", tmp_path / "part", to="hf", select="student").notes[0]


def test_a_config_that_cannot_be_written_stops_no_save(tmp_path, base):
    model = make_model(seed=0)
    model.config.odd = object()
    hp.save(tmp_path / "own", {"model": model})
    assert "pass --assets" in hp.convert(tmp_path / "own", tmp_path / "bare", to="hf").notes[0]
    assert hp.convert(tmp_path / "own", tmp_path / "out", to="hf", assets=base).notes == []
    assert torch.equal(logits(opened(tmp_path / "out")), logits(model))


def test_a_given_config_wins_unless_it_cannot_be_the_models(tmp_path, base):
    model = make_model(seed=0, rms_norm_eps=0.1)
    hp.save(tmp_path / "own", model)
    assert "in rms_norm_eps" in hp.convert(tmp_path / "own", tmp_path / "given", to="hf", assets=base).notes[0]
    assert (tmp_path / "given/config.json").read_bytes() == (base / "config.json").read_bytes()
    model.resize_token_embeddings(40, mean_resizing=False)
    hp.save(tmp_path / "resized", model)
    (note,) = hp.convert(tmp_path / "resized", tmp_path / "out", to="hf", assets=base).notes
    assert "vocab_size is 32" in note
    assert torch.equal(logits(opened(tmp_path / "out")), logits(model))


def test_a_changed_end_token_is_not_lost_in_silence(tmp_path, base):
    model = make_model(seed=0)
    model.generation_config.update(eos_token_id=[2, 7], max_new_tokens=9)
    hp.save(tmp_path / "own", model)
    (note,) = hp.convert(tmp_path / "own", tmp_path / "out", to="hf", assets=base).notes
    assert "generation_config.json differs from the saved model's in eos_token_id, max_new_tokens" in note


def test_chat_templates_and_the_dtype_arrive(tmp_path, base):
    words = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    templates = {"default": "plain", "tool_use": "tools"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=templates).save_pretrained(base)
    hp.convert(base, tmp_path / "native", rules=[Cast("*", "float16")])
    assert hp.convert(tmp_path / "native", tmp_path / "out", to="hf").notes == []
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == templates
    assert opened(tmp_path / "out").dtype == torch.float16


FAULTS = {
    "flax": (lambda name: name.replace(".weight", ".kernel"), "not transformers'"),
    "state": (lambda name: f"state_dict.{name}", "--select state_dict"),
    "lightning": (lambda name: f"model.{name}", "--select model"),
    "compiled": (lambda name: f"_orig_mod.{name}", "'_orig_mod'"),
    "a layer too few": (lambda name: name.replace("layers.1", "layers.0"), r"has 2 layers|lacks model\.layers\.1"),
}


@pytest.mark.parametrize("has_weights", [True, False])
@pytest.mark.parametrize("fault", FAULTS)
def test_names_that_do_not_fit_are_warned_of(tmp_path, base, fault, has_weights):
    rename, warning = FAULTS[fault]
    if not has_weights:
        (base / "model.safetensors").unlink()
    weights = plain(make_model(seed=0))
    hp.save(tmp_path / "own", {"right": weights, "wrong": {rename(name): own for name, own in weights.items()}})
    assert hp.convert(tmp_path / "own", tmp_path / "a", to="hf", select="right", assets=base).notes == []
    notes = hp.convert(tmp_path / "own", tmp_path / "b", to="hf", select="wrong", assets=base).notes
    assert re.search(warning, "\n".join(notes)), notes


def test_a_state_of_unknown_classes_needs_select_or_like(tmp_path, base):
    model = make_model(seed=0)
    optimizer = make_optimizer(model.parameters())
    train(model, optimizer)
    hp.save(tmp_path / "own", {"net": plain(model), "optimizer": optimizer})
    (note,) = hp.convert(tmp_path / "own", tmp_path / "whole", to="hf", assets=base).notes
    assert note.endswith("pass --select net")
    assert hp.convert(tmp_path / "own", tmp_path / "like", like=base).format == "hf"
    assert torch.equal(logits(opened(tmp_path / "like")), logits(model))


def test_like_adds_or_drops_the_base_models_prefix(tmp_path):
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**GPT2))
    model.save_pretrained(tmp_path / "prefixed")
    model.transformer.save_pretrained(tmp_path / "bare")
    for source, like in ((model, "bare"), (model.transformer, "prefixed")):
        hp.save(tmp_path / f"for-{like}", plain(source))
        out = tmp_path / f"like-{like}"
        assert hp.convert(tmp_path / f"for-{like}", out, like=tmp_path / like).notes == []
        assert set(load_file(out / "model.safetensors")) == set(load_file(tmp_path / like / "model.safetensors"))
        assert torch.equal(logits(opened(out)), logits(model))


@pytest.mark.parametrize("has_weights", [True, False])
def test_a_linear_layers_layout_for_conv1d(tmp_path, has_weights):
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**GPT2))
    (model if has_weights else model.config).save_pretrained(tmp_path / "base")
    transposes = [Transpose(f"{layer}.weight") for layer in ("c_attn", "c_fc", "c_proj")]
    hp.save(tmp_path / "own", plain(model), rules=transposes)
    options = {"to": "hf", "assets": tmp_path / "base"}
    assert "Conv1D" in str(hp.convert(tmp_path / "own", tmp_path / "wrong", **options).notes)
    assert hp.convert(tmp_path / "own", tmp_path / "out", rules=transposes, **options).notes == []
    assert torch.equal(logits(opened(tmp_path / "out")), logits(model))


def test_experts_under_their_names_in_memory_are_right(tmp_path):
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=2, num_local_experts=2)
    model = transformers.MixtralForCausalLM(config)
    model.save_pretrained(tmp_path / "base")
    hp.save(tmp_path / "own", plain(model))
    assert hp.convert(tmp_path / "own", tmp_path / "out", to="hf", assets=tmp_path / "base").notes == []
    assert torch.equal(logits(opened(tmp_path / "out")), logits(model))


@pytest.mark.parametrize("family", ["MixtralForCausalLM", "BartForConditionalGeneration", "ViTForImageClassification"])
def test_like_tells_a_states_key_from_the_base_models_prefix(tmp_path, family):
    model = tiny_models.tiny(family)
    model.save_pretrained(tmp_path / "base")
    published = tiny_models.published_contents(tmp_path / "base")
    for source, weights in (("module", model), ("plain", plain(model)), ("nested", {"model": plain(model)})):
        hp.save(tmp_path / source, {"model": weights, "step": 3})
        out = tmp_path / f"{source}-auto"
        assert "warning" not in str(hp.convert(tmp_path / source, out, like=tmp_path / "base", rules="auto").notes)
        assert tiny_models.published_contents(out) == published
        hp.convert(tmp_path / source, tmp_path / f"{source}-as-is", like=tmp_path / "base")
        tiny_models.assert_same_weights(opened(tmp_path / f"{source}-as-is", type(model)), model)


def test_auto_goes_by_the_saved_models_config_and_not_its_bases(tmp_path):
    tiny_models.tiny("MixtralForCausalLM").save_pretrained(tmp_path / "base")
    model = tiny_models.tiny("MixtralForSequenceClassification", num_hidden_layers=3)
    model.save_pretrained(tmp_path / "theirs")
    hp.save(tmp_path / "own", {"model": model})
    hp.convert(tmp_path / "own", tmp_path / "out", to="hf", assets=tmp_path / "base", rules="auto")
    assert tiny_models.published_contents(tmp_path / "out") == tiny_models.published_contents(tmp_path / "theirs")


def test_names_that_may_be_those_in_memory_are_not_called_wrong(tmp_path):
    model = tiny_models.tiny("IJepaModel")
    model.save_pretrained(tmp_path / "base")
    hp.save(tmp_path / "own", {"module": model, "plain": plain(model)})

    def notes(**options):
        options |= {"to": "hf", "assets": tmp_path / "base", "dry_run": True}
        return hp.convert(tmp_path / "own", tmp_path / "out", **options).notes

    assert notes(select="module") == []
    assert notes(select="plain", rules="auto") == []
    (note,) = notes(select="plain")
    assert "do not fit" not in note
    assert "--rules auto gives the published ones" in note


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(tmp_path, base, encoding):
    (base / "config.json").write_text((base / "config.json").read_text(), encoding)
    hp.convert(base, tmp_path / "out", to="hf", rules="auto")
    assert torch.equal(logits(opened(tmp_path / "out")), logits(make_model(seed=9)))


def test_a_head_for_another_task_gets_its_labels(tmp_path):
    sizes = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    transformers.BertForMaskedLM(transformers.BertConfig(**sizes, num_attention_heads=2)).save_pretrained(
        tmp_path / "b"
    )
    model = transformers.BertForSequenceClassification.from_pretrained(tmp_path / "b", num_labels=3)
    hp.save(tmp_path / "own", {"model": model})
    hp.convert(tmp_path / "own", tmp_path / "out", to="hf", assets=tmp_path / "b")
    assert torch.equal(logits(opened(tmp_path / "out", transformers.AutoModelForSequenceClassification)), logits(model))
    save_file(plain(model), tmp_path / "plain.safetensors", {"format": "pt"})
    (note,) = hp.convert(tmp_path / "plain.safetensors", tmp_path / "wrong", to="hf", assets=tmp_path / "b").notes
    assert "2 labels, but the classifier has 3" in note
    assert json.loads((tmp_path / "out/config.json").read_text())["architectures"] == [type(model).__name__]
