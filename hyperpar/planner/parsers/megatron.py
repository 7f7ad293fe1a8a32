"""Reads a model from Megatron-style flags, as Megatron-LM and MindSpeed take them."""

import re
from dataclasses import replace

from hyperpar.planner.arithmetic import round_up
from hyperpar.planner.model import Model
from hyperpar.planner.parsers.config import Config
from hyperpar.planner.parsers.megatron_settings import SIZE_FLAGS, is_on, run_settings
from hyperpar.planner.parsers.section import Section, has_any, prediction_depth
from hyperpar.planner.parsers.values import Unknown
from hyperpar.planner.transformer import Experts, Latent, Layer, language_model, usual_head_size

_POSITION_EMBEDDINGS = ("learned_absolute", "rope", "mrope", "yarn", "alibi", "relative", "none")
_REPEATED_LIST = re.compile(r"\[(?P<digits>[01,]+)\](?:\*(?P<times>\d{1,5}))?")


def recognises(top: Section) -> bool:
    """Looks for a flag that gives a size of the model or of the run."""
    return has_any(top, "num-layers", "hidden-size", *SIZE_FLAGS.values())


def parse(flags: Section, launch: Section) -> Config:
    """Reads the model and the run."""
    hidden_size = flags.size("hidden-size")
    heads = flags.size("num-attention-heads")
    layer_count = flags.layer_count("num-layers")
    dense_layer = with_latent(_dense_layer(flags, hidden_size, heads), flags)
    layers = _layers(flags, dense_layer, layer_count)

    learns_positions = _learns_positions(flags)
    module = language_model(
        "model",
        layers,
        _padded_vocab_size(flags),
        tied=not is_on(flags, "untie-embeddings-and-output-weights"),
        positions=flags.size("max-position-embeddings", "seq-length") if learns_positions else 0,
        predicted_tokens=prediction_depth(flags, "mtp-num-layers", "num-nextn-predict-layers"),
    )
    model = Model((module,))
    return Config(model, run_settings(flags, model))


def with_latent(layer: Layer, flags: Section) -> Layer:
    """Returns the layer with latent attention if the flags ask for it, and otherwise as it is."""
    is_latent = "kv-lora-rank" in flags or is_on(flags, "multi-latent-attention", "multi-head-latent-attention")
    if not is_latent:
        return layer
    latent = Latent(
        kv_rank=flags.size("kv-lora-rank"),
        q_rank=flags.size("q-lora-rank", default=0, least=0),
        rope_size=flags.size("qk-pos-emb-head-dim", "qk-rope-head-dim", default=64),
        value_size=flags.size("v-head-dim", default=128),
    )
    return replace(layer, latent=latent, head_size=flags.size("qk-head-dim", "qk-nope-head-dim", default=128))


def _dense_layer(flags: Section, hidden_size: int, heads: int) -> Layer:
    gated = is_on(flags, "swiglu", "geglu")
    has_biases = not is_on(flags, "disable-bias-linear")
    groups_queries = is_on(flags, "group-query-attention")
    # Megatron narrows a gated MLP to a multiple of 64, at which it has about as many weights as a plain one.
    default_ffn_size = int(8 * hidden_size / 3 / 64) * 64 if gated else 4 * hidden_size
    return Layer(
        hidden_size=hidden_size,
        heads=heads,
        kv_heads=flags.size("num-query-groups", default=1) if groups_queries else heads,
        head_size=flags.size("kv-channels", default=usual_head_size(hidden_size, heads)),
        ffn_size=flags.size("ffn-hidden-size", default=default_ffn_size),
        gated=gated,
        qkv_bias=has_biases or is_on(flags, "add-qkv-bias"),
        out_bias=has_biases,
        mlp_bias=has_biases,
        norms=4 if is_on(flags, "post-norm") else 2,
        norm_bias=flags.has_norm_bias("layernorm"),
        qk_norm=is_on(flags, "qk-layernorm"),
    )


def _layers(flags: Section, dense_layer: Layer, layer_count: int) -> list[Layer]:
    expert_count = flags.size("num-experts", default=None)
    if not expert_count:
        return [dense_layer] * layer_count

    ffn_size = flags.size("moe-ffn-hidden-size", "moe-intermediate-size", default=dense_layer.ffn_size)
    shared_ffn_size = flags.size("moe-shared-expert-intermediate-size", "shared-expert-intermediate-size", default=None)
    if not shared_ffn_size:
        shared_experts = flags.size("n-shared-experts", default=None, least=0) or 0
        shared_ffn_size = shared_experts * ffn_size
    top_k = flags.size("moe-router-topk", default=2)
    sparse_layer = replace(dense_layer, experts=Experts(expert_count, top_k, ffn_size, shared_ffn_size))
    return [sparse_layer if is_sparse else dense_layer for is_sparse in _sparse_layers(flags, layer_count)]


def _sparse_layers(flags: Section, layer_count: int) -> list[bool]:
    """Returns whether each layer has experts. `--moe-layer-freq` is a period, or lists such as [0]*3+[1]*58."""
    leading_dense_layers = flags.size("first-k-dense-replace", default=None, least=-1) or 0
    frequency = flags.text("moe-layer-freq", default="1")
    if frequency.lstrip("-").isdecimal():
        period = max(1, int(frequency))
        return [index >= leading_dense_layers and index % period == 0 for index in range(layer_count)]

    digits = ""
    for match in _REPEATED_LIST.finditer(frequency.replace("\\", "")):
        digits += match["digits"].replace(",", "") * int(match["times"] or 1)
    if len(digits) != layer_count:
        expected = f"a number, or lists such as [0]*3+[1]*58 that cover {layer_count} layers"
        raise flags.invalid("moe-layer-freq", expected)
    return [digit == "1" for digit in digits]


def _learns_positions(flags: Section) -> bool:
    kind = flags.choice("position-embedding-type", _POSITION_EMBEDDINGS, default="learned_absolute")
    is_turned_off = is_on(flags, "use-rotary-position-embeddings", "no-position-embedding")
    return kind == "learned_absolute" and not is_turned_off


def _padded_vocab_size(flags: Section) -> int:
    """Megatron pads the vocabulary, so that each tensor-parallel rank has a round number of rows."""
    if "padded-vocab-size" in flags:
        return int(flags.size("padded-vocab-size"))

    # An unsettled tp is reported when the run's settings are read.
    tp = 1
    if not isinstance(flags.values.get(SIZE_FLAGS["tp"]), Unknown):
        tp = flags.size(SIZE_FLAGS["tp"], default=None) or 1
    multiple = flags.size("make-vocab-size-divisible-by", default=128) * tp
    return round_up(flags.size("vocab-size"), multiple)
