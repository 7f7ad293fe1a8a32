import shutil
import sys
from pathlib import Path

import pytest

import hyperpar as hp
from hyperpar.testing import run_ranks
from hyperpar.testing.processes import free_port

JOB = Path(__file__).with_name("job_launch.py")


def launch(*command):
    """Runs a launcher with a time limit, but without the variables that `run_ranks` gives to a rank."""
    names = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GLOO_SOCKET_IFNAME"]
    run_ranks(["env", *(part for name in names for part in ("-u", name)), *command], 1, timeout=240)


def finished(directory):
    return len(list(directory.glob("done-*")))


def test_each_launchers_variables_and_adoption(tmp_path):
    run_ranks([sys.executable, JOB, tmp_path, "variables"], 2, timeout=240)
    assert finished(tmp_path) == 2


def test_torchrun_with_a_restart(tmp_path):
    options = ["--nproc-per-node=2", "--max-restarts=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    launch(sys.executable, "-m", "torch.distributed.run", *options, "--local-addr=127.0.0.1", JOB, tmp_path, "torchrun")
    assert finished(tmp_path) == 2


@pytest.mark.skipif(shutil.which("mpirun") is None, reason="Open MPI's mpirun is not on PATH")
def test_mpirun(tmp_path):
    options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--mca", "oob_tcp_if_include", "lo"]
    launch("mpirun", *options, "-np", "2", sys.executable, JOB, tmp_path, "openmpi")
    assert finished(tmp_path) == 2


def test_the_job_outlasts_an_exit_handler_that_saves(tmp_path):
    run_ranks([sys.executable, "-m", "tests.support.exit_job", "torch", tmp_path], 2, timeout=240)
    assert hp.read(tmp_path)["rank"] == [0, 1]
