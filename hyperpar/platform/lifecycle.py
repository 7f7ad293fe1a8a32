"""Where checkpoints and restarts meet, so that neither imports the other."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

commit_guards: list[Callable[[], None]] = []
"""Called just before a checkpoint is committed. One that raises prevents it."""

settlers: list[Callable[[bool], None]] = []
"""Called, with whether it crashed, when a rank leaves its training. They use no collective, and raise what was lost."""

slow_work_listeners: list[Callable[[int], None]] = []
"""Told +1 as a save or a load begins to block, and -1 as it ends."""


def check_may_commit() -> None:
    for guard in commit_guards:
        guard()


def settle(crashed: bool) -> None:
    for settler in settlers:
        settler(crashed)


@contextmanager
def slow_work() -> Iterator[None]:
    listeners = list(slow_work_listeners)
    for listener in listeners:
        listener(1)
    try:
        yield
    finally:
        for listener in listeners:
            listener(-1)
