"""A net whose Parameters have all sorts of names, and the calls with which a program opens an export."""

import json

import mindspore as ms
import numpy as np
import xxhash
from mindspore import nn


class Net(nn.Cell):
    def __init__(self, seed):
        super().__init__()
        self.scale = ms.Parameter(ms.Tensor([1.0, 1.0, 1.0]), name="gain")
        self.layers = nn.CellList()
        self.layers.append(nn.Dense(3, 3))
        self.norm = nn.BatchNorm1d(3)
        self.head = nn.SequentialCell(nn.Dense(3, 3), nn.Dense(3, 3))
        self.head[1].weight = self.head[0].weight
        self.head[0].bias.requires_grad = False
        random = np.random.default_rng(seed)
        for parameter in self.get_parameters():
            parameter.set_data(ms.Tensor(random.uniform(0.1, 1, parameter.shape).astype("float32")))

    def construct(self, x):
        return self.head(self.norm(self.layers[0](x * self.scale)))


def train(model, optimizer, steps):
    """Returns the losses, and last the output with the norm's own statistics."""
    model.set_train()
    gradients_of = ms.value_and_grad(lambda x: ((model(x) - x) ** 2).mean(), None, optimizer.parameters)
    losses = []
    for step in steps:
        inputs = ms.Tensor(np.random.default_rng(step).normal(size=(4, 3)).astype("float32"))
        loss, gradients = gradients_of(inputs)
        optimizer(gradients)
        losses.append(float(loss))
    return [*losses, float(model.set_train(False)(inputs).sum())]


def load_into(loaded, *cells):
    for cell in cells:
        not_loaded, _ = ms.load_param_into_net(cell, loaded, strict_load=False)
        assert not_loaded == []
        assert {parameter.name for parameter in cell.get_parameters()} <= loaded.keys()


def parameters_of(loaded):
    return {
        name: own if isinstance(own, str) else (own.shape, own.dtype, own.asnumpy().ravel().tolist())
        for name, own in loaded.items()
    }


def forget(checkpoint, *fields):
    """Takes fields that earlier releases did not write out of a manifest."""
    path = checkpoint / "hyperpar-manifest.json"
    body = json.dumps({key: own for key, own in json.loads(path.read_text())["body"].items() if key not in fields})
    checksum = xxhash.xxh3_64_hexdigest(body.encode())
    path.write_text(f'{{"format": "hyperpar", "version": 2, "checksum": "{checksum}", "body": {body}}}')
