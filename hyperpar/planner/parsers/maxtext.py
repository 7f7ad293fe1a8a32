"""Reads MaxText's YAML: a run's file or a model's, with `base.yml`'s values for what it leaves out."""

import os
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

from hyperpar.errors import InvalidValueError
from hyperpar.planner.model import Model, Module
from hyperpar.planner.parsers.config import Config
from hyperpar.planner.parsers.documents import parse_yaml
from hyperpar.planner.parsers.section import MAX_LAYERS, Section, has_any, prediction_depth
from hyperpar.planner.transformer import Experts, Latent, Layer, language_model, with_experts
from hyperpar.text_files import read_text

# Each parallel size is the product of some axes of MaxText's mesh.
_AXES_BY_SIZE = {
    "tp": ("tensor", "tensor_sequence"),
    "pp": ("pipeline",),
    "cp": ("context", "sequence"),
    "ep": ("expert",),
}
_FSDP_AXES = ("fsdp", "fsdp_transpose")

# In these kinds of decoder block, what the config calls a layer is one with a sliding window and one without.
_PAIRED_BLOCKS = ("gemma2",)


class _Scale(NamedTuple):
    """What `global_parameter_scale` multiplies each base size by."""

    layers: int
    hidden_size: int
    heads_and_ffn: int


def recognises(top: Section) -> bool:
    """Looks for keys that only MaxText has."""
    return has_any(top, "base_emb_dim", "base_config", "per_device_batch_size", "decoder_block")


def parse(top: Section, launch: Section) -> Config:
    """Reads the model and the run, from the file and those that it refers to."""
    top = _with_included_files(top)
    return Config(Model((_language_model(top),)), _settings(top))


def _with_included_files(top: Section) -> Section:
    """As in MaxText, the file wins over its `base_config`, and the file of the model that it names wins over both."""
    folder = os.path.dirname(top.file)
    values = dict(top.values)

    base_config = top.text("base_config", default=None)
    if base_config:
        places = [os.path.join(folder, parent, base_config) for parent in ("", "..", "../..")]
        values = _read_included(top, places, base_config) | values

    model_name = top.beside(values).text("model_name", default=None)
    if model_name not in (None, "default"):
        model_folders = ("models", "", "../models", "..")
        places = [os.path.join(folder, model_folder, f"{model_name}.yml") for model_folder in model_folders]
        # A model's own file has its sizes and is no run, so it can do without the file that it names.
        is_model_file = "base_emb_dim" in top and "run_name" not in top.values
        if not is_model_file or any(os.path.isfile(place) for place in places):
            values |= _read_included(top, places, f"the model {model_name}")
    return top.beside(values)


def _read_included(top: Section, places: list[str], subject: str) -> dict[str, Any]:
    existing = [place for place in places if os.path.isfile(place)]
    if existing:
        values = parse_yaml(read_text(existing[0]), existing[0])
        if isinstance(values, dict):
            return values
    raise InvalidValueError(f"{top.file} refers to {subject}, but there is no config at {places[0]}; put it there")


def _language_model(top: Section) -> Module:
    scale = _scale(top)
    is_paired = top.text("decoder_block", default="llama2") in _PAIRED_BLOCKS
    dense_layer = _dense_layer(top, scale)

    layer_count = top.layer_count("base_num_decoder_layers") * scale.layers
    if layer_count > MAX_LAYERS:
        raise top.invalid("global_parameter_scale", f"a scale that gives at most {MAX_LAYERS} layers")
    window = top.size("sliding_window_size", default=None, least=0) or None
    repeated_layers = [replace(dense_layer, window=window), dense_layer] if is_paired else [dense_layer]
    layers = repeated_layers * layer_count

    expert_count = top.size("num_experts", default=None) or 1
    if expert_count > 1:
        base_ffn_size = top.size("base_moe_mlp_dim", default=-1, least=-1)
        ffn_size = base_ffn_size * scale.heads_and_ffn if base_ffn_size > 0 else dense_layer.ffn_size
        dense_layers = top.size("first_num_dense_layers", default=0, least=0)
        top_k = top.size("num_experts_per_tok")
        shared_ffn_size = ffn_size * top.size("shared_experts", default=0, least=0)
        layers = with_experts(layers, Experts(expert_count, top_k, ffn_size, shared_ffn_size), dense_layers)

    tied = top.flag("logits_via_embedding", default=False)
    predicted_tokens = prediction_depth(top, "mtp_num_layers")
    return language_model("model", layers, top.size("vocab_size"), tied=tied, predicted_tokens=predicted_tokens)


def _scale(top: Section) -> _Scale:
    """MaxText doubles the heads and the MLP first, then the hidden size, then the layers, and so on in turn."""
    scale = top.size("global_parameter_scale", default=None) or 1
    if scale.bit_count() != 1:
        raise top.invalid("global_parameter_scale", "a power of two")

    doublings = scale.bit_length() - 1
    full_turns, spare_doublings = divmod(doublings, 3)
    factor = 2**full_turns
    return _Scale(
        layers=factor,
        hidden_size=2 * factor if spare_doublings >= 2 else factor,
        heads_and_ffn=2 * factor if spare_doublings >= 1 else factor,
    )


