"""What one block costs one device, for one micro-batch."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hyperpar.planner.arithmetic import round_up
from hyperpar.planner.cost.columns import FP32_BYTES, Column, Columns
from hyperpar.planner.cost.network import Network
from hyperpar.planner.cost.weights import count_parameters, effective_matmul_flops, local_weights
from hyperpar.planner.hardware import Constants, Hardware
from hyperpar.planner.model import Attention, Block, Module

FORWARD_PASSES_PER_STEP = 3
"""A forward and a backward pass together are the work of this many forward passes."""

_FP32_SLOWDOWN = 2
_SCORE_BYTES = 5
"""Unfused attention keeps each score, its softmax and its dropout mask."""
_HEAD_SIZE_MULTIPLE = 32
"""Flash attention pads a head to a multiple of this."""
_SOFTMAX_SIZE = 32
"""A score's softmax takes about as long as this many more dims of its head would."""
_REFERENCE_HEAD_SIZE = 128
"""`attention_efficiency` is that of heads of this size."""


class BlockCost(NamedTuple):
    """What one block costs one device, for one micro-batch. A cost hook takes one and returns one.

    Each field is a number, or a column with a row for each run that is being costed.

    Attributes:
        parameters: The parameters on the device, before any sharding over data-parallel ranks, without the experts'.
        expert_parameters: The experts' parameters, likewise.
        shard: What is left of `parameters` after that sharding, on the rank that has the most.
        expert_shard: What is left of `expert_parameters`, likewise.
        forward_seconds: The time of the forward pass, without communication.
        backward_seconds: The time to compute the inputs' gradients, with any selective recomputation.
        weight_gradient_seconds: The time to compute the weights' gradients.
        communication_seconds: The time of communication in one pass, forward or backward.
        activation_bytes: What the block keeps for the backward pass.
        input_bytes: What it keeps if it is recomputed in full.
        logit_bytes: What its logits and the loss take.
        matmul_flops: The operations of the weights' matmuls in a forward pass over one sequence, on all devices.
        attention_flops: The operations of attention, likewise.
    """

    parameters: Column
    expert_parameters: Column
    shard: Column
    expert_shard: Column
    forward_seconds: Column
    backward_seconds: Column
    weight_gradient_seconds: Column
    communication_seconds: Column
    activation_bytes: Column
    input_bytes: Column
    logit_bytes: Column
    matmul_flops: Column
    attention_flops: Column


Hook = Callable[[Module, Columns, BlockCost], BlockCost]
"""Takes the cost of one of a module's layers by the usual formulas, and returns the cost to use."""


class _AttentionCost(NamedTuple):
    """What a block's attention costs in the forward pass."""

    seconds: Column
    score_bytes: Column
    flops: Column


def block_cost(block: Block, seq_len: Column, runs: Columns, hardware: Hardware, constants: Constants) -> BlockCost:
    """Returns what the block costs one device in each run, for a micro-batch of sequences of `seq_len`."""
    tokens = runs.micro_batch * seq_len / runs.cp
    peak_flops = hardware.tflops * 1e12 / np.where(runs.is_fp32, _FP32_SLOWDOWN, 1)
    memory_bandwidth = hardware.memory_gb_per_s * 1e9

    # Matmuls are bound by the device's arithmetic.
    weights = local_weights(block, runs)
    matmul_rate = peak_flops * constants.matmul_efficiency * np.where(runs.is_fp8, constants.fp8_speedup, 1)
    matmul_seconds = effective_matmul_flops(weights, tokens, runs, constants) / matmul_rate
    attention = _attention_cost(block, seq_len, tokens, runs, constants, peak_flops, memory_bandwidth)

    # Norms, activation functions and the loss are bound by its memory, so their time follows the bytes that they move.
    kept_per_token = block.residual_activations / runs.residual_split + block.split_activations / runs.tp
    kept_bytes = tokens * runs.element_bytes * kept_per_token
    logits = tokens * block.logits / runs.tp
    moved_bytes = kept_bytes * constants.memory_passes + logits * FP32_BYTES * constants.logit_passes
    elementwise_seconds = moved_bytes / FORWARD_PASSES_PER_STEP / memory_bandwidth

    # The backward pass does each thing twice, but for the matmuls, whose second half is the weights' gradients. Flash
    # attention also computes its scores again.
    attention_backward_seconds = np.where(runs.flash_attention, 2.5, 2) * attention.seconds
    recomputed_seconds = runs.is_selective * (attention.seconds + constants.selective_redoes * matmul_seconds)
    backward_seconds = matmul_seconds + attention_backward_seconds + 2 * elementwise_seconds + recomputed_seconds

    # Selective recomputation drops the scores, and in some runtimes more of a layer with attention.
    selectively_kept_bytes = kept_bytes * constants.selective_keeps if block.attention else kept_bytes
    activation_bytes = np.where(runs.is_selective, selectively_kept_bytes, kept_bytes + attention.score_bytes)

    counts = count_parameters(weights, runs)
    return BlockCost(
        parameters=counts.dense,
        expert_parameters=counts.expert,
        shard=counts.dense_shard,
        expert_shard=counts.expert_shard,
        forward_seconds=matmul_seconds + attention.seconds + elementwise_seconds,
        backward_seconds=backward_seconds,
        weight_gradient_seconds=matmul_seconds,
        communication_seconds=_communication_seconds(block, tokens, runs, Network(hardware, constants)),
        activation_bytes=constants.activation_scale * activation_bytes,
        input_bytes=tokens * runs.element_bytes * block.hidden_size / runs.residual_split,
        logit_bytes=logits * constants.logit_bytes,
        matmul_flops=2 * seq_len * block.multiplications,
        attention_flops=attention.flops,
    )


