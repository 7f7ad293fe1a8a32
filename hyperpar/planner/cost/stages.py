"""Adds up blocks into each pipeline stage's memory and time, and those into a step."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hyperpar.planner.cost.blocks import BlockCost, block_cost
from hyperpar.planner.cost.columns import Column, Columns
from hyperpar.planner.cost.network import Network
from hyperpar.planner.hardware import Constants, Hardware
from hyperpar.planner.model import Block, Model, Module, Partition
from hyperpar.planner.partition import module_needs_backward, occupied

Hook = Callable[[Module, Columns, BlockCost], BlockCost]
"""Takes the cost of one of a module's layers by the usual formulas, and returns the cost to use."""


@dataclass(frozen=True)
class Costs:
    memory: dict[str, Column]
    """Bytes, of shape (runs, stages)."""
    time: dict[str, Column]
    """Columns of seconds that add up to a step."""
    stage_seconds: Column
    """For one micro-batch."""
    overhead_bytes: Column
    flops: Column
    """What a step needs in principle, without recomputation."""

    @property
    def peak_bytes(self) -> Column:
        return sum(self.memory.values())

    @property
    def needed_bytes(self) -> Column:
        return self.peak_bytes + self.overhead_bytes

    @property
    def step_seconds(self) -> Column:
        return np.hstack(list(self.time.values())).sum(1)


