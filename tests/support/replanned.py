"""A linear model that replans, reshards and accumulates gradients. Usage: replanned.py PLATFORM DIRECTORY

Slot 3 breaks for good at step 5. A batch of 8 cannot be split over the three ranks that remain, so one is a spare.
"""

import os
import signal
import sys
from pathlib import Path

import numpy as np

import hyperpar as hp
from hyperpar import planner
from hyperpar.planner.transformer import linear, plain_block

BATCH, STEPS, RATE, MOMENTUM = 8, 9, 0.05, 0.9
INPUTS = np.random.default_rng(0).normal(size=(BATCH * STEPS, 4)).astype("float32")
MODEL = planner.Model((planner.Module("model", (plain_block(linear(4, 4), 4),)),))


def expected():
    weight, trace = np.eye(4), np.zeros((4, 4))
    for x in np.split(INPUTS, STEPS):
        trace = MOMENTUM * trace + 2 * (x @ weight.T - x[:, ::-1]).T @ x / x.size
        weight = weight - RATE * trace
    return weight


def in_torch(job):
    import torch
    from torch.distributed.fsdp import fully_shard

    model = torch.nn.Linear(4, 4, bias=False)
    torch.nn.init.eye_(model.weight)
    fully_shard(model, mesh=job.groups.mesh["dp"])

    def train(state, batches):
        for x in map(torch.tensor, batches):
            ((model(x) - x.flip(1)).square().mean() / len(batches)).backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        return state

    return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), RATE, MOMENTUM)}, train


def in_jax(job):
    import jax
    import optax

    rows, sgd = jax.NamedSharding(job.groups.mesh, jax.P("dp")), optax.sgd(RATE, MOMENTUM)
    model = jax.jit(lambda: {"weight": jax.numpy.eye(4)}, out_shardings=rows)()

    @jax.jit
    def update(state, batches):
        def loss(model):
            return sum(((x @ model["weight"].T - x[:, ::-1]) ** 2).mean() for x in batches) / len(batches)

        updates, optimizer = sgd.update(jax.grad(loss)(state["model"]), state["optimizer"])
        return {"model": optax.apply_updates(state["model"], updates), "optimizer": optimizer}

    def train(state, batches):
        return update(state, [jax.make_array_from_process_local_data(rows, x) for x in batches])

    return {"model": model, "optimizer": sgd.init(model)}, train


def in_mindspore(job):
    import mindspore as ms

    model = ms.nn.Dense(4, 4, ms.Tensor(np.eye(4, dtype="float32")), has_bias=False)
    gradient = ms.grad(lambda x, y: ms.ops.mse_loss(model(x), y), None, model.trainable_params())

    def train(state, batches):
        own = [gradient(ms.Tensor(x), ms.Tensor(x[:, ::-1].copy()))[0].asnumpy() for x in batches]
        state["optimizer"]((ms.Tensor(np.mean(job.platform.all_gather_object(own), (0, 1))),))
        return state

    return {"model": model, "optimizer": ms.nn.Momentum(model.trainable_params(), RATE, MOMENTUM)}, train


def check_replans(directory, platform):
    from tests.support.jobs import Node

    with Node(
        directory, "--platform", platform, "--nproc-per-node", "2:4", "--backoff", 0, __file__, platform, directory
    ) as node:
        console = node.ends_with(0).console
    assert "dp 4, 1 micro-batches, from None" in console
    assert "dp 2, 2 micro-batches, from 4" in console
    assert "rank 2 is a spare" in console
    assert not any("starts over, cold" in log.read_text() for log in node.logs.glob("*.err"))
    np.testing.assert_allclose(hp.read(directory / "checkpoints")["model.weight"], expected(), atol=1e-6)


def main(platform, directory):
    def suffer(step):
        if os.environ["HYPERPAR_SLOT"] == "3" and (step == 5 or (directory / "broken").exists()):
            (directory / "broken").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    suffer(None)
    kinds = ["dp" if platform == "mindspore" else "fsdp"]
    job = hp.replan(
        platform, MODEL, hardware="CPU", global_batch=BATCH, seq_len=1, kinds=kinds, fixed={"micro_batch": 2}
    )
    state, train = globals()[f"in_{platform}"](job)
    with hp.Checkpointer(directory / "checkpoints") as checkpoints:
        resumed = checkpoints.resume(state)
        state = resumed.state
        print(f"dp {job.run.dp}, {job.run.micro_batches} micro-batches, from {resumed.step}")
        for step in range(resumed.step or 0, STEPS):
            suffer(step)
            state = train(state, [INPUTS[indices] for indices in job.micro_batches(step)])
            if step + 1 in (4, STEPS):
                checkpoints.save(step + 1, state, wait=True)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
