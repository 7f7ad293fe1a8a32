"""One rank of a job that saves as verl's FSDP workers do, or that continues from there: `job_verl.py PHASE FOLDER`.

verl needs Ray and a GPU. So `save_as_verl` follows its `FSDPCheckpointManager`, and the shards are PyTorch's own.
"""

import json
import random
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, StateDictType, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import hyperpar as hp

SAVED_STEP = 2
LAST_STEP = 5
KINDS = [
    "fsdp2",
    "fsdp2_tied",
    "fsdp2_frozen",
    "fsdp2_groups",
    "hsdp2",
    "fsdp2_tp",
    "fsdp1",
    "fsdp1_tied",
    "fsdp1_no_mesh",
    "hsdp1",
    "fsdp1_original",
    "fsdp1_original_tied",
    "fsdp1_original_frozen",
]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(5, 12)
        self.down = nn.Linear(12, 5)
        self.norm = nn.LayerNorm(5)
        self.register_buffer("scale", torch.rand(5))

    def forward(self, hidden):
        return hidden + self.down(self.up(self.norm(hidden)).tanh()) * self.scale


class Network(nn.Module):
    """Few of its sizes divide among the ranks, so that shards are uneven, and some are empty."""

    def __init__(self, kind, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(7, 5)
        self.layers = nn.Sequential(Block(), Block())
        self.norm = nn.LayerNorm(5)
        self.head = nn.Linear(5, 7, bias=False)
        self.value = nn.Linear(5, 1)
        if "tied" in kind:
            self.head.weight = self.embed.weight
        if "frozen" in kind:
            self.layers[0].norm.weight.requires_grad_(False)

    def forward(self, tokens):
        hidden = self.norm(self.layers(self.embed(tokens)))
        return nn.functional.cross_entropy(self.head(hidden), tokens.roll(1)) + self.value(hidden).square().mean()


def with_fsdp2(model, mesh):
    for block in model.layers:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def sharded(model, kind):
    ranks = dist.get_world_size()
    if kind == "fsdp2_tp":
        mesh = init_device_mesh("cpu", (ranks // 2, 2), mesh_dim_names=("fsdp", "tp"))
        for block in model.layers:
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel(output_layouts=Replicate())}
            parallelize_module(block, mesh["tp"], plan)
        return with_fsdp2(model, mesh["fsdp"])
    is_hybrid = kind.startswith("hsdp")
    sizes = {"ddp": 2, "fsdp": ranks // 2} if is_hybrid else {"fsdp": ranks}
    mesh = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    if "sdp2" in kind:
        return with_fsdp2(model, mesh)
    return FullyShardedDataParallel(
        model,
        auto_wrap_policy=ModuleWrapPolicy([Block]),
        device_id=torch.device("cpu"),
        device_mesh=None if "no_mesh" in kind else mesh,
        sharding_strategy=ShardingStrategy.HYBRID_SHARD if is_hybrid else ShardingStrategy.FULL_SHARD,
        use_orig_params="original" in kind,
    )


def trainer(model, kind):
    parameters = list(model.parameters())
    groups = [{"params": parameters[1::2]}, {"params": parameters[::2], "lr": 0.01}]
    optimizer = torch.optim.AdamW(groups if "groups" in kind else parameters, lr=0.05, foreach=False)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.8**step)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train(state, steps):
    losses = []
    for step in steps:
        loss = state["model"](torch.randint(7, (9,), generator=torch.Generator().manual_seed(step)))
        loss.backward()
        state["optimizer"].step()
        state["scheduler"].step()
        state["optimizer"].zero_grad()
        losses.append(loss.item())
    return losses


def save_as_verl(folder, state):
    model = state["model"]
    is_fsdp1 = isinstance(model, FullyShardedDataParallel)
    folder.mkdir(parents=True, exist_ok=True)
    ending = f"world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt"
    generators = {"cpu": torch.get_rng_state(), "numpy": np.random.get_state(), "random": random.getstate()}
    sharded_dicts = FullyShardedDataParallel.state_dict_type(model, StateDictType.SHARDED_STATE_DICT)
    with sharded_dicts if is_fsdp1 else nullcontext():
        torch.save(model.state_dict(), folder / f"model_{ending}")
        torch.save(state["optimizer"].state_dict(), folder / f"optim_{ending}")
        extra = {"lr_scheduler": state["scheduler"].state_dict(), "rng": generators}
        torch.save(extra, folder / f"extra_state_{ending}")
    if dist.get_rank() == 0:
        (folder / "huggingface").mkdir()
        (folder / "huggingface/config.json").write_text("{}")
        config = {"FSDP_version": 1 if is_fsdp1 else 2, "world_size": dist.get_world_size()}
        (folder / "fsdp_config.json").write_text(json.dumps(config))


def save(folder):
    for kind in KINDS:
        state = trainer(sharded(Network(kind, seed=0), kind), kind)
        train(state, range(SAVED_STEP))
        step = folder / kind / f"global_step_{SAVED_STEP}"
        save_as_verl(step / "actor", state)
        if dist.get_rank() == 0:
            torch.save({"_num_yielded": SAVED_STEP, "dataset_state": None}, step / "data.pt")
            (folder / kind / "latest_checkpointed_iteration.txt").write_text(str(SAVED_STEP))

    # Fine-tuning has no folder for the worker, and PPO has a critic beside the actor.
    save_as_verl(folder / "fine_tuning" / f"global_step_{SAVED_STEP}", state)
    critic = trainer(sharded(Network("fsdp1", seed=2), "fsdp1"), "fsdp1")
    train(critic, range(1))
    save_as_verl(folder / "critic", critic)


def check_continues(folder, kind, wrap=lambda model: model):
    unbroken = train(trainer(Network(kind, seed=0), kind), range(LAST_STEP))
    state = trainer(wrap(Network(kind, seed=1)), kind)
    with hp.Checkpointer(folder) as checkpoints:
        assert checkpoints.resume(state).step == SAVED_STEP
    losses = train(state, range(SAVED_STEP, LAST_STEP))
    np.testing.assert_allclose(losses, unbroken[SAVED_STEP:], rtol=2e-5, err_msg=kind)


def resume(folder):
    for kind in "fsdp2", "fsdp1":
        check_continues(folder / kind, kind, lambda model: sharded(model, "fsdp2"))


if __name__ == "__main__":
    hp.init("torch")
    {"save": save, "resume": resume}[sys.argv[1]](Path(sys.argv[2]))
    print("passed")
