"""Lets a conversion remove its partial copy when it is told to stop, or when its terminal closes."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_FATAL_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGQUIT") if hasattr(signal, name)]


@contextmanager
def fatal_signals_as_exit() -> Iterator[None]:
    """Within the block, a signal that would end the process at once raises `SystemExit`, with the shell's status.

    A signal that the program handles or ignores, as under `nohup`, is left alone.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    numbers = [number for number in _FATAL_SIGNALS if is_main_thread and signal.getsignal(number) == signal.SIG_DFL]

    def leave(number: int, frame: object) -> None:
        # A closing terminal sends its signal twice, and the second must not cut the cleaning short.
        for other in numbers:
            signal.signal(other, signal.SIG_IGN)
        raise SystemExit(128 + number)

    try:
        for number in numbers:
            signal.signal(number, leave)
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
