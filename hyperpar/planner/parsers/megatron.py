"""Megatron-style flags, as Megatron-LM and MindSpeed take them."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hyperpar.planner.model import Model
from hyperpar.planner.parsers.documents import MAX_LAYERS, Config, Section, Unknown
from hyperpar.planner.transformer import Experts, Latent, Layer, language_model

_SIZES = {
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
_POSITIONS = ("learned_absolute", "rope", "mrope", "yarn", "alibi", "relative", "none")
_ZERO_STAGES = {"no_shard": 0, "optim": 1, "optim_grads": 2, "optim_grads_params": 3}
_UNMODELLED = (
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


def recognises(top: Section) -> bool:
    return any(key in top for key in ("num-layers", "hidden-size", *_SIZES.values()))


def parse(flags: Section, launch: Section) -> Config:
    hidden, heads, count = flags.size("hidden-size"), flags.size("num-attention-heads"), flags.layer_count("num-layers")
    gated, bias = is_on(flags, "swiglu", "geglu"), not is_on(flags, "disable-bias-linear")
    dense = Layer(
        hidden,
        heads,
        flags.size("num-query-groups", default=1) if is_on(flags, "group-query-attention") else heads,
        flags.size("kv-channels", default=max(1, hidden // heads)),
        flags.size("ffn-hidden-size", default=int(8 * hidden / 3 / 64) * 64 if gated else 4 * hidden),
        gated,
        qkv_bias=bias or is_on(flags, "add-qkv-bias"),
        out_bias=bias,
        mlp_bias=bias,
        norms=4 if is_on(flags, "post-norm") else 2,
        norm_bias=flags.has_norm_bias("layernorm"),
        qk_norm=is_on(flags, "qk-layernorm"),
    )
    layers = [with_latent(dense, flags)] * count
    if experts := flags.size("num-experts", default=None):
        size = flags.size("moe-ffn-hidden-size", "moe-intermediate-size", default=dense.ffn_size)
        shared = flags.size("moe-shared-expert-intermediate-size", "shared-expert-intermediate-size", default=None)
        shared = shared or size * (flags.size("n-shared-experts", default=None, least=0) or 0)
        sparse = replace(layers[0], experts=Experts(experts, flags.size("moe-router-topk", default=2), size, shared))
        layers = [sparse if has else layer for layer, has in zip(layers, _expert_layers(flags, count), strict=True)]
    is_learned = flags.choice("position-embedding-type", _POSITIONS, "learned_absolute") == "learned_absolute"
    is_learned &= not is_on(flags, "use-rotary-position-embeddings", "no-position-embedding")
    module = language_model(
        "model",
        layers,
        _vocabulary(flags),
        tied=not is_on(flags, "untie-embeddings-and-output-weights"),
        positions=flags.size("max-position-embeddings", "seq-length") if is_learned else 0,
        predicted_tokens=min(
            flags.size("mtp-num-layers", "num-nextn-predict-layers", default=None, least=0) or 0, MAX_LAYERS
        ),
    )
    return Config(model := Model((module,)), settings(flags, model))


def is_on(flags: Section, *names: str) -> bool:
    """A switch takes no value, so a word that follows it belongs to something else."""
    values = [flags.values[name] for name in names if name in flags]
    for name in names:
        if isinstance(value := flags.values.get(name), Unknown) and value.may_be_absent:
            flags.flag(name)  # raises
    return any(str(value).lower() not in ("false", "0") for value in values)


def overlaps_tp(flags: Section) -> bool:
    return is_on(flags, "tp-comm-overlap", "use-mc2", "use-ascend-mc2", "use-ascend-coc")


def with_latent(layer: Layer, flags: Section) -> Layer:
    if "kv-lora-rank" not in flags and not is_on(flags, "multi-latent-attention", "multi-head-latent-attention"):
        return layer
    latent = Latent(
        flags.size("kv-lora-rank"),
        flags.size("q-lora-rank", default=0, least=0),
        flags.size("qk-pos-emb-head-dim", "qk-rope-head-dim", default=64),
        flags.size("v-head-dim", default=128),
    )
    return replace(layer, latent=latent, head_size=flags.size("qk-head-dim", "qk-nope-head-dim", default=128))


def settings(flags: Section, model: Model) -> Mapping[str, Any]:
    flags.note_unmodelled(*_UNMODELLED)
    flags.note_unmodelled("recompute-modules", unless=("core_attn",))
    flags.note_unmodelled("optimizer", unless=("adam", "adamw"))
    found = {name: flags.size(flag, default=None) for name, flag in _SIZES.items()}
    found["vpp"] = flags.size(
        "virtual-pipeline-model-parallel-size", "num-virtual-stages-per-pipeline-rank", default=None
    )
    counts = [flags.values.get(name) for name in ("nproc-per-node", "nnodes")]
    if all(isinstance(count, str) and count.isdecimal() for count in counts):
        found["devices"] = flags.size("nproc-per-node") * flags.size("nnodes")
    found |= partition_settings(flags, len(model.main.layers), found["pp"] or 1)
    strategy = flags.choice("data-parallel-sharding-strategy", tuple(_ZERO_STAGES), None)
    found["zero"] = 3 if is_on(flags, "use-torch-fsdp2") else int(is_on(flags, "use-distributed-optimizer"))
    found["zero"] = _ZERO_STAGES.get(strategy, found["zero"])
    granularity = flags.text("recompute-granularity", default=None)
    found["recompute"] = granularity or ("selective" if is_on(flags, "recompute-activations") else "none")
    if granularity == "full" and flags.choice("recompute-method", ("block", "uniform"), None) == "block":
        layers, chunk = len(model.main.layers) // (found["pp"] or 1), found["layers_per_chunk"]
        found["recompute_layers"] = flags.size("recompute-num-layers") * (
            found["vpp"] or max(1, layers // (chunk or layers or 1))
        )
    is_fused = flags.text("transformer-impl", default=None) == "transformer_engine" or is_on(flags, "use-flash-attn")
    dtype = next((name for name in ("fp8-format", "bf16", "fp16") if is_on(flags, name)), None)
    is_unfused = flags.text("attention-backend", default=None) in ("unfused", "local")
    return found | {
        "sequence_parallel": is_on(flags, "sequence-parallel"),
        "flash_attention": False if is_unfused else is_fused or None,
        "dtype": dtype and dtype.removesuffix("-format"),
        "tp_overlap": overlaps_tp(flags),
    }


def partition_settings(flags: Section, layers: int, stages: int) -> dict[str, Any]:
    slots = _slots(flags, layers, stages)
    if slots is None or len(slots) <= stages or len(slots) % stages:
        return {"partition": slots}
    return {"vpp": len(slots) // stages, "partition": tuple(sum(slots[stage::stages]) for stage in range(stages))}


def _slots(flags: Section, layers: int, stages: int) -> tuple[int, ...] | None:
    if "num-layer-list" in flags:
        listed = flags.sizes("num-layer-list")
        return listed if isinstance(listed, tuple) else (listed,)
    if (layout := flags.text("pipeline-model-parallel-layout", default=None)) is not None:
        layout = re.sub(r"\(([^()]*)\)\*(\d{1,3})", lambda match: match[1] * int(match[2]), layout.replace("\\", ""))
        return tuple(
            sum(int(count or 1) for count in re.findall(r"t(?:\*(\d{1,5}))?", part)) for part in layout.split("|")
        )
    first, last = (flags.size(f"decoder-{end}-pipeline-num-layers", default=None) for end in ("first", "last"))
    ends = [count for count in (first, last) if count]
    if not ends or stages < 2:
        return None
    middle = [(layers - sum(ends)) // max(1, stages - len(ends))] * (stages - len(ends))
    return (*([first] if first else []), *middle, *([last] if last else []))


def _vocabulary(flags: Section) -> int:
    if "padded-vocab-size" in flags:
        return int(flags.size("padded-vocab-size"))
    tp = 1 if isinstance(flags.values.get(_SIZES["tp"]), Unknown) else flags.size(_SIZES["tp"], default=None) or 1
    multiple = flags.size("make-vocab-size-divisible-by", default=128) * tp
    return int(-(-flags.size("vocab-size") // multiple) * multiple)


def _expert_layers(flags: Section, count: int) -> list[bool]:
    dense, pattern = (
        flags.size("first-k-dense-replace", default=None, least=-1),
        flags.text("moe-layer-freq", default="1"),
    )
    if pattern.lstrip("-").isdecimal():
        return [number >= (dense or 0) and number % max(1, int(pattern)) == 0 for number in range(count)]
    runs = re.findall(r"\[([01,]+)\](?:\*(\d{1,5}))?", pattern.replace("\\", ""))
    listed = [digit == "1" for digits, times in runs for digit in digits.replace(",", "") * int(times or 1)]
    if len(listed) != count:
        raise flags.invalid("moe-layer-freq", f"a number, or lists such as [0]*3+[1]*58 that cover {count} layers")
    return listed
