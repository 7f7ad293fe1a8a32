"""How Megatron cuts a GPT among its tensor-parallel ranks."""

from hyperpar.checkpoint.rules import Interleave, Merge

BY_ROWS = ["word_embeddings", "output_layer", "linear_qkv", "linear_fc1"]
BY_COLUMNS = ["linear_proj.weight", "linear_fc2.weight"]


def merge_rules(ranks):
    merges = [Merge(pattern, 0) for pattern in BY_ROWS] + [Merge(pattern, 1) for pattern in BY_COLUMNS]
    return [*merges, Interleave("linear_fc1", [1, 1], stored_groups=ranks)]
