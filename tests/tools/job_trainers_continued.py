"""Run on each rank, this continues the runs of the Trainer and of Lightning under FSDP2, and prints their losses."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from small_llama import (
    GLOBAL_BATCH,
    LAST_STEP,
    SAMPLE_COUNT,
    TOKENS,
    make_model,
    make_optimizer,
    make_scheduler,
)
from torch.distributed.fsdp import fully_shard
from updates import update

import hyperpar as hp


def continue_run(directory):
    net = make_model(seed=1)
    fully_shard(net)
    is_lightning = directory.name.startswith("lightning")
    model = torch.nn.ModuleDict({"net": net}) if is_lightning else net
    # The Trainer's optimizer is matched by name, so its order here must not matter.
    parameters = list(net.parameters())
    optimizer = make_optimizer(parameters if is_lightning else parameters[::-1])
    scheduler = make_scheduler(optimizer)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "data": {"epoch": 0, "batches": 0}}

    losses = []
    with hp.Checkpointer(directory, keep=1) as checkpoints:
        resumed = checkpoints.resume(state)
        samples_in_batch = GLOBAL_BATCH if is_lightning else GLOBAL_BATCH // 2
        position = resumed.state["data"]["batches"] * samples_in_batch
        for step in range(resumed.step, LAST_STEP):
            tokens = TOKENS[position : position + GLOBAL_BATCH][dist.get_rank() :: dist.get_world_size()]
            position = (position + GLOBAL_BATCH) % SAMPLE_COUNT
            loss = net(tokens, labels=tokens).loss
            losses.append(update(loss, optimizer, scheduler))
            checkpoints.save(step + 1, state)
    return losses


if __name__ == "__main__":
    hp.init("torch")
    print(json.dumps({Path(path).name: continue_run(Path(path)) for path in sys.argv[1:]}))
