"""Keeps MindSpore's threads from displacing one another while it joins or leaves a job.

It closes a connection as soon as the scheduler's reply wakes the thread that asked. If that thread displaces the one
that read the reply, the reader crashes when it resumes. Linux never lets a batch thread displace another on waking.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress


def give_way() -> bool:
    """Makes this thread, and those that it starts, batch threads.

    Returns:
        False if the system, or a policy that the user has chosen, prevents it.
    """
    with suppress(OSError, AttributeError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            return True
    return False


@contextmanager
def giving_way() -> Iterator[None]:
    """Gives way inside the block. Afterwards, the threads that were started in it become ordinary ones too."""
    is_changed = give_way()
    try:
        yield
    finally:
        if is_changed:
            _make_all_threads_ordinary()


def _make_all_threads_ordinary() -> None:
    for thread in map(int, os.listdir("/proc/self/task")):
        # The thread may have ended meanwhile.
        with suppress(OSError):
            if os.sched_getscheduler(thread) == os.SCHED_BATCH:
                os.sched_setscheduler(thread, os.SCHED_OTHER, os.sched_param(0))
