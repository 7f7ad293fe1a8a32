"""The files through which one worker tells its supervisor how it is doing."""

import signal
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from hyperpar.restart.causes import Cause

ENVIRONMENT_VARIABLE = "HYPERPAR_RECORDS"
"""Holds the `prefix` of a worker's files."""

STACKS_SIGNAL = signal.SIGRTMIN + 7
"""Makes a worker write its stacks. It is a real-time signal because Slurm scripts use SIGUSR1 and SIGUSR2."""


@dataclass(frozen=True)
class WorkerFiles:
    """One worker's files, which last as long as its attempt.

    Attributes:
        prefix: The start of their paths.
    """

    prefix: str

    @property
    def heartbeat_path(self) -> str:
        """The file behind the worker's `Heartbeat`."""
        return f"{self.prefix}.beat"

    @property
    def stacks_path(self) -> str:
        """The file for the worker's stacks. It exists only if the worker answers `STACKS_SIGNAL`."""
        return f"{self.prefix}.stacks"

    @property
    def cause_path(self) -> str:
        """The file that describes the error which ended the worker."""
        return f"{self.prefix}.cause"

    def read_stacks(self) -> str:
        """Returns the stacks that the worker has written, which may be none."""
        try:
            return Path(self.stacks_path).read_bytes().decode(errors="replace")
        except OSError:
            return ""

    def write_cause(self, cause: Cause) -> None:
        """Records why the worker is ending. If that fails, the supervisor still has its exit status."""
        with suppress(OSError):
            Path(self.cause_path).write_bytes(msgspec.json.encode(cause))

    def read_cause(self) -> Cause | None:
        """Returns what `write_cause` recorded, or None if there is no whole record."""
        try:
            return msgspec.json.decode(Path(self.cause_path).read_bytes(), type=Cause)
        except (OSError, msgspec.DecodeError):
            return None
