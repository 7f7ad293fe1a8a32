"""One rank of a job that saves or loads a Megatron-Core GPT: `job_megatron.py PHASE FOLDER TP PP`."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.dist_checkpointing import mapping
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig

import hyperpar as hp

FLAT = torch.arange(24.0).reshape(4, 6)


def build(seed):
    """On the CPU, Megatron initialises each weight whole, and then keeps this rank's part."""
    torch.manual_seed(seed)
    config = TransformerConfig(
        num_layers=4,
        hidden_size=16,
        num_attention_heads=4,
        gated_linear_unit=True,
        use_cpu_initialization=True,
        pipeline_dtype=torch.float32,
        tensor_model_parallel_size=parallel_state.get_tensor_model_parallel_world_size(),
        pipeline_model_parallel_size=parallel_state.get_pipeline_model_parallel_world_size(),
    )
    return GPTModel(
        config,
        get_gpt_layer_local_spec(),
        vocab_size=32,
        max_sequence_length=8,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
    )


def flat_shard(whole):
    """An equal share of the elements, as the distributed optimizer of earlier releases describes them."""
    length = whole.numel() // dist.get_world_size()
    start = length * dist.get_rank() + (dist.get_rank() > 0)
    end = min(length * (dist.get_rank() + 1) + 1, whole.numel())
    shard = mapping.ShardedTensor.from_rank_offsets("flat", whole)
    shard.data = whole.flatten()[start:end].clone()
    shard.flattened_range = slice(start, end)
    return shard


def state_of(model, flat, cursor):
    return {
        "model": model.sharded_state_dict(),
        "flat": flat_shard(flat),
        "cursor": mapping.ShardedObject("cursor", cursor, (1,), (0,), replica_id=dist.get_rank()),
        "cache": mapping.LocalNonpersistentObject(object()),
    }


def save(folder):
    hp.save(folder / "gpt", state_of(build(0), FLAT, {"epoch": 3, "seen": torch.ones(2)}))


def load(folder):
    model = build(1)
    state = state_of(model, torch.zeros(4, 6), None)
    hp.load(folder / "gpt", state)
    assert torch.equal(state["flat"].data, flat_shard(FLAT).data)
    assert state["cursor"].data["epoch"] == 3
    assert torch.equal(state["cursor"].data["seen"], torch.ones(2))

    # Megatron's own account of where each shard lies is the oracle.
    stored = hp.read(folder / "gpt")
    shards = model.sharded_state_dict()
    mapping.apply_factories(shards)
    checked = [shard for shard in nested_values(shards) if isinstance(shard, mapping.ShardedTensor)]
    assert len(checked) > 20
    for shard in checked:
        assert torch.equal(shard.data, torch.tensor(stored[f"model.{shard.key}"])[shard.global_slice()]), shard.key
    hp.save(folder / "again", state)


if __name__ == "__main__":
    hp.init("torch")
    parallel_state.initialize_model_parallel(int(sys.argv[3]), int(sys.argv[4]))
    {"save": save, "load": load}[sys.argv[1]](Path(sys.argv[2]))
    print("passed")
