"""A worker, as its supervisor sees it."""

import signal
from dataclasses import dataclass

import msgspec

from hyperpar.notices.signals import NOTICES, name_of
from hyperpar.restart.causes import Cause
from hyperpar.restart.heartbeat import Heartbeat
from hyperpar.restart.supervisor.processes import Process
from hyperpar.restart.supervisor.worker_files import WorkerFiles

# A killed rank's peers can notice before its parent does, so an exit is dated this much earlier than its report.
_EXIT_LAG_SECONDS = 0.05


@dataclass(frozen=True)
class Worker:
    """One rank's process, with the heartbeat and the files that it writes to."""

    rank: int
    slot: int
    process: Process
    heartbeat: Heartbeat
    files: WorkerFiles

    @property
    def has_finished(self) -> bool:
        """Whether its script has run to its end, whatever becomes of the process afterwards."""
        return bool(self.heartbeat.finished) or self.process.status == 0

    @property
    def has_pinged(self) -> bool:
        """Whether it has begun to train."""
        return bool(self.heartbeat.pings)

    def raised_error(self) -> Cause | None:
        """Returns the error that its script raised, if it has recorded one."""
        cause = self.files.read_cause()
        if cause is None:
            return None
        return msgspec.structs.replace(cause, rank=self.rank)

    def failure(self) -> Cause | None:
        """Returns why it has ended before its script's end, or None if it has not."""
        status = self.process.status
        if status is None or self.has_finished:
            return None
        return self.raised_error() or self._explain_status(status)

    def teardown_problem(self) -> str | None:
        """Says what has gone wrong, if anything has, with a worker that was leaving anyway."""
        if self.process.is_alive:
            return f"rank {self.rank} has not exited in time, and is killed; --grace sets that time"
        error = self.raised_error()
        if error is not None and not error.is_symptom:
            return f"while stopping, {error}\n{error.detail}".rstrip()
        if self.heartbeat.finished and self.process.status != 0:
            return f"rank {self.rank} ran to its end, and then exited with status {self.process.status}"
        return None

    def _explain_status(self, status: int) -> Cause:
        ended_at = self.process.ended_at - _EXIT_LAG_SECONDS
        signal_number = -status if status < 0 else status - 128
        if signal_number in NOTICES:
            return Cause(ended_at, f"was pre-empted by {name_of(signal_number)}", self.rank, is_preemption=True)
        if status > 0:
            return Cause(ended_at, f"exited with status {status}", self.rank)
        # Frameworks abort when they lose a peer.
        is_symptom = status == -signal.SIGABRT
        return Cause(ended_at, f"was killed by {name_of(-status)}", self.rank, is_symptom=is_symptom)
