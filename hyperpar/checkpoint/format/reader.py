"""A hyperpar checkpoint as a source of boxes."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

from hyperpar import dtypes
from hyperpar.checkpoint.blocks import StoredArray
from hyperpar.checkpoint.format.data_file import tile_key
from hyperpar.checkpoint.format.manifest import FORMAT_NAME, FORMAT_VERSION, checksum, read_manifest
from hyperpar.checkpoint.format.open_files import DataFiles
from hyperpar.checkpoint.format.tiling import Tile, Tiling
from hyperpar.checkpoint.read_ahead import Read, ReadAhead
from hyperpar.checkpoint.source import Part, Source, StoredTensor
from hyperpar.dtypes import Array
from hyperpar.errors import DamagedError, InvalidValueError, bullet_list
from hyperpar.layout import Box
from hyperpar.platform import Parts, codec
from hyperpar.storage import Storage

_CACHED_BOXES = 1024
_REMEDY = "Restore the file from a copy, or use another checkpoint"


class NativeSource(Source):
    format = FORMAT_NAME
    keeps_vacancies = True

    def __init__(self, storage: Storage) -> None:
        self.location = storage.location
        self.manifest, self.fingerprint = manifest, _ = read_manifest(storage)
        self.ties, self.origins, self.per_rank = manifest.ties, manifest.origins, manifest.per_rank
        self.step = manifest.step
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
        self._files = DataFiles(storage, manifest.files, manifest.block_bytes)
        self._overlaps = lru_cache(_CACHED_BOXES)(partial(_overlaps, manifest.tilings))
        self._reads = lru_cache(_CACHED_BOXES)(partial(_reads, manifest.tilings))
        self._ahead = ReadAhead() if storage.remote else None

    def prepare(self, wanted: Iterable[tuple[str, Box]]) -> None:
        if self._ahead is not None:
            tiles = [(name, tile, overlap) for name, box in wanted for tile, overlap in self._tiles(name, box)]
            self._announce(self._ahead, tiles)

    def read_into(self, name: str, box: Box, out: Array) -> None:
        try:
            served = None if self._ahead is None else iter(self._serve(self._ahead, name, self._tiles(name, box)))
            for tile, region, place in self._reads(self._entries[name][1].tiling, box):
                stored = self._stored(name, tile) if served is None else next(served)
                stored.read_into(region, out if place is None else out[place])
        except DamagedError as error:
            raise _damaged(name, error) from None

    def read_together(self, name: str, parts: Parts) -> None:
        if len(parts) < 2 or self._ahead is not None:  # a remote file is read in the order that was announced
            super().read_together(name, parts)
            return
        by_tile: dict[Tile, list[tuple[Box, Array]]] = {}
        for box, out in parts:
            for tile, region, place in self._reads(self._entries[name][1].tiling, box):
                by_tile.setdefault(tile, []).append((region, out if place is None else out[place]))
        try:
            for tile, regions in by_tile.items():
                self._stored(name, tile).read_together(regions)
        except DamagedError as error:
            raise _damaged(name, error) from None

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

        def check_ends(rank: int) -> list[str]:
            entry, faults = self._files.entry(rank), []
            try:
                if checksum(self._files.open(rank).read(0, entry.header_bytes)) != entry.header_checksum:
                    faults.append(f"the safetensors header of {entry.name} fails its checksum")
                self._files.index(rank)
            except DamagedError as error:
                unusable[rank] = str(error)
                faults.append(str(error))
            return faults

        ranks = [rank for rank, entry in enumerate(self.manifest.files) if entry is not None and rank not in unusable]
        for faults in self._files.each(check_ends, ranks):
            yield from faults
        self.prepare((name, Box.whole(self.tensors[name].shape)) for name in self.manifest.tensors)
        for name in self.manifest.tensors:
            for tile, _ in self._tiles(name, Box.whole(self.tensors[name].shape)):
                if tile.file not in unusable:
                    yield from self._tile_damage(name, tile)

    def _tile_damage(self, name: str, tile: Tile) -> Iterator[str]:
        try:
            ahead = self._ahead
            stored = self._stored(name, tile) if ahead is None else self._serve(ahead, name, [(tile, tile.box)])[0]
            for block in range(len(stored.checksums or ())):
                stored.read_block(block)
        except DamagedError as error:
            yield f"tensor {name!r} at {tile.box}: {error}"

    def _announce(self, ahead: ReadAhead, tiles: list[tuple[str, Tile, Box]]) -> None:
        """Damage is left for the read that meets it to report."""
        unusable = self._files.load_indexes(tile.file for _, tile, _ in tiles)
        reads: list[Read] = []
        for name, tile, overlap in tiles:
            if tile.file not in unusable:
                with suppress(DamagedError):
                    reads.append((self._stored(name, tile), overlap.relative_to(tile.box)))
        ahead.announce(reads)

    def _serve(self, ahead: ReadAhead, name: str, tiles: list[tuple[Tile, Box]]) -> list[StoredArray]:
        self._files.load_indexes(tile.file for tile, _ in tiles)
        return ahead.serve([(self._stored(name, tile), overlap.relative_to(tile.box)) for tile, overlap in tiles])

    def _tiles(self, name: str, box: Box) -> list[tuple[Tile, Box]]:
        """Each tile under a box, and their overlap. Cached, since many tensors are cut and asked for alike."""
        return self._overlaps(self._entries[name][1].tiling, box)

    def _stored(self, name: str, tile: Tile) -> StoredArray:
        number, entry = self._entries[name]
        nbytes = tile.box.volume * dtypes.itemsize(entry.dtype)
        offset, checksums = self._files.index(tile.file).locate(tile_key(number, tile.number), nbytes)
        file = self._files.open(tile.file)
        return StoredArray(file, offset, tile.box.size, nbytes, self.manifest.block_bytes, checksums)


def _damaged(name: str, error: DamagedError) -> DamagedError:
    return DamagedError(f"tensor {name!r} is damaged: {error}. {_REMEDY}")


def _overlaps(tilings: list[Tiling], number: int, box: Box) -> list[tuple[Tile, Box]]:
    return [(tile, overlap) for tile in tilings[number].tiles(box) if (overlap := tile.box.intersect(box))]


def _reads(tilings: list[Tiling], number: int, box: Box) -> list[tuple[Tile, Box, Any]]:
    """Each tile, the region of it to read, and where that goes in the box; None if it is all of the box."""
    return [
        (tile, overlap.relative_to(tile.box), None if overlap.size == box.size else overlap.slices(box))
        for tile, overlap in _overlaps(tilings, number, box)
    ]
