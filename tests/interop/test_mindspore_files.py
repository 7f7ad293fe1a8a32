"""A run that MindSpore's own `save_checkpoint` wrote continues in every framework."""

import mindspore as ms
import numpy as np
import pytest
import torch

import hyperpar as hp
from tests.interop.test_optimizers import SHAPES, STEPS, MindSpore, Optax, OtherMindSpore, Torch, arrays


@pytest.mark.parametrize("rule", ["adam", "adamw", "sgd"])
@pytest.mark.parametrize("source", [MindSpore, OtherMindSpore])
def test_the_next_update_matches(tmp_path, rule, source):
    original = source(rule, 0)
    for step in range(STEPS):
        original.update(arrays(10 + step))
    path = tmp_path / f"net-1_{STEPS}.ckpt"
    ms.save_checkpoint(ms.nn.TrainOneStepCell(*original.state.values()), str(path))
    expected = original.update(arrays(20))

    for target in (Torch, Optax, MindSpore, OtherMindSpore):
        by_run, by_flat_names = target(rule, 1), target(rule, 1)
        with hp.Checkpointer(tmp_path) as checkpoints:
            resumed = checkpoints.resume(by_run.state)
        assert resumed.step == STEPS
        by_run.state = resumed.state
        by_flat_names.state = hp.load(path, by_flat_names.state, rules=[hp.rules.Rename("^model", "")])
        for found in (by_run.update(arrays(20)), by_flat_names.update(arrays(20))):
            for name in SHAPES:
                np.testing.assert_allclose(found[name], expected[name], rtol=0, atol=1e-6)


def test_pytorchs_file_with_such_a_name_is_left_to_its_own_format(tmp_path):
    torch.save({"w": torch.ones(2)}, tmp_path / "model-3_100.ckpt")
    assert list(hp.read(tmp_path)) == ["w"]
