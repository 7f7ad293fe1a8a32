"""MindFormers' YAML."""

from dataclasses import replace
from typing import Any

from hyperpar.planner.model import Model, Partition
from hyperpar.planner.parsers.documents import MAX_LAYERS, Config, Section
from hyperpar.planner.transformer import Experts, Latent, Layer, language_model

_SIZES = {
    "dp": "data_parallel",
    "tp": "model_parallel",
    "pp": "pipeline_stage",
    "cp": "context_parallel",
    "ep": "expert_parallel",
}


def recognises(top: Section) -> bool:
    return isinstance(model := top.values.get("model"), dict) and "model_config" in model


def parse(top: Section, launch: Section) -> Config:
    config, parallel = top.section("model", "model_config"), top.section("parallel_config")
    count, dense = config.layer_count("num_layers", "num_hidden_layers"), _layer(config)
    layers, moe = [dense] * count, top.section("moe_config") if "moe_config" in top else config
    if (experts := moe.size("expert_num", "n_routed_experts", "num_experts", default=None) or 0) > 1:
        size, first = (
            moe.size("moe_intermediate_size", default=dense.ffn_size),
            moe.size("first_k_dense_replace", default=0, least=0),
        )
        shared = size * moe.size("shared_expert_num", "n_shared_experts", default=0, least=0)
        routed = Experts(experts, moe.size("num_experts_chosen", "num_experts_per_tok"), size, shared)
        layers[first:] = [replace(dense, experts=routed)] * len(layers[first:])
    predicted = min(config.size("mtp_depth", "num_nextn_predict_layers", default=None, least=0) or 0, MAX_LAYERS)
    tied = config.flag("tie_word_embeddings", default=False)
    module = language_model("model", layers, config.size("vocab_size"), tied=tied, predicted_tokens=predicted)
    settings: dict[str, Any] = {name: parallel.size(key, default=None) for name, key in _SIZES.items()}
    pipeline, stages = top.section("parallel", "pipeline_config"), settings["pp"] or 1
    chunks = (
        config.size("pp_interleave_num", default=None) if pipeline.flag("pipeline_interleave", default=None) else None
    )
    module = replace(module, partition=_partition(config, count, predicted, stages, chunks or 1))
    batch = top.section("runner_config").size("batch_size", default=None)
    steps = parallel.size("micro_batch_num", default=None) if stages > 1 else None
    steps = steps or top.section("runner_config").size("gradient_accumulation_steps", default=None) or 1
    sharded = top.section("parallel").flag("enable_parallel_optimizer", default=None)
    sharding = top.section("parallel", "parallel_optimizer_config")
    sharding.note_unmodelled("gradient_accumulation_shard")
    config.note_unmodelled("pet_config")
    shard = sharding.size("optimizer_weight_shard_size", default=None, least=-1) or -1
    settings |= _recomputation(top.section("recompute_config"), stages) | {
        "vpp": chunks,
        "dp_shard": shard if shard > 0 and sharded else None,
        "etp": moe.size("expert_model_parallel", default=None),
        "seq_len": config.size("seq_length", default=None),
        "micro_batch": batch,
        "replica_batch": batch and batch * steps,
        "zero": None if sharded is None else int(sharded),
        "sequence_parallel": parallel.flag("use_seq_parallel", default=None) or False,
        "flash_attention": config.flag("use_flash_attention", default=None),
    }
    return Config(Model((module,)), settings)


def _layer(config: Section) -> Layer:
    hidden, heads = config.size("hidden_size"), config.size("num_heads", "num_attention_heads")
    ffn_size = ...
    if "intermediate_size" not in config and "multiple_of" in config:  # Llama's own rule
        multiple = config.size("multiple_of")
        wanted = int(
            2
            * int(
                (config.number("ffn_dim_multiplier", default=1) + 0.01 * ("ffn_dim_multiplier" in config)) * 4 * hidden
            )
            / 3
        )
        ffn_size = -(-wanted // multiple) * multiple
    layer = Layer(
        hidden,
        heads,
        config.size("n_kv_heads", "num_key_value_heads", default=heads),
        config.size("qk_nope_head_dim", "head_dim", default=max(1, hidden // heads)),
        config.size("intermediate_size", default=ffn_size),
        qkv_bias=bool(config.flag("qkv_has_bias", "attention_bias", default=None)),
        qk_norm=bool(config.flag("qk_layernorm", default=None)),
    )
    if "kv_lora_rank" not in config:
        return layer
    ranks = config.size("kv_lora_rank"), config.size("q_lora_rank", default=0, least=0)
    return replace(layer, latent=Latent(*ranks, config.size("qk_rope_head_dim"), config.size("v_head_dim")))


def _partition(config: Section, layers: int, predicted: int, stages: int, chunks: int) -> Partition | None:
    """Offsets count the prediction layers, which lie at the end."""
    offsets = config.sizes("offset", default=None, least=-MAX_LAYERS)
    if not isinstance(offsets, tuple) or stages == 1:
        return None
    rows = offsets if isinstance(offsets[0], tuple) else (offsets,)
    if not all(
        isinstance(row, tuple) and len(row) == stages and all(type(item) is int for item in row) for row in rows
    ):
        raise config.invalid("offset", f"a number for each of {stages} stages")
    share = max(1, (layers + predicted) // stages // chunks)
    counts = [[share + offset for offset in row] for row in (rows if len(rows) > 1 else rows * chunks)]
    counts[-1][-1] -= predicted
    if sum(map(sum, counts)) != layers or min(map(min, counts)) < 0:
        raise config.invalid(
            "offset", f"offsets from {share} layers a stage that leave {layers + predicted} layers in all"
        )
    return tuple(map(tuple, counts))


def _recomputation(config: Section, stages: int) -> dict[str, Any]:
    if isinstance(listed := config.values.get("recompute"), list):
        rows = config.sizes("recompute") if listed and isinstance(listed[0], list) else (config.listed("recompute"),)
        if not all(isinstance(row, tuple) and len(row) == stages for row in rows):
            raise config.invalid("recompute", f"a number for each of {stages} stages")
        return {"recompute": "full", "recompute_layers": tuple(map(sum, zip(*rows, strict=True)))}
    if config.flag("recompute", default=None):
        return {"recompute": "full"}
    return {"recompute": "selective" if config.values.get("select_recompute") else "none"}