def _attention_cost(
    block: Block,
    seq_len: Column,
    tokens: Column,
    runs: Columns,
    constants: Constants,
    peak_flops: Column,
    memory_bandwidth: float,
) -> _AttentionCost:
    """Each pair of a query and a key takes a multiplication and an addition for each dim of a key and of a value."""
    seconds = np.zeros_like(tokens)
    score_bytes = np.zeros_like(tokens)
    flops = np.zeros_like(tokens)
    for attention in block.attention:
        queries = tokens * np.ceil(attention.heads / runs.tp)
        all_keys = attention.context or seq_len
        visible_keys = _mean_visible_keys(attention, seq_len)
        pair_size = attention.key_size + attention.value_size

        # Flash attention skips the masked keys. Its rate is scaled so that the reference head pays nothing for softmax.
        padded_pair_size = _padded_size(attention.key_size) + _padded_size(attention.value_size)
        padded_flops = 2 * queries * visible_keys * padded_pair_size
        scaled_flops = padded_flops * _REFERENCE_HEAD_SIZE / _padded_size(_REFERENCE_HEAD_SIZE)
        flash_flops = scaled_flops / constants.attention_efficiency

        # Unfused attention computes and stores every score, masked or not.
        unfused_flops = 2 * queries * all_keys * pair_size / constants.matmul_efficiency
        unfused_score_bytes = queries * all_keys * _SCORE_BYTES

        seconds += np.where(runs.flash_attention, flash_flops, unfused_flops) / peak_flops
        score_bytes += np.where(runs.flash_attention, 0, unfused_score_bytes)
        flops += 2 * seq_len * visible_keys * attention.heads * pair_size

    seconds += score_bytes * constants.score_passes / FORWARD_PASSES_PER_STEP / memory_bandwidth
    return _AttentionCost(seconds, score_bytes, flops)


def _padded_size(head_size: int) -> int:
    """Returns the width of head that flash attention's time goes by."""
    return round_up(head_size, _HEAD_SIZE_MULTIPLE) + _SOFTMAX_SIZE


def _mean_visible_keys(attention: Attention, seq_len: Column) -> Column:
    """Returns how many keys the average query attends to."""
    reach = attention.context or np.minimum(attention.window or seq_len, seq_len)
    if not attention.causal:
        return reach
    # The first `reach` queries have fewer keys before them: half as many, on average.
    return reach * (1 - reach / (2 * seq_len))


def _communication_seconds(block: Block, tokens: Column, runs: Columns, network: Network) -> Column:
    """Returns the time of tensor, context and expert parallelism's collectives in one pass."""
    hidden_bytes = tokens * block.hidden_size * runs.element_bytes

    # Tensor parallelism all-reduces the hidden state. Overlapping that with compute needs sequence parallelism.
    all_reduce_seconds = 2 * network.gather_seconds(hidden_bytes, runs.tp)
    overlapped_share = runs.tp_overlap * runs.sequence_parallel * network.constants.tp_overlap
    seconds = block.reductions * all_reduce_seconds * (1 - overlapped_share)

    # Context parallelism exchanges the queries, keys and values, and then attention's output.
    for attention in block.attention:
        exchanged_size = (attention.heads + attention.kv_heads) * (attention.key_size + attention.value_size)
        exchanged_bytes = tokens * exchanged_size * runs.element_bytes / runs.tp
        seconds = seconds + network.all_to_all_seconds(exchanged_bytes, runs.cp, stride=runs.tp)

    # Expert parallelism sends each token to its experts and back. Their tensor-parallel ranks gather the tokens on the
    # way there, and scatter them on the way back.
    if block.routing.top_k:
        routed_bytes = hidden_bytes * block.routing.top_k / runs.tp
        seconds = seconds + 2 * network.all_to_all_seconds(routed_bytes, runs.ep, stride=runs.etp)
        seconds = seconds + 2 * network.gather_seconds(routed_bytes * runs.etp, runs.etp)
    return seconds
