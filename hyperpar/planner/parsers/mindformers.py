"""Reads MindFormers' YAML."""

from dataclasses import replace
from typing import Any

from hyperpar.planner.arithmetic import round_up
from hyperpar.planner.model import Model, Partition
from hyperpar.planner.parsers.config import Config
from hyperpar.planner.parsers.section import MAX_LAYERS, REQUIRED, Section, prediction_depth
from hyperpar.planner.parsers.values import is_flat_list
from hyperpar.planner.partition import stage_sizes, virtual_stage_sizes
from hyperpar.planner.transformer import Experts, Latent, Layer, language_model, usual_head_size, with_experts

_PARALLEL_SIZE_KEYS = {
    "dp": "data_parallel",
    "tp": "model_parallel",
    "pp": "pipeline_stage",
    "cp": "context_parallel",
    "ep": "expert_parallel",
}


def recognises(top: Section) -> bool:
    """Looks for the table `model.model_config`."""
    model = top.values.get("model")
    return isinstance(model, dict) and "model_config" in model


def parse(top: Section, launch: Section) -> Config:
    """Reads the model, its partition and the run."""
    config = top.section("model", "model_config")
    parallel = top.section("parallel_config")
    layer_count = config.layer_count("num_layers", "num_hidden_layers")
    dense_layer = _dense_layer(config)
    moe = top.section("moe_config") if "moe_config" in top else config
    layers = _layers(moe, dense_layer, layer_count)
    predicted_tokens = prediction_depth(config, "mtp_depth", "num_nextn_predict_layers")
    tied = config.flag("tie_word_embeddings", default=False)
    module = language_model("model", layers, config.size("vocab_size"), tied=tied, predicted_tokens=predicted_tokens)

    sizes = {name: parallel.size(key, default=None) for name, key in _PARALLEL_SIZE_KEYS.items()}
    stage_count = sizes["pp"] or 1
    is_interleaved = top.section("parallel", "pipeline_config").flag("pipeline_interleave", default=None)
    vpp = config.size("pp_interleave_num", default=None) if is_interleaved else None
    partition = _partition(config, layer_count, predicted_tokens, stage_count, chunk_count=vpp or 1)

    micro_batch = top.section("runner_config").size("batch_size", default=None)
    micro_batches = _micro_batches(top, stage_count)
    zero, dp_shard = _optimizer_sharding(top)
    config.note_unmodelled("pet_config")
    settings = {
        **sizes,
        **_recomputation(top.section("recompute_config"), stage_count),
        "vpp": vpp,
        "dp_shard": dp_shard,
        "etp": moe.size("expert_model_parallel", default=None),
        "seq_len": config.size("seq_length", default=None),
        "micro_batch": micro_batch,
        "replica_batch": micro_batch * micro_batches if micro_batch else None,
        "zero": zero,
        "sequence_parallel": bool(parallel.flag("use_seq_parallel", default=None)),
        "flash_attention": config.flag("use_flash_attention", default=None),
    }
    return Config(Model((replace(module, partition=partition),)), settings)


def _dense_layer(config: Section) -> Layer:
    hidden_size = config.size("hidden_size")
    heads = config.size("num_heads", "num_attention_heads")
    default_ffn_size = REQUIRED
    if "intermediate_size" not in config and "multiple_of" in config:
        default_ffn_size = _llama_ffn_size(config, hidden_size)

    return Layer(
        hidden_size=hidden_size,
        heads=heads,
        kv_heads=config.size("n_kv_heads", "num_key_value_heads", default=heads),
        head_size=config.size("qk_nope_head_dim", "head_dim", default=usual_head_size(hidden_size, heads)),
        ffn_size=config.size("intermediate_size", default=default_ffn_size),
        qkv_bias=bool(config.flag("qkv_has_bias", "attention_bias", default=None)),
        qk_norm=bool(config.flag("qk_layernorm", default=None)),
        latent=_latent(config) if "kv_lora_rank" in config else None,
    )


def _llama_ffn_size(config: Section, hidden_size: int) -> int:
    """Follows Llama's rule, as MindFormers does: two thirds of a plain MLP's width, scaled and rounded up."""
    multiple = config.size("multiple_of")
    multiplier = config.number("ffn_dim_multiplier", default=1)
    if "ffn_dim_multiplier" in config:
        multiplier += 0.01
    plain_size = int(multiplier * 4 * hidden_size)
    return round_up(int(2 * plain_size / 3), multiple)


