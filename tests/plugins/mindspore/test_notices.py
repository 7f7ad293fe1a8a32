"""A notice that reaches a dataset's workers and the scheduler too still ends in a save."""

import signal

from tests.support.noticed import SCRIPT, Job, supervised


def test_worker_processes_that_start_before_the_checkpointer_and_after(tmp_path):
    with supervised(tmp_path, "mindspore", "--early", ranks=2) as job:
        job.give_notice(signal.SIGTERM, signal.SIGHUP).ends_with(143).check_saved()


def test_worker_threads_do_not_take_sigterm_from_the_rank(tmp_path):
    with Job(tmp_path, SCRIPT, "mindspore", tmp_path, "--method", "threads") as job:
        job.give_notice(signal.SIGTERM).ends_with(143).check_saved()
