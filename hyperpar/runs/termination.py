"""Holds SIGTERM back until the training loop has saved."""

import os
import signal
import threading
from types import FrameType
from typing import Any


class TerminationListener:
    """Notes SIGTERM in `received`, from `listen` until `stop`."""

    def __init__(self) -> None:
        self.received = False
        self._previous: Any = None
        self._owner: int | None = None

    def listen(self) -> None:
        """Python allows this on the main thread only; elsewhere SIGTERM keeps its usual effect."""
        if self._owner is None and threading.current_thread() is threading.main_thread():
            self._owner = os.getpid()
            self._previous = signal.signal(signal.SIGTERM, self._handle) or signal.SIG_DFL

    def stop(self) -> None:
        """Puts the earlier handler back, and gives it a signal that arrived too late to be acted on."""
        if self._owner is None or threading.current_thread() is not threading.main_thread():
            return
        if signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, self._previous)
        self._owner = None
        if self.received:
            self.received = False
            signal.raise_signal(signal.SIGTERM)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.received = True
        if os.getpid() != self._owner:  # a forked worker, which has nothing to save
            signal.signal(number, self._previous)
            signal.raise_signal(number)
