"""A supervisor's log directory: each rank's output, which is echoed to the console, and a JSON line for each event."""

import json
import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from hyperpar.errors import StorageError

_EVENTS_FILE = "events.jsonl"
_MAX_ECHO_BYTES = 1 << 20
_STDOUT_DESCRIPTOR = 1
_STDERR_DESCRIPTOR = 2


class Logs:
    """Everything that a supervisor writes, to its log directory and to the console.

    Args:
        directory: Where the logs go, or None for a new temporary directory.
        node_id: The folder for this node, if several nodes may share the directory.

    Raises:
        StorageError: If the directory cannot be written to.
    """

    def __init__(self, directory: str | None, node_id: str | None) -> None:
        root = directory or tempfile.mkdtemp(prefix="hyperpar-")
        self.directory = Path(root, node_id or "").absolute()
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            (self.directory / _EVENTS_FILE).touch()
        except OSError as error:
            raise StorageError(f"cannot keep logs in {self.directory}: {error.strerror}; change --log-dir") from None
        self._echoed: dict[str, _EchoedFile] = {}

    def service_outputs(self) -> tuple[str, str]:
        """Returns the paths for the standard output and error of the backend's service, which are not echoed."""
        return self._output_paths("service")

    def rank_outputs(self, rank: int) -> tuple[str, str]:
        """Returns the paths for a rank's standard output and error, and echoes what is added to them from now on."""
        stdout, stderr = self._output_paths(f"rank{rank}")
        if stdout not in self._echoed:
            self._echoed[stdout] = _EchoedFile(stdout, _STDOUT_DESCRIPTOR)
            self._echoed[stderr] = _EchoedFile(stderr, _STDERR_DESCRIPTOR)
        return stdout, stderr

    def echo_lines(self) -> None:
        """Copies the ranks' new output to the console, in whole lines, so that ranks do not interleave within one."""
        for file in self._echoed.values():
            file.echo_lines()

    def echo_rest(self) -> None:
        """Copies all the ranks' remaining output to the console."""
        for file in self._echoed.values():
            file.echo_rest()

    def skip_errors(self, rank: int) -> None:
        """Keeps what a rank has lately written to its standard error off the console. It stays in the log."""
        self._errors_of(rank).skip_rest()

    def append_errors(self, rank: int, text: str) -> None:
        """Adds text to a rank's error log, but not to the console. Call `echo_rest` first."""
        self._errors_of(rank).append_unseen(text)

    def event(self, event: str, message: str | None = None, **fields: Any) -> None:
        """Records an event. A full disk or a closed console is not an error.

        Args:
            event: The kind of event.
            message: What to say on the console, if anything.
            **fields: More keys for the event's line in the log.
        """
        line = json.dumps({"time": time.time(), "event": event, **fields})
        with suppress(OSError), open(self.directory / _EVENTS_FILE, "a") as file:
            file.write(line + "\n")
        if message is not None:
            with suppress(OSError):
                print(f"hyperpar: {message}", file=sys.stderr, flush=True)

    def _output_paths(self, name: str) -> tuple[str, str]:
        return str(self.directory / f"{name}.out"), str(self.directory / f"{name}.err")

    def _errors_of(self, rank: int) -> "_EchoedFile":
        _, stderr = self._output_paths(f"rank{rank}")
        return self._echoed[stderr]


class _EchoedFile:
    """A log that a worker appends to. The file's position marks how much of it the console has been given."""

    def __init__(self, path: str, console_descriptor: int) -> None:
        # The file stays open for as long as the supervisor runs. It opens at its end, after any earlier job's output.
        self._file = open(path, "a+b", buffering=0)  # noqa: SIM115
        self._console_descriptor = console_descriptor

    def echo_lines(self) -> None:
        """Reads only once, so that a worker which prints without end cannot hold the supervisor up."""
        data = self._file.read(_MAX_ECHO_BYTES)
        if not data:
            return
        end = len(data)
        # A full read is passed on as it is, or else a line longer than one read would never be shown.
        if len(data) < _MAX_ECHO_BYTES:
            # A progress bar ends its lines with a carriage return.
            end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        self._file.seek(end - len(data), os.SEEK_CUR)
        self._show(data[:end])

    def echo_rest(self) -> None:
        while data := self._file.read(_MAX_ECHO_BYTES):
            self._show(data)

    def skip_rest(self) -> None:
        self._file.seek(0, os.SEEK_END)

    def append_unseen(self, text: str) -> None:
        """Writing moves the position past the text, so it is never echoed."""
        with suppress(OSError):
            self._file.write(text.encode())

    def _show(self, data: bytes) -> None:
        # A closed console must not end the job.
        with suppress(OSError), open(self._console_descriptor, "wb", closefd=False) as console:
            console.write(data)
