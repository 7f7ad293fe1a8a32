"""A small data-parallel run that checkpoints, pings and suffers faults on cue.

Usage: trainer.py PLATFORM DIRECTORY STEPS [--in-process] [--active N] [--pause SECONDS] [FAULT:RANK:STEP ...]
Each fault happens once; with a step of `always`, at every step 3. The weights do not depend on the world's size.
"""

import argparse
import os
import signal
import time
from pathlib import Path

import numpy as np

import hyperpar as hp
from hyperpar.restart import MaxActiveWorldSize, RetryController, Wrapper, ping

ROWS = 12
parser = argparse.ArgumentParser()
for name in ("platform", "directory", "steps"):
    parser.add_argument(name, type={"directory": Path, "steps": int}.get(name, str))
parser.add_argument("faults", nargs="*")
parser.add_argument("--in-process", action="store_true")
parser.add_argument("--active", type=int, default=99)
parser.add_argument("--pause", type=float, default=0)


def gradient(step, weights):
    return np.sin(weights * 3 + step).astype("float32")


def expected(steps):
    weights = np.arange(ROWS, dtype="float32")
    for step in range(1, steps + 1):
        weights = weights - gradient(step, np.roll(weights, 1)) / 8
    return weights


def gather(platform, part):
    """With the framework's own collective."""
    if platform.name == "torch":
        import torch
        from torch.distributed.tensor import DTensor, Shard

        return (DTensor.from_local(torch.tensor(part), platform.mesh, [Shard(0)]) * 1).full_tensor().numpy()
    if platform.name == "jax":
        from jax.experimental.multihost_utils import process_allgather

        return np.asarray(process_allgather(part, tiled=True))
    return np.concatenate(platform.all_gather_object(part))


def suffer(options, rank, step):
    for fault in options.faults:
        kind, who, when = fault.split(":")
        marker = options.directory / fault
        if int(who) == rank and step == (3 if when == "always" else int(when)) and not marker.exists():
            if when != "always":
                marker.write_text(str(time.time()))
            if kind == "raise":
                raise ValueError(f"a bug at step {step}")
            time.sleep(600) if kind == "hang" else os.kill(os.getpid(), getattr(signal, kind))


def train(options):
    platform = hp.init(options.platform, timeout=120)
    rank, size = platform.get_rank(), platform.get_world_size()
    if platform.name == "torch":  # kept beyond a failed attempt, as any cache might keep it
        platform.mesh = platform.build_groups(hp.ProcessGroupConfig.flat(dp=-1)).mesh
    own = slice(rank * ROWS // size, (rank + 1) * ROWS // size)
    part = np.arange(ROWS, dtype="float32")[own].copy()
    state = {"w": hp.Sharded(part, global_shape=(ROWS,), offset=(own.start,))}
    with hp.Checkpointer(options.directory / "checkpoints", keep=2, every_steps=2) as checkpoints:
        start = checkpoints.resume(state).step or 0
        for step in range(start + 1, options.steps + 1):
            suffer(options, rank, step)
            part -= gradient(step, np.roll(gather(platform, part), 1))[own] / 8
            ping()
            if rank == 0:
                with open(options.directory / "steps", "a") as file:
                    print(step, size, time.time(), start, file=file)
            checkpoints.maybe_save(step, state)
            time.sleep(options.pause)
    return rank


if __name__ == "__main__":
    options = parser.parse_intermixed_args()
    if options.in_process:
        controller, assignment = RetryController(max_failures=3, backoff_seconds=0), MaxActiveWorldSize(options.active)
        train = Wrapper(
            platform=options.platform, initialize=controller, rank_assignment=assignment, restart_timeout=40
        )(train)
    print(f"returned {train(options)}")