def _latent(config: Section) -> Latent:
    return Latent(
        kv_rank=config.size("kv_lora_rank"),
        q_rank=config.size("q_lora_rank", default=0, least=0),
        rope_size=config.size("qk_rope_head_dim"),
        value_size=config.size("v_head_dim"),
    )


def _layers(moe: Section, dense_layer: Layer, layer_count: int) -> list[Layer]:
    layers = [dense_layer] * layer_count
    expert_count = moe.size("expert_num", "n_routed_experts", "num_experts", default=None) or 1
    if expert_count == 1:
        return layers

    ffn_size = moe.size("moe_intermediate_size", default=dense_layer.ffn_size)
    dense_layers = moe.size("first_k_dense_replace", default=0, least=0)
    shared_ffn_size = ffn_size * moe.size("shared_expert_num", "n_shared_experts", default=0, least=0)
    top_k = moe.size("num_experts_chosen", "num_experts_per_tok")
    return with_experts(layers, Experts(expert_count, top_k, ffn_size, shared_ffn_size), dense_layers)


def _partition(
    config: Section, layer_count: int, prediction_layers: int, stage_count: int, chunk_count: int
) -> Partition | None:
    """Reads `offset`: each virtual stage's layers less the even share, in one list or in a list for each chunk."""
    offsets = config.sizes("offset", default=None, least=-MAX_LAYERS)
    if not isinstance(offsets, tuple) or stage_count == 1:
        return None
    offsets_by_chunk = offsets if isinstance(offsets[0], tuple) else (offsets,)
    if not all(is_flat_list(chunk_offsets, stage_count) for chunk_offsets in offsets_by_chunk):
        raise config.invalid("offset", f"a number for each of {stage_count} stages")
    if len(offsets_by_chunk) == 1:
        offsets_by_chunk *= chunk_count

    # The offsets count the prediction layers, which lie in the last virtual stage. A partition does not count them.
    all_layers = layer_count + prediction_layers
    even_share = max(1, all_layers // stage_count // chunk_count)
    chunks = []
    for chunk_offsets in offsets_by_chunk:
        chunks.append([even_share + offset for offset in chunk_offsets])
    chunks[-1][-1] -= prediction_layers

    partition = tuple(map(tuple, chunks))
    sizes = virtual_stage_sizes(partition)
    if sum(sizes) != layer_count or min(sizes) < 0:
        expected = f"offsets from {even_share} layers a stage that leave {all_layers} layers in all"
        raise config.invalid("offset", expected)
    return partition


def _micro_batches(top: Section, stage_count: int) -> int:
    """Returns the micro-batches in a step, which a pipeline and plain accumulation state under different keys."""
    parallel = top.section("parallel_config")
    if stage_count > 1 and "micro_batch_num" in parallel:
        return int(parallel.size("micro_batch_num"))
    return top.section("runner_config").size("gradient_accumulation_steps", default=None) or 1


def _optimizer_sharding(top: Section) -> tuple[int | None, int | None]:
    """Returns the ZeRO stage and dp_shard, each None if the file does not say."""
    is_sharded = top.section("parallel").flag("enable_parallel_optimizer", default=None)
    sharding = top.section("parallel", "parallel_optimizer_config")
    sharding.note_unmodelled("gradient_accumulation_shard")
    shard_size = sharding.size("optimizer_weight_shard_size", default=None, least=-1) or -1
    if is_sharded is None:
        return None, None
    if not is_sharded:
        return 0, None
    return 1, shard_size if shard_size > 0 else None


def _recomputation(config: Section, stage_count: int) -> dict[str, Any]:
    """Reads `recompute`, which is true or false, or the layers of each stage, or a list of those for each chunk."""
    stated = config.values.get("recompute")
    if isinstance(stated, list):
        is_by_chunk = len(stated) > 0 and isinstance(stated[0], list)
        layers_by_chunk = config.sizes("recompute") if is_by_chunk else (config.listed("recompute"),)
        if not all(is_flat_list(chunk, stage_count) for chunk in layers_by_chunk):
            raise config.invalid("recompute", f"a number for each of {stage_count} stages")
        return {"recompute": "full", "recompute_layers": tuple(stage_sizes(layers_by_chunk))}

    if config.flag("recompute", default=None):
        return {"recompute": "full"}
    return {"recompute": "selective" if config.values.get("select_recompute") else "none"}
