"""One rank of a job that saves or loads DTensors of torchao's tensor subclasses: `job_composites.py PHASE FOLDER`."""

import sys
from pathlib import Path

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.testing._internal.two_tensor import TwoTensor
from torchao import quantization
from torchao.float8.float8_training_tensor import LinearMMConfig
from torchao.float8.fsdp_utils import WeightWithDynamicFloat8CastTensor
from torchao.optim import AdamW8bit
from torchao.optim.subclass_4bit import OptimState4bit
from torchao.optim.subclass_8bit import OptimState8bit
from torchao.optim.subclass_fp8 import OptimStateFp8
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.quantized_training import Int8QuantizedTrainingLinearWeight, int8_weight_only_quantized_training
from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

import hyperpar as hp
from hyperpar.errors import MismatchError
from hyperpar_torch import flattening

# On two ranks, a shard of 8-bit state has 256 scales, which is also the length of its lookup table.
SHAPE = (256, 512)


def as_float8_training(tensor):
    return WeightWithDynamicFloat8CastTensor(tensor, LinearMMConfig(), torch.float8_e4m3fn)


KINDS = {
    "adam8": lambda plain: OptimState8bit.zeros(plain.shape).copy_(plain),
    "adam4": lambda plain: OptimState4bit.zeros(plain.shape).copy_(plain),
    "adam fp8": lambda plain: OptimStateFp8.zeros(plain.shape).copy_(plain),
    "int8 rows": lambda plain: quantization.Int8Tensor.from_hp(plain, quantization.PerRow()),
    "int4 groups": lambda plain: quantization.IntxUnpackedToInt8Tensor.from_hp(plain, (1, 32), torch.int4),
    "int8 training": Int8QuantizedTrainingLinearWeight.from_float,
    "float8 training": as_float8_training,
    "nested": lambda plain: TwoTensor(KINDS["int8 training"](plain), KINDS["int8 training"](-plain)),
    "mxfp4": lambda plain: MXTensor.to_mx(plain, torch.float4_e2m1fn_x2, 32),
    "nf4": lambda plain: to_nf4(plain, 64, 16),
}
RESHARDABLE = [(kind, 0) for kind in KINDS if kind != "nf4"] + [("int4 groups", 1), ("float8 training", 1)]
BY_SHARD = [("adam8", 1), ("adam4", 1), ("nf4", 1)]


def weight(seed, shape=SHAPE):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def bytes_of(tensor):
    return tensor.flatten().contiguous().view(torch.uint8)


def assert_same(found, expected):
    found_inner = flattening.inner_tensors(found)
    expected_inner = flattening.inner_tensors(expected)
    assert found_inner.keys() == expected_inner.keys()
    for path, tensor in found_inner.items():
        assert torch.equal(bytes_of(tensor), bytes_of(expected_inner[path])), path


def sharded(kind, dim, seed, mesh, shape=SHAPE):
    """Each rank quantizes its own shard, as the low-bit optimizers do."""
    plain = weight(seed, shape)
    length = -(-shape[dim] // mesh.size())
    start = min(length * mesh.get_local_rank(), shape[dim])
    shard = plain.narrow(dim, start, min(length, shape[dim] - start)).clone()
    # from_local needs a view of the shard, which some of these classes cannot make.
    spec = DTensor.from_local(shard, mesh, [Shard(dim)], shape=plain.shape, stride=plain.stride())._spec
    return DTensor(KINDS[kind](shard), spec, requires_grad=False)


def trainer(seed, mesh=None):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(32, 16), torch.nn.Linear(16, 8))
    quantization.quantize_(model, int8_weight_only_quantized_training())
    if mesh is not None:
        fully_shard(model, mesh=mesh)
    return model, torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0, foreach=False)


