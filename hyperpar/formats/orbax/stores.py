"""Where a pytree's chunks lie: in a file each, or packed into the files of an OCDBT database."""

from abc import ABC, abstractmethod
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from hyperpar.errors import DamagedError, NotFoundError
from hyperpar.formats.files import check_metadata_size, truncated
from hyperpar.formats.orbax.arrays import check_array_name, memory_store, reading, tensorstore
from hyperpar.formats.orbax.tree_metadata import MANIFEST
from hyperpar.storage import RangeReader, Storage
from hyperpar.storage.prefetch import Span
from hyperpar.storage.threads import map_concurrently

_MAX_OPEN_FILES = 128


class Store(ABC):
    """Bytes by key. A key is an array's name, a slash, and the name of a chunk or of the array's metadata."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage

    @abstractmethod
    def find(self, key: str) -> Span | None:
        """Where a key's bytes are; None if it has none."""

    @abstractmethod
    def check_files(self, rank: int, world_size: int) -> None:
        """Checks a rank's share of the files, as far as that can be done quickly."""

    def metadata(self, key: str) -> bytes:
        span = self.find(key)
        if span is None:
            raise DamagedError(f"{self.storage.path(key)} is missing; download or copy it again")
        check_metadata_size(span.length, span.file.path)
        return bytes(span.file.read(span.offset, span.length))


class Directory(Store):
    def find(self, key: str) -> Span | None:
        check_array_name(self.storage.location, key)
        try:
            file = self.storage.open(key)
        except NotFoundError:
            return None
        return Span(file, 0, file.size)

    def check_files(self, rank: int, world_size: int) -> None:
        """It would take a request for each chunk, so a missing one is noticed when it is read."""


class _Place(NamedTuple):
    """A range of one of a database's files."""

    base: str
    """The folder of the process that wrote it. A node's own references are relative to this."""
    relative: str
    offset: int
    length: int

    @staticmethod
    def parse(location: str) -> "_Place":
        _, base, relative, offset, length = location.split(":")
        return _Place(unquote(base), unquote(relative), int(offset), int(length))

    @property
    def file(self) -> str:
        return self.base + self.relative


class Database(Store):
    """Its index is a B-tree, which is read whole. Small values lie in the index, and the others in data files."""

    def __init__(self, storage: Storage) -> None:
        super().__init__(storage)
        self._open = lru_cache(_MAX_OPEN_FILES)(self._open_file)
        self._values: dict[str, bytes | str] = {}
        """Each small value itself, and TensorStore's text for the place of each other."""
        with reading(storage.path(MANIFEST)):
            self._read_index()

    def find(self, key: str) -> Span | None:
        value = self._values.get(key)
        if value is None:
            return None
        if isinstance(value, bytes):
            return Span(_InlineValue(self.storage.path(key), value), 0, len(value))
        return self._span(_Place.parse(value))

    def check_files(self, rank: int, world_size: int) -> None:
        last_places: dict[str, _Place] = {}
        for value in self._values.values():
            if isinstance(value, str):
                place = _Place.parse(value)
                last_places[place.file] = max(place, last_places.get(place.file, place), key=lambda own: own.offset)
        map_concurrently(self._span, sorted(last_places.values())[rank::world_size])

    def _read_index(self) -> None:
        manifest = self._open(MANIFEST)
        versions = _parsed(MANIFEST, Span(manifest, 0, manifest.size), None).get("versions")
        if not versions:
            raise DamagedError(f"{manifest.path} lists no version of the database")
        root = versions[-1]["root"].get("location")
        level = [] if root is None else [(b"", root)]
        seen: set[str] = set()
        while level:
            locations = [location for _, location in level]
            expected_count = len(seen) + len(locations)
            seen.update(locations)
            if len(seen) != expected_count:
                raise DamagedError(f"the index of {self.storage.location} refers to one of its nodes twice")
            nodes = map_concurrently(self._read_node, locations)
            level = [child for (prefix, _), node in zip(level, nodes, strict=True) for child in self._add(prefix, node)]

    def _read_node(self, location: str) -> Any:
        place = _Place.parse(location)
        alone = f"btreenode:{quote(place.base)}:{quote(place.relative)}:0:{place.length}"
        return _parsed(place.file, self._span(place), alone)

    def _add(self, prefix: bytes, node: Any) -> list[tuple[bytes, str]]:
        """Notes a leaf's values. Returns an inner node's children, each with the start that its keys leave out."""
        if node["height"] > 0:
            return [(prefix + entry["subtree_common_prefix"], entry["location"]) for entry in node["entries"]]
        for entry in node["entries"]:
            key = (prefix + entry["key"]).decode(errors="replace")
            self._values[key] = entry["inline_value"] if "inline_value" in entry else entry["indirect_value"]
        return []

    def _span(self, place: _Place) -> Span:
        file = self._open(place.file)
        if place.offset + place.length > file.size:
            raise truncated(file, place.offset + place.length)
        return Span(file, place.offset, place.length)

    def _open_file(self, name: str) -> RangeReader:
        check_array_name(self.storage.location, name)
        try:
            return self.storage.open(name)
        except NotFoundError:
            raise DamagedError(f"{self.storage.path(name)} is missing; download or copy it again") from None


def _parsed(name: str, span: Span, location: str | None) -> Any:
    """A manifest or a node, which TensorStore checks against its CRC."""
    check_metadata_size(span.length, span.file.path)
    store = memory_store()
    store[name] = bytes(span.file.read(span.offset, span.length))
    return tensorstore().ocdbt.dump(store, location).result()


class _InlineValue(RangeReader):
    def __init__(self, path: str, data: bytes) -> None:
        self.path = path
        self.size = len(data)
        self._data = data

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = self._data[offset : offset + len(buffer)]
