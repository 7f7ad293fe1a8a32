"""A small `Model.train` run. As a script, it is one rank of a data-parallel job."""

import json
import sys
from contextlib import suppress
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import dataset as ds
from mindspore import nn
from mindspore.train import Callback, CheckpointConfig, Model, ModelCheckpoint

import hyperpar as hp

BATCHES = 6
GLOBAL_BATCH = 4


class Net(nn.Cell):
    def __init__(self):
        super().__init__()
        self.layers = nn.CellList()
        self.layers.append(nn.Dense(3, 4, activation="tanh"))
        self.layers.append(nn.Dense(4, 1))

    def construct(self, x):
        return self.layers[1](self.layers[0](x))


class Losses(Callback):
    def __init__(self, fail_after=None):
        self.values = []
        self._fail_after = fail_after

    def on_train_step_begin(self, run_context):
        if len(self.values) == self._fail_after:
            raise InterruptedError

    def on_train_step_end(self, run_context):
        self.values.append(float(run_context.original_args().net_outputs.asnumpy()))


def build(seed=0):
    net = Net()
    random = np.random.default_rng(seed)
    for parameter in net.trainable_params():
        parameter.set_data(ms.Tensor(random.normal(size=parameter.shape).astype("float32")))
    return {"model": net, "optimizer": nn.Adam(net.trainable_params(), 0.05)}


def saving(directory, prefix="net", **options):
    config = CheckpointConfig(**{"save_checkpoint_steps": 4, **options})
    return ModelCheckpoint(prefix, str(directory), config)


def train(state, epochs, *callbacks, step=0, fail_after=None, rank=0, world_size=1):
    """Returns the losses. Every global batch is the same on any number of ranks."""
    inputs = np.random.default_rng(7).normal(size=(BATCHES * GLOBAL_BATCH, 3)).astype("float32")[rank::world_size]
    data = ds.NumpySlicesDataset({"x": inputs, "y": inputs.prod(axis=1, keepdims=True)}, shuffle=False)
    data = data.batch(GLOBAL_BATCH // world_size)
    data.set_init_step(step)
    losses = Losses(fail_after)
    model = Model(state["model"], nn.MSELoss(), state["optimizer"])
    with suppress(InterruptedError):
        model.train(epochs, data, callbacks=[losses, *callbacks], initial_epoch=step // BATCHES)
    return losses.values


def main(root):
    """The ranks write one run with MindSpore alone, and continue another, which one process wrote."""
    with suppress(SystemError):
        ms.Tensor([1.0]).view(ms.int32)
    rank, world_size = hp.init("mindspore").membership()
    ms.set_auto_parallel_context(parallel_mode="data_parallel", gradients_mean=True)
    place = {"rank": rank, "world_size": world_size}
    for name, options in (("replicas", {}), ("deduplicated", {"remove_redundancy": True, "format": "safetensors"})):
        train(build(), 2, saving(root / name / f"rank_{rank}", **options), fail_after=9, **place)

    state = build(seed=rank + 1)
    with hp.Checkpointer(root / "alone") as checkpoints:
        step = checkpoints.resume(state).step
    (root / f"losses-{rank}.json").write_text(json.dumps(train(state, 3, step=step, **place)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
