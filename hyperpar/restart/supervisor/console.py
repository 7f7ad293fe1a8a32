"""A supervisor's standard output and error, which may block or break at any time without holding it up."""

import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from hyperpar.restart.supervisor.threads import start_thread

STDOUT = 1
STDERR = 2

_MAX_BACKLOG_BYTES = 64 << 20
# Roughly what Python needs to hold a piece, so that a backlog of tiny ones is bounded too.
_PIECE_OVERHEAD_BYTES = 128
_MAX_RESCUED_PIECES = 256
_PATIENCE_SECONDS = 10.0
_HURRIED_SECONDS = 2.0
_LAST_WORDS_SECONDS = 1.0
_POLL_SECONDS = 0.002


class Console:
    """Writes to the standard output and error in the background, in order.

    It holds descriptors of its own, so that the process's usual two can be pointed elsewhere until `close`.
    """

    def __init__(self) -> None:
        _fill_closed_descriptors()
        self._descriptors = {STDOUT: os.dup(STDOUT), STDERR: os.dup(STDERR)}
        # Two streams into one place share a writer, which keeps their order. Otherwise neither waits for the other.
        is_one_place = os.path.sameopenfile(STDOUT, STDERR)
        output_writer = _Writer()
        self._writers = {STDOUT: output_writer, STDERR: output_writer if is_one_place else _Writer()}
        self._distinct_writers = set(self._writers.values())

    @property
    def skipped_bytes(self) -> int:
        """How much has been left out so far."""
        return sum(writer.skipped_bytes for writer in self._distinct_writers)

    @property
    def skip_reason(self) -> str | None:
        """Why something has been left out, or None if nothing has."""
        return self._writers[STDOUT].skip_reason or self._writers[STDERR].skip_reason

    def show(self, stream: int, data: bytes) -> None:
        """Queues a worker's output for `STDOUT` or `STDERR`. If too much is waiting, the oldest is skipped."""
        self._writers[stream].add(self._descriptors[stream], data, is_message=False)

    def say(self, message: str) -> None:
        """Queues a line of the supervisor's own, which a flood of output does not push out."""
        data = f"hyperpar: {message}\n".encode(errors="backslashreplace")
        self._writers[STDERR].add(self._descriptors[STDERR], data, is_message=True)

    def flush(self, is_hurried: Callable[[], bool]) -> None:
        """Waits for as long as a reader keeps taking output, or only briefly once `is_hurried()`. Skips the rest."""
        started_at = time.monotonic()
        while busy := [writer for writer in self._distinct_writers if writer.is_busy]:
            if is_hurried():
                deadline = started_at + _HURRIED_SECONDS
            else:
                deadline = max(started_at, *(writer.wrote_at for writer in busy)) + _PATIENCE_SECONDS
            if time.monotonic() > deadline:
                break
            time.sleep(_POLL_SECONDS)
        for writer in self._distinct_writers:
            writer.skip_backlog()

    def close(self) -> None:
        """Gives the last messages a moment, and points the process's standard output and error at the console again.

        A stream that takes no output is pointed at nothing, so that an error message cannot keep the process alive.
        """
        deadline = time.monotonic() + _LAST_WORDS_SECONDS
        while any(writer.is_busy for writer in self._distinct_writers) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        for stream, descriptor in self._descriptors.items():
            # A writer that is stuck still needs its descriptor.
            is_stuck = self._writers[stream].is_busy
            if not is_stuck and _is_writable(descriptor, seconds=max(0.0, deadline - time.monotonic())):
                os.dup2(descriptor, stream)
            else:
                redirect(stream, os.devnull)
            if not is_stuck:
                os.close(descriptor)
        for writer in self._distinct_writers:
            writer.stop()


def redirect(descriptor: int, path: str) -> None:
    """Makes one of this process's standard streams write to the pipe or device at `path`."""
    opened = os.open(path, os.O_WRONLY)
    os.dup2(opened, descriptor)
    os.close(opened)


class _Piece(NamedTuple):
    descriptor: int
    data: bytes
    is_message: bool


