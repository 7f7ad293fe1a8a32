"""The time of a step: the slowest stage's micro-batches, the pipeline's bubble, and the update."""

from typing import NamedTuple

import numpy as np

from hyperpar.planner.cost.columns import FP32_BYTES, ByStage, Column, Columns
from hyperpar.planner.cost.network import Network
from hyperpar.planner.cost.totals import ParameterTotals, StageTotals
from hyperpar.planner.hardware import Constants


class StepTime(NamedTuple):
    """The seconds of a step in parts that add up to it, and each stage's seconds for one micro-batch."""

    parts: dict[str, Column]
    stage_seconds: ByStage


class _DataParallelSeconds(NamedTuple):
    """The time of data parallelism's collectives, before any of it is hidden behind compute."""

    each_micro_batch: ByStage
    each_step: ByStage


def step_time(
    totals: StageTotals, runs: Columns, chunk_count: int, network: Network, optimizer_bytes: ByStage
) -> StepTime:
    """Returns the seconds of compute, communication, bubble and optimizer in each run's step."""
    constants = network.constants
    data_parallel = _data_parallel_seconds(totals, runs, network)
    busy_seconds = totals.compute_seconds + totals.communication_seconds

    # What each stage takes for one micro-batch.
    communication = totals.communication_seconds + _exposed(data_parallel.each_micro_batch, busy_seconds, constants)
    if totals.stage_count > 1:
        # Each chunk sends its activations on, and their gradients back.
        stage_ranks = runs.tp * runs.cp * runs.dp
        communication += 2 * chunk_count * network.send_seconds(totals.boundary_bytes, stage_ranks, totals.stage_count)
    stage_seconds = totals.compute_seconds + communication

    # The slowest stage sets the pace. It also waits while one micro-batch passes through all the other stages, which
    # is the bubble. Virtual chunks divide that wait.
    slowest_stage = stage_seconds.argmax(axis=1, keepdims=True)
    other_stages_seconds = stage_seconds.sum(axis=1, keepdims=True) - _on_stage(stage_seconds, slowest_stage)

    # The step ends when every stage has reduced its gradients and updated its weights.
    reduction_seconds = _exposed(data_parallel.each_step, busy_seconds, constants).max(axis=1, keepdims=True)
    memory_bandwidth = network.hardware.memory_gb_per_s * 1e9
    update_seconds = optimizer_bytes * constants.optimizer_passes / memory_bandwidth

    micro_batches = runs.micro_batches
    parts = {
        "compute": micro_batches * _on_stage(totals.compute_seconds, slowest_stage),
        "communication": micro_batches * _on_stage(communication, slowest_stage) + reduction_seconds,
        "bubble": other_stages_seconds / chunk_count,
        "optimizer": update_seconds.max(axis=1, keepdims=True),
    }
    return StepTime(parts, stage_seconds)


def _data_parallel_seconds(totals: StageTotals, runs: Columns, network: Network) -> _DataParallelSeconds:
    trained = totals.trained_parameters
    gather_weights = _sharded_collective_seconds(totals.parameters, runs.element_bytes, runs, network)
    scatter_gradients = _sharded_collective_seconds(trained, FP32_BYTES, runs, network)

    # From ZeRO 2, each micro-batch scatters its gradients. Under ZeRO 3, each of its two passes gathers the weights.
    each_micro_batch = (runs.zero >= 2) * scatter_gradients + (runs.zero == 3) * 2 * gather_weights

    # Once a step, plain data parallelism all-reduces the gradients. ZeRO 1 scatters them and gathers the new weights,
    # and ZeRO 2 has only the gathering left to do.
    all_reduce = 2 * scatter_gradients
    scatter_and_gather = (scatter_gradients + gather_weights) * network.constants.zero_slowdown
    within_copy = np.select(
        [runs.zero == 0, runs.zero == 1, runs.zero == 2], [all_reduce, scatter_and_gather, gather_weights], default=0
    )

    # Where several groups of ranks each hold a copy of the sharded state, each shard's gradients are all-reduced too.
    copies = runs.dp * runs.cp / runs.dp_shard
    shard_bytes = FP32_BYTES * (trained.dense_shard + trained.expert_shard)
    between_copies = 2 * network.gather_seconds(shard_bytes, copies, stride=runs.tp * runs.dp_shard)
    return _DataParallelSeconds(each_micro_batch, within_copy + between_copies)


def _sharded_collective_seconds(
    parameters: ParameterTotals, element_bytes: Column, runs: Columns, network: Network
) -> ByStage:
    """Returns the time to gather or scatter an element for each parameter, among the ranks that shard it."""
    dense_seconds = network.gather_seconds(parameters.dense * element_bytes, runs.dp_shard, stride=runs.tp)
    expert_bytes = parameters.expert * element_bytes
    expert_seconds = network.gather_seconds(expert_bytes, runs.expert_shard, stride=runs.ep * runs.etp)
    has_experts = expert_bytes > 0
    return dense_seconds + has_experts * expert_seconds


def _exposed(seconds: ByStage, busy_seconds: ByStage, constants: Constants) -> ByStage:
    """Returns the time that is not hidden. At most a fixed share hides, and no more than the device is busy for."""
    return np.maximum(seconds * (1 - constants.dp_overlap), seconds - busy_seconds)


def _on_stage(values: ByStage, stage: Column) -> Column:
    return np.take_along_axis(values, stage, axis=1)
