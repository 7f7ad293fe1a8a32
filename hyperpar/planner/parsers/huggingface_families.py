"""What each architecture that transformers builds leaves out of its `config.json`, because its code settles it."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Family:
    """One architecture.

    Attributes:
        layer: The fields of `Layer` that its code fixes.
        defaults: The defaults of its config class, where they are not Llama's.
        ignores: The keys that its code never reads, even if the file has them.
        global_attention_period: If it mixes sliding windows with global attention, every so many layers is global.
    """

    layer: dict[str, Any] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)
    ignores: tuple[str, ...] = ("mlp_bias",)
    global_attention_period: int | None = None


_BIAS_KEYS = ("mlp_bias", "attention_bias")
_GEMMA_DEFAULTS = {"tie_word_embeddings": True, "head_dim": 256, "num_key_value_heads": 4}

_MISTRAL = Family(defaults={"num_key_value_heads": 8}, ignores=_BIAS_KEYS)
_QWEN2_VL = Family(layer={"qkv_bias": True}, defaults={"num_key_value_heads": 8}, ignores=(*_BIAS_KEYS, "head_dim"))
_QWEN3 = Family(layer={"qk_norm": True}, defaults={"head_dim": 128, "num_key_value_heads": 32})
_QWEN3_MOE = Family(layer={"qk_norm": True}, defaults={"num_key_value_heads": 4})

FAMILIES = {
    "llama": Family(ignores=()),
    "mistral": _MISTRAL,
    "mixtral": _MISTRAL,
    "qwen2": Family(layer={"qkv_bias": True}, defaults={"num_key_value_heads": 32}, ignores=_BIAS_KEYS),
    "qwen2_vl": _QWEN2_VL,
    "qwen2_5_vl": _QWEN2_VL,
    "qwen3": _QWEN3,
    "qwen3_vl": _QWEN3,
    "qwen3_moe": _QWEN3_MOE,
    "qwen3_vl_moe": _QWEN3_MOE,
    "deepseek_v2": Family(defaults={"n_shared_experts": 2}),
    "deepseek_v3": Family(defaults={"n_shared_experts": 1, "first_k_dense_replace": 3}),
    "gemma": Family(defaults=_GEMMA_DEFAULTS | {"num_key_value_heads": 16}),
    "gemma2": Family(layer={"norms": 4}, defaults=_GEMMA_DEFAULTS, global_attention_period=2),
    "gemma3": Family(
        layer={"norms": 4, "qk_norm": True},
        defaults=_GEMMA_DEFAULTS | {"vocab_size": 262208, "num_attention_heads": 8},
        global_attention_period=6,
    ),
    "gemma4": Family(layer={"norms": 4, "qk_norm": True}, defaults=_GEMMA_DEFAULTS, global_attention_period=6),
    "gpt_oss": Family(
        layer={"mlp_bias": True},
        defaults={"attention_bias": True, "head_dim": 64, "num_key_value_heads": 8},
        global_attention_period=2,
    ),
}
"""The known architectures, by `model_type`."""
