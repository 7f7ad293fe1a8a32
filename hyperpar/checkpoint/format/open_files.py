"""The data files of a checkpoint that is being read."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache

from hyperpar.checkpoint.format.data_file import FileIndex
from hyperpar.checkpoint.format.manifest import FileEntry
from hyperpar.errors import DamagedError, NotFoundError
from hyperpar.storage import RangeReader, Storage
from hyperpar.storage.threads import Result, map_concurrently

_MAX_OPEN_FILES = 128
_MAX_CACHED_INDEXES = 2048


class DataFiles:
    """Opens data files and their indexes on first use, and keeps a bounded number of local ones."""

    def __init__(self, storage: Storage, entries: list[FileEntry | None], block_bytes: int) -> None:
        self._storage, self._entries = storage, entries
        self._indexed: set[int] = set()

        def entry(rank: int) -> FileEntry:
            if (found := entries[rank]) is None:
                raise DamagedError(f"the manifest in {storage.location} places a tile in a file that it does not list")
            return found

        # A remote file holds no descriptor, and opening it again would cost a request.
        @lru_cache(None if storage.remote else _MAX_OPEN_FILES)
        def open_file(rank: int) -> RangeReader:
            try:
                file = storage.open(entry(rank).name)
            except NotFoundError:
                raise DamagedError(_size_fault(storage, entry(rank), None)) from None
            if file.size != entry(rank).size:
                raise DamagedError(_size_fault(storage, entry(rank), file.size))
            return file

        # Closures rather than methods: with no reference cycle, files close as soon as the source is dropped.
        self.entry, self.open = entry, open_file
        self.index = lru_cache(None if storage.remote else _MAX_CACHED_INDEXES)(
            lambda rank: FileIndex(open_file(rank), entry(rank), block_bytes)
        )

    def each(self, function: Callable[[int], Result], ranks: list[int]) -> list[Result]:
        """Overlaps the round trips to a remote store."""
        return map_concurrently(function, ranks) if self._storage.remote else list(map(function, ranks))

    def load_indexes(self, ranks: Iterable[int]) -> set[int]:
        """Returns the ranks whose files are damaged."""

        def load(rank: int) -> None:
            with suppress(DamagedError):
                self.index(rank)
                self._indexed.add(rank)

        pending = set(ranks) - self._indexed
        if pending:
            self.each(load, sorted(pending))
        return pending - self._indexed

    def size_faults(self, ranks: Iterable[int]) -> dict[int, str]:
        entries = {rank: entry for rank in ranks if (entry := self._entries[rank]) is not None}
        sizes = self.each(lambda rank: self._storage.size(entries[rank].name), list(entries))
        return {
            rank: _size_fault(self._storage, entry, size)
            for (rank, entry), size in zip(entries.items(), sizes, strict=True)
            if size != entry.size
        }


def _size_fault(storage: Storage, entry: FileEntry, size: int | None) -> str:
    if size is None:
        return f"{storage.path(entry.name)} is missing"
    fault = "truncated" if size < entry.size else "too long"
    return f"{storage.path(entry.name)} is {fault}: expected {entry.size} bytes, found {size}"
