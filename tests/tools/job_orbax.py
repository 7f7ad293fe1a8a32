"""A small Linen run on several processes: unbroken under Orbax, or continued by hyperpar. It prints its losses."""

import json
import sys
from pathlib import Path

import flax.linen as nn
import grain
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax.training.train_state import TrainState
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import hyperpar as hp

BATCH = 12
SAVED_STEP = 5
LAST_STEP = 11
RECORDS = np.random.default_rng(0).standard_normal((200, 12), np.float32)
WRITERS = {"ocdbt": {}, "zarr3": {"use_ocdbt": False, "use_zarr3": True}}

hp.init("jax")
RANK = jax.process_index()
SIZE = jax.process_count()
MESH = Mesh(np.array(jax.devices()), ("x",))
TRANSFORM = optax.MultiSteps(optax.chain(optax.clip(1.0), optax.adamw(optax.linear_schedule(0.1, 0.01, 8))), 2)


class Network(nn.Module):
    @nn.compact
    def __call__(self, inputs, key):
        hidden = nn.Dropout(0.2, deterministic=False)(nn.tanh(nn.Dense(12)(inputs)), rng=key)
        return nn.Dense(12)(hidden)


def fresh_state(seed, spec):
    def create():
        params = Network().init(jax.random.key(seed), RECORDS[:1], jax.random.key(0))["params"]
        return TrainState.create(apply_fn=None, params=params, tx=TRANSFORM)

    def sharding(leaf):
        return NamedSharding(MESH, spec if leaf.ndim == 2 else PartitionSpec())

    shardings = jax.tree.map(sharding, jax.eval_shape(create))
    key = jax.jit(lambda: jax.random.key(seed), out_shardings=NamedSharding(MESH, PartitionSpec()))()
    return {"state": jax.jit(create, out_shardings=shardings)(), "rng": key}


def shuffled():
    return grain.MapDataset.source(RECORDS).shuffle(seed=1)


def batches():
    options = grain.sharding.ShardOptions(RANK, SIZE)
    return iter(grain.experimental.ElasticIterator(shuffled(), BATCH, options, read_options=grain.ReadOptions(0, 0)))


def own_records():
    return iter(grain.MapDataset.range(1000)[RANK::SIZE].to_iter_dataset(grain.ReadOptions(0, 0)))


@jax.jit
def update(state, key, inputs):
    key, dropout_key = jax.random.split(key)
    # Each process has every SIZE-th record of the batch. Sorting makes the batch the same on any number of them.
    inputs = inputs[inputs[:, 0].argsort()]

    def loss_of(params):
        return ((Network().apply({"params": params}, inputs, dropout_key) - inputs[:, ::-1]) ** 2).mean()

    loss, gradients = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=gradients), key, loss


def train(state, step_count):
    losses = []
    for _ in range(step_count):
        inputs = jax.make_array_from_process_local_data(NamedSharding(MESH, PartitionSpec("x")), next(state["data"]))
        state["state"], state["rng"], loss = update(state["state"], state["rng"], inputs)
        losses.append(float(loss))
    return losses


def under_orbax(folder):
    state = fresh_state(1, PartitionSpec("x")) | {"data": batches()}
    train(state, SAVED_STEP)
    uneven = own_records()
    for _ in range(3 + RANK):
        next(uneven)
    for name, options in WRITERS.items():
        registry = ocp.DefaultCheckpointHandlerRegistry()
        registry.add("state", ocp.args.PyTreeSave, ocp.PyTreeCheckpointHandler(**options))
        items = {
            "state": ocp.args.PyTreeSave(state["state"]),
            "rng": ocp.args.JaxRandomKeySave(state["rng"]),
            "data": grain.checkpoint.CheckpointSave(state["data"]),
            "uneven": grain.checkpoint.CheckpointSave(uneven),
        }
        with ocp.CheckpointManager(folder / name, handler_registry=registry) as manager:
            manager.save(SAVED_STEP, args=ocp.args.Composite(**items))

    # On the same number of processes, each takes its own position, with a PerRank or without.
    for wrap in (lambda iterator: iterator, hp.PerRank):
        iterator = own_records()
        hp.load(folder / "ocdbt", {"uneven": wrap(iterator)}, ignore=["state", "rng", "data"])
        assert next(iterator) == (3 + RANK) * SIZE + RANK
    return train(state, LAST_STEP - SAVED_STEP)


def under_hyperpar(folder):
    losses = {}
    for name in WRITERS:
        state = fresh_state(0, PartitionSpec(None, "x")) | {"data": batches()}
        with hp.Checkpointer(folder / name, keep=1) as run:
            with pytest.raises(hp.HyperparError, match=r"uneven was saved by each process of a job of 2.*PerRank"):
                run.resume(state | {"uneven": own_records()})
            resumed = run.resume(state, ignore=["uneven"])
            assert (resumed.step, resumed.report.notes) == (SAVED_STEP, ())
            losses[name] = train(resumed.state, 3)
            run.save(SAVED_STEP + 3, resumed.state)
            resumed = run.resume(fresh_state(0, PartitionSpec(None, "x")) | {"data": batches()})
            losses[name] += train(resumed.state, LAST_STEP - resumed.step)

    iterator = own_records()
    furthest = hp.PerRank(iterator, resize=lambda saved, rank, size: max(saved, key=lambda own: own["next_index"]))
    hp.load(folder / "ocdbt" / str(SAVED_STEP), {"uneven": furthest}, ignore=["state", "rng", "data"])
    assert next(iterator) == 4 * SIZE + RANK
    return losses


print(json.dumps({"orbax": under_orbax, "hyperpar": under_hyperpar}[sys.argv[1]](Path(sys.argv[2]))))
