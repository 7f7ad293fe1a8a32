"""Runs that Orbax has written continue on other processes, with Grain, in other frameworks, and from a URL."""

import json
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import fsspec
import grain
import jax
import mindspore
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import torch
from flax import nnx, serialization
from flax.training.train_state import TrainState
from fsspec.implementations.memory import MemoryFileSystem
from orbax.checkpoint import v1

import hyperpar as hp
from hyperpar.checkpoint.rules import Rename, Transpose
from hyperpar.storage import open_storage
from hyperpar.testing import run_ranks
from tests.support.s3 import BUCKET, client, s3_server, s3_url  # noqa: F401 (fixtures)

INPUTS = np.random.default_rng(0).standard_normal((8, 4), np.float32)
KERNEL_RULES = [Transpose("weight"), Rename("weight", "kernel")]


def save(path, step, **items):
    with ocp.CheckpointManager(path) as manager:
        manager.save(step, args=ocp.args.Composite(**items))


def test_a_run_of_two_processes_continues_on_three(tmp_path):
    def losses(driver, process_count, device_count):
        command = [sys.executable, Path(__file__).with_name("job_orbax.py"), driver, tmp_path]
        outputs = run_ranks(command, process_count, timeout=240, env={"JAX_NUM_CPU_DEVICES": str(device_count)})
        return json.loads(outputs[0].splitlines()[-1])

    unbroken = losses("orbax", 2, 2)
    assert (tmp_path / "ocdbt/5/state/ocdbt.process_1").is_dir()
    assert (tmp_path / "zarr3/5/state/params.Dense_0.kernel/c/3/0").is_file()
    continued = losses("hyperpar", 3, 1)
    assert continued == {name: pytest.approx(unbroken, rel=1e-5) for name in ("ocdbt", "zarr3")}

    (tmp_path / "ocdbt/5/data/process_1-of-2.json").unlink()
    with pytest.raises(hp.HyperparError, match=r"process_1-of-2\.json is missing"):
        hp.read(tmp_path / "ocdbt/5")


def dataset_iterator():
    sources = [grain.MapDataset.range(start, start + 50).shuffle(seed=1).to_iter_dataset() for start in (0, 100)]
    return iter(grain.IterDataset.mix(sources).batch(2))


def loader_iterator():
    sampler = grain.samplers.IndexSampler(50, grain.sharding.NoSharding(), shuffle=True, seed=1)
    return iter(grain.DataLoader(data_source=grain.sources.RangeDataSource(0, 50, 1), sampler=sampler))


@pytest.mark.parametrize("make_iterator", [dataset_iterator, loader_iterator])
def test_a_grain_iterator_continues_at_the_next_record(tmp_path, make_iterator):
    weights = {"w": np.ones(2)}
    iterator = make_iterator()
    for _ in range(3):
        next(iterator)
    save(tmp_path / "v0", 3, state=ocp.args.StandardSave(weights), data=grain.checkpoint.CheckpointSave(iterator))
    v1.save_checkpointables(tmp_path / "v1/3", {"state": weights, "data": iterator})
    hp.convert(tmp_path / "v0", tmp_path / "own")
    expected = next(iterator)

    for source, is_per_rank in (("v0", False), ("v0", True), ("v1", False), ("own", False)):
        fresh = make_iterator()
        hp.load(tmp_path / source, {"state": weights, "data": hp.PerRank(fresh) if is_per_rank else fresh})
        assert np.array_equal(next(fresh), expected)
    fresh = make_iterator()
    hp.load(tmp_path / "v0", {"state": weights, "batches": fresh}, rules=[Rename("^batches", "data")])
    assert np.array_equal(next(fresh), expected)
    with pytest.raises(hp.HyperparError, match=r"data.*: stored, but unused"):
        hp.load(tmp_path / "v0", {"state": weights})


def test_equal_positions_on_another_number_of_processes_are_warned_of(tmp_path):
    iterator = dataset_iterator()
    next(iterator)
    save(tmp_path, 1, data=grain.checkpoint.CheckpointSave(iterator))
    file = tmp_path / "1/data/process_0-of-1.json"
    for process in range(2):
        file.with_name(f"process_{process}-of-2.json").write_bytes(file.read_bytes())
    file.unlink()
    fresh = dataset_iterator()
    (note,) = hp.Checkpointer(tmp_path).resume({"data": fresh}).report.notes
    assert "a job of 2, and there are now 1" in note
    assert np.array_equal(next(fresh), next(iterator))
    assert len(hp.read(tmp_path)["data"]) == 2


