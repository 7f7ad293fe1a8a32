"""Cuts a stream of writes into parts, and sends several at once in bounded memory."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from io import BytesIO
from typing import Any

from hyperpar.storage.threads import Transfers, settle

_MIN_PART_BYTES = 8 << 20
_MAX_PARTS = 9_999
_BUFFERED_BYTES = 32 << 20  # the HTTP client keeps about as much again


def part_bytes(file_bytes: int) -> int:
    return max(_MIN_PART_BYTES, -(-file_bytes // _MAX_PARTS))


class PartWriter:
    """`send` takes a part's number, from 1, and its bytes."""

    def __init__(self, file_bytes: int, send: Callable[[int, bytes], Any]) -> None:
        self._send, self._part_bytes = send, part_bytes(file_bytes)
        self._buffers = max(1, _BUFFERED_BYTES // self._part_bytes)
        self._transfers, self._filling = Transfers(self._buffers), BytesIO()
        self._sending: deque[Future[Any]] = deque()
        self._results: list[Any] = []

    def write(self, data: memoryview | bytes) -> None:
        view = memoryview(data)
        while view:
            view = view[self._filling.write(view[: self._part_bytes - self._filling.tell()]) :]
            if self._filling.tell() == self._part_bytes:
                self._dispatch()
                self._drain(self._buffers - 1)

    def finish(self) -> list[Any]:
        """What `send` returned for each part."""
        if self._filling.tell():
            self._dispatch()
        self._drain(0)
        return self._results

    def stop(self) -> None:
        """Afterwards no part is on its way, so none can arrive after an abort."""
        settle(self._sending)

    def _dispatch(self) -> None:
        number = len(self._results) + len(self._sending) + 1
        part, self._filling = self._filling.getvalue(), BytesIO()
        self._sending.append(self._transfers.submit(self._send, number, part))

    def _drain(self, remaining: int) -> None:
        while len(self._sending) > remaining:
            self._results.append(self._sending[0].result())
            self._sending.popleft()
