"""Reads a run's settings from Megatron-style flags. A launch script has them whatever its config's format is."""

import re
from typing import Any

from hyperpar.planner.model import Model
from hyperpar.planner.parsers.section import Section
from hyperpar.planner.parsers.values import Unknown

SIZE_FLAGS = {
    "tp": "tensor-model-parallel-size",
    "pp": "pipeline-model-parallel-size",
    "cp": "context-parallel-size",
    "ep": "expert-model-parallel-size",
    "etp": "expert-tensor-parallel-size",
    "micro_batch": "micro-batch-size",
    "global_batch": "global-batch-size",
    "seq_len": "seq-length",
    "layers_per_chunk": "num-layers-per-virtual-pipeline-stage",
    "state_copies": "num-distributed-optimizer-instances",
}
"""The flag that gives each setting."""

_ZERO_STAGES = {"no_shard": 0, "optim": 1, "optim_grads": 2, "optim_grads_params": 3}
_DTYPE_FLAGS = {"fp8": "fp8-format", "bf16": "bf16", "fp16": "fp16"}
_UNMODELLED_FLAGS = (
    "optimizer-cpu-offload",
    "cpu-offloading-num-layers",
    "fine-grained-activation-offloading",
    "use-precision-aware-optimizer",
    "grad-reduce-in-bf16",
    "fp8-param-gather",
    "distribute-saved-activations",
    "moe-layer-recompute",
    "moe-expert-capacity-factor",
    "window-size",
    "lora-r",
    "lora-target-modules",
    "swap-attention",
    "swap-optimizer",
    "reuse-fp32-param",
    "recompute-activation-function",
    "recompute-norm",
    "noop-layers",
    "hybrid-override-pattern",
    "account-for-embedding-in-pipeline-split",
    "account-for-loss-in-pipeline-split",
)

# In a layout such as "Et*3|(tt|)*2,tL", t is a layer, a bar ends a virtual stage, and a star repeats what is before it.
_REPEATED_GROUP = re.compile(r"\((?P<group>[^()]*)\)\*(?P<times>\d{1,3})")
_LAYERS = re.compile(r"t(?:\*(?P<times>\d{1,5}))?")


