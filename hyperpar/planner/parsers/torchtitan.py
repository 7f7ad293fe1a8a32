"""Reads torchtitan's TOML."""

from typing import Any

from hyperpar.planner.model import Model, Module
from hyperpar.planner.parsers.config import Config
from hyperpar.planner.parsers.huggingface import decoder_of
from hyperpar.planner.parsers.section import MissingSize, Section
from hyperpar.planner.parsers.torchtitan_flavors import FLAVORS

_PARALLEL_SIZE_KEYS = {
    "tp": "tensor_parallel_degree",
    "pp": "pipeline_parallel_degree",
    "cp": "context_parallel_degree",
    "ep": "expert_parallel_degree",
    "etp": "expert_tensor_parallel_degree",
}


def recognises(top: Section) -> bool:
    """Looks for the key `model.flavor`."""
    model = top.values.get("model")
    return isinstance(model, dict) and "flavor" in model


def parse(top: Section, launch: Section) -> Config:
    """Reads the run, and looks up the model that it names."""
    model = top.section("model")
    training = top.section("training")
    parallelism = top.section("parallelism")
    module = _language_model(model)

    sizes = _parallel_sizes(parallelism)
    is_pipelined = (sizes["pp"] or 1) > 1
    parallelism.note_unmodelled("fsdp_reshard_after_forward", unless=("default", "always"))
    training.note_unmodelled("enable_cpu_offload")
    training.note_unmodelled("dtype", unless=("float32",))
    recompute = _recomputation(top.section("activation_checkpoint"))
    dtype = _dtype(model, training)

    replica_batch = training.size("local_batch_size", "batch_size", default=None)
    global_batch = training.size("global_batch_size", default=None, least=-1) or -1
    schedule = (parallelism.text("pipeline_parallel_schedule", default=None) or "").lower()
    seq_len = training.size("seq_len", default=None)
    micro_batch = replica_batch
    if is_pipelined:
        micro_batch = parallelism.size("pipeline_parallel_microbatch_size", default=None) or 1

    settings = {
        **sizes,
        "seq_len": seq_len,
        "micro_batch": micro_batch,
        "replica_batch": replica_batch,
        "global_batch": global_batch if global_batch > 0 else None,
        "vpp": 2 if is_pipelined and "interleaved" in schedule else None,
        "schedule": "gpipe" if schedule == "gpipe" else None,
        "recompute": recompute,
        "tp_overlap": parallelism.flag("enable_async_tensor_parallel", default=None),
        "dtype": dtype,
        "zero": 3,
        "runtime": "torchtitan",
    }
    return Config(Model((module,)), settings)


def _language_model(model: Section) -> Module:
    """Sizes that the user sets in the table, under transformers' keys, win over those of a known flavor."""
    name = model.text("name").lower()
    flavor = model.text("flavor")
    known_sizes = FLAVORS.get((name, flavor.lower()), {})
    model_type = name.replace("llama3", "llama")
    try:
        return decoder_of(model.beside({**known_sizes, **model.values}), model_type)
    except MissingSize as error:
        raise MissingSize(f"the sizes of {name} {flavor} are not known, and {error}") from None


def _parallel_sizes(parallelism: Section) -> dict[str, Any]:
    sizes = {name: parallelism.size(key, default=None) for name, key in _PARALLEL_SIZE_KEYS.items()}
    # A shard degree of -1 takes the devices that are left, so dp is not known yet.
    shard_degree = parallelism.size("data_parallel_shard_degree", default=None, least=-1) or -1
    copies = parallelism.size("data_parallel_replicate_degree", default=None) or 1
    sizes["dp"] = shard_degree * copies if shard_degree > 0 else None
    sizes["state_copies"] = copies if copies > 1 else None
    return sizes


def _recomputation(checkpointing: Section) -> str:
    mode: str = (checkpointing.text("mode", default=None) or "selective").lower()
    if mode == "selective":
        checkpointing.note_unmodelled("selective_ac_option", unless=("op",))
    return mode


def _dtype(model: Section, training: Section) -> str | None:
    is_fp32 = training.text("mixed_precision_param", default=None) == "float32"
    if "float8" in str(model.values.get("converters")):
        return "fp8"
    return "fp32" if is_fp32 else None
