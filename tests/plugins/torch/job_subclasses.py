"""One rank of a job that saves or loads other libraries' sharded tensors: `job_subclasses.py PHASE FOLDER`."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._shard import sharded_tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

import hyperpar as hp
from hyperpar.errors import InvalidValueError

WHOLE = torch.arange(32.0).reshape(8, 4)


class LayoutTensor(torch.Tensor):
    """Has the attributes of hyper-parallel's DTensor, and like it runs its operations on the local tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, local, partial=None):
        tensor = cls._make_subclass(cls, local)
        size = dist.get_world_size()
        tensor._local = local
        tensor._layout = SimpleNamespace(
            mesh_shape=(size,), tensor_map=(0, -1), rank_list=range(size), partial=[partial]
        )
        return tensor

    @property
    def layout(self):
        return self._layout

    @property
    def shape(self):
        return (self._local.shape[0] * dist.get_world_size(), self._local.shape[1])

    def to_local(self):
        return self._local


class ChunkedTensor(torch.Tensor):
    """Follows the protocol of PyTorch's distributed checkpoints."""

    def size(self):
        return WHOLE.shape

    def __create_chunk_list__(self):
        return [ChunkStorageMetadata(torch.Size(own_offset()), self.shape)]

    def __get_tensor_shard__(self, index):
        return self.as_subclass(torch.Tensor)


class Tagged(torch.Tensor):
    pass


class WithOperations(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return super().__torch_function__(function, types, args, kwargs)


class OwnParameter(nn.Parameter):
    pass


def own_rows(tensor):
    return tensor.chunk(dist.get_world_size())[dist.get_rank()].clone()


def own_offset():
    return (8 // dist.get_world_size() * dist.get_rank(), 0)


def with_attributes(tensor, **attributes):
    vars(tensor).update(attributes)
    return tensor


def state_of(whole):
    shard = sharded_tensor.Shard.from_tensor_and_offsets(own_rows(whole), list(own_offset()), dist.get_rank())
    return {
        "layout": LayoutTensor(own_rows(whole)),
        "chunked": own_rows(whole).as_subclass(ChunkedTensor),
        "sharded": sharded_tensor.init_from_local_shards([shard], *whole.shape),
    }


def trained(steps):
    """hyper-parallel's optimizers hold plain slots in the shape of the local tensor."""
    weight = LayoutTensor(own_rows(WHOLE))
    optimizer = torch.optim.SGD([weight], momentum=0.9)
    if steps:
        optimizer.state[weight]["momentum_buffer"] = own_rows(WHOLE * steps)
    return {"model": {"weight": weight}, "optimizer": optimizer}


def save(folder):
    hp.save(folder / "run", trained(2))
    hp.save(folder / "kinds", state_of(WHOLE))
    with pytest.raises(InvalidValueError, match="reduce_partial"):
        hp.save(folder / "partial", {"w": LayoutTensor(own_rows(WHOLE), partial="sum")})

    whole_ones = {
        "tagged": with_attributes(WHOLE.as_subclass(Tagged), role="bias", version=3),
        "parameter": with_attributes(OwnParameter(WHOLE.clone()), statistics={"scale": 2.0}),
        "buffer": nn.Buffer(WHOLE.clone().as_subclass(Tagged)),
    }
    hp.save(folder / "whole", whole_ones)

    # These shards are equal, so that only their class can give them away.
    zeros = torch.zeros(4, 4)
    doubtful = [
        zeros.as_subclass(WithOperations),
        with_attributes(zeros.as_subclass(Tagged), full=(8, 4)),
        with_attributes(OwnParameter(zeros), shard_dim=0),
        with_attributes(nn.Parameter(zeros), hsdp_effective_shard_size=2),
    ]
    for number, tensor in enumerate(doubtful):
        with pytest.raises(InvalidValueError, match=r"hyperpar\.Sharded") as refusal:
            hp.save(folder / "refused", {"w": tensor}, first_replica=["w"])
        assert "first_replica" not in str(refusal.value)
        remedies = {
            "shard": hp.Sharded(tensor, (8, 4), own_offset()),
            "whole": hp.Sharded(tensor, (4, 4), (0, 0)),
            "plain": tensor.as_subclass(torch.Tensor),
            "own": hp.PerRank(tensor),
        }
        hp.save(folder / f"remedies {number}", remedies)
        hp.load(folder / f"remedies {number}", remedies)


def load(folder):
    run = trained(0)
    hp.load(folder / "run", run)
    assert torch.equal(run["optimizer"].state[run["model"]["weight"]]["momentum_buffer"], own_rows(WHOLE * 2))

    state = state_of(torch.zeros(8, 4))
    hp.load(folder / "kinds", state)
    assert torch.equal(state["layout"].to_local(), own_rows(WHOLE))
    assert torch.equal(state["chunked"].as_subclass(torch.Tensor), own_rows(WHOLE))
    assert torch.equal(state["sharded"].local_tensor(), own_rows(WHOLE))


if __name__ == "__main__":
    hp.init("torch")
    {"save": save, "load": load}[sys.argv[1]](Path(sys.argv[2]))
    print("passed")