class Pipeline:
    """A model placed on stages."""

    def __init__(self, model: Model, partitions: Sequence[Partition], hooks: Mapping[str, Hook] | None = None) -> None:
        self.model, self.partitions, self._hooks = model, partitions, hooks or {}
        self.chunks, self.stages = len(partitions[0]), len(partitions[0][0])
        self._placed = [list(self._place(*pair)) for pair in zip(model.modules, partitions, strict=True)]

    def _place(self, module: Module, partition: Partition) -> Iterator[tuple[Block, Any, bool]]:
        """Each distinct block, how many of it each stage has, and whether it is a layer."""
        slots = occupied(partition) or [0]
        first, last = slots[0] % self.stages, self.stages - 1 if module is self.model.main else slots[-1] % self.stages
        if module is self.model.main and len(self.model.modules) == 1:
            first = 0
        counts: dict[Block, Any] = defaultdict(lambda: np.zeros(self.stages))
        stages = np.repeat(np.tile(np.arange(self.stages), self.chunks), np.ravel(partition))
        for block, stage in zip(module.layers, stages, strict=True):
            counts[block][stage] += 1
        yield from ((block, count, True) for block, count in counts.items())
        yield from ((block, np.arange(self.stages) == first, False) for block in module.before)
        for block in module.after:
            untied = replace(block, weights=tuple(weight._replace(is_tied=False) for weight in block.weights))
            yield block if first == last else untied, np.arange(self.stages) == last, False

    def costs(self, runs: Columns, hardware: Hardware, constants: Constants) -> Costs:
        totals = self._totals(runs, hardware, constants)
        memory = self._memory(totals, runs, constants)
        time, stage_seconds = self._time(totals, runs, Network(hardware, constants), memory["optimizer"])
        overhead = sum(memory.values()) * constants.fragmentation + constants.reserved_gib * 2**30
        return Costs(memory, time, stage_seconds, overhead, totals["flops"].sum(1) * runs.global_batch[:, 0])

    def _totals(self, runs: Columns, hardware: Hardware, constants: Constants) -> dict[str, Column]:
        totals: dict[str, Column] = defaultdict(lambda: np.zeros((len(runs.dp), self.stages)))
        for module, partition, placed in zip(self.model.modules, self.partitions, self._placed, strict=True):
            trained, backward = not module.frozen, module_needs_backward(self.model, module)
            limit = runs.recompute_layers if module.recompute_layers is None else module.recompute_layers
            recomputed = np.minimum(1, limit / np.maximum(1, np.sum(partition, axis=0)))
            hook = self._hooks.get(module.model_id or module.name) or self._hooks.get(module.name)
            for block, count, is_layer in placed:
                cost = block_cost(block, module.seq_len or runs.seq_len, runs, hardware, constants)
                cost = hook(module, runs, cost) if hook and is_layer else cost
                redone = recomputed * (is_layer and backward)
                passes = 1 + backward + redone
                compute = (1 + redone) * cost.forward_seconds + backward * cost.backward_seconds
                compute = compute + trained * cost.weight_gradient_seconds
                communication = passes * cost.communication_seconds
                host = constants.launch_seconds + (self.stages > 1) * constants.pipelined_peer_seconds * runs.tp
                launches = is_layer * host * (passes + backward) / 3
                sums = {
                    "compute": np.maximum(compute, launches - communication),
                    "communication": communication,
                    "kept": backward * (cost.activation_bytes * (1 - redone) + cost.input_bytes * redone),
                    "logits": cost.logit_bytes,
                    "flops": (1 + backward + trained) * cost.matmul_flops + (1 + 2 * backward) * cost.attention_flops,
                }
                for name in ("parameters", "expert_parameters", "shard", "expert_shard"):
                    sums |= {name: getattr(cost, name), f"trained_{name}": trained * getattr(cost, name)}
                for name, value in sums.items():
                    totals[name] += count * value
                largest = {
                    "working": cost.activation_bytes * (constants.working_layers + (redone > 0)),
                    "block": cost.parameters + cost.expert_parameters,
                    "layer_scratch" if is_layer else "head_scratch": trained
                    * cost.parameters
                    * (cost.matmul_flops > 0),
                    "boundary": cost.input_bytes * runs.residual_split / runs.tp,  # each rank sends a part
                }
                for name, value in largest.items():
                    totals[name] = np.maximum(totals[name], (count > 0) * value)
        return totals

    def _memory(self, totals: dict[str, Column], runs: Columns, constants: Constants) -> dict[str, Column]:
        def held(prefix: str, sharded_from: int) -> Column:
            whole = totals[f"{prefix}parameters"] + totals[f"{prefix}expert_parameters"]
            if sharded_from == 3 or constants.weight_bytes == 4:  # FSDP cuts each tensor by rows
                sharded = totals[f"{prefix}shard"] + totals[f"{prefix}expert_shard"]
            else:
                sharded = totals[f"{prefix}parameters"] / runs.dp_shard
                sharded = sharded + totals[f"{prefix}expert_parameters"] / runs.expert_shard
            return np.where(runs.zero >= sharded_from, sharded, whole)

        is_fp32, stage, count = runs.element_bytes == 4, np.arange(self.stages), runs.micro_batches
        in_flight = np.minimum(count, self.stages - stage)
        if self.chunks > 1:
            warm_up = 2 * (self.stages - stage - 1) + (self.chunks - 1) * self.stages
            in_flight = np.minimum(count, (warm_up + 1) / self.chunks)
        in_flight = np.where(runs.is_gpipe, count, in_flight)
        scratch = constants.gradient_scratch * runs.element_bytes * (totals["layer_scratch"] + totals["head_scratch"])
        gathered = (runs.zero == 3) * (runs.dp_shard > 1) * 2 * runs.element_bytes * totals["block"]
        gathered = (
            gathered + (runs.zero == 1) * (runs.dp_shard > 1) * constants.gather_bytes * totals["trained_parameters"]
        )
        return {
            "parameters": np.where(is_fp32, 4, constants.weight_bytes) * held("", 3),
            "gradients": np.where(is_fp32, 4, constants.gradient_bytes) * held("trained_", 2),
            "optimizer": np.where(is_fp32, 8, constants.optimizer_bytes) * held("trained_", 1),
            "activations": in_flight * totals["kept"] + totals["working"],
            "logits": np.where(runs.is_gpipe, count, 1) * totals["logits"],
            "buffers": scratch + gathered,
        }

    def _time(
        self, totals: dict[str, Column], runs: Columns, network: Network, optimizer_bytes: Column
    ) -> tuple[dict[str, Column], Column]:
        constants, count = network.constants, runs.micro_batches

        def over_replicas(prefix: str, width: Column) -> Column:
            dense = network.gather(totals[f"{prefix}parameters"] * width, runs.dp_shard, runs.tp)
            experts = totals[f"{prefix}expert_parameters"] * width
            return dense + (experts > 0) * network.gather(experts, runs.expert_shard, runs.ep * runs.etp)

        gather, scatter = over_replicas("", runs.element_bytes), over_replicas("trained_", 4)
        copies = runs.dp * runs.cp / runs.dp_shard
        across = 2 * network.gather(
            4 * (totals["trained_shard"] + totals["trained_expert_shard"]), copies, runs.tp * runs.dp_shard
        )
        each_micro_batch = (runs.zero >= 2) * scatter + (runs.zero == 3) * 2 * gather
        once = (
            np.select(
                [runs.zero == 0, runs.zero == 1, runs.zero == 2],
                [2 * scatter, (scatter + gather) * constants.zero_slowdown, gather],
                0,
            )
            + across
        )

        def exposed(seconds: Column, beside: Column) -> Column:
            return np.maximum(seconds * (1 - constants.dp_overlap), seconds - beside)

        busy = totals["compute"] + totals["communication"]
        sends = 2 * self.chunks * network.send(totals["boundary"], runs.tp * runs.cp * runs.dp, self.stages)
        communication = totals["communication"] + exposed(each_micro_batch, busy) + (self.stages > 1) * sends
        stage_seconds = totals["compute"] + communication
        slowest = stage_seconds.argmax(1)[:, None]
        others = stage_seconds.sum(1, keepdims=True) - np.take_along_axis(stage_seconds, slowest, 1)
        update = optimizer_bytes * constants.optimizer_passes / (network.hardware.memory_gb_per_s * 1e9)
        time = {
            "compute": count * np.take_along_axis(totals["compute"], slowest, 1),
            "communication": count * np.take_along_axis(communication, slowest, 1)
            + exposed(once, busy).max(1, keepdims=True),
            "bubble": others / self.chunks,
            "optimizer": update.max(1, keepdims=True),
        }
        return time, stage_seconds