class Linen(nn.Module):
    @nn.compact
    def __call__(self, inputs):
        return nn.Dense(3, name="dense", kernel_init=nn.with_partitioning(nn.initializers.ones, (None, "x")))(inputs)


class Modules(nnx.Module):
    def __init__(self):
        self.dense = nnx.Linear(4, 3, rngs=nnx.Rngs(0))


def linen_run(transform, *, trains_on_variables=False):
    """Yields what is saved after each update, and the loss before it."""
    variables = Linen().init(jax.random.key(0), INPUTS)
    params = variables if trains_on_variables else variables["params"]
    state = TrainState.create(apply_fn=None, params=params, tx=transform)

    def loss_of(params):
        return (Linen().apply(params if trains_on_variables else {"params": params}, INPUTS) ** 2).mean()

    @jax.jit
    def update(state):
        loss, gradients = jax.value_and_grad(loss_of)(state.params)
        return state.apply_gradients(grads=gradients), loss

    while True:
        state, loss = update(state)
        yield state, float(loss)


def nnx_run(transform):
    model = Modules()
    optimizer = nnx.Optimizer(model, transform, wrt=nnx.Param)

    @nnx.jit
    def update(model, optimizer):
        loss, gradients = nnx.value_and_grad(lambda model: (model.dense(INPUTS) ** 2).mean())(model)
        optimizer.update(model, gradients)
        return loss

    while True:
        loss = update(model, optimizer)
        yield {"model": nnx.state(model), "optimizer": nnx.state(optimizer)}, float(loss)


def continue_in_torch(path):
    model = torch.nn.ModuleDict({"dense": torch.nn.Linear(4, 3)})
    optimizer = torch.optim.AdamW(model.parameters(), 0.1, weight_decay=0.01)
    resumed = hp.Checkpointer(path, rules=KERNEL_RULES).resume({"model": model, "optimizer": optimizer})
    assert resumed.step == 3
    while True:
        optimizer.zero_grad()
        loss = (model["dense"](torch.from_numpy(INPUTS)) ** 2).mean()
        loss.backward()
        optimizer.step()
        yield loss.item()


def continue_in_mindspore(path):
    model = mindspore.nn.CellDict({"dense": mindspore.nn.Dense(4, 3)})
    optimizer = mindspore.experimental.optim.AdamW(model.trainable_params(), 0.1, weight_decay=0.01)
    state = {"model": model, "optimizer": optimizer, "step": 0}
    assert hp.Checkpointer(path, rules=KERNEL_RULES).resume(state).state["step"] == 3
    inputs = mindspore.Tensor(INPUTS)
    differentiate = mindspore.value_and_grad(lambda: model["dense"](inputs).square().mean(), None, optimizer.parameters)
    while True:
        loss, gradients = differentiate()
        optimizer(gradients)
        yield float(loss)


ADAMW = optax.adamw(optax.constant_schedule(0.1), weight_decay=0.01)
WRAPPED = optax.MultiSteps(optax.inject_hyperparams(optax.adamw)(0.1, weight_decay=0.01), 1)
RUNS = {
    "TrainState": (lambda: linen_run(ADAMW), "default"),
    "MaxText": (lambda: linen_run(ADAMW, trains_on_variables=True), "items"),
    "wrapped": (lambda: linen_run(WRAPPED), "state"),
    "NNX": (lambda: nnx_run(WRAPPED), "default"),
    "msgpack": (lambda: linen_run(ADAMW), None),
}


@pytest.mark.parametrize(
    ("name", "continue_in"),
    [*((name, continue_in_torch) for name in RUNS), ("MaxText", continue_in_mindspore)],
)
def test_a_training_state_continues_in_another_framework(tmp_path, name, continue_in):
    start, item = RUNS[name]
    run = start()
    for _ in range(3):
        state, _ = next(run)
    if item is None:
        (tmp_path / "checkpoint_3").write_bytes(serialization.to_bytes(state))
    else:
        save(tmp_path, 3, **{item: ocp.args.StandardSave(state)})
    contents = hp.read(tmp_path)
    assert contents["model.dense.kernel"].shape == contents["optimizer.exp_avg_sq.dense.kernel"].shape == (4, 3)
    assert contents["step"] == contents["optimizer.step.dense.bias"] == 3

    continued = continue_in(tmp_path)
    assert [next(continued) for _ in range(4)] == pytest.approx([next(run)[1] for _ in range(4)], rel=1e-4)