def run_settings(flags: Section, model: Model) -> dict[str, Any]:
    """Returns what the flags say of the run, with None for what they do not."""
    flags.note_unmodelled(*_UNMODELLED_FLAGS)
    flags.note_unmodelled("recompute-modules", unless=("core_attn",))
    flags.note_unmodelled("optimizer", unless=("adam", "adamw"))

    settings = {name: flags.size(flag, default=None) for name, flag in SIZE_FLAGS.items()}
    settings["vpp"] = flags.size(
        "virtual-pipeline-model-parallel-size", "num-virtual-stages-per-pipeline-rank", default=None
    )
    settings["devices"] = _devices(flags)

    layer_count = len(model.main.layers)
    stage_count = settings["pp"] or 1
    settings |= partition_settings(flags, layer_count, stage_count)
    settings["zero"] = _zero_stage(flags)
    settings |= _recomputation(flags, _chunk_count(settings, layer_count // stage_count))
    flash_attention = _uses_flash_attention(flags)
    dtype = _dtype(flags)
    return settings | {
        "sequence_parallel": is_on(flags, "sequence-parallel"),
        "flash_attention": flash_attention,
        "dtype": dtype,
        "tp_overlap": overlaps_tp(flags),
    }


def is_on(flags: Section, *switches: str) -> bool:
    """Returns whether any of the switches is passed.

    A switch takes no value, so a word that follows it belongs to something else and is ignored, even if it is
    unsettled. But it is an error if the script does not settle whether the switch itself is passed.
    """
    is_any_on = False
    for switch in switches:
        if switch not in flags:
            continue
        value = flags.values[switch]
        if isinstance(value, Unknown) and value.may_be_absent:
            # Reading an unknown value raises the error that explains it.
            flags.flag(switch)
        if str(value).lower() not in ("false", "0"):
            is_any_on = True
    return is_any_on


def overlaps_tp(flags: Section) -> bool:
    """Returns whether tensor-parallel communication overlaps with compute, in Megatron's way or one of MindSpeed's."""
    return is_on(flags, "tp-comm-overlap", "use-mc2", "use-ascend-mc2", "use-ascend-coc")


def partition_settings(flags: Section, layer_count: int, stage_count: int) -> dict[str, Any]:
    """Returns the partition that the flags state, and its vpp if it has several chunks on each stage."""
    virtual_stage_sizes = _virtual_stage_sizes(flags, layer_count, stage_count)
    if virtual_stage_sizes is None:
        return {"partition": None}

    chunk_count, spare = divmod(len(virtual_stage_sizes), stage_count)
    if chunk_count <= 1 or spare:
        return {"partition": virtual_stage_sizes}
    stage_sizes = tuple(sum(virtual_stage_sizes[stage::stage_count]) for stage in range(stage_count))
    return {"vpp": chunk_count, "partition": stage_sizes}


def _virtual_stage_sizes(flags: Section, layer_count: int, stage_count: int) -> tuple[int, ...] | None:
    """Returns the layers in each virtual stage, which the flags may state in any of three ways."""
    if "num-layer-list" in flags:
        sizes = flags.sizes("num-layer-list")
        return sizes if isinstance(sizes, tuple) else (sizes,)

    layout = flags.text("pipeline-model-parallel-layout", default=None)
    if layout is not None:
        return _layout_virtual_stage_sizes(layout)

    first_size = flags.size("decoder-first-pipeline-num-layers", default=None)
    last_size = flags.size("decoder-last-pipeline-num-layers", default=None)
    first_stage = [first_size] if first_size else []
    last_stage = [last_size] if last_size else []
    end_stages = first_stage + last_stage
    if not end_stages or stage_count < 2:
        return None
    middle_count = stage_count - len(end_stages)
    middle_size = (layer_count - sum(end_stages)) // max(1, middle_count)
    return tuple(first_stage + [middle_size] * middle_count + last_stage)


def _layout_virtual_stage_sizes(layout: str) -> tuple[int, ...]:
    # A script escapes the bars and the stars from the shell.
    layout = layout.replace("\\", "")
    layout = _REPEATED_GROUP.sub(lambda match: match["group"] * int(match["times"]), layout)
    sizes = []
    for virtual_stage in layout.split("|"):
        sizes.append(sum(int(match["times"] or 1) for match in _LAYERS.finditer(virtual_stage)))
    return tuple(sizes)


def _devices(flags: Section) -> int | None:
    """torchrun's flags give the devices, unless they are unsettled or are words such as "gpu" or "1:4"."""
    for flag in ("nproc-per-node", "nnodes"):
        value = flags.values.get(flag)
        if not (isinstance(value, str) and value.isdecimal()):
            return None
    return int(flags.size("nproc-per-node") * flags.size("nnodes"))


def _zero_stage(flags: Section) -> int:
    strategy = flags.choice("data-parallel-sharding-strategy", tuple(_ZERO_STAGES), default=None)
    if is_on(flags, "use-torch-fsdp2"):
        implied_stage = 3
    elif is_on(flags, "use-distributed-optimizer"):
        implied_stage = 1
    else:
        implied_stage = 0
    return _ZERO_STAGES.get(strategy, implied_stage)


def _chunk_count(settings: dict[str, Any], layers_per_stage: int) -> int:
    if settings["vpp"]:
        return int(settings["vpp"])
    if settings["layers_per_chunk"]:
        return max(1, layers_per_stage // int(settings["layers_per_chunk"]))
    return 1


def _recomputation(flags: Section, chunk_count: int) -> dict[str, Any]:
    granularity = flags.text("recompute-granularity", default=None)
    if not granularity:
        return {"recompute": "selective" if is_on(flags, "recompute-activations") else "none"}

    # The method "uniform" recomputes every layer, and "block" only so many in each virtual chunk.
    if granularity == "full" and flags.choice("recompute-method", ("block", "uniform"), default=None) == "block":
        return {"recompute": "full", "recompute_layers": flags.size("recompute-num-layers") * chunk_count}
    return {"recompute": granularity}


def _uses_flash_attention(flags: Section) -> bool | None:
    is_fused = flags.text("transformer-impl", default=None) == "transformer_engine" or is_on(flags, "use-flash-attn")
    if flags.text("attention-backend", default=None) in ("unfused", "local"):
        return False
    return True if is_fused else None


def _dtype(flags: Section) -> str | None:
    for dtype, flag in _DTYPE_FLAGS.items():
        if is_on(flags, flag):
            return dtype
    return None
