"""The sizes of each kind of MindSpeed-MM module."""

from dataclasses import replace
from math import prod

from hyperpar.planner.model import Module, Weight
from hyperpar.planner.parsers import megatron
from hyperpar.planner.parsers.documents import MAX_LAYERS, Section
from hyperpar.planner.parsers.vision import ASSUMED_PATCHES
from hyperpar.planner.transformer import Experts, Latent, Layer, block_of, language_model, linear, norm, plain_block

LAYER_KEYS = ("num_layers", "depth", "num_hidden_layers", "mm_double_blocks_depth")
FFN_KEYS = ("ffn_hidden_size", "intermediate_size", "ffn_dim")
_HEAD_KEYS = ("num_attention_heads", "num_heads")
_ASSUMED_TEXT_LENGTH = 512


def _layer(table: Section, is_decoder: bool) -> Layer:
    hidden, heads = table.size("hidden_size", "d_model"), table.size(*_HEAD_KEYS)
    bias = table.flag("add_bias_linear", default=not (is_decoder or table.flag("disable_bias_linear", default=None)))
    return Layer(
        hidden,
        heads,
        table.size("num_query_groups", "num_key_value_heads", default=heads),
        table.size("kv_channels", "head_dim", default=max(1, hidden // heads)),
        table.size(*FFN_KEYS),
        table.flag("gated_linear_unit", default=is_decoder),
        qkv_bias=bias or bool(table.flag("add_qkv_bias", default=None)),
        out_bias=bias,
        mlp_bias=bias,
        norm_bias=table.has_norm_bias("rmsnorm" if is_decoder else "layernorm"),
        qk_norm=bool(table.flag("qk_layernorm", default=None)),
        causal=is_decoder,
    )


def decoder(table: Section, launch: Section) -> Module:
    count = table.layer_count(*LAYER_KEYS)
    dense = megatron.with_latent(_layer(table, is_decoder=True), launch)
    if rank := table.size("kv_lora_rank", "k_lora_rank", default=None, least=0):
        head_size = table.size("qk_nope_head_dim", default=dense.head_size)
        sizes = table.size("q_lora_rank", default=0, least=0), table.size("qk_rope_head_dim", default=64, least=0)
        dense = replace(
            dense, head_size=head_size, latent=Latent(rank, *sizes, table.size("v_head_dim", default=head_size))
        )
    layers = [dense] * count
    if (experts := table.size("num_moe_experts", "num_experts", default=None, least=0) or 0) > 1:
        size = table.size("moe_intermediate_size", "moe_ffn_hidden_size", default=dense.ffn_size)
        shared = size * table.size("n_shared_experts", "n_shared_exp", default=0, least=0)
        sparse = replace(dense, experts=Experts(experts, table.size("moe_router_topk"), size, shared))
        first = table.size("first_k_dense_replace", default=0, least=0)
        layers[first:] = [sparse] * len(layers[first:])
        if dense.latent is None:
            table.defaulted[f"{table.path}kv_lora_rank"] = "none, so no latent attention"
    vocabulary = table.size("vocab_size", "language_vocab_size", default=launch.size("vocab-size", default=None) or ...)
    untied = table.flag("untie_embeddings_and_output_weights", default=True)
    predicted = min(table.size("mtp_num_layers", default=None, least=0) or 0, MAX_LAYERS)
    return language_model("", layers, vocabulary, tied=not untied, predicted_tokens=predicted)


def encoder(table: Section) -> Module:
    count, layer = table.layer_count(*LAYER_KEYS), _layer(table, is_decoder=False)
    patch, image = table.size("patch_size", default=None), table.size("image_size", default=None)
    patches = max(1, image // patch) ** 2 if patch and image else None
    usual = patches or table.size("max_source_positions", default=None) or ASSUMED_PATCHES
    ends = [Weight(patches + 1, layer.hidden_size)] if patches else []
    if patch:
        frames = table.size("temporal_patch_size", default=None) or 1
        ends += linear(table.size("in_channels", "num_channels", default=3) * frames * patch**2, layer.hidden_size)
    if output := table.size("output_dim", default=None):
        ends += linear(layer.hidden_size, output, bias=True)
    length = table.size("seq_length", "seq_len", default=usual)
    return Module("", (block_of(layer),) * count, before=(plain_block(ends, layer.hidden_size),), seq_len=length)


def projector(table: Section, encoder: Module | None) -> Module:
    """Two matrices. A first that takes several patches at once sees that many times fewer tokens."""
    if "vit_hidden_size" in table:
        width, output = table.size("vit_hidden_size"), table.size("llm_hidden_size")
        inputs = width * round(1 / max(table.number("downsample_ratio", default=0.5), 0.01)) ** 2
        inner, normed = output, norm(inputs, True)
    else:
        output, inner = table.size("hidden_size", "n_embed"), table.size(*FFN_KEYS)
        width = table.size("input_size", "input_dim", default=encoder.layers[0].hidden_size or ... if encoder else ...)
        is_merger = table.text("model_id", default=None) == "lnmlp"
        has_bias = table.has_norm_bias(None)
        inputs, normed = (inner, norm(width, has_bias)) if is_merger else (width, [])
    bias, uses = table.flag("add_bias_linear", default=True), min(1, width / inputs)
    first = (1 + bool(table.flag("gated_linear_unit", default=None))) * linear(inputs, inner, 0, bias, uses)
    block = plain_block(normed + first + linear(inner, output, 1, bias, uses), output)
    length = table.size("seq_length", "seq_len", default=None) or (encoder.seq_len if encoder else None)
    return Module("", (block,), seq_len=length)


def is_diffusion(table: Section) -> bool:
    return "predictor" in table.path or (
        "vocab_size" not in table and any(key in table for key in ("patch_size", "patch_size_thw"))
    )


def diffusion_transformer(table: Section) -> Module:
    """Self-attention over all of a video's patches. Text comes in by cross-attention, or joins the sequence."""
    heads = table.size(*_HEAD_KEYS)
    hidden = table.size("hidden_size") if "head_dim" not in table else heads * table.size("head_dim")
    ffn_size = table.size(*FFN_KEYS, default=int(hidden * table.number("mlp_width_ratio", "mlp_ratio", default=4)))
    layer = Layer(
        hidden, heads, heads, max(1, hidden // heads), ffn_size, False, True, True, True, norms=0, causal=False
    )
    text_length = table.size("text_length", "text_len", "model_max_length", default=_ASSUMED_TEXT_LENGTH)
    text_size = (table.listed("text_dim", "caption_channels", "text_hidden_size", "text_states_dim") or (hidden,))[0]
    has_cross_attention = any(key in table for key in ("cross_attention_dim", "cross_attn_norm", "caption_channels"))
    if "mm_double_blocks_depth" in table:  # a second set of weights for the text, which is short
        modulation = linear(hidden, 6 * hidden, 0, True, uses=0)
        text_stream = [weight._replace(uses=0) for weight in block_of(layer).weights]
        layers = [replace(layer, extra=(*text_stream, *2 * modulation))] * table.layer_count("mm_double_blocks_depth")
        single = replace(layer, extra=tuple(linear(hidden, 3 * hidden, 0, True, uses=0)))
        layers += [single] * table.layer_count("mm_single_blocks_depth")
    elif has_cross_attention:
        layer = replace(layer, cross_attention=(text_length, hidden), extra=(Weight(6, hidden),))
        layers = [layer] * table.layer_count(*LAYER_KEYS)
    else:
        modulation = linear(table.size("time_embed_dim", default=hidden), 12 * hidden, 0, True, uses=0)
        layers = [replace(layer, extra=tuple(modulation))] * table.layer_count(*LAYER_KEYS)
    patch, video = table.listed("patch_size_thw", "patch_size") or (1,), table.listed("input_size")
    channels = table.size("in_dim", "in_channels", default=4) * max(1, prod(patch))
    time_size = table.size("time_embed_dim", default=None) or hidden
    conditioning = (
        linear(text_size, hidden, uses=0) + linear(hidden, time_size, uses=0) + linear(time_size, time_size, uses=0)
    )
    conditioning += linear(hidden, 7 * hidden, uses=0) if has_cross_attention else []
    patches = max(1, prod(video) // max(1, prod(patch))) + text_length * (not has_cross_attention) if video else None
    before, after = (
        plain_block(linear(channels, hidden) + conditioning, hidden),
        plain_block(linear(hidden, channels), hidden),
    )
    return Module("", tuple(map(block_of, layers)), before=(before,), after=(after,), seq_len=patches)
