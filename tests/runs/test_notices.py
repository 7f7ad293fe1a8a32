"""What a Checkpointer does with a notice of pre-emption, with no framework and no launcher."""

import signal

import numpy as np
import pytest

import hyperpar as hp
from hyperpar.formats.native.manifest import MANIFEST_NAME
from tests.support.shards import rows
from tests.support.world import run_world


def state_at(step, rank=0, size=1):
    return {"w": rows(np.full((6, 2), step), rank, size)}


def steps_in(folder):
    return sorted(int(path.parent.name[5:]) for path in folder.glob(f"step_*/{MANIFEST_NAME}"))


@pytest.mark.parametrize(("check_every", "last"), [(1, 3), (4, 4)])
def test_sigterm_on_one_rank_saves_and_stops_all_at_one_step(tmp_path, check_every, last):
    def job(rank):
        try:
            with hp.Checkpointer(tmp_path, check_every=check_every) as checkpoints:
                for step in range(1, 9):
                    if (rank, step) == (1, 3):
                        signal.raise_signal(signal.SIGTERM)
                    checkpoints.maybe_save(step, state_at(step, rank, 3))
        except SystemExit as stop:
            return step, stop.code, signal.getsignal(signal.SIGTERM)

    assert run_world(3, job) == [(last, 143, signal.SIG_DFL)] * 3
    assert steps_in(tmp_path) == [last]


def test_sigterm_may_be_left_to_the_loop_and_is_never_swallowed(tmp_path):
    def job(rank):
        heard = []
        signal.signal(signal.SIGTERM, lambda *_: heard.append("earlier handler"))
        with hp.Checkpointer(tmp_path, on_sigterm="continue") as checkpoints:
            checkpoints.maybe_save(1, {})
            signal.raise_signal(signal.SIGTERM)
            heard += [checkpoints.maybe_save(2, {}), checkpoints.stop_requested, checkpoints.maybe_save(3, {})]
            signal.raise_signal(signal.SIGTERM)
        return heard

    assert run_world(1, job) == [[True, True, False, "earlier handler"]]
