"""Accelerate's and torchao's optimizers under FSDP2. Arguments: a directory, and the checks to run."""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torchao import optim as low_bit

import hyperpar as hp
from tests.support.torch_optimizers import network, weights

SIZE = hp.init("torch").get_world_size()
DIRECTORY = Path(sys.argv[1])
MESH = init_device_mesh("cpu", (SIZE,))
Accelerator(cpu=True)  # its optimizer needs the state that this sets up
torch.compiler.set_stance("force_eager")

MAKERS = {
    "accelerate": lambda params: AcceleratedOptimizer(torch.optim.AdamW(params), device_placement=False),
    "8 bits": low_bit.AdamW8bit,
    "4 bits": low_bit.AdamW4bit,
    "fp8": low_bit.AdamWFp8,
}


def build(make, seed):
    """torchao quantizes a shard of 4,096 elements or more. Four ranks cut the norm finer, and one holds the head."""
    model = network(seed, width=128)
    model.norm = torch.nn.Parameter(torch.rand(8192))
    model.head = torch.nn.Parameter(torch.rand(1, 4096))
    fully_shard(model, mesh=MESH)
    return {"model": model, "optimizer": make(model.parameters())}


def train(state):
    """The gradients are a function of the weights alone, so that they do not depend on the number of ranks."""
    for _ in range(2):
        for parameter in state["model"].parameters():
            parameter.grad = 3 * parameter.detach()
        state["optimizer"].step()
    return state


def save():
    for name, make in MAKERS.items():
        unbroken = train(build(make, 0))
        hp.save(DIRECTORY / name, unbroken)
        hp.save(DIRECTORY / f"{name}, later", train(unbroken)["model"])


def load():
    for name, make in MAKERS.items():
        resumed = hp.load(DIRECTORY / name, build(make, 1))
        hp.save(DIRECTORY / f"{name}, again", resumed, overwrite=True)
        resumed = hp.load(DIRECTORY / f"{name}, again", build(make, 1))
        expected = {key: array.tolist() for key, array in hp.read(DIRECTORY / f"{name}, later").items()}
        assert weights(train(resumed)) == expected, name


for check in sys.argv[2:]:
    globals()[check]()
    print(check, flush=True)
