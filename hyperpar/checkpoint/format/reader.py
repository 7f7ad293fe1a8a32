"""A hyperpar checkpoint as a source of boxes."""

from collections.abc import Iterable, Iterator
from functools import lru_cache

from hyperpar import dtypes
from hyperpar.checkpoint.blocks import StoredArray
from hyperpar.checkpoint.format.data_file import FileIndex, tile_key
from hyperpar.checkpoint.format.manifest import FORMAT_NAME, FORMAT_VERSION, FileEntry, checksum, read_manifest
from hyperpar.checkpoint.format.tiling import Tile
from hyperpar.checkpoint.source import Part, Source, StoredTensor
from hyperpar.checkpoint.storage import RangeReader, Storage
from hyperpar.dtypes import Array
from hyperpar.errors import DamagedError, InvalidValueError, NotFoundError, bullet_list
from hyperpar.layout import Box
from hyperpar.platform import codec

_MAX_OPEN_FILES = 128
_MAX_CACHED_INDEXES = 2048
_REMEDY = "Restore the file from a copy, or use another checkpoint"


class NativeSource(Source):
    format = FORMAT_NAME

    def __init__(self, storage: Storage) -> None:
        self.location = storage.location
        self.manifest, self.fingerprint = manifest, _ = read_manifest(storage)
        self.ties, self.origins, self.per_rank = manifest.ties, manifest.origins, manifest.per_rank
        self.details = {"version": FORMAT_VERSION, "platform": manifest.platform, "world_size": manifest.world_size}
        try:
            self.values = {name: codec.decode(value) for name, value in manifest.values.items()}
        except InvalidValueError as error:
            raise DamagedError(f"the manifest in {self.location} is damaged: {error}") from None
        self._entries = {name: (number, entry) for number, (name, entry) in enumerate(manifest.tensors.items())}
        self._entries |= {alias: self._entries[name] for alias, name in manifest.ties.items()}
        self.tensors = {
            name: StoredTensor(manifest.tilings[entry.tiling].shape, entry.dtype)
            for name, (_, entry) in self._entries.items()
        }
        self._files = _DataFiles(storage, manifest.files, manifest.block_bytes)
        self._overlaps: dict[tuple[int, Box], list[tuple[Tile, Box]]] = {}

    def read_into(self, name: str, box: Box, out: Array) -> None:
        try:
            for tile, overlap in self._tiles(name, box):
                part = out if overlap.size == box.size else out[overlap.slices(box)]
                self._stored(name, tile).read_into(overlap.relative_to(tile.box), part)
        except DamagedError as error:
            raise DamagedError(f"tensor {name!r} is damaged: {error}. {_REMEDY}") from None

    def parts(self, name: str) -> Iterable[Part]:
        tiles = self._tiles(name, Box.whole(self.tensors[name].shape))
        return [Part(tile.box, self._files.entry(tile.file).name, tile.file) for tile, _ in tiles]

    def held_whole_by_all(self, name: str) -> bool:
        tiling = self.manifest.tilings[self._entries[name][1].tiling]
        return tiling.count == 0 or tiling.holders == self.manifest.world_size

    def check_files(self, rank: int = 0, world_size: int = 1) -> None:
        if faults := list(self._files.size_faults(range(rank, self.manifest.world_size, world_size)).values()):
            raise DamagedError(f"the checkpoint {self.location} is incomplete:{bullet_list(faults)}\n{_REMEDY}")

    def find_damage(self) -> Iterator[str]:
        unusable = self._files.size_faults(range(self.manifest.world_size))
        yield from unusable.values()
        for rank, entry in enumerate(self.manifest.files):
            if entry is not None and rank not in unusable:
                try:
                    if checksum(self._files.open(rank).read(0, entry.header_bytes)) != entry.header_checksum:
                        yield f"the safetensors header of {entry.name} fails its checksum"
                    self._files.index(rank)
                except DamagedError as error:
                    unusable[rank] = str(error)
                    yield str(error)
        for name in self.manifest.tensors:
            for tile, _ in self._tiles(name, Box.whole(self.tensors[name].shape)):
                if tile.file not in unusable:
                    yield from self._tile_damage(name, tile)

    def _tile_damage(self, name: str, tile: Tile) -> Iterator[str]:
        try:
            stored = self._stored(name, tile)
            for block in range(len(stored.checksums or ())):
                stored.read_block(block)
        except DamagedError as error:
            yield f"tensor {name!r} at {tile.box}: {error}"

    def _tiles(self, name: str, box: Box) -> list[tuple[Tile, Box]]:
        """Each tile under a box, and their overlap. Cached, since many tensors are cut and asked for alike."""
        key = (self._entries[name][1].tiling, box)
        if (found := self._overlaps.get(key)) is None:
            tiles = self.manifest.tilings[key[0]].tiles(box)
            found = self._overlaps[key] = [(tile, overlap) for tile in tiles if (overlap := tile.box.intersect(box))]
        return found

    def _stored(self, name: str, tile: Tile) -> StoredArray:
        number, entry = self._entries[name]
        nbytes = tile.box.volume * dtypes.itemsize(entry.dtype)
        offset, checksums = self._files.index(tile.file).locate(tile_key(number, tile.number), nbytes)
        file = self._files.open(tile.file)
        return StoredArray(file, offset, tile.box.size, nbytes, self.manifest.block_bytes, checksums)


class _DataFiles:
    """Opens data files and their indexes on first use, and keeps a bounded number of each."""

    def __init__(self, storage: Storage, entries: list[FileEntry | None], block_bytes: int) -> None:
        self._storage, self._entries = storage, entries

        def entry(rank: int) -> FileEntry:
            if (found := entries[rank]) is None:
                raise DamagedError(f"the manifest in {storage.location} places a tile in a file that it does not list")
            return found

        @lru_cache(_MAX_OPEN_FILES)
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
        self.index = lru_cache(_MAX_CACHED_INDEXES)(lambda rank: FileIndex(open_file(rank), entry(rank), block_bytes))

    def size_faults(self, ranks: Iterable[int]) -> dict[int, str]:
        return {
            rank: _size_fault(self._storage, entry, size)
            for rank in ranks
            if (entry := self._entries[rank]) is not None and (size := self._storage.size(entry.name)) != entry.size
        }


def _size_fault(storage: Storage, entry: FileEntry, size: int | None) -> str:
    if size is None:
        return f"{storage.path(entry.name)} is missing"
    fault = "truncated" if size < entry.size else "too long"
    return f"{storage.path(entry.name)} is {fault}: expected {entry.size} bytes, found {size}"
