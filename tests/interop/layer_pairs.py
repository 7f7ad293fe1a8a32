"""Helps to compare a model with its twin in PyTorch."""

import numpy as np
import torch

import hyperpar as hp

TOLERANCE = {"rtol": 1e-4, "atol": 1e-4}


def randomised(module):
    """Norms start as ones and zeros, which would hide a mix-up."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            values = torch.rand(tensor.shape, generator=generator)
            tensor.copy_(values + 0.5 if name.endswith("running_var") else values - 0.5)
    return module.eval()


def inputs(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


def load(path, state, rules="auto", **options):
    """Also returns the report."""
    reports = []
    return hp.load(path, state, rules=rules, on_report=reports.append, **options), reports[0]


def assert_holds(path, module):
    """The checkpoint has exactly the module's tensors, apart from the counts that only PyTorch keeps."""
    stored = hp.read(path)
    expected = {name: tensor for name, tensor in module.state_dict().items() if "num_batches_tracked" not in name}
    assert sorted(stored) == sorted(expected)
    for name, tensor in expected.items():
        np.testing.assert_array_equal(stored[name], tensor.numpy(), err_msg=name, strict=True)
