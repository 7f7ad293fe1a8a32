"""Counts what a storage moves, so that a benchmark can report read amplification."""

from collections import defaultdict
from threading import get_ident
from typing import NamedTuple


class Totals(NamedTuple):
    requests: int
    bytes_read: int
    bytes_written: int


class Traffic:
    """Each thread has its own counts, so reads take no lock and a fork inherits none."""

    def __init__(self) -> None:
        self._counts: defaultdict[int, list[int]] = defaultdict(lambda: [0, 0, 0])

    def add(self, requests: int, bytes_read: int = 0, bytes_written: int = 0) -> None:
        counts = self._counts[get_ident()]
        counts[0] += requests
        counts[1] += bytes_read
        counts[2] += bytes_written

    def add_read(self, nbytes: int) -> None:
        """Counts one request that reads `nbytes`. This is `add`, made as cheap as it can be."""
        counts = self._counts[get_ident()]
        counts[0] += 1
        counts[1] += nbytes

    def totals(self) -> Totals:
        return Totals(*map(sum, zip((0, 0, 0), *self._counts.copy().values(), strict=True)))
