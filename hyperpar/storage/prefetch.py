"""Fetches a known sequence of byte ranges ahead of their reader, in few requests and bounded memory."""

import mmap
import os
import threading
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from itertools import pairwise
from typing import NamedTuple

from hyperpar.storage.base import RangeReader, scatter
from hyperpar.storage.threads import Transfers

BATCH_BYTES = 16 << 20
GAP_BYTES_PER_BATCH = 2 << 20
_MAX_GAP_BYTES = 256 << 10
_MAX_REQUEST_BYTES = 4 << 20
_MAPPED_BYTES = 128 << 10
_BATCHES_AHEAD = 2
_BATCHES_BEHIND = 1  # for neighbouring boxes that share a block, and reads slightly out of order


class Span(NamedTuple):
    file: RangeReader
    offset: int
    length: int

    @property
    def end(self) -> int:
        return self.offset + self.length


def merge(spans: Iterable[Span]) -> list[Span]:
    """Requests that each hold whole spans, in the order first needed. The smallest gaps are bridged first."""
    turns = {span: turn for turn, span in enumerate(dict.fromkeys(spans))}
    ordered = sorted(turns, key=lambda span: (id(span.file), span.offset))
    gaps = [(max(0, b.offset - a.end), at) for at, (a, b) in enumerate(pairwise(ordered), 1) if a.file is b.file]
    bridged, spent = set(), 0
    for gap, at in sorted(gaps):
        if gap > _MAX_GAP_BYTES or (spent := spent + gap) > GAP_BYTES_PER_BATCH:
            break
        bridged.add(at)
    requests: list[tuple[int, Span]] = []
    for at, span in enumerate(ordered):
        if at in bridged and span.end - requests[-1][1].offset <= _MAX_REQUEST_BYTES:
            turn, last = requests[-1]
            requests[-1] = min(turn, turns[span]), last._replace(length=max(last.end, span.end) - last.offset)
        else:
            requests.append((turns[span], span))
    return [request for _, request in sorted(requests, key=lambda item: item[0])]


def _fetch(request: Span) -> memoryview:
    # Mapped if large, because the allocator would keep a freed buffer for each of the threads.
    buffer = memoryview(mmap.mmap(-1, request.length) if request.length >= _MAPPED_BYTES else bytearray(request.length))
    request.file.read_into(request.offset, buffer)
    return buffer


class _Batch:
    def __init__(self, spans: list[Span], transfers: Transfers) -> None:
        self._requests: defaultdict[RangeReader, list[tuple[Span, Future[memoryview]]]] = defaultdict(list)
        for request in merge(spans):
            reply = transfers.submit(_fetch, request)
            self._requests[request.file].append((request, reply))
        for requests in self._requests.values():
            requests.sort(key=lambda item: item[0].offset)

    def copy(self, span: Span, buffer: memoryview) -> bool:
        requests = self._requests[span.file]
        request, reply = requests[bisect_right(requests, span.offset, key=lambda item: item[0].offset) - 1]
        if span.end > request.end:  # only if the file's arrays overlap
            return False
        buffer[:] = reply.result()[span.offset - request.offset : span.end - request.offset]
        return True

    def __del__(self) -> None:
        for requests in self._requests.values():
            for _, reply in requests:
                reply.cancel()


class Prefetch:
    """Cuts the spans into batches, and keeps a window of them, which only moves forward, around the reader."""

    def __init__(self, spans: Iterable[Span]) -> None:
        self._plan: list[list[Span]] = []
        self._batches_of: dict[Span, list[int]] = {}
        filled = BATCH_BYTES
        for span in spans:
            if filled >= BATCH_BYTES:
                self._plan.append([])
                filled = 0
            numbers = self._batches_of.setdefault(span, [])
            if not numbers or numbers[-1] < len(self._plan) - 1:
                numbers.append(len(self._plan) - 1)
                self._plan[-1].append(span)
                filled += span.length
        self._first, self._window = 0, dict[int, _Batch]()
        self._transfers, self._lock, self._process = Transfers(), threading.Lock(), os.getpid()

    def expects(self, span: Span) -> bool:
        return self._find(span) is not None

    def read_into(self, span: Span, buffer: memoryview) -> None:
        """A span that was not announced, or that the window has passed, costs a request of its own."""
        batch = self._advance(span) if self.expects(span) else None
        if batch is None or not batch.copy(span, buffer):
            span.file.read_into(span.offset, buffer)

    def _find(self, span: Span) -> int | None:
        numbers = self._batches_of.get(span, ())
        at = bisect_left(numbers, self._first)
        # A forked child has none of the threads that fill the window.
        return numbers[at] if at < len(numbers) and self._process == os.getpid() else None

    def _advance(self, span: Span) -> _Batch | None:
        with self._lock:
            if (number := self._find(span)) is None:
                return None
            self._first = max(self._first, number - _BATCHES_BEHIND)
            for passed in [held for held in self._window if held < self._first]:
                del self._window[passed]
            for coming in range(number, min(number + _BATCHES_AHEAD + 1, len(self._plan))):
                if coming not in self._window:
                    self._window[coming] = _Batch(self._plan[coming], self._transfers)
            return self._window[number]


class PrefetchedFile(RangeReader):
    remote = True

    def __init__(self, file: RangeReader, prefetch: Prefetch) -> None:
        self.path, self.size = file.path, file.size
        self._file, self._prefetch = file, prefetch

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._prefetch.read_into(Span(self._file, offset, len(buffer)), buffer)

    def read_scattered(self, offset: int, buffers: Sequence[memoryview]) -> None:
        """The read may have been announced as one span, or as a span for each buffer."""
        buffers = [buffer for buffer in buffers if len(buffer) > 0]
        length = sum(map(len, buffers))
        if len(buffers) > 1 and self._prefetch.expects(Span(self._file, offset, length)):
            scatter(memoryview(self.read(offset, length)), buffers)
        elif buffers and self._prefetch.expects(Span(self._file, offset, len(buffers[0]))):
            for buffer in buffers:
                self.read_into(offset, buffer)
                offset += len(buffer)
        else:
            self._file.read_scattered(offset, buffers)
