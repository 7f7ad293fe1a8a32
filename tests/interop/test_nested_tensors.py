"""A model that is only dicts and lists of tensors is described alike on every backend."""

import dataclasses
from collections import namedtuple

import jax
import numpy as np
import pytest

import hyperpar as hp
from hyperpar.testing.tensors import tensor_of

Pair = namedtuple("Pair", ["left", "right"])
NAMES = ["head", "blocks.0.bias", "blocks.1.left", "blocks.1.right.7", "host", "part"]


def nested(platform):
    def tensor(*shape):
        return tensor_of(platform, np.ones(shape, "float32"))

    return {
        "head": tensor(3, 2),
        "blocks": [{"bias": tensor(2), "absent": None}, Pair(tensor(), {7: tensor(1)})],
        "host": np.zeros(2, "int32"),
        "part": hp.Sharded(tensor(2), global_shape=(4,), offset=(2,)),
        "activation": len,
    }


@pytest.mark.parametrize("name", ["numpy", "torch", "jax", "mindspore"])
def test_names_and_layouts_are_those_of_numpy(name):
    pytest.importorskip(name)
    platform = hp.get_platform(name)
    model = nested(platform)
    assert [found for found, _ in platform.named_parameters(model)] == NAMES
    expected = hp.get_current_layout(nested(hp.get_platform("numpy")))
    assert list(expected["0"]) == NAMES
    assert hp.get_current_layout(model) == hp.get_global_layout(model) == expected


@pytest.mark.parametrize(("name", "layer"), [("torch", "Linear"), ("mindspore", "Dense")])
def test_a_dict_may_hold_models(name, layer):
    net = getattr(pytest.importorskip(name).nn, layer)(2, 3)
    layout = hp.get_global_layout({"actor": net, "tied": net.weight})
    assert list(layout["0"]) == ["actor.weight", "actor.bias"]


def test_a_programs_own_pytree_is_found_among_several_frameworks():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Model:
        weight: object

    hp.get_platform("torch")
    assert list(hp.get_current_layout(Model(jax.numpy.ones(2)))["0"]) == ["weight"]
