"""Loads GPT-2 from Hugging Face files into two tensor-parallel ranks, and saves it. Usage: job_gpt2.py MODEL OUT"""

import sys

import torch
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from transformers import AutoConfig, AutoModelForCausalLM

import hyperpar as hp
from hyperpar.checkpoint.rules import Rename

SPLITS = {"c_attn.weight": 1, "c_attn.bias": 0, "c_fc.weight": 1, "c_fc.bias": 0, "c_proj.weight": 0}

hp.init("torch", timeout=120)
mesh, model = init_device_mesh("cpu", (2,)), AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(sys.argv[1]))
for name, weight in list(model.named_parameters()):
    if (dim := SPLITS.get(".".join(name.split(".")[-2:]))) is not None:
        owner, _, attribute = name.rpartition(".")
        setattr(
            model.get_submodule(owner), attribute, torch.nn.Parameter(distribute_tensor(weight, mesh, [Shard(dim)]))
        )
rules = [Rename("^transformer", "")] if "wte.weight" in hp.read(sys.argv[1]) else []  # as the first GPT-2 names them
hp.load(sys.argv[1], model, rules=rules, ignore=["*.attn.bias", "*.attn.masked_bias"])  # masks, which older files hold
hp.save(sys.argv[2], {"model": model})
