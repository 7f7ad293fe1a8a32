"""Stage 1: shard the model over a 2x2 mesh, and save it."""

import sys

import gpt2
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from transformers import GPT2LMHeadModel

import hyperpar as hp

folder, work = sys.argv[1:]
platform = hp.init("torch")
mesh = platform.build_groups(hp.ProcessGroupConfig.flat(rows=2, columns=2)).mesh

model = GPT2LMHeadModel.from_pretrained(folder)
for name, whole in list(model.named_parameters()):
    placements = [Shard(0), Shard(1)] if whole.ndim == 2 else [Replicate(), Shard(0)]
    owner, _, attribute = name.rpartition(".")
    shard = distribute_tensor(whole.detach(), mesh, placements, src_data_rank=None)
    setattr(model.get_submodule(owner), attribute, nn.Parameter(shard))
model.lm_head.weight = model.transformer.wte.weight

hp.save(f"{work}/1-torch", {"model": model})

gpt2.report(work, model.get_parameter(gpt2.SHOWN), gpt2.saved(f"{work}/1-torch"))
platform.stop()
