"""One log on disk. It keeps its newest lines within a size, and outlasts a full disk."""

import json
import os
import time
from contextlib import suppress
from pathlib import Path


class LogFile:
    """Appends to a file. At half of the size limit the file becomes `NAME.1`, in place of the one before it.

    The file is opened for each write, so deleting it gives its room back at once.

    Args:
        path: The file.
        max_bytes: The limit for the file and its older half together, or None for no limit.

    Attributes:
        path: The file.
        problem: Why a write last failed, or None if none has.
        has_dropped_old_lines: Whether an older half has been replaced.
    """

    def __init__(self, path: Path, max_bytes: int | None) -> None:
        self.path = path
        self.problem: str | None = None
        self.has_dropped_old_lines = False
        self._half_bytes = None if max_bytes is None else max(max_bytes // 2, 1)
        self._missing_bytes = 0

    def append(self, data: bytes) -> None:
        """Creates the file if need be, and adds to it. What does not get there is noted in it once there is room."""
        try:
            if self._missing_bytes:
                self._write(self._describe_gap(self._missing_bytes))
                self._missing_bytes = 0
            while True:
                count = self._make_room(data)
                self._write(data[:count])
                data = data[count:]
                if not data:
                    return
        except OSError as error:
            self._missing_bytes += len(data)
            self.problem = error.strerror

    def _describe_gap(self, count: int) -> bytes:
        return f"\n[hyperpar: {count:,} bytes could not be written here]\n".encode()

    def _cut_long_line(self, data: bytes, room: int) -> int:
        """Returns how much to write of a line that is too long even for an empty file."""
        return room

    def _make_room(self, data: bytes) -> int:
        """Starts a new file if this one cannot take another line, and returns how much of `data` to write now."""
        if self._half_bytes is None or not data:
            return len(data)
        size = self._size()
        room = max(self._half_bytes - size, 0)
        if len(data) <= room:
            return len(data)
        whole_lines = data.rfind(b"\n", 0, room) + 1
        if whole_lines:
            return whole_lines
        if size == 0:
            return self._cut_long_line(data, room)
        self._set_aside()
        return 0

    def _size(self) -> int:
        try:
            return self.path.stat().st_size
        except FileNotFoundError:
            return 0

    def _set_aside(self) -> None:
        # If the user has linked the log to another disk, it stays there.
        file = self.path.resolve()
        older_half = file.with_name(f"{file.name}.1")
        drops_lines = older_half.exists()
        file.replace(older_half)
        self.has_dropped_old_lines |= drops_lines

    def _write(self, data: bytes) -> None:
        """Writes all of the data or none, so that a full disk leaves no half of a line."""
        with open(self.path, "ab", buffering=0) as file:
            written = 0
            try:
                while written < len(data):
                    written += file.write(data[written:])
            except OSError:
                if written:
                    with suppress(OSError):
                        file.truncate(os.fstat(file.fileno()).st_size - written)
                raise


class EventsFile(LogFile):
    """A log in which every line is a whole JSON object."""

    def record(self, event: str, **fields: object) -> None:
        """Adds an event, with the time."""
        self.append(_event_line(event, **fields))

    def _describe_gap(self, count: int) -> bytes:
        return _event_line("events_missing", bytes=count)

    def _cut_long_line(self, data: bytes, room: int) -> int:
        return len(data)


def _event_line(event: str, **fields: object) -> bytes:
    return json.dumps({"time": time.time(), "event": event, **fields}).encode() + b"\n"
