"""Keeps Python's garbage collector out of the work on thousands of tensors."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def garbage_collection_paused() -> Iterator[None]:
    """Views live too briefly to be worth tracing, and one full pass over a framework's objects takes 0.1 s.

    Use it as a decorator on the outermost call, so that the views are freed before the collector can see them.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
