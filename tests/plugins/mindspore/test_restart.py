"""MindSpore jobs survive faults under a supervisor, which is also where an in-process restart is left to."""

from tests.support.jobs import TRAINER, Node, check_survives_faults, check_weights
from tests.support.replanned import check_replans


def test_faults_leave_the_weights_of_an_unbroken_run(tmp_path):
    check_survives_faults(tmp_path, "mindspore", ranks=2)


def test_a_wrapper_leaves_the_restart_to_the_launcher(tmp_path):
    script = [TRAINER, "mindspore", tmp_path, 6, "--in-process", "raise:1:4"]
    with Node(tmp_path, "--platform", "mindspore", "--nproc-per-node", 2, *script) as node:
        assert "cannot restart in process" in node.ends_with(0).console
    check_weights(tmp_path, 6)


def test_a_job_replans_when_it_loses_a_worker(tmp_path):
    check_replans(tmp_path, "mindspore")