def train(model, optimizer, steps):
    losses = []
    for step in steps:
        torch.manual_seed(step)
        loss = model(torch.randn(4, 32)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def nf4_layer(seed, mesh):
    """FSDP cuts the quantized weight, so its shards have the same mean of scales."""
    layer = torch.nn.Linear(SHAPE[1], SHAPE[0], bias=False)
    layer.weight = torch.nn.Parameter(to_nf4(weight(seed).bfloat16()), requires_grad=False)
    return fully_shard(layer, mesh=mesh)


def low_bit_run(seed, mesh):
    """Of 255 rows, only the first rank's are whole blocks. The blocks of a column shard are no part of the whole's."""
    torch.manual_seed(seed)
    model = torch.nn.Module()
    model.uneven = torch.nn.Parameter(distribute_tensor(torch.randn(255, 64), mesh, [Shard(0)]))
    model.columns = torch.nn.Parameter(distribute_tensor(torch.randn(64, 256), mesh, [Shard(1)]))
    return {"model": model, "optimizer": AdamW8bit(model.parameters())}


def low_bit_steps(run):
    for _ in range(2):
        for parameter in run["model"].parameters():
            parameter.grad = parameter.detach().sin()
        with torch.compiler.set_stance("force_eager"):
            run["optimizer"].step()
    return [parameter.to_local().tolist() for parameter in run["model"].parameters()]


def assert_loads(folder, kind, dim, mesh, shape=SHAPE):
    target = sharded(kind, dim, 1, mesh, shape)
    hp.load(folder, {"w": target})
    assert_same(target._local_tensor, sharded(kind, dim, 0, mesh, shape)._local_tensor)


def save(folder, mesh):
    for kind, dim in RESHARDABLE + BY_SHARD:
        hp.save(folder / f"{kind}-{dim}", {"w": sharded(kind, dim, 0, mesh)})
        assert_loads(folder / f"{kind}-{dim}", kind, dim, mesh)
    hp.save(folder / "uneven", {"w": sharded("int8 training", 0, 0, mesh, (5, 8))})

    hp.save(folder / "nf4", nf4_layer(0, mesh))

    unbroken = low_bit_run(0, mesh)
    low_bit_steps(unbroken)
    resumed = unbroken
    for seed in 1, 2:
        hp.save(folder / "low bit", resumed, overwrite=True)
        resumed = hp.load(folder / "low bit", low_bit_run(seed, mesh))
        assert low_bit_steps(resumed) == low_bit_steps(unbroken)

    # Each rank has found scales for its own columns, where the class would give every shard the same ones.
    own_scales = sharded("int8 rows", 1, 0, mesh)
    with pytest.raises(MismatchError, match=r"w\.scale differs"):
        hp.save(folder / "own scales", {"w": own_scales})
    hp.save(folder / "own scales", {"w": hp.PerRank(own_scales._local_tensor)})
    target = sharded("int8 rows", 1, 1, mesh)
    hp.load(folder / "own scales", {"w": hp.PerRank(target._local_tensor)})
    assert_same(target._local_tensor, own_scales._local_tensor)

    model, optimizer = trainer(0, mesh)
    train(model, optimizer, range(2))
    hp.save(folder / "run", {"model": model, "optimizer": optimizer})
    fresh_model, fresh_optimizer = trainer(1, mesh)
    hp.load(folder / "run", {"model": fresh_model, "optimizer": fresh_optimizer})
    assert train(fresh_model, fresh_optimizer, range(2, 4)) == train(model, optimizer, range(2, 4))


def load(folder, mesh):
    for kind, dim in RESHARDABLE:
        assert_loads(folder / f"{kind}-{dim}", kind, dim, mesh)
    for kind, dim in BY_SHARD:
        state = {"w": sharded(kind, dim, 1, mesh)}
        with pytest.raises(MismatchError, match=r"cannot be resharded.*dim 1 in 2 parts"):
            hp.load(folder / f"{kind}-{dim}", state, strict=False)

    layer = nf4_layer(1, mesh)
    hp.load(folder / "nf4", layer)
    assert_same(layer.weight._local_tensor, nf4_layer(0, mesh).weight._local_tensor)

    with pytest.raises(MismatchError, match="cannot be resharded"):
        hp.load(folder / "low bit", low_bit_run(1, mesh))
    hp.load(folder / "low bit", low_bit_run(1, mesh), ignore=["optimizer"])

    # Five rows on four ranks leave one with a single row, and one with none.
    assert_loads(folder / "uneven", "int8 training", 0, mesh, (5, 8))
    hp.save(folder / "uneven again", {"w": sharded("int8 training", 0, 0, mesh, (5, 8))})
    assert_loads(folder / "uneven again", "int8 training", 0, mesh, (5, 8))

    model, optimizer = trainer(1, mesh)
    hp.load(folder / "run", {"model": model, "optimizer": optimizer})
    plain_model, plain_optimizer = trainer(2)
    hp.load(folder / "run", {"model": plain_model, "optimizer": plain_optimizer})
    assert train(model, optimizer, [2]) == train(plain_model, plain_optimizer, [2])


if __name__ == "__main__":
    platform = hp.init("torch")
    groups = platform.build_groups(hp.ProcessGroupConfig.flat(dp=-1))
    {"save": save, "load": load}[sys.argv[1]](Path(sys.argv[2]), groups.mesh["dp"])
    print("passed")
