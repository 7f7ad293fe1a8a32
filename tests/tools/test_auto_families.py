"""`rules="auto"` on many families of transformers. `save_pretrained` is the oracle."""

import pytest
import torch

import hyperpar as hp
from tests.tools.tiny_models import assert_same_weights, contents, logits, published_contents, tiny

LATENT = {"num_key_value_heads": 4, "q_lora_rank": 12, "kv_lora_rank": 10, "qk_rope_head_dim": 8}
CONVERTED = {
    "MixtralForCausalLM": {"num_local_experts": 12},
    "Qwen2MoeForCausalLM": {},
    "Qwen3MoeForCausalLM": {},
    "Qwen3NextForCausalLM": {},
    "DeepseekV2ForCausalLM": LATENT | {"num_experts_per_tok": 2},
    "DeepseekV3ForCausalLM": LATENT,
    "Glm4MoeForCausalLM": {},
    "OlmoeForCausalLM": {},
    "FlexOlmoForCausalLM": {},
    "PhimoeForCausalLM": {},
    "MiniMaxM2ForCausalLM": {},
    "Ernie4_5_MoeForCausalLM": {},
    "GraniteMoeForCausalLM": {},
    "SolarOpenForCausalLM": {},
    "GPTNeoXForCausalLM": {},
    "HrmTextForCausalLM": {"use_cache": False},
    "NomicBertForMaskedLM": {},
    "LlavaForConditionalGeneration": {},
    "Gemma3ForConditionalGeneration": {},
    "Mistral3ForConditionalGeneration": {},
    "ViTForImageClassification": {},
    "DeiTForImageClassification": {},
    "BeitForImageClassification": {"out_features": None, "out_indices": None},
    "IJepaModel": {},
}
AS_IN_MEMORY = {
    "LlamaForCausalLM": {},
    "Gemma2ForCausalLM": {},
    "GPT2LMHeadModel": {},
    "GptOssForCausalLM": {},
    "OPTForCausalLM": {},
    "BloomForCausalLM": {},
    "BertForMaskedLM": {},
    "RobertaForMaskedLM": {},
    "T5ForConditionalGeneration": {},
    "BartForConditionalGeneration": {},
}
FAMILIES = CONVERTED | AS_IN_MEMORY


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_loads_and_saves_as_it_is_published(family, tmp_path):
    original = tiny(family, **FAMILIES[family])
    original.save_pretrained(tmp_path / "published")
    model = tiny(family, seed=1, **FAMILIES[family])
    reports = []
    hp.load(tmp_path / "published", model, rules="auto", on_report=reports.append)
    assert torch.equal(logits(model), logits(original))
    assert_same_weights(model, original)
    assert bool(reports[0].rules) == (family in CONVERTED)
    assert not reports[0].notes

    hp.save(tmp_path / "saved", model, rules="auto")
    assert contents(tmp_path / "saved") == published_contents(tmp_path / "published")
