"""Keeps track of the background saves of this process, so that none fails without someone hearing of it."""

import logging
import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress

from hyperpar.checkpoint.saving.background import BackgroundSave
from hyperpar.errors import HyperparError
from hyperpar.exiting import after_exit_handlers, has_crashed, is_exiting
from hyperpar.platform import lifecycle

_log = logging.getLogger("hyperpar")


class Pending:
    """A background save, from its start until the program has heard how it ended.

    Attributes:
        background: The save; None once its end is known.
        ranks: The ranks that make it.
        home: The directory that it may change. For a step of a run, that is the whole run.
        caller: The thread that began it.
        failure: Why it failed, once that is known.
    """

    def __init__(self, background: BackgroundSave, home: str, owner: object) -> None:
        self.background: BackgroundSave | None = background
        self.ranks = background.agreed.ranks
        self.home = home
        self.caller = threading.current_thread()
        self.failure: Exception | None = None
        self._owner = weakref.ref(owner)

    def is_abandoned(self) -> bool:
        """Whether the program has dropped the saver that would raise its failure. It is collective while the job is up.

        The ranks may collect their garbage at different times, and must still give the same answer.
        """
        is_dropped = self._owner() is None
        if self.ranks.platform.membership() is None:
            return is_dropped
        return all(self.ranks.gather(b"dropped" if is_dropped else b""))

    def settle(self) -> None:
        """Finds out how the save ended, together with its other ranks. A failure is kept, not raised."""
        self._settle(BackgroundSave.finish)

    def settle_alone(self, *, crashed: bool) -> None:
        self._settle(lambda background: background.finish_alone(crashed=crashed))

    def take_failure(self) -> Exception | None:
        """The failure of a settled save, if it had one. The caller now has to report it."""
        with suppress(ValueError):
            _process.pending.remove(self)
        return self.failure

    def _settle(self, finish: Callable[[BackgroundSave], None]) -> None:
        background = self.background
        if background is None:
            return
        try:
            finish(background)
        except HyperparError as error:
            self.failure = type(error)(f"the background save to {background.agreed.writer.location} failed: {error}")
        except Exception as error:
            self.failure = error
        self.background = None
        if self.failure is None:
            self.take_failure()


class PendingSave:
    """A save that is being written in the background. `save_async` returns one."""

    def __init__(self, _pending: Pending) -> None:
        self._pending = _pending

    @lifecycle.slow_work()
    def result(self) -> None:
        """Waits until the checkpoint is durable. Every rank that saved calls it.

        Raises:
            HyperparError: On every rank, if the save failed on any.
        """
        self._pending.settle()
        failure = self._pending.take_failure()
        if failure is not None:
            raise failure


class _Process:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.pending: list[Pending] = []
        self.watches_exit = False
        self.watched_threads: set[threading.Thread] = set()
        self.has_lost_a_save = False


_process = _Process()


def pending_saves() -> list[Pending]:
    """The saves that are under way, or have failed unheard, oldest first."""
    return list(_process.pending)


def start(background: BackgroundSave, home: str, owner: object) -> Pending:
    """Starts a save's thread, and sees that the process does not end before the save has."""
    pending = Pending(background, home, owner)
    background.start()
    _process.pending.append(pending)
    if not _process.watches_exit:
        _process.watches_exit = True
        after_exit_handlers(_finish_last)
        # Unlike atexit, this runs while thread pools still take work, and in multiprocessing's children too.
        with suppress(RuntimeError):  # the exit has begun
            threading._register_atexit(_finish_at_exit)  # type: ignore[attr-defined]
    if is_exiting() and not _finish_after_thread(pending.caller):
        # This is an exit handler, and the next one may take away what the save needs.
        background.wait_until_decided()
    return pending


def leave(saves: list[Pending], *, crashed: bool) -> None:
    """Gives saves a chance to commit as a rank leaves its training. It uses no collective.

    Raises:
        Exception: The first failure, unless the rank has crashed, since it would hide the crash. The rest are logged.
    """
    failures = _failures_of(saves, crashed)
    raised = None if crashed or not failures else failures.pop(0)
    for failure in failures:
        _log.error("%s", failure)
    if raised is not None:
        raise raised


def _failures_of(saves: list[Pending], crashed: bool) -> list[Exception]:
    failures = []
    for pending in saves:
        pending.settle_alone(crashed=crashed)
        failure = pending.take_failure()
        if failure is not None:
            failures.append(failure)
    return failures


def _finish_at_exit() -> None:
    """The main thread has ended. The exit handlers have yet to run."""
    _report([pending for pending in pending_saves() if not _finish_after_thread(pending.caller)])


def _finish_after_thread(caller: threading.Thread) -> bool:
    """If Python is waiting for a thread to end, leaves its saves to it until then. Returns whether that is so."""
    if caller is threading.main_thread() or caller.daemon or not caller.is_alive():
        return False

    def finish() -> None:
        caller.join()
        _report([pending for pending in pending_saves() if pending.caller is caller])

    if caller not in _process.watched_threads:
        try:
            threading.Thread(target=finish, name="hyperpar-exit").start()
        except RuntimeError:  # the first releases of Python 3.12 start no thread now
            return False
        _process.watched_threads.add(caller)
    return True


def _finish_last() -> None:
    """Ending the process is the only way to set its status now, so every exit handler has had its turn first."""
    _report(pending_saves())
    if _process.has_lost_a_save:
        _exit_with_failure()


def _report(saves: list[Pending]) -> None:
    """Waits for saves about which the program will never ask."""
    failures = _failures_of(saves, has_crashed())
    if not failures:
        return
    for failure in failures:
        print(f"hyperpar: {failure}", file=sys.stderr)
    _process.has_lost_a_save = True
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is not None and multiprocessing.parent_process() is not None:
        _exit_with_failure()  # a forked child runs no exit handlers


def _exit_with_failure() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(1)


lifecycle.settlers.append(lambda crashed: leave(pending_saves(), crashed=crashed))
os.register_at_fork(after_in_child=_process.reset)  # a data loader's worker has no part in its parent's save
