"""One rank of a job that saves or loads models under FSDP1: `job_fsdp1.py PHASE FOLDER`.

Every rank trains on the same batch. A gradient averaged over two or four ranks then has the bits of one process's.
"""

import logging
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import hyperpar as hp
from hyperpar.errors import InvalidValueError

HALF = MixedPrecision(param_dtype=torch.bfloat16, reduce_dtype=torch.float32, buffer_dtype=torch.bfloat16)
VARIANTS = {
    "flat": {},
    "original": {"use_orig_params": True},
    "grad_op": {"sharding_strategy": ShardingStrategy.SHARD_GRAD_OP, "use_orig_params": True},
    "no_shard": {"sharding_strategy": ShardingStrategy.NO_SHARD},
    "no_shard_original": {"sharding_strategy": ShardingStrategy.NO_SHARD, "use_orig_params": True},
    "hybrid": {"sharding_strategy": ShardingStrategy.HYBRID_SHARD},
    "mixed": {"mixed_precision": HALF},
    "mixed_original": {"mixed_precision": HALF, "use_orig_params": True},
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(5, 5, 3, padding=1)
        self.register_buffer("gain", torch.rand(()).bfloat16().float())

    def forward(self, hidden):
        return self.convolution(hidden.movedim(-1, 1)).movedim(1, -1).tanh() * self.gain


class Network(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(7, 5)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(5, 7)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens)))


def wrap(model, **options):
    if options.get("sharding_strategy") is ShardingStrategy.HYBRID_SHARD:
        options["device_mesh"] = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "fsdp"))
    policy = ModuleWrapPolicy([Block])
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), auto_wrap_policy=policy, **options)


