"""JAX jobs survive faults, under a supervisor and in process."""

import sys

from hyperpar.testing import run_ranks
from tests.support.jobs import TRAINER, check_survives_faults, check_weights, steps
from tests.support.replanned import check_replans


def test_faults_leave_the_weights_of_an_unbroken_run(tmp_path):
    check_survives_faults(tmp_path, "jax")


def test_in_process(tmp_path):
    command = [sys.executable, TRAINER, "jax", tmp_path, "12", "--in-process", "raise:2:4", "raise:0:9"]
    assert [output.split()[-1] for output in run_ranks(command, 3, timeout=200)] == ["0", "1", "2"]
    assert len({start for *_, start in steps(tmp_path)}) == 3
    check_weights(tmp_path, 12)


def test_a_job_replans_when_it_loses_a_worker(tmp_path):
    check_replans(tmp_path, "jax")
