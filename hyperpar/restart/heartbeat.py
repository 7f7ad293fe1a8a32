"""A few bytes of shared memory in which a worker tells its supervisor that it is getting on."""

import ctypes
import mmap
import os
import time
from functools import cache

from hyperpar.platform import lifecycle

ENVIRONMENT_VARIABLE = "HYPERPAR_HEARTBEAT"


class Heartbeat(ctypes.Structure):
    _fields_ = (
        ("time", ctypes.c_double),  # of the last sign of life, on the monotonic clock
        ("allowance", ctypes.c_double),
        ("pings", ctypes.c_int64),
        ("earlier_pings", ctypes.c_int64),  # those of attempts that ended in this process
        ("slow_work", ctypes.c_int64),
        ("finished", ctypes.c_int64),
    )


def open_heartbeat(path: str) -> Heartbeat:
    with open(path, "a+b") as file:
        file.truncate(ctypes.sizeof(Heartbeat))
        return Heartbeat.from_buffer(mmap.mmap(file.fileno(), 0))


def ping(next_within: float = 0.0) -> None:
    """Says that this rank is making progress. Call it once a step; without `hyperpar run` it does nothing.

    Args:
        next_within: Seconds to allow until the next call, before something slow such as an evaluation.
    """
    if (heartbeat := own_heartbeat()) is not None:
        heartbeat.time, heartbeat.allowance = time.monotonic(), next_within
        heartbeat.pings += 1


def begin_again() -> None:
    """The first step of another attempt may compile, as the first did."""
    if (heartbeat := own_heartbeat()) is not None:
        heartbeat.time, heartbeat.earlier_pings = time.monotonic(), heartbeat.pings


@cache
def own_heartbeat() -> Heartbeat | None:
    if not (path := os.environ.get(ENVIRONMENT_VARIABLE)):
        return None
    heartbeat = open_heartbeat(path)

    def note(change: int) -> None:
        heartbeat.time = time.monotonic()
        heartbeat.slow_work += change

    lifecycle.slow_work_listeners.append(note)
    return heartbeat
