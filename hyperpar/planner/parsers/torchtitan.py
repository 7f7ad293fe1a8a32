"""torchtitan's TOML. It names a model, whose sizes are in torchtitan's code and so are repeated here."""

from typing import Any

from hyperpar.planner.model import Model
from hyperpar.planner.parsers.documents import Config, MissingSize, Section
from hyperpar.planner.parsers.huggingface import decoder_of

_KEYS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
_LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}


def _sizes(*numbers: int, **more: Any) -> dict[str, Any]:
    return dict(zip(_KEYS, numbers, strict=True)) | more


def _deepseek(*numbers: int, q_rank: int, experts: tuple[int, int, int, int, int]) -> dict[str, Any]:
    keys = (
        "n_routed_experts",
        "num_experts_per_tok",
        "moe_intermediate_size",
        "n_shared_experts",
        "first_k_dense_replace",
    )
    return _sizes(*numbers, q_lora_rank=q_rank, **_LATENT, **dict(zip(keys, experts, strict=True)))


_FLAVORS = {
    ("llama3", "8b"): _sizes(32, 4096, 14336, 32, 8, 128256),
    ("llama3", "70b"): _sizes(80, 8192, 28672, 64, 8, 128256),
    ("llama3", "405b"): _sizes(126, 16384, 53248, 128, 8, 128256),
    ("qwen3", "0.6b"): _sizes(28, 1024, 3072, 16, 8, 151936, tie_word_embeddings=True),
    ("qwen3", "1.7b"): _sizes(28, 2048, 6144, 16, 8, 151936, tie_word_embeddings=True),
    ("qwen3", "4b"): _sizes(36, 2560, 9728, 32, 8, 151936, tie_word_embeddings=True),
    ("qwen3", "8b"): _sizes(36, 4096, 12288, 32, 8, 151936),
    ("qwen3", "14b"): _sizes(40, 5120, 17408, 40, 8, 151936),
    ("qwen3", "32b"): _sizes(64, 5120, 25600, 64, 8, 151936),
    ("deepseek_v3", "16b"): _deepseek(27, 2048, 10944, 16, 16, 102400, q_rank=0, experts=(64, 6, 1408, 2, 1)),
    ("deepseek_v3", "236b"): _deepseek(60, 5120, 12288, 128, 128, 102400, q_rank=1536, experts=(160, 6, 1536, 2, 1)),
    ("deepseek_v3", "671b"): _deepseek(61, 7168, 18432, 128, 128, 129280, q_rank=1536, experts=(256, 8, 2048, 1, 3)),
}
_DEGREES = {"tp": "tensor", "pp": "pipeline", "cp": "context", "ep": "expert", "etp": "expert_tensor"}


def recognises(top: Section) -> bool:
    return isinstance(model := top.values.get("model"), dict) and "flavor" in model


def parse(top: Section, launch: Section) -> Config:
    model, training, parallel = top.section("model"), top.section("training"), top.section("parallelism")
    name, flavor = model.text("name").lower(), model.text("flavor")
    try:
        module = decoder_of(
            model.beside({**_FLAVORS.get((name, flavor.lower()), {}), **model.values}), name.replace("llama3", "llama")
        )
    except MissingSize as error:
        raise MissingSize(f"the sizes of {name} {flavor} are not known, and {error}") from None
    settings = {key: parallel.size(f"{kind}_parallel_degree", default=None) for key, kind in _DEGREES.items()}
    shard = parallel.size("data_parallel_shard_degree", default=None, least=-1) or -1
    copies = parallel.size("data_parallel_replicate_degree", default=None) or 1
    settings |= {"dp": shard * copies if shard > 0 else None, "state_copies": copies if copies > 1 else None}
    parallel.note_unmodelled("fsdp_reshard_after_forward", unless=("default", "always"))
    training.note_unmodelled("enable_cpu_offload")
    training.note_unmodelled("dtype", unless=("float32",))
    checkpointing = top.section("activation_checkpoint")
    recompute = (checkpointing.text("mode", default=None) or "selective").lower()
    if recompute == "selective":
        checkpointing.note_unmodelled("selective_ac_option", unless=("op",))
    is_fp32 = training.text("mixed_precision_param", default=None) == "float32"
    local, batch = (
        training.size("local_batch_size", "batch_size", default=None),
        training.size("global_batch_size", default=None, least=-1),
    )
    is_pipelined, schedule = (
        (settings["pp"] or 1) > 1,
        (parallel.text("pipeline_parallel_schedule", default=None) or "").lower(),
    )
    converters = str(model.values.get("converters"))
    return Config(
        Model((module,)),
        settings
        | {
            "seq_len": training.size("seq_len", default=None),
            "micro_batch": parallel.size("pipeline_parallel_microbatch_size", default=None) or 1
            if is_pipelined
            else local,
            "replica_batch": local,
            "global_batch": batch if batch and batch > 0 else None,
            "vpp": 2 if is_pipelined and "interleaved" in schedule else None,
            "schedule": "gpipe" if schedule == "gpipe" else None,
            "recompute": recompute,
            "tp_overlap": parallel.flag("enable_async_tensor_parallel", default=None),
            "dtype": "fp8" if "float8" in converters else "fp32" if is_fp32 else None,
            "zero": 3,
            "runtime": "torchtitan",
        },
    )
