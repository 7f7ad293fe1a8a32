"""MaxText's YAML: a run's file, or a model's, with `base.yml`'s values for what it leaves out."""

import os
from dataclasses import replace
from math import prod
from typing import Any

from hyperpar.errors import InvalidValueError
from hyperpar.planner.model import Model
from hyperpar.planner.parsers.documents import MAX_LAYERS, Config, Section, parse_yaml
from hyperpar.planner.transformer import Experts, Latent, Layer, language_model
from hyperpar.text_files import read_text

_AXES = {"tp": ("tensor", "tensor_sequence"), "pp": ("pipeline",), "cp": ("context", "sequence"), "ep": ("expert",)}
_MODEL_AXES = ("fsdp", "fsdp_transpose", *(axis for axes in _AXES.values() for axis in axes))
_PAIRED_BLOCKS = ("gemma2",)  # a "layer" there is a local and a global one


def recognises(top: Section) -> bool:
    return any(key in top for key in ("base_emb_dim", "base_config", "per_device_batch_size", "decoder_block"))


def parse(top: Section, launch: Section) -> Config:
    top = _with_included(top)
    scale = top.size("global_parameter_scale", default=None) or 1
    if scale & (scale - 1):
        raise top.invalid("global_parameter_scale", "a power of two")
    depth, rest = divmod(scale.bit_length() - 1, 3)
    wide, kind = 2 ** (depth + (rest > 0)), top.text("decoder_block", default="llama2")
    activations = top.values.get("mlp_activations") or top.defaulted.setdefault("mlp_activations", ["silu", "linear"])
    dense = Layer(
        top.size("base_emb_dim") * 2 ** (depth + (rest > 1)),
        top.size("base_num_query_heads") * wide,
        top.size("base_num_kv_heads") * wide,
        top.size("head_dim", default=128),
        top.size("base_mlp_dim") * wide,
        gated=isinstance(activations, list) and len(activations) > 1,
        norms=2 + sum(bool(top.flag(f"use_post_{part}_norm", default=None)) for part in ("attn", "ffw")),
        qk_norm=bool(top.flag("use_qk_norm", default=None)),
    )
    if (top.text("attention_type", default=None) or "").lower() == "mla":
        ranks = top.size("kv_lora_rank"), top.size("q_lora_rank", default=0, least=0)
        latent = Latent(*ranks, top.size("qk_rope_head_dim"), top.size("v_head_dim"))
        dense = replace(dense, latent=latent, head_size=top.size("qk_nope_head_dim"))
    count = top.layer_count("base_num_decoder_layers") * 2**depth
    if count > MAX_LAYERS:
        raise top.invalid("global_parameter_scale", f"a scale that gives at most {MAX_LAYERS} layers")
    local = replace(dense, window=top.size("sliding_window_size", default=None, least=0) or None)
    layers = [local, dense] * count if kind in _PAIRED_BLOCKS else [dense] * count
    if (experts := top.size("num_experts", default=None) or 1) > 1:
        size = top.size("base_moe_mlp_dim", default=-1, least=-1)
        size, first = (
            size * wide if size > 0 else dense.ffn_size,
            top.size("first_num_dense_layers", default=0, least=0),
        )
        routed = Experts(
            experts, top.size("num_experts_per_tok"), size, size * top.size("shared_experts", default=0, least=0)
        )
        layers[first:] = [replace(layer, experts=routed) for layer in layers[first:]]
    tied, predicted = top.flag("logits_via_embedding", default=False), top.size("mtp_num_layers", default=None, least=0)
    module = language_model(
        "model", layers, top.size("vocab_size"), tied=tied, predicted_tokens=min(predicted or 0, MAX_LAYERS)
    )
    return Config(Model((module,)), _settings(top))


def _with_included(top: Section) -> Section:
    """As in MaxText, a named model's file wins over the rest."""
    folder, values = os.path.dirname(top.file), dict(top.values)
    if base := top.text("base_config", default=None):
        values = _included(top, [os.path.join(folder, up, base) for up in ("", "..", "../..")], base) | values
    if (name := top.beside(values).text("model_name", default=None)) not in (None, "default"):
        places = [os.path.join(folder, up, inner, f"{name}.yml") for up in ("", "..") for inner in ("models", "")]
        if "base_emb_dim" not in top or any(map(os.path.isfile, places)) or "run_name" in top.values:
            values |= _included(top, places, f"the model {name}")
    return top.beside(values)


def _included(top: Section, places: list[str], what: str) -> dict[str, Any]:
    path = next(filter(os.path.isfile, places), None)
    values = None if path is None else parse_yaml(read_text(path), path)
    if not isinstance(values, dict):
        raise InvalidValueError(f"{top.file} refers to {what}, but there is no config at {places[0]}; put it there")
    return values


def _settings(top: Section) -> dict[str, Any]:
    top.note_unmodelled("quantization", "optimizer_memory_host_offload", "parameter_memory_host_offload")
    top.note_unmodelled("weight_dtype", "grad_dtype", "mu_dtype", unless=("float32",))
    top.note_unmodelled("opt_type", unless=("adamw", "adam_pax"))
    policy, batch = top.text("remat_policy", default=None) or "full", top.number("per_device_batch_size", default=None)
    return _layout(top) | {
        "seq_len": top.size("max_target_length", default=None),
        "device_batch": batch,
        "accumulation": top.size("gradient_accumulation_steps", default=None),
        "recompute": "none"
        if policy == "none"
        else "selective"
        if policy.startswith(("minimal", "save_dot"))
        else "full",
        "flash_attention": False if top.text("attention", default=None) == "dot_product" else None,
        "dtype": "fp32" if top.text("dtype", default=None) == "float32" else None,
        "zero": 3,
        "runtime": "maxtext",
    }


def _layout(top: Section) -> dict[str, Any]:
    """An axis of -1 takes the devices that are left: of a slice (ici), or of the slices (dcn)."""
    slices = top.size("num_slices", default=None, least=-1) or -1

    def degrees(axes: tuple[str, ...]) -> dict[str, int]:
        keys = [f"{where}_{axis}_parallelism" for axis in axes for where in ("ici", "dcn")]
        return {key: top.size(key, default=None, least=-1) or 1 for key in keys}

    layout: dict[str, Any] = {}
    for name, axes in _AXES.items():
        if inferred := [key for key, size in degrees(axes).items() if size < 0]:
            raise top.invalid(inferred[0], "a size, since only the fsdp and data axes are inferred")
        layout[name] = prod(degrees(axes).values())
    data, shards = degrees(("data",)), degrees(("fsdp", "fsdp_transpose"))
    if "ici_fsdp_parallelism" not in top and data["ici_data_parallelism"] > 0:
        shards["ici_fsdp_parallelism"] = -1
    if min(shards.values()) > 0:
        return layout | {"dp_shard": prod(shards.values()) * layout["ep"] * layout["cp"]}
    if data["dcn_data_parallelism"] < 0:
        others = prod(size for key, size in degrees(_MODEL_AXES).items() if key.startswith("dcn") and size > 0)
        data["dcn_data_parallelism"] = slices // others if slices > 0 else top.defaulted.setdefault("num_slices", 1)
    copies = prod(max(1, size) for size in data.values())
    return layout | {"state_copies": copies if copies > 1 else None}
