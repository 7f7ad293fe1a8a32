"""The training script of survive.py. Usage: hyperpar run ... survive_train.py MODEL OUT STEPS LOSE_AT"""

import os
import signal
import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch.distributed.fsdp import fully_shard
from transformers import GPT2Config, GPT2LMHeadModel

import hyperpar as hp
from hyperpar.restart import ping

MODEL, OUT, STEPS, LOSE_AT = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4])
GLOBAL_BATCH, SEQ_LEN = 12, 16


def read_examples() -> torch.Tensor:
    text, tokenizer = (Path(__file__).parents[1] / "LICENSE").read_text(), MODEL / "tokenizer.json"
    text = " ".join(text.split())
    tokens = (
        Tokenizer.from_file(str(tokenizer)).encode(text).ids if tokenizer.exists() else [ord(c) % 100 for c in text]
    )
    return torch.tensor(tokens[: 2 * GLOBAL_BATCH * SEQ_LEN]).view(-1, SEQ_LEN)


def fail_like_a_broken_device(step: int | None) -> None:
    if os.environ["HYPERPAR_SLOT"] == "3" and (step == LOSE_AT or (OUT / "broken").exists()):
        (OUT / "broken").touch()
        os.kill(os.getpid(), signal.SIGKILL)


fail_like_a_broken_device(None)
job = hp.replan("torch", MODEL, hardware="CPU", global_batch=GLOBAL_BATCH, seq_len=SEQ_LEN, kinds=["fsdp"])
is_first = job.platform.get_rank() == 0

# Without dropout, whose masks would depend on the layout.
model = GPT2LMHeadModel(GPT2Config.from_pretrained(MODEL, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0))
for part in (*model.transformer.h, model):
    fully_shard(part, mesh=job.groups.mesh["dp"])
optimizer, examples = torch.optim.AdamW(model.parameters(), 1e-4), read_examples()

with hp.Checkpointer(OUT / "checkpoints", keep=2, every_steps=3) as checkpoints:
    start = hp.StartingPoint(MODEL, ignore=["*.attn.bias", "*.attn.masked_bias"])
    resumed = checkpoints.resume({"model": model, "optimizer": optimizer, "losses": []}, start=start)
    state = resumed.state
    if is_first:
        print(f"From step {resumed.step or 0}: FSDP over {job.run.dp} ranks, micro-batch {job.run.micro_batch}")
    for step in range(resumed.step or 0, STEPS):
        fail_like_a_broken_device(step)
        total = torch.zeros(())
        for indices in job.micro_batches(step):
            tokens = examples[[index % len(examples) for index in indices]]
            logits = model(tokens).logits[:, :-1]
            loss = (
                torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()) / job.run.micro_batches
            )
            loss.backward()
            total += loss.detach() / job.run.dp
        optimizer.step()
        optimizer.zero_grad()
        torch.distributed.all_reduce(total)
        state["losses"].append(total.item())
        if is_first:
            print(f"  step {step + 1}: loss {total:.6f}")
        ping()
        if not checkpoints.maybe_save(step + 1, state) and step + 1 == STEPS:
            checkpoints.save(STEPS, state)
