"""Helps work to go on while Python exits, which is when exit handlers run, and threads that outlive the main one.

From then on, the standard thread pools take no work. In an exit handler, Python 3.12 starts no thread at all.
"""

import atexit
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

__all__ = ["ThreadPoolExecutor", "after_exit_handlers", "has_crashed", "is_exiting"]


def is_exiting() -> bool:
    """Whether the main thread has come to the end of the program."""
    return bool(threading._SHUTTING_DOWN)  # type: ignore[attr-defined]


def has_crashed() -> bool:
    """Whether the program is ending because of an uncaught exception."""
    # Python sets this attribute when it prints the traceback.
    return hasattr(sys, "last_value")


def after_exit_handlers(function: Callable[[], object]) -> None:
    """Has a function called after all the exit handlers, even those that were registered before it.

    It works from within a handler too, unlike `atexit.register`.
    """
    atexit.register(_LateHandler(function))


class _LateHandler:
    """Does its work when it is freed, since Python lets go of its exit handlers only once it has called them all."""

    def __init__(self, function: Callable[[], object]) -> None:
        self._function = function
        self._process_id = os.getpid()

    def __call__(self) -> None:
        self._process_id = os.getpid()

    def __del__(self) -> None:
        # multiprocessing may drop the parent's handlers, uncalled, as a child starts.
        if self._process_id == os.getpid():
            self._function()


@contextmanager
def _as_if_not_exiting() -> Iterator[None]:
    if not is_exiting():
        yield
        return
    threading._SHUTTING_DOWN = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        threading._SHUTTING_DOWN = True  # type: ignore[attr-defined]


# This class's module refuses to be imported during the exit, and fsspec and asyncio need it too. The checkpoint code
# is imported on first use, which may be an exit handler's save, so it takes the class from here.
with _as_if_not_exiting():
    from concurrent.futures import ThreadPoolExecutor
