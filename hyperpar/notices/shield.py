"""A helper's side: the shield, which makes it sit through notices while its rank may still need it.

The shield is a set of handlers, and not a signal mask, so a program that the helper runs does not inherit it. The rank
raises and lowers it with two signals, and sees that it is up from the helper's having a handler for `LOWER`.
"""

import _thread
import os
import signal
import sys
import time
from dataclasses import dataclass
from types import FrameType

from hyperpar.notices import handlers
from hyperpar.notices.signals import NOTICES, blocked, is_running

IS_AVAILABLE = sys.platform == "linux"
"""Only Linux has real-time signals, and shows one process the handlers of another."""

RAISE: int = signal.SIGURG if IS_AVAILABLE else 0
"""Asks a helper to raise its shield. A process that does not expect this signal ignores it."""

LOWER: int = signal.SIGRTMIN + 8 if IS_AVAILABLE else 0
"""Asks a helper to lower its shield. It would end a process that does not expect it."""

_WATCH_SECONDS = 0.1


@dataclass
class _Shield:
    is_up: bool = False
    held_notice: int = 0


_shield = _Shield()


def raise_now() -> None:
    """Raises the shield. A notice other than SIGTERM that the program handles or ignores is left to it."""
    if handlers.has_taken_any() or _shield.is_up:
        return
    _shield.is_up = True
    signal.signal(LOWER, _on_lower)
    with blocked(NOTICES):
        for number in NOTICES:
            if number == signal.SIGTERM or handlers.is_free(number):
                handlers.take(number, _on_notice)
        handlers.prepare_frameworks()
        # The parent may have terminated this process as it started, or just now, and that SIGTERM must not be held.
        if LOWER in signal.sigpending() or not _shield.is_up:
            _come_down()


def lower() -> None:
    """Gives the notices their usual effect again, and forgets one that was held."""
    if _shield.is_up:
        _come_down()


def _come_down() -> None:
    handlers.give_back()
    signal.signal(LOWER, signal.SIG_IGN)
    _shield.is_up = False
    _shield.held_notice = 0


def _on_lower(number: int, frame: FrameType | None) -> None:
    if not _shield.is_up:
        return
    # Until the handlers are given back, another notice may still be held.
    handlers.give_back()
    notice = _shield.held_notice
    _come_down()
    _release(notice)


def _on_notice(number: int, frame: FrameType | None) -> None:
    is_first = not _shield.held_notice
    if is_first:
        _shield.held_notice = number
    if not _shield.is_up:  # the request to lower the shield has interrupted this handler
        _shield.held_notice = 0
        _release(number)
    elif is_first:
        # `threading` takes locks, which the code that this handler has interrupted may hold.
        _thread.start_new_thread(_end_with_parent, ())


def _release(notice: int) -> None:
    """Lets a notice that was held, if there is one, have its usual effect."""
    import multiprocessing

    # A parent ends its daemons as it exits, and a loader takes any other end of a worker for a failure. But a parent
    # waits for its other children, and may count on the notice to end them.
    if notice and not multiprocessing.current_process().daemon:
        signal.raise_signal(notice)


def _end_with_parent() -> None:
    """The notice would have ended this process, so it must not be left behind if its parent dies."""
    import multiprocessing

    while True:
        parent = multiprocessing.parent_process()
        if parent is not None and parent.pid is not None and not is_running(parent.pid):
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(_WATCH_SECONDS)
