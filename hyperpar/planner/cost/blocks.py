"""What one block costs one device, for one micro-batch."""

from typing import NamedTuple

import numpy as np

from hyperpar.planner.cost.columns import Column, Columns
from hyperpar.planner.cost.network import Network
from hyperpar.planner.hardware import Constants, Hardware
from hyperpar.planner.model import Attention, Block

_SCORE_BYTES = 5  # without flash attention: the scores, their softmax and its dropout mask
_SOFTMAX_SIZE = 32  # a score's softmax takes about as long as this many more dims of its head
_FP32_SLOWDOWN = 2


class BlockCost(NamedTuple):
    """Each field is a number, or a column with one for each run."""

    parameters: Column
    """On this device, before any sharding over data-parallel ranks; experts apart."""
    expert_parameters: Column
    shard: Column
    """The same, after that sharding, on the rank that has the most."""
    expert_shard: Column
    forward_seconds: Column
    backward_seconds: Column
    """For the inputs' gradients, with selective recomputation."""
    weight_gradient_seconds: Column
    communication_seconds: Column
    """In one pass, forward or backward."""
    activation_bytes: Column
    input_bytes: Column
    """What full recomputation keeps."""
    logit_bytes: Column
    matmul_flops: Column
    """Of the forward pass over one sequence, on all devices."""
    attention_flops: Column


def block_cost(block: Block, seq_len: Column, runs: Columns, hardware: Hardware, constants: Constants) -> BlockCost:
    tokens, width = runs.micro_batch * seq_len / runs.cp, runs.element_bytes
    peak = hardware.tflops * 1e12 / np.where(width == 4, _FP32_SLOWDOWN, 1)
    bandwidth = hardware.memory_gb_per_s * 1e9
    counts, matmul = _weights(block, tokens, runs, constants)
    matmul = matmul / (peak * constants.matmul_efficiency * np.where(runs.is_fp8, constants.fp8_speedup, 1))

    attention = scores = attention_flops = 0 * tokens
    for heads in block.attention:
        keys, span = _keys_seen(heads, seq_len), heads.context or seq_len
        sizes, count = heads.key_size + heads.value_size, tokens * np.ceil(heads.heads / runs.tp)
        padded = sum(-(-size // 32) * 32 + _SOFTMAX_SIZE for size in (heads.key_size, heads.value_size))
        flash = 2 * count * keys * padded * 128 / (128 + _SOFTMAX_SIZE) / constants.attention_efficiency
        unfused = 2 * count * span * sizes / constants.matmul_efficiency
        attention = attention + np.where(runs.flash_attention, flash, unfused) / peak
        scores = scores + np.where(runs.flash_attention, 0, count * span * _SCORE_BYTES)
        attention_flops = attention_flops + 2 * seq_len * keys * heads.heads * sizes
    attention = attention + scores * constants.score_passes / 3 / bandwidth

    kept = tokens * width * (block.residual_activations / runs.residual_split + block.split_activations / runs.tp)
    logits = tokens * block.logits / runs.tp
    elementwise = (kept * constants.memory_passes + logits * 4 * constants.logit_passes) / 3 / bandwidth
    redone = runs.is_selective * (attention + constants.selective_redoes * matmul)
    selective = (kept * constants.selective_keeps) if block.attention else kept
    return BlockCost(
        parameters=counts[0],
        expert_parameters=counts[1],
        shard=counts[2],
        expert_shard=counts[3],
        forward_seconds=matmul + attention + elementwise,
        backward_seconds=matmul + np.where(runs.flash_attention, 2.5, 2) * attention + 2 * elementwise + redone,
        weight_gradient_seconds=matmul,
        communication_seconds=_communication(block, tokens, runs, Network(hardware, constants)),
        activation_bytes=constants.activation_scale * np.where(runs.is_selective, selective, kept + scores),
        input_bytes=tokens * width * block.hidden_size / runs.residual_split,
        logit_bytes=logits * constants.logit_bytes,
        matmul_flops=2 * seq_len * sum(weight.uses * weight.outputs * weight.inputs for weight in block.weights),
        attention_flops=attention_flops,
    )


def _keys_seen(heads: Attention, seq_len: Column) -> Column:
    """By the average query."""
    span = heads.context or np.minimum(heads.window or seq_len, seq_len)
    return span * (1 - span / (2 * seq_len)) if heads.causal else span


def _weights(block: Block, tokens: Column, runs: Columns, constants: Constants) -> tuple[list[Column], Column]:
    """The four counts of parameters, and the matmuls' operations, inflated for those too small to fill a device."""
    rows = [(w.outputs, w.inputs, w.split == 0, w.split == 1, w.uses, w.experts, not w.is_tied) for w in block.weights]
    outputs, inputs, by_outputs, by_inputs, uses, experts, is_stored = np.array(rows, float).reshape(-1, 7).T
    is_expert = experts > 0
    split = np.where(is_expert, runs.etp, runs.tp)
    outputs, inputs = np.ceil(outputs / split**by_outputs), np.ceil(inputs / split**by_inputs)
    copies = np.where(is_expert, np.ceil(experts / runs.ep), 1)
    held = is_stored * copies * outputs * inputs
    sharded = is_stored * np.ceil(copies * outputs / np.where(is_expert, runs.expert_shard, runs.dp_shard)) * inputs
    counts = [(part * mask).sum(1, keepdims=True) for part in (held, sharded) for mask in (~is_expert, is_expert)]

    share = np.where(is_expert, runs.etp / runs.tp, np.where(by_outputs + by_inputs, 1, 1 / runs.residual_split))
    length = np.maximum(tokens * share * uses / copies, 1e-9)
    smallness = 1 + constants.matmul_half_size * (1 / length + 1 / outputs + 1 / inputs)
    work = 2 * copies * length * outputs * inputs * smallness / np.where(is_expert, constants.expert_efficiency, 1)
    return counts, (work * (uses > 0)).sum(1, keepdims=True)


def _communication(block: Block, tokens: Column, runs: Columns, network: Network) -> Column:
    hidden = tokens * block.hidden_size * runs.element_bytes
    exposed = 1 - runs.tp_overlap * runs.sequence_parallel * network.constants.tp_overlap
    seconds = block.reductions * 2 * network.gather(hidden, runs.tp) * exposed
    for heads in block.attention:
        width = (heads.heads + heads.kv_heads) * (heads.key_size + heads.value_size)
        seconds = seconds + network.exchange(tokens * width * runs.element_bytes / runs.tp, runs.cp, runs.tp)
    if top_k := block.routing[1]:
        routed = hidden * top_k / runs.tp
        seconds = seconds + 2 * network.exchange(routed, runs.ep, runs.etp)
        seconds = seconds + 2 * network.gather(routed * runs.etp, runs.etp)
    return seconds
