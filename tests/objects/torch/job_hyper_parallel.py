"""One rank of a job that trains with hyper-parallel's DTensors: `job_hyper_parallel.py PHASE FOLDER`."""

import sys
from importlib.util import find_spec
from pathlib import Path

import hyper_parallel
import pytest
import torch
import torch.distributed as dist
from hyper_parallel import DTensor, Layout, SkipDTensorDispatch
from torch import nn

import hyperpar as hp
from hyperpar.errors import InvalidValueError

WHOLE = torch.arange(32.0).reshape(8, 4)
HAS_FULLY_SHARD = find_spec("hyper_parallel.core.fully_shard") is not None


def own_part(whole, dim):
    return whole.chunk(dist.get_world_size(), dim)[dist.get_rank()].clone()


def distribute(whole, dim):
    layout = Layout((dist.get_world_size(),), ("tp",))(*["tp" if own == dim else "None" for own in range(2)])
    if hasattr(layout, "placements") and hasattr(DTensor, "placements"):
        return DTensor.from_local(own_part(whole, dim), layout.mesh, layout.placements)
    return DTensor.from_local(own_part(whole, dim), layout)


def trainer(start):
    model = nn.Module()
    model.rows = nn.Parameter(distribute(start, 0))
    model.columns = nn.Parameter(distribute(start, 1))
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.1, foreach=False)}


def train(state, steps):
    model = state["model"]
    for step in steps:
        model.rows.grad = own_part((WHOLE + step).sin(), 0)
        model.columns.grad = own_part((WHOLE + step).cos(), 1)
        with SkipDTensorDispatch():
            state["optimizer"].step()


def sharded_network(seed):
    from hyper_parallel.core.fully_shard.api import fully_shard

    torch.manual_seed(seed)
    mesh = hyper_parallel.init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("dp",))
    return fully_shard(nn.Linear(4, 8), mesh=mesh, device=torch.device("cpu"))


def save(folder):
    hp.save(folder / "tensor", {"w": distribute(WHOLE, 0), "zeros": distribute(torch.zeros(8, 4), 0)})
    state = trainer(WHOLE)
    train(state, range(2))
    hp.save(folder / "run", state)
    if HAS_FULLY_SHARD:
        from hyper_parallel.core.placement_types import Partial

        terms = DTensor.from_local(WHOLE.clone(), state["model"].rows.device_mesh, [Partial()])
        with pytest.raises(InvalidValueError, match="reduce_partial"):
            hp.save(folder / "sum", {"w": terms})
        hp.save(folder / "sum", {"w": terms.reduce_partial()})
        assert hp.read(folder / "sum")["w"].tolist() == (WHOLE * 2).tolist()

        network = sharded_network(0)
        network(WHOLE)  # leaves the parameters gathered
        hp.save(folder / "network", {"model": network})


def load(folder):
    unbroken = trainer(WHOLE)
    train(unbroken, range(4))
    resumed = trainer(torch.zeros(8, 4))
    hp.load(folder / "run", resumed)
    train(resumed, range(2, 4))
    for name, parameter in resumed["model"].named_parameters():
        assert torch.equal(parameter.to_local(), getattr(unbroken["model"], name).to_local())
    assert hp.get_current_layout(resumed["model"])[str(dist.get_rank())]["rows"]["full_shape"] == [8, 4]
    if HAS_FULLY_SHARD:
        network = sharded_network(1)
        network(WHOLE)
        hp.load(folder / "network", {"model": network})
        assert torch.equal(network(WHOLE), sharded_network(0)(WHOLE))


if __name__ == "__main__":
    hp.init("torch")
    {"save": save, "load": load}[sys.argv[1]](Path(sys.argv[2]))
    print("passed")
