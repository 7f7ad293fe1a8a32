"""A run's log directory: each rank's output, echoed to the console, and a JSON-lines record of events."""

import json
import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from hyperpar.errors import StorageError

_MAX_ECHO_BYTES = 1 << 20


class Records:
    def __init__(self, directory: str | None, node: str | None) -> None:
        """Nodes may share a directory, so each has a folder in it."""
        self.directory = Path(directory or tempfile.mkdtemp(prefix="hyperpar-"), node or "").absolute()
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            (self.directory / "events.jsonl").touch()
        except OSError as error:
            raise StorageError(f"cannot keep logs in {self.directory}: {error.strerror}; change --log-dir") from None
        self._followed: dict[Path, tuple[IO[bytes], int]] = {}

    def outputs(self, name: str, echo: bool = True) -> tuple[str, str]:
        paths = (self.directory / f"{name}.out", self.directory / f"{name}.err")
        for path, console in zip(paths, (1, 2), strict=True):
            if echo and path not in self._followed:
                file = open(path, "a+b", buffering=0)  # noqa: SIM115
                self._followed[path] = file, console
        return str(paths[0]), str(paths[1])

    def echo(self, whole: bool = False) -> None:
        """Whole lines only, so that ranks do not interleave within one."""
        for file, console in self._followed.values():
            while data := file.read(_MAX_ECHO_BYTES):
                end = len(data) if whole or len(data) == _MAX_ECHO_BYTES else max(map(data.rfind, (b"\n", b"\r"))) + 1
                file.seek(end - len(data), os.SEEK_CUR)
                with (
                    suppress(OSError),
                    open(console, "wb", closefd=False) as out,
                ):  # a closed console must not end the job
                    out.write(data[:end])
                if not whole:
                    break

    def skip_errors(self, name: str) -> None:
        """Leaves what a rank has lately written to stderr in its log alone."""
        self._followed[self.directory / f"{name}.err"][0].seek(0, os.SEEK_END)

    def keep(self, name: str, text: str) -> None:
        """Adds to a rank's log, but not to the console."""
        self.echo(whole=True)
        path = self.directory / f"{name}.err"
        with suppress(OSError):
            self._followed[path][0].write(text.encode())

    def event(self, event: str, message: str | None = None, **fields: Any) -> None:
        with suppress(OSError), open(self.directory / "events.jsonl", "a") as file:
            file.write(json.dumps({"time": time.time(), "event": event, **fields}) + "\n")
        if message is not None:
            with suppress(OSError):
                print(f"hyperpar: {message}", file=sys.stderr, flush=True)
