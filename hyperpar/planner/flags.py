"""A plan as a framework's command-line flags."""

from typing import Literal

from hyperpar.planner.estimating import Estimate

_STRATEGIES = {2: "optim_grads", 3: "optim_grads_params"}


def launch_flags(plan: Estimate, dialect: Literal["megatron", "mindspeed"] = "megatron") -> list[str]:
    """A multimodal model's partitions belong in its JSON file instead; they are in `plan.partitions`."""
    run = plan.run
    splits_sequences = run.sequence_parallel and run.tp > 1
    flags: dict[str, object] = {
        "tensor-model-parallel-size": run.tp,
        "pipeline-model-parallel-size": run.pp,
        "context-parallel-size": run.cp,
        "micro-batch-size": run.micro_batch,
        "global-batch-size": run.global_batch,
        "seq-length": run.seq_len,
        "sequence-parallel": splits_sequences,
        "use-flash-attn": run.flash_attention,
        "attention-backend": not run.flash_attention and dialect == "megatron" and "unfused",
        "bf16": run.dtype in ("bf16", "fp8"),
        "fp16": run.dtype == "fp16",
        "fp8-format": run.dtype == "fp8" and "hybrid",
        "use-distributed-optimizer": run.zero > 0,
        "use-mc2" if dialect == "mindspeed" else "tp-comm-overlap": run.tp_overlap and splits_sequences,
    }
    if run.zero in _STRATEGIES:
        flags["use-custom-fsdp" if dialect == "mindspeed" else "use-megatron-fsdp"] = True
        flags["data-parallel-sharding-strategy"] = _STRATEGIES[run.zero]
        flags["ckpt-format"] = dialect == "megatron" and "fsdp_dtensor"
    if run.dp_shard not in (None, run.dp * run.cp):
        flags["num-distributed-optimizer-instances"] = run.dp * run.cp // (run.dp_shard or 1)
    if run.ep > 1 or run.etp != run.tp:
        flags |= (
            {"expert-model-parallel-size": run.ep, "expert-tensor-parallel-size": run.etp} if plan.has_experts else {}
        )
    flags |= (
        _pipeline(plan, dialect)
        if len(plan.partitions) == 1
        else {"virtual-pipeline-model-parallel-size": run.vpp > 1 and run.vpp}
    )
    if run.recompute != "none":
        flags["recompute-granularity"] = run.recompute
    if run.recompute == "full":
        layers = max(run.recompute_layers) if isinstance(run.recompute_layers, tuple) else run.recompute_layers
        flags["recompute-method"] = "uniform" if layers is None else "block"
        flags["recompute-num-layers"] = 1 if layers is None else -(-layers // run.vpp)
    present = {name: value for name, value in flags.items() if value is not False}
    return [word for name, value in present.items() for word in (f"--{name}", str(value))[: 1 if value is True else 2]]


def _pipeline(plan: Estimate, dialect: str) -> dict[str, object]:
    (partition,) = plan.partitions.values()
    slots = [count for chunk in partition for count in chunk]
    if len(set(slots)) == 1:
        return {"num-layers-per-virtual-pipeline-stage": plan.run.vpp > 1 and slots[0]}
    if dialect == "mindspeed":
        return {"num-layer-list": ",".join(map(str, slots))}
    layers = "|".join(f"t*{count}" if count else "" for count in slots)
    return {"pipeline-model-parallel-layout": f"E{layers}{'m' * plan.prediction_layers}L"}
