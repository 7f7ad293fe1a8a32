"""The supervisor's end of the fork server."""

import os
import select
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from hyperpar.errors import PlatformError
from hyperpar.restart.supervisor import forkserver
from hyperpar.restart.supervisor.detection import import_root
from hyperpar.restart.supervisor.options import Options


@dataclass
class Process:
    pid: int
    status: int | None = None
    """Minus the signal, if one ended it."""
    ended_at: float = 0.0
    stopped_at: float | None = None

    def send(self, number: int) -> None:
        if self.status is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


class Spawner:
    def __init__(self, options: Options, environment: dict[str, str]) -> None:
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._processes: dict[int, Process] = {}
        self._started: list[Process] = []
        self.is_ready = self.is_dead = False
        self.obstacle: str | None = None
        """Why the workers start cold, if they do."""
        forks = options.fork and options.kind != "program"
        arguments = [
            str(theirs.fileno()),
            "fork" if forks else "cold",
            str(import_root(options.kind, options.command[0])),
        ]
        arguments += [options.platform or "", *options.preload]
        with theirs:
            self._server = subprocess.Popen(
                [sys.executable, "-u", "-m", forkserver.__name__, *arguments],
                env=environment,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                start_new_session=True,
            )

    def spawn(self, request: forkserver.Request) -> Process:
        with suppress(ConnectionError):
            self._channel.send(msgspec.msgpack.encode(request))
        while not self._started and not self.is_dead:
            self.wait(1.0)
        return self._started.pop() if self._started else Process(0, -9, time.time())

    def wait(self, seconds: float) -> None:
        """Returns early if anything has happened to a process."""
        if self.is_dead:
            time.sleep(seconds)
        while not self.is_dead and select.select([self._channel], [], [], seconds)[0]:
            seconds = 0
            try:
                message = self._channel.recv(1 << 16)
            except ConnectionError:
                message = b""
            self._note(*msgspec.msgpack.decode(message)) if message else self._bury()

    def close(self) -> None:
        self._channel.close()
        try:
            self._server.wait(2.0 if self.is_ready else 0)
        except subprocess.TimeoutExpired:
            self._server.kill()
            self._server.wait()

    def _note(self, event: str, subject: Any, status: int | None = None) -> None:
        if event == "broken":
            raise PlatformError(f"cannot import what the workers need: {subject}")
        if event == "ready":
            self.is_ready, self.obstacle = True, subject
        elif event == "started":
            self._started.append(self._processes.setdefault(subject, Process(subject)))
        elif event == "exited":
            process = self._processes.pop(subject)
            process.status, process.ended_at = status, time.time()
        else:
            self._processes[subject].stopped_at = time.monotonic() if event == "stopped" else None

    def _bury(self) -> None:
        """The kernel has killed the workers along with their parent."""
        if not self.is_ready:
            raise PlatformError(f"importing what the workers need ended with status {self._server.wait()}")
        self.is_dead = True
        for process in self._processes.values():
            forkserver.kill_group(process.pid)
            process.status, process.ended_at = -9, time.time()
