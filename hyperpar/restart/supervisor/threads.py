"""Starts the threads that do a supervisor's slow input and output."""

import signal
import threading
from collections.abc import Callable


def start_thread(name: str, function: Callable[[], None]) -> threading.Thread:
    """Starts a thread that takes no signals, and does not keep the process from exiting.

    Signals then always wake the main thread. With SIGTTOU blocked, a write to the terminal from a background job goes
    through, where it could otherwise stop the whole process.
    """
    thread = threading.Thread(target=function, name=f"hyperpar-{name}", daemon=True)
    # A thread inherits the mask of the one that starts it.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        thread.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return thread
