"""Read-ahead for any reader that keeps its tensors as `StoredArray`s in remote files."""

from collections.abc import Iterable, Iterator, Sequence

from hyperpar.formats.blocks import StoredArray
from hyperpar.layout import Box
from hyperpar.storage.prefetch import Prefetch, PrefetchedFile, Span

Read = tuple[StoredArray, Box]
"""An array, and a region of it that is not empty. Reads of one file must share one `RangeReader`."""


class ReadAhead:
    def __init__(self) -> None:
        self._announced = Prefetch(())

    def announce(self, reads: Iterable[Read]) -> None:
        """The reads to come, in order. Nothing is fetched until the first is made."""
        self._announced = Prefetch(_spans(reads))

    def serve(self, reads: Sequence[Read]) -> list[StoredArray]:
        """The arrays to make these reads from, in order. Unannounced reads get a read-ahead of their own."""
        spans = list(_spans(reads))
        prefetch = self._announced
        if not all(map(prefetch.expects, spans)):
            prefetch = Prefetch(spans)
        return [array._replace(file=PrefetchedFile(array.file, prefetch)) for array, _ in reads]


def _spans(reads: Iterable[Read]) -> Iterator[Span]:
    return (Span(array.file, *span) for array, region in reads for span in array.spans(region))
