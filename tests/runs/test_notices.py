"""What a Checkpointer does with a notice of pre-emption, with no framework and no launcher."""

import faulthandler
import os
import signal
import threading

import numpy as np
import pytest

import hyperpar as hp
from hyperpar.formats.native.manifest import MANIFEST_NAME
from tests.support.noticed import run_script
from tests.support.shards import rows
from tests.support.world import run_world

NOTICES = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)


def state_at(step, rank=0, size=1):
    return {"w": rows(np.full((6, 2), step), rank, size)}


def steps_in(folder):
    return sorted(int(path.parent.name[5:]) for path in folder.glob(f"step_*/{MANIFEST_NAME}"))


def dispositions():
    return [signal.getsignal(number) for number in NOTICES]


class Interrupted:
    """Gets a notice while it is being saved or loaded."""

    def state_dict(self):
        signal.raise_signal(signal.SIGTERM)
        return {"w": np.ones(2)}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize(
    ("number", "check_every", "last"), [*((number, 1, 3) for number in NOTICES), (signal.SIGTERM, 4, 4)]
)
def test_a_notice_on_one_rank_saves_and_stops_all_at_one_step(tmp_path, number, check_every, last):
    def job(rank):
        try:
            with hp.Checkpointer(tmp_path, check_every=check_every) as checkpoints:
                for step in range(1, 9):
                    if (rank, step) == (1, 3):
                        signal.raise_signal(number)
                    checkpoints.maybe_save(step, state_at(step, rank, 3))
        except SystemExit as stop:
            return step, stop.code, dispositions()

    assert run_world(3, job) == [(last, 128 + number, [signal.SIG_DFL] * 4)] * 3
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


def test_notices_that_follow_the_first_change_nothing(tmp_path):
    def job(rank):
        with hp.Checkpointer(tmp_path, on_sigterm="continue") as checkpoints:
            for number in NOTICES * 2:
                signal.raise_signal(number)
            saved = [checkpoints.maybe_save(1, {"model": Interrupted()})]
            signal.raise_signal(signal.SIGUSR1)
            saved.append(checkpoints.maybe_save(2, {}))
        return saved

    assert run_world(1, job) == [[True, False]]


def test_a_notice_during_resume_is_answered_at_the_first_step(tmp_path):
    def job(rank):
        with hp.Checkpointer(tmp_path) as checkpoints:
            checkpoints.save(5, {"model": {"w": np.ones(2)}})
        with pytest.raises(SystemExit, match="143"), hp.Checkpointer(tmp_path) as checkpoints:  # noqa: PT012
            checkpoints.resume({"model": Interrupted()})
            checkpoints.maybe_save(6, {})

    run_world(1, job)
    assert steps_in(tmp_path) == [5, 6]


def test_a_notice_during_a_regular_save_is_answered_at_the_next_step(tmp_path):
    def job(rank):
        with pytest.raises(SystemExit, match="143"), hp.Checkpointer(tmp_path, every_steps=2) as checkpoints:  # noqa: PT012
            for step in range(1, 9):
                checkpoints.maybe_save(step, {"model": Interrupted()})

    run_world(1, job)
    assert steps_in(tmp_path) == [2, 3]


def test_each_checkpointer_of_a_loop_saves(tmp_path):
    def job(rank):
        with (
            hp.Checkpointer(tmp_path / "average", on_sigterm="continue") as first,
            hp.Checkpointer(tmp_path / "model", on_sigterm="continue") as second,
        ):
            for step in (1, 2, 3):
                if step == 2:
                    signal.raise_signal(signal.SIGUSR2)
                first.maybe_save(step, {})
                second.maybe_save(step, {})
        return dispositions()

    assert run_world(1, job) == [[signal.SIG_DFL] * 4]
    assert steps_in(tmp_path / "average") == steps_in(tmp_path / "model") == [2]


def test_a_loop_may_make_a_checkpointer_for_each_step(tmp_path):
    def job(rank):
        with pytest.raises(SystemExit, match="143"):  # noqa: PT012
            for step in (1, 2, 3):
                hp.Checkpointer(tmp_path).maybe_save(step, {})
                signal.raise_signal(signal.SIGTERM)

    run_world(1, job)
    assert steps_in(tmp_path) == [2]


def test_a_program_that_catches_the_exit_still_hears_notices(tmp_path):
    def job(rank):
        for step in (1, 2):
            checkpoints = hp.Checkpointer(tmp_path)
            signal.raise_signal(signal.SIGTERM)
            with pytest.raises(SystemExit, match="143"):
                checkpoints.maybe_save(step, {})

    run_world(1, job)
    assert steps_in(tmp_path) == [1, 2]


def test_a_loop_on_another_thread_saves(tmp_path):
    def job(rank):
        with hp.Checkpointer(tmp_path, on_sigterm="continue") as checkpoints:
            signal.raise_signal(signal.SIGTERM)
            loop = threading.Thread(target=checkpoints.maybe_save, args=(1, {}))
            loop.start()
            loop.join()

    run_world(1, job)
    assert steps_in(tmp_path) == [1]


