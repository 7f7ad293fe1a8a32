"""Optimizers whose state is spread over the ranks in ways of their own. Arguments: a directory, and the checks."""

import sys
from pathlib import Path

import pytest
import torch
from torch import nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import hyperpar as hp
from tests.support import torch_optimizers as zoo
from tests.support import torch_stages as stages
from tests.support.torch_optimizers import load, network, train, weights

PLATFORM = hp.init("torch")
RANK, SIZE, DIRECTORY = PLATFORM.get_rank(), PLATFORM.get_world_size(), Path(sys.argv[1])
MESH = init_device_mesh("cpu", (SIZE,))
HYBRID_MESH = init_device_mesh("cpu", (1, SIZE), mesh_dim_names=("replicate", "shard"))


def build(make, seed=0, mesh=None, dtype=torch.float32):
    model = network(seed, dtype=dtype)
    if mesh is not None:
        fully_shard(model, mesh=mesh)
    return {"model": model, "optimizer": make(model.parameters())}


def assert_same_weights(found, expected):
    """Averaging gradients over three ranks rounds them."""
    torch.testing.assert_close(found, expected, atol=0 if SIZE == 2 else 1e-6, rtol=0)


def placements(state):
    by_parameter = [state["optimizer"].state[parameter] for parameter in state["model"].parameters()]
    tensors = [own for slots in by_parameter for own in (*slots["factors"], *slots["extra"].values())]
    return [getattr(tensor, "placements", None) for tensor in tensors]


def save_sharded_lists():
    hp.save(DIRECTORY / "lists", train(build(zoo.Preconditioned, mesh=MESH)))
    hp.save(DIRECTORY / "whole lists", train(build(zoo.Preconditioned)))


def load_sharded_lists():
    for name, mesh in ("lists", MESH), ("lists", HYBRID_MESH), ("whole lists", MESH):
        unbroken = train(build(zoo.Preconditioned, mesh=mesh))
        resumed = hp.load(DIRECTORY / name, build(zoo.Preconditioned, 1, mesh))
        assert placements(resumed) == placements(unbroken)
        assert_same_weights(weights(train(resumed)), weights(train(unbroken)))


def save_owned_slots():
    state = train(build(zoo.Owned))
    hp.save(DIRECTORY / "owned", state)
    hp.save(DIRECTORY / "owned, excused", state, first_replica=["optimizer.hyperparameters"])


def load_owned_slots():
    """After a resume, every rank has every slot, and only the owner's moves on."""
    for name in ("owned", "owned, excused"):
        path = DIRECTORY / name
        for steps in (0, 2, 2):
            state = train(hp.load(path, build(zoo.Owned, 1)), steps)
            path = DIRECTORY / "owned again"
            hp.save_async(path, state, overwrite=True).result()
        assert weights(train(hp.load(path, build(zoo.Owned, 1)))) == weights(train(build(zoo.Owned), 10))

    # Replicas that have all moved on must still agree.
    state = train(hp.load(DIRECTORY / "owned", build(zoo.Owned, 1)))
    for slots in state["optimizer"].state.values():
        slots["momentum_buffer"] += 1 + RANK
        slots["norms"].clear()
    with pytest.raises(hp.HyperparError, match=r"momentum_buffer\.first\.weight differs"):
        hp.save(DIRECTORY / "disputed", state)


def on_masters(seed, sharding):
    model = network(seed, dtype=torch.bfloat16)
    if sharding == "fsdp":
        fully_shard(model, mesh=MESH)
    masters = [(name, nn.Parameter(own.detach().float())) for name, own in model.named_parameters()]
    if sharding == "fsdp":
        return {"model": model, "optimizer": optim.AdamW(masters, 1e-3)}
    group = {"params": [master for _, master in masters]}
    optimizer = ZeroRedundancyOptimizer([group], optim.AdamW, lr=1e-3)
    optimizer.param_groups[0]["param_names"] = [name for name, _ in masters]
    return {"model": model, "optimizer": optimizer}


def train_masters(state):
    """The gradients are a function of the weights alone, so that they do not depend on the number of ranks."""
    for _ in range(3):
        for weight in state["model"].parameters():
            weight.grad = weight.detach().sin()
        zoo.step_on_masters(state["optimizer"], state["model"].parameters())
    masters = state["optimizer"].param_groups[0]["params"]
    return [getattr(master, "full_tensor", master.detach)().tolist() for master in masters]


