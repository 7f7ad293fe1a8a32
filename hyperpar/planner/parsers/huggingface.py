"""A Hugging Face `config.json`. Parameters are counted as transformers builds the model."""

from dataclasses import dataclass, field, replace
from typing import Any

from hyperpar.planner.model import Model, Module, Weight
from hyperpar.planner.parsers import vision
from hyperpar.planner.parsers.documents import MAX_LAYERS, Config, Section
from hyperpar.planner.transformer import Experts, Latent, Layer, language_model, linear, norm

_EXPERT_KEYS = ("num_local_experts", "n_routed_experts", "num_experts")
_EXPERT_OPTIONS = {"n_shared_experts", "first_k_dense_replace"}


@dataclass(frozen=True)
class _Family:
    """What an architecture fixes in its code, and its config class's own defaults."""

    layer: dict[str, Any] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)
    ignores: tuple[str, ...] = ("mlp_bias",)


_NO_BIASES = ("mlp_bias", "attention_bias")
_GEMMA = {"tie_word_embeddings": True, "head_dim": 256, "num_key_value_heads": 4}
_QWEN2 = _Family({"qkv_bias": True}, {}, _NO_BIASES)
_QWEN2_VL = _Family({"qkv_bias": True}, {"num_key_value_heads": 8}, (*_NO_BIASES, "head_dim"))
_QWEN3 = _Family({"qk_norm": True}, {"head_dim": 128, "num_key_value_heads": 32})
_QWEN3_MOE = _Family({"qk_norm": True}, {"num_key_value_heads": 4})
_FAMILIES = {
    "llama": _Family(ignores=()),
    "mistral": _Family({}, {"num_key_value_heads": 8}, _NO_BIASES),
    "mixtral": _Family({}, {"num_key_value_heads": 8}, _NO_BIASES),
    "qwen2": replace(_QWEN2, defaults={"num_key_value_heads": 32}),
    "qwen2_vl": _QWEN2_VL,
    "qwen2_5_vl": _QWEN2_VL,
    "qwen3": _QWEN3,
    "qwen3_vl": _QWEN3,
    "qwen3_moe": _QWEN3_MOE,
    "qwen3_vl_moe": _QWEN3_MOE,
    "deepseek_v2": _Family({}, {"n_shared_experts": 2}),
    "deepseek_v3": _Family({}, {"n_shared_experts": 1, "first_k_dense_replace": 3}),
    "gemma": _Family({}, _GEMMA | {"num_key_value_heads": 16}),
    "gemma2": _Family({"norms": 4}, _GEMMA),
    "gemma3": _Family({"norms": 4, "qk_norm": True}, _GEMMA | {"vocab_size": 262208, "num_attention_heads": 8}),
    "gemma4": _Family({"norms": 4, "qk_norm": True}, _GEMMA),
    "gpt_oss": _Family({"mlp_bias": True}, {"attention_bias": True, "head_dim": 64, "num_key_value_heads": 8}),
}


def recognises(top: Section) -> bool:
    return "model_id" not in top and any(key in top for key in ("model_type", "num_hidden_layers", "n_layer"))


def parse(top: Section, launch: Section) -> Config:
    kind = top.text("model_type", default="llama").lower().removesuffix("_text")
    text = top.section("text_config") if "text_config" in top else top
    if "tie_word_embeddings" in top:
        text = text.beside({**text.values, "tie_word_embeddings": top.values["tie_word_embeddings"]})
    decoder = (
        _gpt2(top)
        if kind == "gpt2"
        else decoder_of(text, kind, "language_model" if "vision_config" in top else "model")
    )
    hidden = decoder.layers[0].hidden_size
    encoders = vision.hugging_face(top.section("vision_config"), kind, hidden) if "vision_config" in top else []
    if "audio_config" in top:
        encoders.append(
            Module("audio_encoder", (), "encoder", uncosted="audio encoders in this format are not modelled")
        )
    dtype = top.text("dtype", "torch_dtype", default=None)
    return Config(Model((*encoders, decoder)), {"dtype": "fp16" if dtype == "float16" else None})


