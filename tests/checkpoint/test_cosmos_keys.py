"""Under Cosmos names, a key of the state may hold anything that a file can, and not only a dict."""

import numpy as np
import pytest

import hyperpar as hp
from hyperpar.checkpoint.naming import CosmosNaming
from tests.support.growth import described
from tests.support.world import run_world


def checkpointer(path, size):
    return hp.Checkpointer(path, naming=CosmosNaming(hp.get_platform(), hp.ProcessGroupConfig.flat(tp=size)))


@pytest.mark.parametrize(("saving", "loading"), [(1, 1), (2, 2), (2, 1)])
def test_a_bare_value_or_tensor_comes_back(tmp_path, saving, loading):
    shared = {"model": {"tensor": np.ones(2)}, "unset": None, "scaler": {}}
    saved = shared | {"epoch": 3, "losses": [0.5], "counts": {1: 2}, "best": np.ones(2), "history": [np.ones(1)]}

    def save(rank):
        with checkpointer(tmp_path, saving) as checkpoints:
            checkpoints.save(1, saved, wait=True)

    def resume(rank):
        fresh = shared | {"epoch": 0, "losses": [], "counts": {}, "best": np.zeros(2), "history": []}
        with checkpointer(tmp_path, loading) as checkpoints:
            state = checkpoints.resume(fresh).state
        # The files hold PyTorch's tensors, so a new one is PyTorch's if that is imported.
        return described(state | {"history": list(map(np.asarray, state["history"]))})

    run_world(saving, save)
    assert run_world(loading, resume) == [described(saved)] * loading
