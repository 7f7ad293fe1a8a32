"""A few bytes of shared memory in which a worker tells its supervisor that it is making progress."""

import ctypes
import mmap
import os
import time
from functools import cache

from hyperpar.platform import lifecycle

ENVIRONMENT_VARIABLE = "HYPERPAR_HEARTBEAT"
"""Holds the path of the file that the worker and its supervisor both map."""


class Heartbeat(ctypes.Structure):
    """The shared bytes. Only the worker writes to them.

    Attributes:
        time: The last sign of life, on the monotonic clock.
        allowance: The seconds that the last ping asked to be allowed until the next.
        pings: How many times the worker has pinged.
        earlier_pings: How many of those belong to attempts that have ended, under a `Wrapper` in this process.
        slow_work: How many saves, loads and in-process restarts are blocking the worker now.
        finished: 1 once the script has run to its end.
    """

    _fields_ = (
        ("time", ctypes.c_double),
        ("allowance", ctypes.c_double),
        ("pings", ctypes.c_int64),
        ("earlier_pings", ctypes.c_int64),
        ("slow_work", ctypes.c_int64),
        ("finished", ctypes.c_int64),
    )


def open_heartbeat(path: str) -> Heartbeat:
    """Maps the heartbeat in the file at `path`, which is created if it does not exist."""
    with open(path, "a+b") as file:
        file.truncate(ctypes.sizeof(Heartbeat))
        return Heartbeat.from_buffer(mmap.mmap(file.fileno(), 0))


def ping(next_within: float = 0.0) -> None:
    """Says that this rank is making progress. Call it once a step; without `hyperpar run` it does nothing.

    Args:
        next_within: Seconds to allow until the next call, before something slow such as an evaluation.

    Examples:
        >>> for step in range(3):
        ...     ping()
        >>> ping(next_within=3600)  # An evaluation follows.
    """
    heartbeat = own_heartbeat()
    if heartbeat is None:
        return
    heartbeat.time = time.monotonic()
    heartbeat.allowance = next_within
    heartbeat.pings += 1


def note_new_attempt() -> None:
    """Says that another attempt starts in this process, so that its first step is again given time to compile."""
    heartbeat = own_heartbeat()
    if heartbeat is None:
        return
    heartbeat.time = time.monotonic()
    heartbeat.earlier_pings = heartbeat.pings


def note_finished() -> None:
    """Says that the script has run to its end, so that a crash in its teardown causes no restart."""
    heartbeat = own_heartbeat()
    if heartbeat is None:
        return
    heartbeat.time = time.monotonic()
    heartbeat.finished = 1


@cache
def own_heartbeat() -> Heartbeat | None:
    """Returns this worker's heartbeat, or None without a supervisor. From the first call on, slow work shows in it."""
    path = os.environ.get(ENVIRONMENT_VARIABLE)
    if not path:
        return None
    heartbeat = open_heartbeat(path)

    def note_slow_work(change: int) -> None:
        heartbeat.time = time.monotonic()
        heartbeat.slow_work += change

    lifecycle.slow_work_listeners.append(note_slow_work)
    return heartbeat
