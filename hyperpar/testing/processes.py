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
from hyperpar.platform.registry import backends

_POLL_SECONDS = 0.02
_GRACE_SECONDS = 3.0
_SHOWN_CHARACTERS = 6000

Command = Sequence[str | os.PathLike[str]]


def run_ranks(
    command: Command,
    world_size: int,
    *,
    timeout: float = 120.0,
    env: Mapping[str, str] | None = None,
) -> list[str]:
    """Runs a command once for each rank, with torchrun's variables, on loopback. No process outlives the call.

    Args:
        command: The program and its arguments.
        world_size: How many processes to start.
        timeout: Seconds to allow them.
        env: More environment variables for every process.

    Returns:
        Each rank's standard output.

    Raises:
        HyperparError: If a process fails, or time runs out. The message holds the end of each rank's output.

    Examples:
        >>> import sys
        >>> script = "import os; print(os.environ['RANK'], end='')"
        >>> run_ranks([sys.executable, "-c", script], world_size=2)
        ['0', '1']
    """
    job_environment = {**os.environ, **loopback_environment(), "MASTER_PORT": str(free_port())}
    job_environment.update(env or {})
    job_environment.update(WORLD_SIZE=str(world_size), LOCAL_WORLD_SIZE=str(world_size))

    with tempfile.TemporaryDirectory() as log_directory, ExitStack() as cleanup:
        ranks = []
        for number in range(world_size):
            rank = _Rank(number, command, job_environment, Path(log_directory))
            cleanup.callback(rank.kill)
            ranks.append(rank)

        statuses = _wait(ranks, timeout)
        if all(status == 0 for status in statuses):
            return [rank.output() for rank in ranks]
        problem = "failed" if any(statuses) else f"did not finish in {timeout:g} s"
        reports = [rank.report(status) for rank, status in zip(ranks, statuses, strict=True)]
        raise HyperparError("\n".join([f"the job {problem}", *reports]))


def loopback_environment() -> dict[str, str]:
    """Returns the variables that keep a job on this machine's loopback interface, with one thread for each rank."""
    variables = {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    for backend in backends().values():
        variables.update(backend.loopback_variables)
    return variables


def free_port() -> int:
    """Returns a loopback port that is free at the moment."""
    return free_ports(1)[0]


class _Rank:
    """One process of the job. It has a session of its own, so that whatever it starts can be killed with it."""

    def __init__(self, number: int, command: Command, job_environment: dict[str, str], log_directory: Path) -> None:
        self._number = number
        self._stdout = log_directory / f"{number}.out"
        self._stderr = log_directory / f"{number}.err"
        environment = job_environment | {"RANK": str(number), "LOCAL_RANK": str(number)}
        with open(self._stdout, "wb") as stdout, open(self._stderr, "wb") as stderr:
            self._process = subprocess.Popen(
                command, env=environment, stdout=stdout, stderr=stderr, start_new_session=True
            )

    def status(self) -> int | None:
        return self._process.poll()

    def output(self) -> str:
        return self._stdout.read_text(errors="replace")

    def report(self, status: int | None) -> str:
        outcome = "still running" if status is None else f"exit status {status}"
        text = self.output() + self._stderr.read_text(errors="replace")
        return f"--- rank {self._number}: {outcome}\n{text[-_SHOWN_CHARACTERS:]}"

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def _wait(ranks: list[_Rank], timeout: float) -> list[int | None]:
    """Returns each rank's exit status, or None for one that is still running when time is up."""
    deadline = time.monotonic() + timeout
    while True:
        statuses = [rank.status() for rank in ranks]
        if any(statuses):
            # One rank has failed. The others get only a moment more, in which to say what they saw.
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        if None not in statuses or time.monotonic() > deadline:
            return statuses
        time.sleep(_POLL_SECONDS)
