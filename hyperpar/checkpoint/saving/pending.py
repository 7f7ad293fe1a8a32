"""The one asynchronous save that a process may have under way, and who hears how it ended."""

import atexit
import logging
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from hyperpar.checkpoint.saving.background import BackgroundSave
from hyperpar.checkpoint.saving.save import Save
from hyperpar.checkpoint.saving.snapshot import Staging
from hyperpar.errors import HyperparError
from hyperpar.platform import lifecycle
from hyperpar.platform.collectives import Collectives
from hyperpar.platform.registry import job_platform

_log = logging.getLogger("hyperpar")


class PendingSave:
    """What `save_async` returns."""

    def __init__(self, background: BackgroundSave) -> None:
        self._background: BackgroundSave | None = background
        self._failure: Exception | None = None

    @lifecycle.slow_work()
    def result(self) -> None:
        """Returns once the checkpoint is durable, or raises on every rank. Every rank calls it."""
        self._settle(BackgroundSave.finish)
        if self._failure is not None:
            raise self._failure

    def _settle(self, finish: Callable[[BackgroundSave], None]) -> None:
        if (background := self._background) is None:
            return
        try:
            finish(background)
        except HyperparError as error:
            self._failure = type(error)(f"the background save to {background.location} failed: {error}")
        except Exception as error:
            self._failure = error
        self._background = _process.pending = None


class _Process:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.pending: PendingSave | None = None
        self.staging = Staging()
        self.watches_exit = self.lost_a_save = False


_process = _Process()


@lifecycle.slow_work()
def start_in_background(save: Save) -> PendingSave:
    pending = _process.pending = PendingSave(BackgroundSave(save, _process.staging))
    if not threading.main_thread().is_alive():  # called from an exit handler, so nothing would wait for it
        pending.result()
    elif not _process.watches_exit:
        # Unlike atexit, this runs while thread pools still take work, and in multiprocessing's children too.
        threading._register_atexit(_finish_at_exit)  # type: ignore[attr-defined]
        _process.watches_exit = True
    return pending


def job_ranks() -> Collectives:
    return Collectives(job_platform())


def settled_ranks() -> Collectives:
    """Every save and load starts here."""
    finish()
    return job_ranks()


def finish() -> None:
    """Collective. Waits for the save under way, if any, and raises its failure."""
    if _process.pending is not None:
        _process.pending.result()


def finish_after_crash() -> None:
    """Gives the save under way a chance to commit, with no collective. Its failure must not hide the crash."""
    if failure := _finish_alone(crashed=True):
        _log.error("%s", failure)


def is_ready_to_finish() -> bool:
    """Whether a save is pending that this rank would not have to wait for."""
    background = None if _process.pending is None else _process.pending._background
    return background is not None and background.is_idle


def _finish_alone(crashed: bool) -> Exception | None:
    if (pending := _process.pending) is None:
        return None
    pending._settle(lambda background: background.finish_alone(crashed=crashed))
    return pending._failure


def _settle(crashed: bool) -> None:
    if crashed:
        finish_after_crash()
    elif failure := _finish_alone(crashed=False):
        raise failure


def _finish_at_exit() -> None:
    if failure := _finish_alone(crashed=hasattr(sys, "last_value")):
        print(f"hyperpar: {failure}", file=sys.stderr)
        _process.lost_a_save = True
        multiprocessing = sys.modules.get("multiprocessing")
        if multiprocessing is not None and multiprocessing.parent_process() is not None:
            _exit_with_failure()  # a forked child runs no exit handlers


def _exit_with_failure() -> None:
    """An exit handler has no other way to set the status. Registered on import, so that later handlers run first."""
    if _process.lost_a_save:
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        os._exit(1)


lifecycle.settlers.append(_settle)
atexit.register(_exit_with_failure)
os.register_at_fork(after_in_child=_process.reset)  # a data loader's worker has no part in its parent's save
