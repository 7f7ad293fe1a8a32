"""Counts what a storage moves, so that a benchmark can report how much more is read than is needed."""

from collections import defaultdict
from dataclasses import dataclass
from threading import get_ident
from typing import NamedTuple


class Totals(NamedTuple):
    """What a storage has moved so far."""

    requests: int
    bytes_read: int
    bytes_written: int


@dataclass(slots=True)
class _ThreadCounts:
    requests: int = 0
    bytes_read: int = 0
    bytes_written: int = 0


class Traffic:
    """Running counts. Each thread has its own, so that a read takes no lock and a fork cannot inherit a held one."""

    def __init__(self) -> None:
        self._counts_by_thread: defaultdict[int, _ThreadCounts] = defaultdict(_ThreadCounts)

    def add(self, requests: int = 0, bytes_read: int = 0, bytes_written: int = 0) -> None:
        """Adds to each of the counts."""
        counts = self._counts_by_thread[get_ident()]
        counts.requests += requests
        counts.bytes_read += bytes_read
        counts.bytes_written += bytes_written

    def add_read(self, nbytes: int) -> None:
        """Counts one request that reads `nbytes`. This is `add`, made as cheap as it can be."""
        counts = self._counts_by_thread[get_ident()]
        counts.requests += 1
        counts.bytes_read += nbytes

    def totals(self) -> Totals:
        """Sums the counts of all threads."""
        # The dict is copied, since a new thread may add itself meanwhile.
        all_counts = self._counts_by_thread.copy().values()
        return Totals(
            requests=sum(counts.requests for counts in all_counts),
            bytes_read=sum(counts.bytes_read for counts in all_counts),
            bytes_written=sum(counts.bytes_written for counts in all_counts),
        )
