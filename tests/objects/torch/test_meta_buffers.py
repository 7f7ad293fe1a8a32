"""A transformers model that is built on `meta` has buffers that no checkpoint restores."""

import copy

import pytest
import torch
from transformers import AutoModel, BertConfig, Gemma3TextConfig, GPT2Config, LlamaForCausalLM

import hyperpar as hp
from tests.objects.torch.small_llama import ROTARY_BUFFERS, llama, load, logits, on_meta


@pytest.fixture(scope="module", params=["transformers", "hyperpar"])
def checkpoint(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("llama")
    if request.param == "transformers":
        llama().save_pretrained(path)
    else:
        hp.save(path, llama())
    return path


@pytest.mark.parametrize("resets_layers", [False, True])
def test_uninitialized_buffers_are_named(checkpoint, caplog, resets_layers):
    model = on_meta().to_empty(device="cpu")
    model.model.rotary_emb.inv_freq.data.zero_()  # the memory could hold another model's by chance
    for layer in model.modules():
        if resets_layers and hasattr(layer, "reset_parameters"):
            layer.reset_parameters()
    hp.load(checkpoint, model)
    assert ROTARY_BUFFERS[0] in caplog.text
    assert not torch.equal(logits(model), logits(llama()))


def test_the_advice_gives_the_right_logits(checkpoint):
    model = on_meta().to_empty(device="cpu")
    model.initialize_weights()
    report = load(checkpoint, model)
    assert (report.kept, report.notes) == (ROTARY_BUFFERS, ())
    assert torch.equal(logits(model), logits(llama()))


def test_a_model_from_its_files_gets_no_warning(tmp_path):
    llama().save_pretrained(tmp_path)
    model = LlamaForCausalLM.from_pretrained(tmp_path)
    before = torch.get_rng_state()
    for target in (model, copy.deepcopy(model).bfloat16().float(), model.half().float()):
        assert load(tmp_path, target).notes == ()
    assert torch.equal(torch.get_rng_state(), before)


SIZES = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
CONFIGS = {
    "bert": lambda: BertConfig(**SIZES, intermediate_size=16),
    "gemma": lambda: Gemma3TextConfig(**SIZES, intermediate_size=16, num_key_value_heads=1, head_dim=8),
    "gpt2": lambda: GPT2Config(**SIZES),
}


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_other_models_are_warned_of_exactly_the_buffers_that_are_wrong(tmp_path, config):
    model = AutoModel.from_config(config())
    hp.save(tmp_path, model)
    assert load(tmp_path, model).notes == ()

    with torch.device("meta"):
        emptied = AutoModel.from_config(config())
    for buffer in emptied.to_empty(device="cpu").buffers():
        buffer.data.fill_(3)
    report = load(tmp_path, emptied)
    assert set(report.kept) == dict(model.named_buffers()).keys() - model.state_dict().keys()
    assert all(name in report.notes[0] for name in report.kept)
