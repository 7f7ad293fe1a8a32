"""Optimizers and generators on several ranks. Arguments: a directory, and the checks to run."""

import sys
from pathlib import Path

import pytest
import torch
from torch import nn, optim
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import hyperpar as hp

PLATFORM = hp.init("torch")
RANK, SIZE, DIRECTORY = PLATFORM.get_rank(), PLATFORM.get_world_size(), Path(sys.argv[1])
MESH = PLATFORM.build_groups(hp.ProcessGroupConfig.flat(dp=-1)).mesh


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 2))


def train(model, optimizer):
    optimizer.zero_grad()
    model(torch.ones(2, 3)).square().sum().backward()
    optimizer.step()
    return {"model": model, "optim": optimizer}


def assert_continues(name, state):
    """Like two steps of one process."""
    model = network(0)
    optimizer = optim.Adam(model.parameters(), 0.1)
    train(model, optimizer)
    train(model, optimizer)
    train(*hp.load(DIRECTORY / name, state).values())
    for ours, expected in zip(state["model"].parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(ours.full_tensor() if hasattr(ours, "full_tensor") else ours, expected)


def save_fsdp_and_zero():
    model = fully_shard(network(0), mesh=MESH)
    hp.save(DIRECTORY / "fsdp", train(model, optim.Adam(model.parameters(), 0.1)))
    model = nn.parallel.DistributedDataParallel(network(0))
    hp.save(DIRECTORY / "zero", train(model, ZeroRedundancyOptimizer(model.parameters(), optim.Adam, lr=0.1)))


def load_each_as_the_other():
    model = fully_shard(network(1), mesh=MESH)
    assert_continues("zero", {"model": model, "optim": optim.Adam(model.parameters())})
    model = network(1)
    zero = ZeroRedundancyOptimizer([{"params": [tensor]} for tensor in model.parameters()], optim.Adam)
    assert_continues("fsdp", {"model": model, "optim": zero})
    assert [group["lr"] for group in zero.param_groups] == [0.1] * 4


def megatron(make):
    rows = 4 // SIZE
    weight = nn.Parameter(torch.zeros(rows, 3))
    weight.grad = torch.arange(12.0).reshape(4, 3)[RANK * rows : (RANK + 1) * rows]
    return weight, {"model": {"w": hp.Sharded(weight, (4, 3), (RANK * rows, 0))}, "optim": make([weight])}


def save_plain_shards():
    _, state = megatron(lambda parameters: optim.SGD(parameters, momentum=0.9))
    state["optim"].step()
    hp.save(DIRECTORY / "shards", state)
    _, state = megatron(optim.Adafactor)
    state["optim"].step()
    with pytest.raises(hp.HyperparError, match="computed from one shard"):
        hp.save(DIRECTORY / "factored", state)


def load_plain_shards():
    weight, state = megatron(optim.SGD)
    assert torch.equal(hp.load(DIRECTORY / "shards", state)["optim"].state[weight]["momentum_buffer"], weight.grad)


def stages():
    def stage(number, lr):
        model = nn.ModuleDict({f"layer{number}": network(0)[number]})
        return {"model": model, "optim": optim.Adam(model.parameters(), lr)}

    hp.save(DIRECTORY / "stages", stage(RANK, [0.1, 0.2][RANK]))
    assert hp.load(DIRECTORY / "stages", stage(RANK, 1.0))["optim"].param_groups[0]["lr"] == [0.1, 0.2][RANK]
    model = nn.ModuleDict({f"layer{number}": layer for number, layer in enumerate(network(1))})
    with pytest.raises(hp.HyperparError, match="saved with different lr"):
        hp.load(DIRECTORY / "stages", {"model": model, "optim": optim.Adam(model.parameters())})


def seeds():
    state = {"rng": hp.PerRank(torch.default_generator)}
    torch.manual_seed(RANK)
    hp.save(DIRECTORY / "seeds", state)
    expected = torch.rand(1).item()
    torch.manual_seed(99)
    hp.load(DIRECTORY / "seeds", state)
    assert torch.rand(1).item() == expected
    assert len(set(PLATFORM.all_gather_object(expected))) == SIZE


for check in sys.argv[2:]:
    globals()[check]()
    print(check, flush=True)