def test_half_accumulated_gradients_are_left_out_only_on_request(tmp_path):
    state, _ = next(linen_run(optax.MultiSteps(ADAMW, 2)))
    save(tmp_path, 3, default=ocp.args.StandardSave(state))
    with pytest.raises(hp.HyperparError, match=r"optimizer\.acc_grads\.dense\.bias: stored, but unused"):
        next(continue_in_torch(tmp_path))
    model = torch.nn.ModuleDict({"dense": torch.nn.Linear(4, 3)})
    target = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    resumed = hp.Checkpointer(tmp_path, rules=KERNEL_RULES).resume(target, ignore=["optimizer.acc_grads"])
    assert any("mini_step is 1 in the checkpoint, and is not carried over" in note for note in resumed.report.notes)


NOISE = np.random.default_rng(0).standard_normal((300, 200), np.float32)


def write_run(path, **options):
    """Step 100 is whole. Step 200 lacks its commit file, as after a pre-emption on GCS."""
    registry = ocp.DefaultCheckpointHandlerRegistry()
    registry.add("state", ocp.args.PyTreeSave, ocp.PyTreeCheckpointHandler(**options))
    with ocp.CheckpointManager(path, handler_registry=registry) as manager:
        for step in (100, 200):
            state = ocp.args.PyTreeSave({"w": NOISE + step, "step": step})
            manager.save(step, args=ocp.args.Composite(state=state, meta=ocp.args.JsonSave({"epoch": 1})))
    (path / "200/commit_success.txt").unlink()
    return {file.relative_to(path).as_posix(): file.read_bytes() for file in path.rglob("*") if file.is_file()}


def continue_at(url, files):
    storage = open_storage(url)
    target = {"state": {"w": np.zeros_like(NOISE), "step": 0}, "meta": {"epoch": 0}}
    loaded = hp.load(storage, target)
    assert np.array_equal(loaded["state"]["w"], NOISE + 100)
    assert storage.traffic.totals().bytes_read <= sum(len(files[name]) for name in files if name.startswith("100/"))
    with hp.Checkpointer(url, keep=1) as run:
        assert run.resume(target).step == 100
        for step in (101, 102):
            run.save(step, loaded)
    assert hp.Checkpointer(url).resume(target).step == 102
    assert {name: bytes(storage.open(name).read(0, len(data))) for name, data in files.items()} == files


@pytest.mark.parametrize("zarr3", [False, True])
@pytest.mark.parametrize("ocdbt", [False, True])
def test_a_run_on_s3(tmp_path, s3_server, s3_url, ocdbt, zarr3):  # noqa: F811
    files = write_run(tmp_path, use_ocdbt=ocdbt, use_zarr3=zarr3)
    store = client(s3_server)
    for name, data in files.items():
        store.put_object(Bucket=BUCKET, Key=f"{s3_url.rpartition('/')[2]}/{name}", Body=data)
    continue_at(s3_url, files)


class Bucket(MemoryFileSystem):
    """Stands in for gcsfs, which would look for credentials beyond this machine."""

    protocol = "gs"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("gs://"))


def test_a_run_at_any_url(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "gs", Bucket)
    files = write_run(tmp_path)
    url = f"gs://bucket/{tmp_path.name}"
    bucket = fsspec.filesystem("gs")
    for name, data in files.items():
        bucket.pipe_file(f"{url}/{name}", data)
    continue_at(url, files)
    # On GCS only the commit file counts, even for a run's first step.
    with pytest.raises(hp.HyperparError, match="did not finish"):
        hp.read(f"{url}/200")
    bucket.rm(url, recursive=True)


def test_reading_imports_no_framework(tmp_path):
    write_run(tmp_path)
    (tmp_path / "weights").write_bytes(serialization.to_bytes({"w": NOISE}))
    code = """
import sys, hyperpar as hp
assert (hp.read(sys.argv[1])["state.w"] == hp.read(sys.argv[1] + "/weights")["w"] + 100).all()
assert not {"jax", "flax", "orbax", "optax", "msgpack", "torch"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True, timeout=120)
