"""Compares the planner's bytes of state with those of a real FSDP2 and tensor-parallel step on four ranks."""

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import hyperpar as hp
from hyperpar import planner
from hyperpar.planner.transformer import Layer, language_model

WIDTH, KEYS, HIDDEN, VOCABULARY, LAYERS = 16, 8, 22, 38, 2  # the last two do not divide by four
COLUMNS = {"q": WIDTH, "k": KEYS, "v": KEYS, "gate": HIDDEN, "up": HIDDEN}


class Block(nn.ModuleDict):
    def __init__(self):
        super().__init__({name: nn.Linear(WIDTH, size, bias=False) for name, size in COLUMNS.items()})
        self.update({"out": nn.Linear(WIDTH, WIDTH, bias=False), "down": nn.Linear(HIDDEN, WIDTH, bias=False)})
        self.update({"first": nn.RMSNorm(WIDTH), "second": nn.RMSNorm(WIDTH)})

    def forward(self, x):
        normed = self.first(x)
        x = x + self.out(self.q(normed) * torch.cat([self.k(normed), self.v(normed)], -1))
        return x + self.down(self.gate(self.second(x)) * self.up(x))


def local_bytes(tensors):
    return sum(tensor.to_local().nbytes for tensor in tensors)


platform = hp.init("torch", timeout=120)
described = planner.Model((language_model("model", [Layer(WIDTH, 4, 2, 4, HIDDEN)] * LAYERS, VOCABULARY, tied=False),))
for tp in (1, 2):
    run = planner.Run(seq_len=4, global_batch=4, dp=4 // tp, tp=tp, zero=3, dtype="fp32", runtime="fsdp")
    mesh, blocks = platform.build_groups(run.group_config()).mesh, [Block() for _ in range(LAYERS)]
    model = nn.Sequential(
        nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.RMSNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
    )
    styles = {f"*.{name}": ColwiseParallel() for name in COLUMNS} | {
        "*.out": RowwiseParallel(),
        "*.down": RowwiseParallel(),
    }
    if tp > 1:
        for block in blocks:
            parallelize_module(block, mesh["tp"], {name[2:]: style for name, style in styles.items()})
        parallelize_module(
            model, mesh["tp"], {"0": RowwiseParallel(input_layouts=Replicate()), str(LAYERS + 2): ColwiseParallel()}
        )
    fully_shard(model, mesh=mesh["dp"])
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    model(torch.zeros(1, 4, dtype=torch.long)).sum().backward()
    optimizer.step()
    real = {
        "parameters": local_bytes(model.parameters()),
        "gradients": local_bytes(weight.grad for weight in model.parameters()),
        "optimizer": local_bytes(state[key] for state in optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")),
    }
    fullest = max(platform.all_gather_object(real), key=lambda own: own["parameters"])
    assert fullest.items() <= planner.estimate(described, run, "A100").stages[0].memory.items(), fullest
print("exact")