def save_sharded_masters():
    for sharding in ("fsdp", "zero"):
        state = on_masters(0, sharding)
        train_masters(state)
        hp.save(DIRECTORY / sharding, state)


def load_sharded_masters():
    for saved, sharding in ("zero", "fsdp"), ("fsdp", "zero"):
        unbroken = on_masters(0, sharding)
        train_masters(unbroken)
        assert train_masters(hp.load(DIRECTORY / saved, on_masters(1, sharding))) == train_masters(unbroken)


def under_zero(params):
    return ZeroRedundancyOptimizer(params, zoo.Compressing, lr=0.1)


def save_inner_under_zero():
    hp.save(DIRECTORY / "rewritten under zero", train(build(under_zero)))


def load_inner_under_zero():
    resumed = hp.load(DIRECTORY / "rewritten under zero", build(under_zero, 1))
    assert weights(train(resumed)) == weights(train(build(under_zero), 6))


def resume_state_by_id():
    def make(params):
        return zoo.RenamingLookahead(optim.Adam(params, 0.1))

    unbroken = train(build(make))
    hp.save(DIRECTORY / "by id", unbroken)
    assert weights(train(hp.load(DIRECTORY / "by id", build(make, 1)))) == weights(train(unbroken))


def follow_remedy_for_factored_shards():
    def built():
        weight = nn.Parameter(torch.ones(2, 3))
        return weight, optim.Adafactor([weight])

    def step(weight, optimizer):
        weight.grad = weight.detach() * torch.arange(6.0).reshape(2, 3).add(RANK).sin()
        optimizer.step()
        return weight.tolist()

    def state(weight, optimizer):
        return {"weight": hp.Sharded(weight, (4, 3), (2 * RANK, 0)), "optimizer": hp.PerRank(optimizer.state_dict())}

    unbroken = built()
    step(*unbroken)
    with pytest.raises(hp.HyperparError, match=r"Store hyperpar\.PerRank\(optimizer\.state_dict\(\)\)"):
        hp.save(DIRECTORY / "factored", state(*unbroken) | {"optimizer": unbroken[1]})
    hp.save(DIRECTORY / "factored", state(*unbroken))
    weight, optimizer = built()
    optimizer.load_state_dict(hp.load(DIRECTORY / "factored", state(weight, optimizer))["optimizer"].value)
    assert step(weight, optimizer) == step(*unbroken)


def own_layers(*ends):
    return range((0, *ends)[RANK], (*ends, stages.LAYER_COUNT)[RANK])


def save_stages():
    for name in stages.SCHEDULERS:
        for end in (1, 3):
            hp.save(DIRECTORY / f"{name} {end}", stages.train(stages.stage(own_layers(end), name)))
    state = stages.train(stages.stage(own_layers(1), "lambda", as_rate=torch.tensor))
    hp.save(DIRECTORY / "tensor rates", state, first_replica="scheduler")


def load_stages():
    for ends in [(1,), (3,), (5,)] if SIZE == 2 else [(1, 3), (2, 4)]:
        for name in stages.SCHEDULERS:
            for saved_end in (1, 3):
                state = stages.stage(own_layers(*ends), name, scale=0.5)
                load(DIRECTORY / f"{name} {saved_end}", state)
                stages.assert_unbroken(stages.train(state), name, 6)
        state = hp.load(DIRECTORY / "tensor rates", stages.stage(own_layers(*ends), "lambda", 0.5, torch.tensor))
        stages.assert_unbroken(stages.train(state), "lambda", 6, torch.tensor)

    state = stages.stage(own_layers(*ends), "lambda")
    with pytest.raises(hp.HyperparError, match="stored with its optimizer"):
        hp.load(DIRECTORY / "lambda 1", state, ignore="optimizer")
    hp.load(DIRECTORY / "lambda 1", state, ignore=["optimizer", "scheduler"])
    assert state["scheduler"].last_epoch == 0


def stages_must_agree():
    state = stages.train(stages.stage(own_layers(1), "own"))
    state["scheduler"].milestones = [1, 2 + RANK]
    with pytest.raises(hp.HyperparError, match=r"scheduler\.milestones is"):
        hp.save(DIRECTORY / "disputed", state)


for check in sys.argv[2:]:
    globals()[check]()
    print(check, flush=True)
