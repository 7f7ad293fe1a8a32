"""Run on each rank, this continues DeepSpeed's runs under FSDP2, and prints the losses of each."""

import json
import sys
from pathlib import Path

import torch
from deepspeed_model import LAST_STEP, Model, batch, make_optimizer, make_scheduler
from torch.distributed.fsdp import fully_shard
from updates import update

import hyperpar as hp


def continue_run(directory, rank, world_size):
    model = Model(seed=1)
    fully_shard(model.up)
    fully_shard(model)
    optimizer = make_optimizer(directory.name, model)
    scheduler = make_scheduler(optimizer)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    losses = []
    with hp.Checkpointer(directory, keep=1) as checkpoints:
        for step in range(checkpoints.resume(state).step, LAST_STEP):
            loss = model(batch(step, rank, world_size))
            losses.append(update(loss, optimizer, scheduler))
            checkpoints.save(step + 1, state)
    return losses


if __name__ == "__main__":
    hp.init("torch")
    ranks = (torch.distributed.get_rank(), torch.distributed.get_world_size())
    print(json.dumps({Path(path).name: continue_run(Path(path), *ranks) for path in sys.argv[1:]}))
