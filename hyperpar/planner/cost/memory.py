"""The memory of one device of each pipeline stage, at its peak."""

import numpy as np

from hyperpar.planner.arithmetic import GIB
from hyperpar.planner.cost.columns import FP32_BYTES, ByStage, Columns
from hyperpar.planner.cost.totals import ParameterTotals, StageTotals
from hyperpar.planner.hardware import Constants

# The ZeRO stage from which each part of the state is sharded.
_SHARDS_OPTIMIZER = 1
_SHARDS_GRADIENTS = 2
_SHARDS_PARAMETERS = 3

_ADAM_MOMENTS = 2
_GATHERED_BLOCKS = 2
"""FSDP holds the block that is running and the one that it is fetching."""


def allocated_bytes(totals: StageTotals, runs: Columns, chunk_count: int, constants: Constants) -> dict[str, ByStage]:
    """Returns the bytes of parameters, gradients, optimizer, activations, logits and buffers."""
    # In full precision there is no second copy of the weights, so the optimizer holds only Adam's moments.
    weight_bytes = np.where(runs.is_fp32, FP32_BYTES, constants.weight_bytes)
    gradient_bytes = np.where(runs.is_fp32, FP32_BYTES, constants.gradient_bytes)
    optimizer_bytes = np.where(runs.is_fp32, _ADAM_MOMENTS * FP32_BYTES, constants.optimizer_bytes)

    in_flight = _micro_batches_in_flight(runs, totals.stage_count, chunk_count)
    # Under 1F1B, the last stage runs each backward pass at once, so it holds only one micro-batch's logits.
    logits_in_flight = np.where(runs.is_gpipe, runs.micro_batches, 1)
    return {
        "parameters": weight_bytes * _held(totals.parameters, _SHARDS_PARAMETERS, runs, constants),
        "gradients": gradient_bytes * _held(totals.trained_parameters, _SHARDS_GRADIENTS, runs, constants),
        "optimizer": optimizer_bytes * _held(totals.trained_parameters, _SHARDS_OPTIMIZER, runs, constants),
        "activations": in_flight * totals.kept_bytes + totals.working_bytes,
        "logits": logits_in_flight * totals.logit_bytes,
        "buffers": _buffer_bytes(totals, runs, constants),
    }


def overhead_bytes(allocated: ByStage, constants: Constants) -> ByStage:
    """Returns what the allocator wastes and the driver reserves, beyond the allocated bytes."""
    return allocated * constants.fragmentation + constants.reserved_gib * GIB


def _held(parameters: ParameterTotals, sharded_from: int, runs: Columns, constants: Constants) -> ByStage:
    """Returns for how many parameters a device holds a part of the state, given the ZeRO stage that shards it."""
    # FSDP cuts each tensor by rows, and a runtime that keeps its weights in full precision is built on FSDP. Other
    # runtimes cut one flat buffer into equal parts.
    is_cut_by_rows = sharded_from == _SHARDS_PARAMETERS or constants.weight_bytes == FP32_BYTES
    if is_cut_by_rows:
        sharded = parameters.dense_shard + parameters.expert_shard
    else:
        sharded = parameters.dense / runs.dp_shard + parameters.expert / runs.expert_shard
    whole = parameters.dense + parameters.expert
    return np.where(runs.zero >= sharded_from, sharded, whole)


def _micro_batches_in_flight(runs: Columns, stage_count: int, chunk_count: int) -> ByStage:
    """Returns how many micro-batches' activations each stage holds before its first backward pass frees one."""
    later_stages = stage_count - 1 - np.arange(stage_count)
    held: ByStage
    if chunk_count == 1:
        held = later_stages + 1
    else:
        # The interleaved schedule warms up with this many forward passes, each through one chunk.
        warm_up_passes = 2 * later_stages + (chunk_count - 1) * stage_count
        held = (warm_up_passes + 1) / chunk_count

    # GPipe runs every forward pass before any backward pass.
    micro_batches = runs.micro_batches
    return np.where(runs.is_gpipe, micro_batches, np.minimum(micro_batches, held))


def _buffer_bytes(totals: StageTotals, runs: Columns, constants: Constants) -> ByStage:
    """Returns the bytes of weight gradients that are not yet accumulated, and of weights that are gathered."""
    scratch_parameters = totals.largest_trained_layer + totals.largest_trained_end
    scratch_bytes = constants.gradient_scratch * runs.element_bytes * scratch_parameters

    is_sharded = runs.dp_shard > 1
    gathers_blocks = is_sharded & (runs.zero == _SHARDS_PARAMETERS)
    gathers_updates = is_sharded & (runs.zero == _SHARDS_OPTIMIZER)
    block_bytes = gathers_blocks * _GATHERED_BLOCKS * runs.element_bytes * totals.largest_block
    update_bytes = gathers_updates * constants.gather_bytes * totals.trained_parameters.dense
    return scratch_bytes + (block_bytes + update_bytes)