class _Writer:
    """A thread that writes to one place, and the backlog that waits for it.

    Attributes:
        skipped_bytes: How much has been left out.
        skip_reason: Why the latest of that was.
        wrote_at: When a write last returned, on the monotonic clock.
    """

    def __init__(self) -> None:
        self.skipped_bytes = 0
        self.skip_reason: str | None = None
        self.wrote_at = 0.0
        self._changed = threading.Condition()
        self._backlog: deque[_Piece] = deque()
        self._backlog_bytes = 0
        # Messages from the part of the backlog that was skipped. They are older than all that is left of it.
        self._rescued: deque[_Piece] = deque()
        self._being_written: _Piece | None = None
        self._is_stopped = False
        start_thread("console", self._run)

    @property
    def is_busy(self) -> bool:
        with self._changed:
            return bool(self._being_written or self._rescued or self._backlog)

    def add(self, descriptor: int, data: bytes, is_message: bool) -> None:
        with self._changed:
            for part in _split_for_pipe(data):
                self._backlog.append(_Piece(descriptor, part, is_message))
                self._backlog_bytes += len(part) + _PIECE_OVERHEAD_BYTES
            while self._backlog_bytes > _MAX_BACKLOG_BYTES:
                self._skip_oldest()
            self._changed.notify()

    def skip_backlog(self) -> None:
        with self._changed:
            while self._backlog:
                self._skip_oldest()
            # This write may never return, so it counts as skipped too.
            if self._being_written is not None:
                self._note_skipped(len(self._being_written.data))

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            self._changed.notify()

    def _take_oldest(self) -> _Piece:
        piece = self._backlog.popleft()
        self._backlog_bytes -= len(piece.data) + _PIECE_OVERHEAD_BYTES
        return piece

    def _skip_oldest(self) -> None:
        piece = self._take_oldest()
        if not piece.is_message:
            self._note_skipped(len(piece.data))
            return
        self._rescued.append(piece)
        if len(self._rescued) > _MAX_RESCUED_PIECES:
            self._note_skipped(len(self._rescued.popleft().data))

    def _note_skipped(self, count: int, reason: str = "it is not read fast enough") -> None:
        with self._changed:
            self.skipped_bytes += count
            self.skip_reason = reason

    def _run(self) -> None:
        while (piece := self._wait_for_piece()) is not None:
            self._write(piece.descriptor, piece.data)
            self.wrote_at = time.monotonic()

    def _wait_for_piece(self) -> _Piece | None:
        with self._changed:
            self._being_written = None
            self._changed.wait_for(lambda: self._is_stopped or self._rescued or self._backlog)
            if not self._is_stopped:
                self._being_written = self._rescued.popleft() if self._rescued else self._take_oldest()
            return self._being_written

    def _write(self, descriptor: int, data: bytes) -> None:
        while data:
            try:
                written = os.write(descriptor, data)
            except BlockingIOError:
                # Another program that shares the console has made it non-blocking.
                _is_writable(descriptor, seconds=1.0)
                continue
            except OSError as error:
                self._note_skipped(len(data), str(error.strerror))
                return
            data = data[written:]


def _split_for_pipe(data: bytes) -> Iterator[bytes]:
    """Cuts at line ends into parts that a pipe takes whole. Small writes also show that a slow reader is reading."""
    start = 0
    while start < len(data):
        end = start + select.PIPE_BUF
        if end < len(data):
            end = data.rfind(b"\n", start, end) + 1 or end
        yield data[start:end]
        start = end


def _is_writable(descriptor: int, seconds: float) -> bool:
    """Waits at most `seconds` for that. A pipe whose reader has gone is not writable."""
    poll = select.poll()
    poll.register(descriptor, select.POLLOUT)
    return poll.poll(1000 * seconds) == [(descriptor, select.POLLOUT)]


def _fill_closed_descriptors() -> None:
    """If a standard stream was closed, as by `>&-`, the next file or socket to be opened would take its place."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= STDERR:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
