"""A CRC-32 over a range of a file, put together from pieces that are read in any order."""

import threading
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import pairwise
from typing import NamedTuple

from zlib_ng import zlib_ng  # its CRC is several times as fast as Python's, and it can join two

from hyperpar.errors import DamagedError
from hyperpar.storage import RangeReader

_ALL_BITS = 0xFFFFFFFF

_lock = threading.Lock()  # it is held only briefly, and a file may have a hundred thousand CRCs


class Piece(NamedTuple):
    """The CRC of the bytes between two offsets in a file."""

    start: int
    stop: int
    crc: int


class Crc:
    """The CRC that a file records for one of its ranges. Whoever reads a part of the range gives it to `add`.

    Attributes:
        open_file: Opens the file.
        start: The range's first byte in the file.
        stop: The byte after its last.
        expected: The CRC that the file records.
    """

    __slots__ = ("_pieces", "expected", "open_file", "start", "stop")

    def __init__(self, open_file: Callable[[], RangeReader], start: int, length: int, expected: int) -> None:
        self.open_file = open_file
        self.start = start
        self.stop = start + length
        self.expected = expected
        self._pieces: list[Piece] = []
        """What has been added, in order. Pieces that touch are joined."""

    def gaps(self, start: int, stop: int) -> list[tuple[int, int]]:
        """The parts of the range, between two offsets in the file, that have not been added yet."""
        with _lock:
            return self._gaps(max(start, self.start), min(stop, self.stop))

    def add(self, offset: int, data: memoryview) -> None:
        """Takes in bytes of the file. Several threads may call it at once."""
        for start, stop in self.gaps(offset, offset + len(data)):
            self.add_piece(Piece(start, stop, zlib_ng.crc32(data[start - offset : stop - offset])))

    def add_piece(self, piece: Piece) -> None:
        """Takes in a piece, unless another thread or rank has given some of the same bytes."""
        with _lock:
            if self._gaps(piece.start, piece.stop) == [(piece.start, piece.stop)]:
                self._insert(piece)

    def pieces_to_share(self) -> list[Piece]:
        """What has been added, if other ranks' pieces could complete it."""
        return [] if self.is_complete() else list(self._pieces)

    def is_complete(self) -> bool:
        """Whether all of the range has been added."""
        with _lock:
            first = self._pieces[0] if self._pieces else Piece(self.start, self.start, 0)
        return first.start <= self.start and first.stop >= self.stop

    def passes(self) -> bool:
        """Whether all of the range has been added. Raises a `DamagedError` if it has, and the CRC differs."""
        if not self.is_complete():
            return False
        whole = self._pieces[0] if self._pieces else Piece(self.start, self.start, 0)
        if self._total(whole) != self.expected:
            raise DamagedError(f"bytes {self.start} to {self.stop} of {self.open_file().path} fail their CRC")
        return True

    def _total(self, whole: Piece) -> int:
        return whole.crc

    def _gaps(self, start: int, stop: int) -> list[tuple[int, int]]:
        gaps = []
        index = bisect_right(self._pieces, start, key=lambda piece: piece.stop)
        while start < stop:
            following = self._pieces[index] if index < len(self._pieces) else Piece(stop, stop, 0)
            if start < following.start:
                gaps.append((start, min(stop, following.start)))
            start = following.stop
            index += 1
        return gaps

    def _insert(self, piece: Piece) -> None:
        pieces = self._pieces
        first = end = bisect_right(pieces, piece)
        if first > 0 and pieces[first - 1].stop == piece.start:
            first -= 1
            piece = _joined(pieces[first], piece)
        if end < len(pieces) and pieces[end].start == piece.stop:
            piece = _joined(piece, pieces[end])
            end += 1
        pieces[first:end] = [piece]


CrcItem = range | bytes | int
"""Bytes of the file, bytes that are not in it, or a number of zeros."""


class ReorderedCrc(Crc):
    """A CRC that takes a range's parts in another order than the file's, with other bytes between them."""

    __slots__ = ("_added", "_cuts", "_items", "_result")

    def __init__(
        self, open_file: Callable[[], RangeReader], whole: range, items: Sequence[CrcItem], expected: int
    ) -> None:
        super().__init__(open_file, whole.start, len(whole), expected)
        self._items = items
        self._cuts = sorted({end for item in items if isinstance(item, range) for end in (item.start, item.stop)})
        self._added: dict[int, Piece] = {}
        """By their starts. None crosses a cut."""
        self._result: int | None = None

    def add(self, offset: int, data: memoryview) -> None:
        stop = offset + len(data)
        cuts = self._cuts[bisect_right(self._cuts, offset) : bisect_right(self._cuts, stop)]
        for start, end in pairwise([offset, *cuts, stop]):
            super().add(start, data[start - offset : end - offset])

    def pieces_to_share(self) -> list[Piece]:
        return []  # they have been joined across the cuts

    def _insert(self, piece: Piece) -> None:
        self._added[piece.start] = piece
        super()._insert(piece)

    def _total(self, whole: Piece) -> int:
        if self._result is None:
            self._result = reduce(self._append, self._items, 0)
        return self._result

    def _append(self, crc: int, item: CrcItem) -> int:
        if isinstance(item, bytes):
            return zlib_ng.crc32(item, crc)
        if isinstance(item, int):
            return with_zeros(crc, item)
        piece = Piece(item.start, item.start, crc)
        while piece.stop < item.stop:
            piece = _joined(piece, self._added[piece.stop])
        return piece.crc


def with_zeros(crc: int, count: int) -> int:
    """Without the inversions at a CRC's start and end, zeros add nothing, and only shift what came before."""
    return zlib_ng.crc32_combine(crc ^ _ALL_BITS, 0, count) ^ _ALL_BITS


def _joined(left: Piece, right: Piece) -> Piece:
    return Piece(left.start, right.stop, zlib_ng.crc32_combine(left.crc, right.crc, right.stop - right.start))