def test_signals_are_left_alone_when_asked_and_once_a_checkpointer_is_dropped(tmp_path):
    def job(rank):
        with hp.Checkpointer(tmp_path, on_sigterm=None) as checkpoints:
            checkpoints.resume({})
            checkpoints.save(1, {})
            checkpoints.maybe_save(2, {})
            found = dispositions()
        hp.Checkpointer(tmp_path).resume({})
        return found + dispositions()

    assert run_world(1, job) == [[signal.SIG_DFL] * 8]


def test_the_programs_own_handlers_stay_and_are_reported(tmp_path, caplog):
    def job(rank):
        heard = []
        signal.signal(signal.SIGUSR1, lambda *_: heard.append("SIGUSR1"))
        with open(tmp_path / "stacks", "w") as stacks:
            with hp.Checkpointer(tmp_path) as checkpoints:
                faulthandler.register(signal.SIGUSR2, stacks)
                signal.signal(signal.SIGHUP, lambda *_: heard.append("SIGHUP"))
                for step, number in enumerate(NOTICES[1:]):
                    signal.raise_signal(number)
                    assert not checkpoints.maybe_save(step, {})
            signal.raise_signal(signal.SIGHUP)
            signal.raise_signal(signal.SIGUSR2)
        return heard, caplog.messages

    ((heard, messages),) = run_world(1, job)
    assert heard == ["SIGUSR1", "SIGHUP", "SIGHUP"]
    assert (tmp_path / "stacks").read_text().count("in job") == 2
    assert messages == ["SIGUSR1 or SIGUSR2 or SIGHUP will not lead to a save, since the program handles or ignores it"]


@pytest.mark.parametrize("is_installed_first", [True, False])
def test_the_programs_handler_of_sigterm_runs_after_the_save(tmp_path, is_installed_first):
    def job(rank):
        seen = []

        def install():
            signal.signal(signal.SIGTERM, lambda *_: seen.append(steps_in(tmp_path)))

        if is_installed_first:
            install()
        with pytest.raises(SystemExit, match="143"), hp.Checkpointer(tmp_path) as checkpoints:  # noqa: PT012
            if not is_installed_first:
                install()
            checkpoints.maybe_save(1, {})
            signal.raise_signal(signal.SIGTERM)
            checkpoints.maybe_save(2, {})
        signal.raise_signal(signal.SIGTERM)
        return seen

    assert run_world(1, job) == [[[2], [2]]]


def test_a_program_that_handles_sigterm_and_saves_by_itself_is_left_to_it(tmp_path):
    def job(rank):
        heard = []
        signal.signal(signal.SIGTERM, lambda *_: heard.append(True))
        with hp.Checkpointer(tmp_path) as checkpoints:
            checkpoints.save(1, {})
            os.kill(os.getpid(), signal.SIGTERM)
            assert heard
            checkpoints.save(2, {})
        return heard

    assert run_world(1, job) == [[True]]
    assert steps_in(tmp_path) == [1, 2]


SAVE = "save(1, {'w': np.ones(2**23)})"
ONLY_SAVES = {
    "while a save is pending": f"run = hp.Checkpointer('run'); run.{SAVE}; notice()",
    "after dropping the Checkpointer": f"hp.Checkpointer('run').{SAVE}; notice()",
    "before the first save": f"run = hp.Checkpointer('run'); notice(); run.{SAVE}",
    "with an interval, which suggests that maybe_save will come": (
        f"run = hp.Checkpointer('run', every_steps=5); run.{SAVE}; hp.runs.notices._PATIENCE_SECONDS = 0.2; notice()"
    ),
}


@pytest.mark.parametrize("code", ONLY_SAVES.values(), ids=ONLY_SAVES)
def test_a_loop_that_only_saves_ends_once_its_save_is_complete(tmp_path, code):
    ended = run_script(tmp_path, f"def notice(): signal.raise_signal(signal.SIGTERM)\n{code}\ntime.sleep(600)")
    assert ended.returncode == -signal.SIGTERM, ended.stderr
    assert ended.stderr.count("Call maybe_save(step, state) after every step") == 1
    assert hp.read(tmp_path / "run")["w"].sum() == 2**23


def test_a_notice_after_the_last_step_is_not_swallowed(tmp_path):
    code = "with hp.Checkpointer('run') as run: run.maybe_save(1, {}); signal.raise_signal(signal.SIGUSR1)"
    assert run_script(tmp_path, code).returncode == -signal.SIGUSR1


def test_a_rank_whose_torchrun_has_died_saves_and_ends(tmp_path):
    code = """
    os.environ["TORCHELASTIC_RUN_ID"] = "job"
    launcher = os.getpid()
    if os.fork():
        time.sleep(600)
    with hp.Checkpointer("run") as run:
        run.maybe_save(1, {})
        os.kill(launcher, signal.SIGUSR1)
        while os.getppid() == launcher:
            time.sleep(0.01)
        run.maybe_save(2, {})
        print("went on")
    """
    assert run_script(tmp_path, code).stdout == ""
    assert steps_in(tmp_path / "run") == [2]
