"""How a model is trained: the parallel sizes, the batch and the options."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec

from hyperpar.errors import InvalidValueError
from hyperpar.groups import ProcessGroupConfig, ProcessGroupNode
from hyperpar.planner.model import Model

MAX_DEVICES = 1 << 20
MAX_STAGES = 1024
END_STAGES = 2  # the embedding and the head may each have a stage
Size = Annotated[int, msgspec.Meta(ge=1, le=MAX_DEVICES)]
Stages = Annotated[int, msgspec.Meta(ge=1, le=MAX_STAGES)]
Length = Annotated[int, msgspec.Meta(ge=1, le=1 << 32)]
Layers = Annotated[int, msgspec.Meta(ge=0, le=1 << 20)]


class Run(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    seq_len: Length
    global_batch: Length
    """In sequences."""
    micro_batch: Length = 1
    dp: Size = 1
    tp: Size = 1
    pp: Stages = 1
    vpp: Stages = 1
    cp: Size = 1
    ep: Size = 1
    etp: Size = 1
    zero: Literal[0, 1, 2, 3] = 1
    """What the data-parallel ranks shard: 1 the optimizer's state, 2 gradients too, 3 (FSDP) parameters too."""
    dp_shard: Size | None = None
    """How many ranks share one copy of that; by default, dp x cp."""
    sequence_parallel: bool = True
    schedule: Literal["1f1b", "gpipe"] = "1f1b"
    partition: Literal["even", "balanced"] | tuple[Layers, ...] | None = None
    """The main module's layers on each stage. None for what the model says, or else the runtime's own split."""
    recompute: Literal["none", "selective", "full"] = "none"
    recompute_layers: Layers | tuple[Layers, ...] | None = None
    """With `full`, how many layers of each stage; by default, all."""
    flash_attention: bool = True
    dtype: Literal["bf16", "fp16", "fp8", "fp32"] = "bf16"
    tp_overlap: bool = False
    runtime: str = "megatron"

    @property
    def devices(self) -> int:
        return self.dp * self.tp * self.pp * self.cp

    @property
    def micro_batches(self) -> int:
        """On each data-parallel replica, in one step."""
        return -(-self.global_batch // (self.dp * self.micro_batch))

    def group_config(self) -> ProcessGroupConfig:
        """In Megatron's order: tp varies fastest, then cp, ep, the rest of dp, and pp."""
        config = ProcessGroupConfig(ProcessGroupNode("world"))
        for name in ("tp", "cp", "dp", "pp"):
            config.add_node(ProcessGroupNode(name), "world")
        sizes = {"tp": self.tp, "cp": self.cp, "pp": self.pp}
        if self.ep > 1 and self.dp % self.ep:
            raise InvalidValueError(f"a tree of groups needs ep to divide dp; found ep {self.ep} and dp {self.dp}")
        inner = {"ep": self.ep, "expert_dp": self.dp // self.ep} if self.ep > 1 else {}
        for name in inner:
            config.add_node(ProcessGroupNode(name), "dp")
        config.set_leaf_group_sizes(sizes | (inner or {"dp": self.dp}))
        return config


def checked_run(fields: Mapping[str, Any]) -> Run:
    try:
        return msgspec.convert(fields, Run)
    except msgspec.ValidationError as error:
        raise InvalidValueError(f"the run is invalid: {str(error).replace('`$.', '`')}") from None


def complete_run(model: Model, given: Mapping[str, Any]) -> tuple[Run, dict[str, Any]]:
    """The run, and the values that were defaulted. Besides its fields, `given` may have `devices`, `replica_batch`
    (a step's sequences on one data-parallel replica), `device_batch`, `accumulation`, `layers_per_chunk`, and
    `state_copies` (how many groups of data-parallel ranks each hold all of the sharded state)."""
    fields = {key: value for key, value in given.items() if value is not None}
    stated = set(fields)
    devices, replica_batch = fields.pop("devices", None), fields.pop("replica_batch", None)
    device_batch, per_chunk = fields.pop("device_batch", None), fields.pop("layers_per_chunk", None)
    accumulation, copies = fields.pop("accumulation", 1), fields.pop("state_copies", 1)
    if "partition" not in fields and (partition := next(filter(None, (m.partition for m in model.modules)), None)):
        fields.setdefault("pp", len(partition[0]))
        fields.setdefault("vpp", len(partition) if fields["pp"] > 1 else 1)
    elif isinstance(fields.get("partition"), list | tuple):
        fields.setdefault("pp", len(fields["partition"]))
    run = checked_run({"seq_len": model.main.seq_len or 4096, "global_batch": 1} | fields)
    others = run.tp * run.pp * run.cp
    if devices is not None and (devices % others or fields.setdefault("dp", devices // others) * others != devices):
        product = (
            f"{'dp ' + str(fields['dp']) + ' x ' if 'dp' in fields else ''}tp {run.tp} x pp {run.pp} x cp {run.cp}"
        )
        raise InvalidValueError(f"{product} does not make {devices} devices; change --devices, or one of those")
    fields.setdefault("dp", max(run.ep, copies, (run.dp_shard or 1) // run.cp))
    if copies > 1 and "dp_shard" not in fields:
        if (ranks := fields["dp"] * run.cp) % copies:
            raise InvalidValueError(f"{ranks} data-parallel ranks cannot hold {copies} copies; change --devices")
        fields["dp_shard"] = ranks // copies
        stated.add("dp_shard")
    fields.setdefault("etp", run.tp if any(block.routing[0] for block in model.distinct_blocks) else 1)
    if per_chunk is not None and run.pp > 1:
        fields.setdefault("vpp", max(1, len(model.main.layers) // run.pp // per_chunk))
    if device_batch is not None:
        replica_batch = max(1, round(device_batch * others))
        fields.setdefault("micro_batch", replica_batch)
        replica_batch *= accumulation
    if replica_batch is not None:
        stated.add("global_batch")
    fields.setdefault(
        "global_batch", fields["dp"] * (replica_batch or run.micro_batch * (4 * run.pp - 3 * (run.pp == 1)))
    )
    run = checked_run({"seq_len": run.seq_len} | fields)
    values = msgspec.structs.asdict(run)
    derived = {"dp"} if devices is not None else set()
    return run, {key: value for key, value in values.items() if key not in stated | derived and value is not None}


def faults(model: Model, run: Run) -> list[str]:
    """Why a framework would refuse the run."""
    found = []
    if run.global_batch % (run.dp * run.micro_batch):
        found.append(
            f"the global batch {run.global_batch} is no multiple of dp {run.dp} x micro-batch {run.micro_batch}"
        )
    if run.dp_shard and run.dp * run.cp % run.dp_shard:
        found.append(f"dp_shard {run.dp_shard} does not divide dp {run.dp} x cp {run.cp}")
    if run.vpp > 1 and run.pp == 1:
        found.append(f"vpp {run.vpp} needs more than one pipeline stage")
    if run.pp * run.vpp > (layers := sum(len(module.layers) for module in model.modules)) + END_STAGES:
        found.append(f"pp {run.pp} x vpp {run.vpp} is too many for {layers} layers")
    if run.seq_len % run.cp:
        found.append(f"cp {run.cp} does not divide the sequence length {run.seq_len}")
    blocks = model.distinct_blocks
    for heads in sorted({attention.heads for block in blocks for attention in block.attention}):
        if heads % run.tp:
            found.append(f"tp {run.tp} does not divide {heads} attention heads")
    experts = sorted({block.routing[0] for block in blocks} - {0})
    found += [f"ep {run.ep} does not divide {count} experts" for count in experts if count % run.ep]
    if not experts and run.ep > 1:
        found.append(f"ep is {run.ep}, but the model has no experts")
    if experts and run.dp * run.cp * run.tp % (run.ep * run.etp):
        found.append(f"ep {run.ep} x etp {run.etp} does not divide dp {run.dp} x cp {run.cp} x tp {run.tp}")
    return found