def _dense_layer(top: Section, scale: _Scale) -> Layer:
    # The MLP has one up matrix for each of its activations.
    activations = top.values.get("mlp_activations")
    if not activations:
        activations = ["silu", "linear"]
        top.defaulted["mlp_activations"] = activations

    layer = Layer(
        hidden_size=top.size("base_emb_dim") * scale.hidden_size,
        heads=top.size("base_num_query_heads") * scale.heads_and_ffn,
        kv_heads=top.size("base_num_kv_heads") * scale.heads_and_ffn,
        head_size=top.size("head_dim", default=128),
        ffn_size=top.size("base_mlp_dim") * scale.heads_and_ffn,
        gated=isinstance(activations, list) and len(activations) > 1,
        norms=_norm_count(top),
        qk_norm=bool(top.flag("use_qk_norm", default=None)),
    )
    attention_type = top.text("attention_type", default=None) or ""
    if attention_type.lower() != "mla":
        return layer

    latent = Latent(
        kv_rank=top.size("kv_lora_rank"),
        q_rank=top.size("q_lora_rank", default=0, least=0),
        rope_size=top.size("qk_rope_head_dim"),
        value_size=top.size("v_head_dim"),
    )
    return replace(layer, latent=latent, head_size=top.size("qk_nope_head_dim"))


def _norm_count(top: Section) -> int:
    norms = 2
    for key in ("use_post_attn_norm", "use_post_ffw_norm"):
        if top.flag(key, default=None):
            norms += 1
    return norms


def _settings(top: Section) -> dict[str, Any]:
    top.note_unmodelled("quantization", "optimizer_memory_host_offload", "parameter_memory_host_offload")
    top.note_unmodelled("weight_dtype", "grad_dtype", "mu_dtype", unless=("float32",))
    top.note_unmodelled("opt_type", unless=("adamw", "adam_pax"))

    recompute = _recomputation(top)
    device_batch = top.number("per_device_batch_size", default=None)
    return {
        **_parallel_sizes(top),
        "seq_len": top.size("max_target_length", default=None),
        "device_batch": device_batch,
        "accumulation": top.size("gradient_accumulation_steps", default=None),
        "recompute": recompute,
        "flash_attention": False if top.text("attention", default=None) == "dot_product" else None,
        "dtype": "fp32" if top.text("dtype", default=None) == "float32" else None,
        "zero": 3,
        "runtime": "maxtext",
    }


def _recomputation(top: Section) -> str:
    policy = top.text("remat_policy", default=None) or "full"
    if policy == "none":
        return "none"
    keeps_matmul_outputs = policy.startswith(("minimal", "save_dot"))
    return "selective" if keeps_matmul_outputs else "full"


def _parallel_sizes(top: Section) -> dict[str, Any]:
    """Reads the mesh. Each axis has a size within a slice (ici), and one over slices (dcn); -1 takes what is left."""
    slices = top.size("num_slices", default=None, least=-1) or -1

    sizes: dict[str, Any] = {}
    model_axes: dict[str, int] = {}
    for name, axes in _AXES_BY_SIZE.items():
        axis_sizes = _axis_sizes(top, axes)
        for key, size in axis_sizes.items():
            if size < 0:
                raise top.invalid(key, "a size, since only the fsdp and data axes are inferred")
        sizes[name] = prod(axis_sizes.values())
        model_axes |= axis_sizes

    data_axes = _axis_sizes(top, ("data",))
    fsdp_axes = _axis_sizes(top, _FSDP_AXES)
    # By default, FSDP takes what is left of a slice, unless the data axis does.
    if "ici_fsdp_parallelism" not in top and data_axes["ici_data_parallelism"] > 0:
        fsdp_axes["ici_fsdp_parallelism"] = -1
    if min(fsdp_axes.values()) > 0:
        return sizes | {"dp_shard": prod(fsdp_axes.values()) * sizes["ep"] * sizes["cp"]}

    # FSDP's size depends on the devices, so the data axes say instead how many copies of the state there are.
    if data_axes["dcn_data_parallelism"] < 0:
        data_axes["dcn_data_parallelism"] = _slices_left(top, slices, model_axes | fsdp_axes)
    copies = prod(max(1, size) for size in data_axes.values())
    return sizes | {"state_copies": copies if copies > 1 else None}


def _axis_sizes(top: Section, axes: tuple[str, ...]) -> dict[str, int]:
    """Returns the two sizes of each axis, by their keys."""
    sizes = {}
    for axis in axes:
        for network in ("ici", "dcn"):
            key = f"{network}_{axis}_parallelism"
            sizes[key] = top.size(key, default=None, least=-1) or 1
    return sizes


def _slices_left(top: Section, slices: int, other_axes: dict[str, int]) -> int:
    if slices < 0:
        top.defaulted["num_slices"] = 1
        return 1
    taken = prod(size for key, size in other_axes.items() if key.startswith("dcn") and size > 0)
    return slices // taken
