"""A notice that reaches a DataLoader's workers too still ends in a save."""

import os
import signal

import pytest

from hyperpar.testing.processes import free_port
from hyperpar_torch.rendezvous import serve
from tests.support.noticed import SCRIPT, Job, supervised


def test_under_hyperpar_run(tmp_path):
    with supervised(tmp_path, "torch", ranks=2) as job:
        job.give_notice(signal.SIGTERM).ends_with(143).check_saved()


@pytest.mark.parametrize(
    ("number", "options"),
    [
        (signal.SIGUSR1, "--early --no-init --persistent --sharing file_system"),
        (signal.SIGTERM, "--method spawn --workers 1 --persistent"),
    ],
)
def test_under_plain_python(tmp_path, number, options):
    with Job(tmp_path, SCRIPT, "torch", tmp_path, *options.split()) as job:
        job.give_notice(number).ends_with(128 + number).check_saved()


def test_under_torchrun_which_signals_each_ranks_whole_group(tmp_path, monkeypatch):
    # torchrun's own stores would listen on every interface, so this test and rank 0 serve them.
    port = free_port()
    serve("127.0.0.1", port, os.getpid())
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    meeting = f"--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{port} --rdzv-conf is_host=0 --local-addr 127.0.0.1"
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", 2, *meeting.split()]
    with Job(tmp_path, *torchrun, SCRIPT, "torch", tmp_path, ranks=2) as job:
        job.give_notice(signal.SIGTERM, to_all=False).ends_with(1).check_saved()
