"""`jax.distributed` installs a handler of SIGTERM that only takes note. It must not swallow a notice."""

import signal
import sys

import pytest

import hyperpar as hp
from hyperpar.testing import run_ranks
from tests.support.noticed import supervised

SCRIPT = """
import signal, sys, time
import hyperpar as hp

directory, moment = sys.argv[1:]

def notice_at(now):
    if now == moment and hp.get_platform("jax").get_rank() == 1:
        signal.raise_signal(signal.SIGTERM)

if moment == "after a resume, with the Checkpointer made first":
    run = hp.Checkpointer(directory, on_sigterm="continue")
    hp.init("jax")
else:
    hp.init("jax")
    notice_at("before the Checkpointer")
    run = hp.Checkpointer(directory, on_sigterm="continue")
with run:
    run.resume({"step": 0})
    notice_at("after a resume")
    notice_at("after a resume, with the Checkpointer made first")
    for step in range(1, 1000):
        run.maybe_save(step, {"step": step})
        if run.stop_requested:
            break
        time.sleep(0.02)
"""


@pytest.mark.parametrize(
    ("moment", "latest_step"),
    [("after a resume", 1), ("after a resume, with the Checkpointer made first", 1), ("before the Checkpointer", 999)],
)
def test_an_early_sigterm_is_answered(tmp_path, moment, latest_step):
    run_ranks([sys.executable, "-c", SCRIPT, tmp_path, moment], 2)
    assert 1 <= hp.read(tmp_path)["step"] <= latest_step


def test_a_loop_that_asks_jax_about_sigterm_and_calls_save_still_saves(tmp_path):
    code = """
import signal, sys, time
from jax.experimental import multihost_utils
import hyperpar as hp
hp.init("jax")
run = hp.Checkpointer(sys.argv[1])
run.save(0, {"step": 0})
signal.raise_signal(signal.SIGTERM)
step = 1
while not multihost_utils.reached_preemption_sync_point(step):
    step += 1
    time.sleep(0.02)
run.save(step, {"step": step})
"""
    with pytest.raises(hp.HyperparError, match="exit status -15"):
        run_ranks([sys.executable, "-c", code, tmp_path], 2)
    assert hp.read(tmp_path)["step"] > 0


def test_a_notice_to_every_process_under_hyperpar_run(tmp_path):
    with supervised(tmp_path, "jax", "--workers", 1, ranks=2) as job:
        job.give_notice(signal.SIGUSR1).ends_with(138).check_saved()


def test_a_rank_that_has_crashed_does_not_swallow_its_launchers_sigterm(tmp_path):
    code = """
import os, signal, sys, threading, time
import hyperpar as hp

def terminate_repeatedly():
    while True:
        time.sleep(1)
        os.kill(os.getpid(), signal.SIGTERM)

rank = hp.init("jax").get_rank()
with hp.Checkpointer(sys.argv[1]) as run:
    run.maybe_save(1, {})
    if rank == 1:
        time.sleep(600)
    # When the signals come, this rank waits, in JAX's exit handler, for a peer that never comes.
    threading.Thread(target=terminate_repeatedly, daemon=True).start()
    raise ValueError("a bug")
"""
    with pytest.raises(hp.HyperparError, match="exit status -15"):
        run_ranks([sys.executable, "-c", code, tmp_path], 2, timeout=40)
