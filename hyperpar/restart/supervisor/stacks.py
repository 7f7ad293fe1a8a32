"""How a worker writes its threads' stacks when it is asked to, and how its supervisor reads them."""

import faulthandler
import os
import re
import runpy
import signal
import threading
from contextlib import suppress
from dataclasses import dataclass

# They are real-time signals because Slurm scripts use SIGUSR1 and SIGUSR2.
ALL_THREADS_SIGNAL = signal.SIGRTMIN + 7
"""Makes a worker write the stacks of its 100 newest threads."""
ONE_THREAD_SIGNAL = signal.SIGRTMIN + 6
"""Makes a worker write the stack of the thread that takes the signal. Linux offers it to the main thread first."""

_GREETING = re.compile(r"The main thread is (0x[0-9a-f]+)\.\n")
_HEADING = re.compile(r"(?:(?:Current thread|Thread) (?P<thread>0x[0-9a-f]+).*|Stack) \(most recent call first\):")
_FRAME = re.compile(r'  File "(?P<file>.*)", line ')
_RUNPY_FILES = ("<frozen runpy>", runpy.__file__)
# This is how faulthandler spells a path.
_OWN_DIRECTORY = os.path.dirname(__file__).encode("ascii", "backslashreplace").decode()


def answer_requests(path: str) -> None:
    """Has this process write its stacks to `path` at either signal, even while it is stuck in native code."""
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_TRUNC)
    faulthandler.register(ALL_THREADS_SIGNAL, descriptor, all_threads=True)
    faulthandler.register(ONE_THREAD_SIGNAL, descriptor, all_threads=False)
    os.register_at_fork(after_in_child=_stay_silent)
    # The greeting comes last, since it tells the supervisor that the signals are safe to send.
    with suppress(OSError):
        os.write(descriptor, f"The main thread is {threading.get_ident():#018x}.\n".encode())


def _stay_silent() -> None:
    """A forked child's main thread has the same id as the worker's, so its stack would pass for the worker's."""
    for number in (ALL_THREADS_SIGNAL, ONE_THREAD_SIGNAL):
        faulthandler.unregister(number)
        signal.signal(number, signal.SIG_IGN)


@dataclass(frozen=True)
class Stacks:
    """What a worker has written.

    Attributes:
        text: All of it, or nothing if it has written no stack.
        main_thread: The id of its main thread, or None if it does not answer the signals.
        frames: The latest stack of each thread, by id: a line for each call, innermost first, without start-up code.
    """

    text: str
    main_thread: int | None
    frames: dict[int, str]

    @property
    def main_frames(self) -> str:
        """The main thread's stack, which is empty if it has not been written."""
        return "" if self.main_thread is None else self.frames.get(self.main_thread, "")

    @property
    def is_cut_short(self) -> bool:
        """Whether the worker had too many threads to write them all. The main thread is the first to be left out."""
        return self.text.endswith("\n...\n")


def parse_stacks(text: str) -> Stacks:
    """Splits the contents of a worker's stacks file by thread."""
    greeting = _GREETING.match(text)
    if greeting is None:
        return Stacks("", None, {})
    main_thread = int(greeting[1], 16)
    frames: dict[int, str] = {}
    thread = None
    for line in text.splitlines():
        heading = _HEADING.fullmatch(line)
        if heading is not None:
            thread = int(heading["thread"], 16) if heading["thread"] else main_thread
            frames[thread] = ""
        elif thread is not None and _is_frame_of_the_script(line):
            frames[thread] += line + "\n"
    return Stacks(text if frames else "", main_thread, frames)


def _is_frame_of_the_script(line: str) -> bool:
    frame = _FRAME.match(line)
    if frame is None:
        return False
    is_start_up_code = frame["file"] in _RUNPY_FILES or os.path.dirname(frame["file"]) == _OWN_DIRECTORY
    return not is_start_up_code
