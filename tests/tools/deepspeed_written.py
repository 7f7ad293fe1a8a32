"""Has DeepSpeed write its runs once, for all the tests that read them. Import the fixtures that you need."""

import shutil
import sys
from functools import cache
from pathlib import Path

import pytest
import torch

import hyperpar as hp
from hyperpar.testing import run_ranks
from tests.tools.deepspeed_model import SAVED_STEP, Model, make_optimizer, make_scheduler

HERE = Path(__file__).parent
TAG = f"global_step{SAVED_STEP}"


def run_job(name, root, rank_count, *arguments):
    (root / "home").mkdir(parents=True)
    # DeepSpeed and its compilers keep their caches under the home directory.
    environment = {"DS_ACCELERATOR": "cpu", "HOME": str(root / "home"), "PYTHONWARNINGS": "ignore"}
    run_ranks([sys.executable, HERE / name, root, *arguments], rank_count, timeout=280, env=environment)


@cache  # pytest makes a separate fixture for each module that imports it
def write_runs(root):
    run_job("job_deepspeed_runs.py", root, 3)
    return root


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    """A directory with a run of each kind. Beside each, a `.pt` file has what DeepSpeed says of it."""
    return write_runs(tmp_path_factory.getbasetemp() / "deepspeed")


@pytest.fixture
def copy_of(runs, tmp_path):
    """Gives a run that the test may change."""
    return lambda name: Path(shutil.copytree(runs / name, tmp_path / name))


def expected_of(runs, name):
    return torch.load(runs / f"{name}.pt")


def fresh_state(name="adamw", dtype=torch.float32):
    model = Model(seed=1).to(dtype)
    optimizer = make_optimizer(name, model)
    return {"model": model, "optimizer": optimizer, "scheduler": make_scheduler(optimizer)}


def resume(directory, state, **options):
    with hp.Checkpointer(directory) as checkpoints:
        return checkpoints.resume(state, **options)
