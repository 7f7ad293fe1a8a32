"""One worker's files: `{model,optim,extra_state}_world_size_W_rank_R.pt`."""

import re
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from hyperpar.errors import DamagedError, UnsupportedFormatError
from hyperpar.formats.file_arrays import FileArray
from hyperpar.formats.files import Files
from hyperpar.formats.late_tiles import Locate, part_reader
from hyperpar.formats.pytorch.saved_file import as_damage
from hyperpar.formats.pytorch.small_reads import saved_file
from hyperpar.formats.tiles import ForeignTile
from hyperpar.formats.verl.shards import Shard, Spread, own_part
from hyperpar.metadata import StoredTensor
from hyperpar.storage import Storage

WEIGHTS = "model"
SLOTS = "optim"
EXTRAS = "extra_state"
RANK_FILE = re.compile(rf"({WEIGHTS}|{SLOTS}|{EXTRAS})_world_size_([1-9]\d{{0,6}})_rank_(\d{{1,7}})\.pt", re.ASCII)

Keys = tuple[Any, ...]
"""The way to a tensor within a file."""


def has_rank_files(names: Sequence[str]) -> bool:
    return any(map(RANK_FILE.fullmatch, names))


class RankFiles:
    """Parses each file at most once, and only when it is asked for.

    Attributes:
        kinds: Which of the three kinds of file were saved.
        names: The names of all the files.
    """

    def __init__(self, storage: Storage, listing: Sequence[str], folder: str) -> None:
        """`folder` is the directory's path within the step, with a slash, for the names of tiles."""
        self.storage = storage
        self.folder = folder
        self.files = Files(storage)
        self.parsed = cache(lambda kind, rank: saved_file(self.files, self.name(kind, rank)))
        matches = [match for match in map(RANK_FILE.fullmatch, listing) if match is not None]
        sizes = sorted({int(match[2]) for match in matches})
        if len(sizes) > 1:
            raise UnsupportedFormatError(
                f"{storage.location} has the files of saves on {' and '.join(map(str, sizes))} ranks, and which is the "
                "later cannot be told; move the files of all but one out of it"
            )
        self.world_size = sizes[0]
        self.kinds = sorted({match[1] for match in matches})
        present = set(listing)
        self.names = []
        for name in (self.name(kind, rank) for kind in self.kinds for rank in range(self.world_size)):
            if name not in present:
                raise DamagedError(f"{storage.path(name)} is missing: the save did not finish, or a copy left it out")
            self.names.append(name)

    def name(self, kind: str, rank: int) -> str:
        return f"{kind}_world_size_{self.world_size}_rank_{rank}.pt"

    def path(self, kind: str, rank: int) -> str:
        return self.storage.path(self.name(kind, rank))

    def tiles(self, kind: str, keys: Keys, spread: Spread) -> list[ForeignTile]:
        tiles = []
        for shard in spread.shards:
            locate = self.locator(kind, keys, shard, spread.tensor.dtype)
            file = self.folder + self.name(kind, shard.rank)
            for box, corner in shard.corners.items():
                tiles.append(ForeignTile(box, file, part_reader(locate, corner), shard.rank))
        return tiles

    def locator(self, kind: str, keys: Keys, shard: Shard, dtype: str) -> Locate:
        return partial(self._locate, kind, keys, shard, dtype)

    def _locate(self, kind: str, keys: Keys, shard: Shard, dtype: str) -> FileArray:
        path = self.path(kind, shard.rank)
        value = self.parsed(kind, shard.rank).value
        with as_damage(path):
            if len(value) != len(self.parsed(kind, 0).value):
                raise DamagedError(f"{path} has other entries than rank 0's file, so it is from another run")
            for key in keys:
                value = value[key]
            array, place = own_part(value)
            expected = StoredTensor(shard.shape, dtype)
            found = None if array is None else StoredTensor(array.shape, array.dtype)
        if array is None or found != expected:
            raise DamagedError(f"expected a shard of {expected} in {path}, found {found}; copy that file again")
        if place is not None and place != shard.place:
            raise DamagedError(f"{path} holds the shard at {place}, where {shard.place} is expected; copy it again")
        return array