def state_of(model):
    """The optimizer comes first, so that it is seen before its parameters are."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, foreach=False)
    return {"optimizer": optimizer, "model": model, "schedule": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)}


def loss_at(model, step):
    tokens = torch.randint(7, (2, 3, 3), generator=torch.Generator().manual_seed(step))
    return model(tokens).float().square().mean()


def train(state, steps):
    losses = []
    for step in steps:
        loss = loss_at(state["model"], step)
        loss.backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["schedule"].step()
        losses.append(loss.item())
    return losses


def resumed_losses(folder, model):
    state = state_of(model)
    with torch.no_grad():
        loss_at(model, 0)  # leaves a gathered copy of the old weights behind
    hp.load(folder, state)
    return train(state, range(2, 5))


def unbroken_losses(model):
    return train(state_of(model), range(5))[2:]


def save(folder):
    for name, options in VARIANTS.items():
        state = state_of(wrap(Network(0), **options))
        train(state, range(2))
        hp.save(folder / name, state)
        assert resumed_losses(folder / name, wrap(Network(1), **options)) == train(state, range(2, 5)), name

    state = state_of(fully_shard(Network(0)))
    train(state, range(2))
    hp.save(folder / "fsdp2", state)
    hp.save(folder / "channels_last", wrap(Network(0).to(memory_format=torch.channels_last)))
    check_a_save_between_forward_and_backward(folder)
    check_trainable(folder)
    check_refusals(folder)
    check_different_step_counts(folder)


def check_different_step_counts(folder):
    plain = state_of(Network(0))
    train(plain, range(1))
    plain["model"].head.bias.requires_grad_(False)
    train(plain, range(1, 3))
    hp.save(folder / "counts", plain)

    joined = state_of(wrap(Network(1)))
    with mock.patch.object(logging.getLogger("hyperpar"), "warning") as warning:
        hp.load(folder / "counts", joined)
    holds_the_bias = dist.get_rank() == 1
    assert ("use_orig_params=True" in str(warning.call_args_list)) == holds_the_bias

    apart = state_of(wrap(Network(1), use_orig_params=True))
    hp.load(folder / "counts", apart)
    steps = {int(slots["step"]) for slots in apart["optimizer"].state.values()}
    assert steps == ({1, 3} if holds_the_bias else {3})


def check_a_save_between_forward_and_backward(folder):
    for name in "flat", "grad_op":
        model, undisturbed = (wrap(Network(0), **VARIANTS[name]) for _ in range(2))
        loss = loss_at(model, 0)
        hp.save(folder / f"{name} in a step", model)
        loss.backward()
        loss_at(undisturbed, 0).backward()
        for found, expected in zip(model.parameters(), undisturbed.parameters(), strict=True):
            assert found.grad is expected.grad is None or torch.equal(found.grad, expected.grad)


def check_trainable(folder):
    network = Network(0)
    network.blocks.requires_grad_(False)
    model = wrap(network)
    hp.save(folder / "trainable", hp.Trainable(model))
    fresh = Network(1)
    fresh.blocks = Network(0).blocks.requires_grad_(False)
    target = wrap(fresh)
    hp.load(folder / "trainable", hp.Trainable(target))
    assert loss_at(target, 0) == loss_at(model, 0)
    assert set(hp.read(folder / "trainable")) == {"embedding.weight", "head.weight", "head.bias"}
    layout = hp.get_current_layout(model)[str(dist.get_rank())]
    assert layout["blocks.1.convolution.weight"]["full_shape"] == [5, 5, 3, 3]


def check_refusals(folder):
    model = wrap(Network(0))
    for part in model.module, model.module.head, next(model.parameters()):
        with pytest.raises(InvalidValueError, match="outermost FullyShardedDataParallel"):
            hp.save(folder / "refused", {"model": part})
    with FullyShardedDataParallel.summon_full_params(model), pytest.raises(InvalidValueError, match="summon"):
        hp.save(folder / "refused", model)

    state = state_of(model)
    train(state, range(1))
    for slots in state["optimizer"].state.values():
        slots["history"] = torch.ones(3)
    with pytest.raises(InvalidValueError, match="PerRank"):
        hp.save(folder / "refused", state)
    hp.save(folder / "per rank", {"model": model, "optimizer": hp.PerRank(state["optimizer"].state_dict())})
    fresh = state_of(wrap(Network(1)))
    own = hp.PerRank(None)
    hp.load(folder / "per rank", {"model": fresh["model"], "optimizer": own})
    fresh["optimizer"].load_state_dict(own.value)
    assert train(fresh, [1, 2]) == train(state, [1, 2])

    def halve(module, entries, prefix, metadata):
        entries[f"{prefix}weight"] = entries[f"{prefix}weight"].half()

    hooked = Network(0)
    hooked.blocks[0].convolution.register_state_dict_post_hook(halve)
    with pytest.raises(InvalidValueError, match="gives copies"):
        hp.save(folder / "refused", wrap(hooked))

    original = wrap(Network(0), use_orig_params=True)
    alone = {"optimizer": torch.optim.SGD(original.named_parameters(), momentum=0.9)}
    loss_at(original, 0).backward()
    alone["optimizer"].step()
    with pytest.raises(InvalidValueError, match="put that in the state too"):
        hp.save(folder / "refused", alone)
    hp.save(folder / "with its model", {**alone, "model": original})


def load(folder):
    expected = unbroken_losses(Network(0))
    for name, options in VARIANTS.items():
        if "mixed_precision" in options:
            in_one_go = unbroken_losses(wrap(Network(0), **options))
            assert resumed_losses(folder / name, wrap(Network(1), **options)) == in_one_go, name
        else:
            assert resumed_losses(folder / name, wrap(Network(1), **options)) == expected, name
    assert resumed_losses(folder / "original", wrap(Network(1))) == expected
    assert resumed_losses(folder / "fsdp2", wrap(Network(1))) == expected
    assert resumed_losses(folder / "fsdp2", wrap(Network(1), use_orig_params=True)) == expected
    assert resumed_losses(folder / "flat", fully_shard(Network(1))) == expected
    assert resumed_losses(folder / "flat", Network(1)) == expected

    plain = Network(1)
    hp.load(folder / "channels_last", plain)
    torch.testing.assert_close(plain.state_dict(), Network(0).state_dict(), rtol=0, atol=0)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    hp.init("torch")
    {"save": save, "load": load}[sys.argv[1]](Path(sys.argv[2]))
    print("passed")