def decoder_of(text: Section, kind: str, name: str = "model") -> Module:
    if kind not in _FAMILIES:
        text.defaulted[f"the architecture of {kind}, which is not known"] = "Llama's"
    family = _FAMILIES.get(kind, _FAMILIES["llama"])
    text = text.beside({key: value for key, value in text.values.items() if key not in family.ignores})

    assumed = {key: family.defaults[key] for key in _EXPERT_OPTIONS & family.defaults.keys() - text.values.keys()}
    text = text.beside({**text.values, **assumed})
    text.defaulted |= assumed

    def default(key: str, usual: Any) -> Any:
        return usual if key in text.values else family.defaults.get(key, usual)

    count, hidden = text.layer_count("num_hidden_layers"), text.size("hidden_size")
    heads = text.size("num_attention_heads", default=default("num_attention_heads", ...))
    bias = text.flag("attention_bias", default=default("attention_bias", None)) or False
    dense = Layer(
        hidden,
        heads,
        text.size("num_key_value_heads", default=default("num_key_value_heads", heads)),
        text.size(
            "qk_nope_head_dim" if "kv_lora_rank" in text else "head_dim",
            default=default("head_dim", max(1, hidden // heads)),
        ),
        text.size("intermediate_size"),
        qkv_bias=bias,
        out_bias=bias,
        mlp_bias=text.flag("mlp_bias", default=None) or False,
    )
    dense = replace(dense, **family.layer, extra=(Weight(heads, 1, 0),) * (kind == "gpt_oss"))
    if "kv_lora_rank" in text:
        ranks = (
            text.size("kv_lora_rank"),
            text.size("q_lora_rank", default=0 if "q_lora_rank" in text.values else 1536, least=0),
        )
        dense = replace(dense, latent=Latent(*ranks, text.size("qk_rope_head_dim"), text.size("v_head_dim")))
    layers = [replace(dense, window=window) for window in _windows(text, kind, count)]
    extra: tuple[Weight, ...] = ()
    if kind == "gemma4":
        layers, extra = _gemma4(text, layers)
    elif experts := text.size(*_EXPERT_KEYS, default=None, least=0):
        layers = _with_experts(text, layers, experts, router_bias=kind == "gpt_oss")
    if text.values.get("num_nextn_predict_layers") and "mtp_num_layers" not in text:
        text.defaulted["mtp_num_layers (transformers builds no prediction layers)"] = 0
    return language_model(
        name,
        layers,
        text.size("vocab_size", default=default("vocab_size", ...)),
        tied=text.flag("tie_word_embeddings", default=default("tie_word_embeddings", False)),
        predicted_tokens=min(text.size("mtp_num_layers", default=None, least=0) or 0, MAX_LAYERS),
        extra=extra,
    )


def _windows(text: Section, kind: str, count: int) -> list[int | None]:
    window = text.size("sliding_window", default=None, least=0) or None
    if isinstance(types := text.values.get("layer_types"), list):
        if len(types) != count:
            raise text.invalid("layer_types", f"one for each of {count} layers")
        return [(window or 1024) if "sliding" in str(name) else None for name in types]
    if period := {"gemma2": 2, "gpt_oss": 2, "gemma3": 6, "gemma4": 6}.get(kind):
        return [(window or 1024) if (number + 1) % period else None for number in range(count)]
    return [window if text.flag("use_sliding_window", default=None) is not False else None] * count


def _with_experts(text: Section, layers: list[Layer], count: int, router_bias: bool) -> list[Layer]:
    size = text.size("moe_intermediate_size", "intermediate_size")
    shared = text.size("shared_expert_intermediate_size", default=None, least=0)
    shared = shared or size * (text.size("n_shared_experts", default=None, least=0) or 0)
    experts = Experts(count, text.size("num_experts_per_tok", "experts_per_token"), size, shared, router_bias)
    first, step = (
        text.size("first_k_dense_replace", default=None, least=0),
        text.size("decoder_sparse_step", default=None),
    )
    dense = text.listed("mlp_only_layers")
    return [
        layer
        if number < (first or 0) or number in dense or (number + 1) % (step or 1)
        else replace(layer, experts=experts)
        for number, layer in enumerate(layers)
    ]


def _gemma4(text: Section, layers: list[Layer]) -> tuple[list[Layer], tuple[Weight, ...]]:
    hidden, own_input = layers[0].hidden_size, text.size("hidden_size_per_layer_input", default=256, least=0)
    first_shared = len(layers) - text.size("num_kv_shared_layers", default=0, least=0)
    keys_are_values, result = text.flag("attention_k_eq_v", default=False), []
    for number, layer in enumerate(layers):
        if layer.window is None or number == len(layers) - 1:  # its last layer always sees everything
            layer = replace(layer, window=None, head_size=text.size("global_head_dim", default=512))
            if keys_are_values:
                kv_heads = text.size("num_global_key_value_heads", default=layer.kv_heads)
                layer = replace(layer, kv_heads=kv_heads, own_kv=(True, False))
        if number >= first_shared > 0:
            widening = 1 + text.flag("use_double_wide_mlp", default=False)
            layer = replace(layer, own_kv=(False, False), ffn_size=layer.ffn_size * widening)
        extra = linear(hidden, own_input) + linear(own_input, hidden) + norm(hidden) if own_input else []
        if text.flag("enable_moe_block", default=False):
            experts = Experts(
                text.size("num_experts"), text.size("top_k_experts"), text.size("moe_intermediate_size"), layer.ffn_size
            )
            layer, extra = replace(layer, experts=experts, norms=7), [*extra, Weight(hidden), Weight(experts.total)]
        result.append(replace(layer, extra=tuple(extra)))
    if not own_input:
        return result, ()
    table = Weight(text.size("vocab_size_per_layer_input", default=262144), own_input * len(layers), 0)
    return result, (table, *linear(hidden, own_input * len(layers)), *norm(own_input))


def _gpt2(top: Section) -> Module:
    hidden, heads = top.size("n_embd", "hidden_size"), top.size("n_head", "num_attention_heads")
    ffn_size = top.size("n_inner", default=4 * hidden)
    layer = Layer(hidden, heads, heads, max(1, hidden // heads), ffn_size, False, True, True, True, norm_bias=True)
    if top.flag("add_cross_attention", default=None):
        layer = replace(layer, norms=3, cross_attention=(top.size("n_positions"), hidden))
    layers, tied = (
        [layer] * top.layer_count("n_layer", "num_hidden_layers"),
        top.flag("tie_word_embeddings", default=True),
    )
    positions = top.size("n_positions", "max_position_embeddings", default=1024)
    return language_model("model", layers, top.size("vocab_size"), tied=tied, positions=positions)
