"""Runs a command as a small job on this machine."""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from hyperpar.errors import HyperparError
from hyperpar.platform.addresses import free_ports

_POLL_SECONDS = 0.02
_GRACE_SECONDS = 3.0
_SHOWN_CHARS = 6000
LOOPBACK_ENVIRONMENT = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def run_ranks(
    command: Sequence[str | os.PathLike[str]],
    world_size: int,
    *,
    timeout: float = 120.0,
    env: Mapping[str, str] | None = None,
) -> list[str]:
    """Starts `world_size` processes with torchrun's variables, on loopback, and returns each one's standard output.

    If one fails or time runs out, it ends them all and raises with their output.
    """
    shared = {**os.environ, **LOOPBACK_ENVIRONMENT, "MASTER_PORT": str(free_port()), **(env or {})}
    shared |= {"WORLD_SIZE": str(world_size), "LOCAL_WORLD_SIZE": str(world_size)}
    with tempfile.TemporaryDirectory() as logs, ExitStack() as running:
        processes = []
        for rank in range(world_size):
            with open(Path(logs, f"{rank}.out"), "wb") as out, open(Path(logs, f"{rank}.err"), "wb") as err:
                own = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
                processes.append(subprocess.Popen(command, env=own, stdout=out, stderr=err, start_new_session=True))
            running.callback(_end, processes[-1])
        statuses = _wait(processes, timeout)

        def log(rank: int, stream: str) -> str:
            return Path(logs, f"{rank}.{stream}").read_text(errors="replace")

        if all(status == 0 for status in statuses):
            return [log(rank, "out") for rank in range(world_size)]
        reports = [
            f"--- rank {rank}: {'still running' if status is None else f'exit status {status}'}\n"
            + (log(rank, "out") + log(rank, "err"))[-_SHOWN_CHARS:]
            for rank, status in enumerate(statuses)
        ]
        problem = "failed" if any(statuses) else f"did not finish in {timeout:g} s"
        raise HyperparError("\n".join([f"the job {problem}", *reports]))


def _wait(processes: list[subprocess.Popen[bytes]], timeout: float) -> list[int | None]:
    deadline = time.monotonic() + timeout
    while True:
        statuses = [process.poll() for process in processes]
        if any(statuses):  # give the others a moment to say what they saw
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        if None not in statuses or time.monotonic() > deadline:
            return statuses
        time.sleep(_POLL_SECONDS)


def _end(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def free_port() -> int:
    return free_ports(1)[0]
