"""Cuts a stream of writes into the parts of a multipart upload, and sends several at once in bounded memory."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from io import BytesIO
from typing import Generic, TypeVar

from hyperpar.storage.threads import Transfers, cancel_or_wait

_MIN_PART_BYTES = 8 << 20
# S3 takes at most 10,000 parts.
_MAX_PARTS = 9_999
# This bounds the parts that are being filled or sent. The HTTP client keeps about as much again.
_BUFFERED_BYTES = 32 << 20

Receipt = TypeVar("Receipt")


def part_bytes(file_bytes: int) -> int:
    """The size of each part but the last, in the upload of a file of `file_bytes`."""
    least_that_fits = (file_bytes + _MAX_PARTS - 1) // _MAX_PARTS
    return max(_MIN_PART_BYTES, least_that_fits)


class PartWriter(Generic[Receipt]):
    """One upload. Call `write` any number of times, and then `finish`, or after a failure `stop`.

    Args:
        file_bytes: The size of the whole file.
        send: Takes a part's number, counted from 1, and its bytes. It is called on several threads at once.
    """

    def __init__(self, file_bytes: int, send: Callable[[int, bytes], Receipt]) -> None:
        self._send = send
        self._part_bytes = part_bytes(file_bytes)
        self._max_buffered_parts = max(1, _BUFFERED_BYTES // self._part_bytes)
        self._transfers = Transfers(self._max_buffered_parts)
        self._current_part = BytesIO()
        self._in_flight: deque[Future[Receipt]] = deque()
        self._receipts: list[Receipt] = []

    def write(self, data: memoryview | bytes) -> None:
        """Copies the data into parts, and sends each that is full. It waits while all the buffers are in use."""
        remaining = memoryview(data)
        while len(remaining) > 0:
            room = self._part_bytes - self._current_part.tell()
            copied = self._current_part.write(remaining[:room])
            remaining = remaining[copied:]
            if self._current_part.tell() == self._part_bytes:
                self._send_current_part()
                # One buffer must be free for the next part.
                self._wait_until_in_flight(at_most=self._max_buffered_parts - 1)

    def finish(self) -> list[Receipt]:
        """Sends the last part, waits for all, and returns what `send` returned for each, in order."""
        if self._current_part.tell() > 0:
            self._send_current_part()
        self._wait_until_in_flight(at_most=0)
        return self._receipts

    def stop(self) -> None:
        """Returns once no part is on its way, so that none can arrive after the upload is aborted."""
        cancel_or_wait(self._in_flight)

    def _send_current_part(self) -> None:
        number = len(self._receipts) + len(self._in_flight) + 1
        data = self._current_part.getvalue()
        self._current_part = BytesIO()
        self._in_flight.append(self._transfers.submit(self._send, number, data))

    def _wait_until_in_flight(self, at_most: int) -> None:
        while len(self._in_flight) > at_most:
            # The part stays listed during the wait, so that `stop` still knows of it after an interruption.
            receipt = self._in_flight[0].result()
            self._receipts.append(receipt)
            self._in_flight.popleft()
