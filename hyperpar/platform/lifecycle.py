"""Where checkpoints and restarts meet, so that neither imports the other."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

commit_guards: dict[str, Callable[[], None]] = {}
"""Called just before a checkpoint is committed. One that raises prevents it."""

settlers: list[Callable[[bool], None]] = []
"""Called, with whether it crashed, when a rank leaves its training. They use no collective, and raise what was lost."""

platform_listeners: list[Callable[[str], None]] = []
"""Told the name of a platform that is asked for, before it is used."""

slow_work_listeners: list[Callable[[int], None]] = []
"""Told +1 as a save or a load begins to block, and -1 as it ends."""


@dataclass
class _Run:
    is_cut_short: bool = False
    """Whether training stopped because it was asked to, so that the script's end is not the job's."""


run = _Run()


def check_may_commit() -> None:
    for guard in commit_guards.values():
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
