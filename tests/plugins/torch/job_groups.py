"""Parts of a job of four ranks work apart. Usage: job_groups.py DIRECTORY."""

import os
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Shard

import hyperpar as hp
from hyperpar.errors import PlatformError
from hyperpar.platform import Group
from tests.plugins.torch.views import assert_reads, load_from, start_load_from, view_of
from tests.support.apart import check_groups_checkpoint_apart, check_groups_gather_apart, in_turns

DIRECTORY = Path(sys.argv[1])
HALVES = [(0, 1), (2, 3)]


def check_gathers(platform, directory):
    built = platform.build_groups(hp.ProcessGroupConfig.flat(dp=2, tp=2))
    check_groups_gather_apart(platform, directory / "built", HALVES, lambda team: built["tp"])
    check_groups_gather_apart(platform, directory / "listed", [(0, 1, 3)], lambda team: Group("listed", team))
    # The program's own groups still get the same names on every rank, though rank 2 has sat one out.
    natives = {team: dist.new_group(list(team)) for team in [(0, 3), (1, 2)]}
    check_groups_gather_apart(
        platform, directory / "own", list(natives), lambda team: Group("own", team, natives[team])
    )
    with pytest.raises(PlatformError, match="its ProcessGroup has"):
        platform.all_gather_bytes(b"", Group("mislabelled", built["dp"].ranks, built["tp"].native))


def check_views(rank):
    meshes = {team: DeviceMesh("cpu", team) for team in HALVES}
    source = torch.arange(4.0)

    def save_and_load(team):
        assert_reads(DTensor.from_local(source.clone(), meshes[team], [Partial()]), 2 * source)
        for load in load_from, start_load_from:
            target = DTensor.from_local(torch.zeros(2), meshes[team], [Shard(0)])
            load(target, source)
            assert torch.equal(target.to_local(), source.chunk(2)[rank % 2])

    in_turns(DIRECTORY / "views", rank, HALVES, save_and_load)


def check_checkpoints(platform, rank):
    groups = platform.build_groups(hp.ProcessGroupConfig.flat(dp=2, tp=2))

    def shard(array):
        return DTensor.from_local(torch.tensor(array).chunk(2)[rank % 2], groups.mesh["tp"], [Shard(0)])

    def local_part(tensor):
        return tensor.to_local().numpy()

    check_groups_checkpoint_apart(DIRECTORY / "checkpoints", rank, HALVES, groups["tp"], shard, local_part)


def check_shard_follows_rank(rank):
    """Every job's mesh is equal to the last one's, but may place this process elsewhere."""
    tensor = DTensor.from_local(torch.zeros(2), DeviceMesh("cpu", [0, 1, 2, 3]), [Shard(0)])
    assert [box.offset for box in view_of(tensor).boxes] == [(2 * rank,)]
    return tensor


def main():
    rank = int(os.environ["RANK"])
    platform = hp.init("torch", timeout=120)
    check_gathers(platform, DIRECTORY / "started")
    check_views(rank)
    check_checkpoints(platform, rank)
    survivor = check_shard_follows_rank(rank)
    platform.barrier()
    platform.stop()

    # Like an NCCL-only job, this one cannot carry CPU tensors. It also numbers the processes the other way round.
    store = dist.FileStore(str(DIRECTORY / "store"), 4)
    dist.init_process_group("cuda:gloo", store=store, rank=3 - rank, world_size=4, timeout=timedelta(seconds=120))
    platform = hp.init("torch")
    check_gathers(platform, DIRECTORY / "adopted")
    check_shard_follows_rank(3 - rank)
    del survivor
    platform.barrier()
    dist.destroy_process_group()
    print("passed")


main()
