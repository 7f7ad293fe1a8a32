"""Stage 4: load MindSpore's checkpoint into a fresh FSDP2 model, and compare that with the original."""

import sys
from pathlib import Path

import gpt2
import torch
from tokenizers import Tokenizer
from torch.distributed.fsdp import fully_shard
from transformers import GPT2Config, GPT2LMHeadModel

import hyperpar as hp

folder, work = sys.argv[1:]
platform = hp.init("torch")
mesh = platform.build_groups(hp.ProcessGroupConfig.flat(dp=-1)).mesh

with torch.device("meta"):
    model = GPT2LMHeadModel(GPT2Config.from_pretrained(folder)).eval()
for module in (*model.transformer.h, model):
    fully_shard(module, mesh=mesh, reshard_after_forward=True)
model.to_empty(device="cpu")

hp.load(f"{work}/3-mindspore", {"model": model})

# The original comes from transformers' own loader, so the comparison owes nothing to hyperpar.
original = GPT2LMHeadModel.from_pretrained(folder).eval()
expected = original.state_dict()
differing = [
    name
    for name, tensor in model.state_dict().items()
    if not torch.equal(tensor.full_tensor().view(torch.int32), expected[name].view(torch.int32))
]
if differing:
    sys.exit(f"these weights differ from the original's: {differing}")
lines = [f"weights: all {original.num_parameters():,} parameters are bit-identical to the original's"]

tokenizer_file, prompt = Path(folder, "tokenizer.json"), "The capital of the United States is"
tokenizer = Tokenizer.from_file(str(tokenizer_file)) if tokenizer_file.exists() else None
tokens = torch.tensor([tokenizer.encode(prompt).ids if tokenizer else range(8)])
with torch.no_grad():
    logits, expected_logits = model(tokens).logits, original(tokens).logits
torch.testing.assert_close(logits, expected_logits)
lines.append(f"logits: match the original's (largest difference {(logits - expected_logits).abs().max():g})")
if tokenizer:
    lines.append(f"next word after {prompt!r}: {tokenizer.decode([int(logits[0, -1].argmax())])!r}")

gpt2.report(work, model.get_parameter(gpt2.SHOWN), *lines)
platform.stop()
