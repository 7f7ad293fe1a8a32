"""Holds a notice of pre-emption back until the training loop has saved."""

import os
import signal
import threading
from types import FrameType
from typing import Any


class NoticeListener:
    """One Checkpointer's ear for notices. It uses no collective.

    Args:
        is_enabled: If false, no method touches a signal.
        expects_polls: Whether the Checkpointer's arguments show that the loop calls `maybe_save`.

    Attributes:
        notice: The number of the signal that has come and has not been answered, or 0.
    """

    def __init__(self, *, is_enabled: bool, expects_polls: bool) -> None:
        self.notice = 0
        self._is_enabled = is_enabled
        self._expects_polls = expects_polls
        self._previous: Any = None
        self._owner: int | None = None

    def listen(self) -> None:
        """Starts or goes on listening. Call it before any work that a notice should not cut short."""
        if self._owner is not None:
            self.poll()

    def poll(self) -> None:
        """As `listen`, for a caller that will look at `notice` and answer it with a save."""
        if self._is_enabled and self._owner is None and threading.current_thread() is threading.main_thread():
            self._owner = os.getpid()
            self._previous = signal.signal(signal.SIGTERM, self._handle) or signal.SIG_DFL

    def note_save(self) -> None:
        """Call it once a save has been committed, or handed to its thread."""
        self.listen()

    def answer(self, notice: int, *, exits: bool) -> None:
        """Call it on every rank once the save that a notice asked for is durable.

        Raises:
            SystemExit: If `exits` is true.
        """
        self.notice = 0
        if exits:
            raise SystemExit(128 + notice)

    def stop(self) -> None:
        """Puts the earlier handler back, and gives it a signal that arrived too late to be acted on."""
        if self._owner is None or threading.current_thread() is not threading.main_thread():
            return
        if signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, self._previous)
        self._owner = None
        if self.notice:
            self.notice = 0
            signal.raise_signal(signal.SIGTERM)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.notice = number
        if os.getpid() != self._owner:  # a forked worker, which has nothing to save
            signal.signal(number, self._previous)
            signal.raise_signal(number)
