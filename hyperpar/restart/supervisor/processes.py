"""A child of the fork server, as the supervisor knows it."""

import os
import signal
from contextlib import suppress
from dataclasses import dataclass


@dataclass
class Process:
    """A process that leads a process group of its own. The `Spawner` keeps it up to date.

    Attributes:
        pid: Its id, which is also its group's.
        status: Its exit status, or minus the signal that ended it. None until it has ended.
        ended_at: When the supervisor learned of its end, as `time.time()` gives it.
        stopped_at: When a signal stopped it, on the monotonic clock. None while it is not stopped.
    """

    pid: int
    status: int | None = None
    ended_at: float = 0.0
    stopped_at: float | None = None

    @property
    def is_alive(self) -> bool:
        """Whether its end has yet to be reported."""
        return self.status is None

    def send_signal(self, number: int) -> None:
        """Signals the process alone, unless it has ended."""
        if self.is_alive:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


def kill_group(leader: int) -> None:
    """Kills whatever is left of the process group that `leader` leads."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)
