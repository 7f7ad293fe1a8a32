"""Sharded and replicated modules. Usage: job_modules.py save|load DIRECTORY, with another number of ranks to load."""

import sys
from pathlib import Path

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torchmetrics import CatMetric

import hyperpar as hp
from hyperpar.checkpoint.rules import Cast
from tests.objects.torch.small_llama import ROTARY_BUFFERS, adam, llama, load, logits, on_meta, train, with_lora

PLATFORM = hp.init("torch", timeout=120)
STAGE = sys.argv[1]
DIRECTORY = Path(sys.argv[2])


def sharded(model):
    for layer in model.modules():
        if type(layer).__name__ == "LlamaDecoderLayer":
            fully_shard(layer)
    return fully_shard(model)


def start(wrap, seed):
    model = wrap(with_lora(llama(), seed, modules_to_save=["lm_head"]))
    return model, adam(model, with_frozen=True)


def state_of(model, optimizer):
    return {"model": hp.Trainable(model), "optimizer": optimizer}


def lora_resumes_exactly():
    for wrap in (sharded, DistributedDataParallel):
        path = DIRECTORY / wrap.__name__
        model, optimizer = start(wrap, 1)
        train(model, optimizer, 2)
        hp.save(path, state_of(model, optimizer))
        fresh = start(wrap, 2)
        assert load(path, state_of(*fresh)).notes == ()
        assert train(*fresh, 2) == train(model, optimizer, 2)


def lora_loads_on_other_ranks():
    for wrap in (sharded, DistributedDataParallel):
        state = state_of(*start(sharded, 2))
        assert load(DIRECTORY / wrap.__name__, state).notes == ()
        hp.save(DIRECTORY / "again", state, overwrite=True)
        saved, again = hp.read(DIRECTORY / wrap.__name__), hp.read(DIRECTORY / "again")
        assert saved.keys() == again.keys()
        assert all(
            torch.equal(*(torch.tensor(own[name]) for own in (saved, again))) for name in saved if "hyper" not in name
        )
    layout = hp.get_global_layout(state["model"])
    assert {f"model.{name}" for name in layout["2"]} == {name for name in saved if name.startswith("model.")}


def llama_on_meta():
    hp.save(DIRECTORY / "llama", llama())
    assert load(DIRECTORY / "llama", sharded(llama(1))).notes == ()
    model = sharded(on_meta()).to_empty(device="cpu")
    model.model.rotary_emb.inv_freq.data.zero_()
    assert ROTARY_BUFFERS[0] in load(DIRECTORY / "llama", model).notes[0]
    model.initialize_weights()
    assert load(DIRECTORY / "llama", model).notes == ()
    assert torch.equal(logits(model), logits(llama()))


def hand_written():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model.register_buffer("angles", torch.arange(9.0), persistent=False)
    return model


def hand_written_on_meta():
    path = DIRECTORY / "hand_written"
    hp.save(path, fully_shard(hand_written()))
    assert load(path, fully_shard(hand_written()).double(), rules=[Cast("*", "float32")]).notes == ()
    for wrap, leftover in ((fully_shard, 0.0), (fully_shard, 0.5), (DistributedDataParallel, 0.0)):
        assert load(path, wrap(hand_written())).notes == ()
        with torch.device("meta"):
            model = hand_written()
        model = (fully_shard(model) if wrap is fully_shard else model).to_empty(device="cpu")
        for tensor in (*model.parameters(), model.angles):
            tensor.data.fill_(leftover)  # `data` keeps no count of writes
        wrapped = model if wrap is fully_shard else wrap(model)
        assert load(path, wrapped).notes[0].startswith("angles: ")
        model.angles.copy_(torch.arange(9.0))
        assert load(path, wrapped).notes == ()


def each_rank_has_its_own_metric():
    saved, fresh = CatMetric(), CatMetric()
    for metric in (saved, fresh):
        metric.persistent(True)
    for _ in range(PLATFORM.get_rank() + 1):
        saved.update(torch.rand(2) + PLATFORM.get_rank())
    hp.save(DIRECTORY / "metric", {"metric": hp.PerRank(saved)})
    hp.load(DIRECTORY / "metric", {"metric": hp.PerRank(fresh)})
    for metric in (saved, fresh):
        metric.update(torch.ones(1))
    assert torch.equal(fresh.compute(), saved.compute())


if STAGE == "save":
    lora_resumes_exactly()
    llama_on_meta()
    hand_written_on_meta()
    each_rank_has_its_own_metric()
else:
    lora_loads_on_other_ranks()
print("ok")
