"""The signals that ask a supervisor to stop its node."""

import signal

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class StopRequest:
    """Notes the stop signals that this process receives, for the supervisor's loop to act on.

    Attributes:
        signal_number: The latest one, or None if none has come.
        is_repeated: Whether more than one has come, which means that the workers get no time to save.
    """

    def __init__(self) -> None:
        self.signal_number: int | None = None
        self.is_repeated = False

    @property
    def has_come(self) -> bool:
        """Whether this node has been asked to stop."""
        return self.signal_number is not None

    @property
    def signal_for_workers(self) -> int:
        """The signal with which to ask the workers to stop. Ctrl-C reaches them as itself."""
        if self.signal_number == signal.SIGINT:
            return signal.SIGINT
        return signal.SIGTERM

    def listen(self) -> None:
        """Installs the signal handlers."""
        for number in STOP_SIGNALS:
            is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not is_under_nohup:
                signal.signal(number, self._on_signal)

    def _on_signal(self, number: int, frame: object) -> None:
        self.is_repeated = self.has_come
        self.signal_number = number
