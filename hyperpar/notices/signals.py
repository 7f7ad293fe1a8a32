"""Which signals are notices, and what a process does with a signal."""

import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

NOTICES: tuple[int, ...] = tuple(
    getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP") if hasattr(signal, name)
)
"""SIGHUP is among them because some schedulers send it right after SIGTERM, and a closed terminal sends it alone."""


def name_of(number: int) -> str:
    """Returns a name such as `SIGTERM`."""
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def leading(earlier: int, later: int) -> int:
    """Returns the one of two signals that a stop is put down to. `earlier` is 0 if there was none.

    It is the first, unless that is SIGHUP: Python handles signals that come together in the order of their numbers.
    """
    return later if earlier in (0, signal.SIGHUP) else earlier


@contextmanager
def blocked(numbers: Iterable[int]) -> Iterator[None]:
    """Makes signals wait, in this thread. A process that is started meanwhile begins with them blocked."""
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def catches(pid: int, number: int) -> bool:
    """Whether a live process has a handler for a signal. Only Linux tells; elsewhere the answer is no."""
    return _is_in_any_mask(pid, number, ["SigCgt"])


def catches_or_blocks(pid: int, number: int) -> bool:
    """As `catches`, but also true if the process's main thread makes the signal wait."""
    return _is_in_any_mask(pid, number, ["SigCgt", "SigBlk"])


def is_running(pid: int) -> bool:
    """Whether a process exists and has not exited. It works on Linux only."""
    return bool(_status(pid))


def _is_in_any_mask(pid: int, number: int, fields: list[str]) -> bool:
    status = _status(pid)
    bit = 1 << (number - 1)
    return any(int(status.get(field, "0"), 16) & bit for field in fields)


def _status(pid: int) -> dict[str, str]:
    """What the kernel says of a process, or nothing if it has exited."""
    fields = {}
    with suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines():
            name, _, value = line.partition(":")
            fields[name] = value.strip()
    has_exited = fields.get("State", "").startswith(("Z", "X"))
    return {} if has_exited else fields
