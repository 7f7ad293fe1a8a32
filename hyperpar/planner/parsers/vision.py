"""The vision towers of Hugging Face's multimodal models."""

from hyperpar.planner.model import Module, Weight
from hyperpar.planner.parsers.documents import Section
from hyperpar.planner.transformer import Layer, block_of, linear, norm, plain_block

ASSUMED_PATCHES = 1024


def hugging_face(config: Section, kind: str, text_size: int) -> list[Module]:
    if kind in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"):
        return _qwen(config, kind)
    if kind in ("gemma3", "gemma4"):
        return (_gemma3 if kind == "gemma3" else _gemma4)(config, text_size)
    return [Module("vision_encoder", (), "encoder", uncosted=f"the vision tower of {kind} is not modelled")]


def _modules(
    config: Section, layer: Layer, count: int, ends: list[Weight], projector: list[Weight], patches: int
) -> list[Module]:
    length = config.size("seq_length", default=patches)
    embedding = plain_block(ends, layer.hidden_size)
    return [
        Module("vision_encoder", (block_of(layer),) * count, "encoder", (embedding,), seq_len=length),
        Module("vision_projector", (plain_block(projector, layer.hidden_size),), "projector", seq_len=length),
    ]


def _qwen(config: Section, kind: str) -> list[Module]:
    is_first, is_third = kind == "qwen2_vl", kind.startswith("qwen3")
    hidden, heads = config.size("embed_dim" if is_first else "hidden_size"), config.size("num_heads", default=16)
    ffn_size = int(hidden * config.number("mlp_ratio", default=4)) if is_first else config.size("intermediate_size")
    has_layer_norm = kind != "qwen2_5_vl"
    sizes = hidden, heads, heads, max(1, hidden // heads), ffn_size
    layer = Layer(*sizes, not has_layer_norm, True, True, True, norm_bias=has_layer_norm, causal=False)
    patch = config.size("in_channels", default=3) * config.size("temporal_patch_size", default=2)
    ends = linear(patch * config.size("patch_size", default=16 if is_third else 14) ** 2, hidden, bias=is_third)
    ends += [Weight(config.size("num_position_embeddings", default=2304), hidden)] if is_third else []
    merged = config.size("spatial_merge_size", default=2) ** 2
    output = config.size("hidden_size" if is_first else "out_hidden_size")
    mlp = linear(hidden * merged, hidden * merged, 0, True, 1 / merged) + linear(
        hidden * merged, output, 1, True, 1 / merged
    )
    taps = (len(config.listed("deepstack_visual_indexes")) if "deepstack_visual_indexes" in config else 3) * is_third
    projector = norm(hidden, has_layer_norm) + mlp + taps * (norm(hidden * merged, True) + mlp)
    return _modules(config, layer, config.layer_count("depth"), ends, projector, ASSUMED_PATCHES)


def _gemma3(config: Section, text_size: int) -> list[Module]:
    hidden, heads, patch = config.size("hidden_size"), config.size("num_attention_heads"), config.size("patch_size")
    sizes = hidden, heads, heads, max(1, hidden // heads), config.size("intermediate_size")
    layer = Layer(*sizes, False, True, True, True, norm_bias=True, causal=False)
    patches = max(1, config.size("image_size") // patch) ** 2
    ends = [*linear(3 * patch**2, hidden, bias=True), Weight(patches, hidden), *norm(hidden, True)]
    projector = linear(hidden, text_size) + norm(hidden)
    return _modules(config, layer, config.layer_count("num_hidden_layers"), ends, projector, patches)


def _gemma4(config: Section, text_size: int) -> list[Module]:
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    sizes = config.size("num_key_value_heads", default=12), config.size("head_dim", default=64)
    layer = Layer(hidden, heads, *sizes, config.size("intermediate_size"), norms=4, qk_norm=True, causal=False)
    positions = Weight(2 * config.size("position_embedding_size", default=10240), hidden)
    ends = [*linear(3 * config.size("patch_size", default=16) ** 2, hidden), positions]
    pooled = config.size("pooling_kernel_size", default=3) ** 2
    patches = pooled * config.size("default_output_length", default=280)
    projector = linear(hidden, text_size, uses=1 / pooled)
    return _modules(config, layer, config.layer_count("num_hidden_layers"), ends, projector, patches)
