"""Reads the files of one iteration, each under its own key and ranks, as in `model_mp_1.weight`."""

from collections.abc import Callable, Collection, Sequence
from itertools import product
from typing import Any

from hyperpar.errors import DamagedError
from hyperpar.formats.any_file import open_any_file
from hyperpar.formats.cosmos.merging import merge
from hyperpar.formats.cosmos.naming import AXES, TRAINER_KEY, CosmosFile, key_with_ranks
from hyperpar.formats.files import Files
from hyperpar.formats.optimizers import ALL_CONVENTIONS
from hyperpar.formats.pytorch.reading import open_torch_file
from hyperpar.formats.reader import Reader
from hyperpar.formats.step_names import read_pointer
from hyperpar.formats.tiles import TiledReader, TileTable, first_unchecked, prefixed
from hyperpar.metadata import Origin
from hyperpar.storage import Storage


def cosmos_files(storage: Storage) -> list[CosmosFile]:
    return [file for file in map(CosmosFile.parse, storage.names()) if file is not None]


def open_cosmos(storage: Storage, file: str | None) -> Reader | None:
    """A directory stands for its latest iteration, and a trainer file for its own."""
    iteration = _latest_iteration(storage) if file is None else _iteration_of(storage, file)
    return None if iteration is None else IterationReader(storage, iteration)


class IterationReader(TiledReader):
    """The files side by side. `joined` makes whole tensors of their parts.

    Attributes:
        files: A reader for each file.
    """

    def __init__(self, storage: Storage, iteration: int) -> None:
        trainer = CosmosFile(iteration)
        found = {trainer} | {file for file in cosmos_files(storage) if file.iteration == iteration}
        _check_complete(found, storage)
        files = Files(storage)
        self.files = {file: _open_file(files, str(file)) for file in sorted(found, key=_order)}

        table = TileTable(storage.path(str(trainer)))
        for file, reader in self.files.items():
            key = key_with_ranks(file)
            table.add_all(reader, f"{key}.")
            for name, origin in reader.metadata.origins.items():
                table.origins[prefixed(f"{key}.", name)] = Origin([("dict", key), *origin.path], origin.platform)
        super().__init__(
            table,
            format="cosmos",
            optimizer_conventions=ALL_CONVENTIONS,  # a Checkpointer in any framework can write these files
            unchecked=first_unchecked(self.files.values()),
            step=iteration,
            details={"iteration": iteration},
        )

    def joined(self, rules: Sequence[Any], ignore: Callable[[str], bool]) -> Reader:
        if all(key_with_ranks(file) == file.key for file in self.files):
            return self
        return merge(self.metadata, self.files, rules, ignore)


def _open_file(files: Files, name: str) -> TiledReader:
    """A file that holds one bare value or tensor gives it no name, so that it goes by the file's key alone."""
    return open_torch_file(files, name, lone_name="") or open_any_file(files, name)


def _latest_iteration(storage: Storage) -> int | None:
    latest = CosmosFile.parse(read_pointer(storage) or "")
    if latest is not None:
        return latest.iteration
    return max((file.iteration for file in cosmos_files(storage) if file.key == TRAINER_KEY), default=None)


def _iteration_of(storage: Storage, name: str) -> int | None:
    """A trainer file with no others beside it is an ordinary `torch.save` file."""
    trainer = CosmosFile.parse(name)
    if trainer is None or trainer.key != TRAINER_KEY:
        return None
    has_others = any(file.iteration == trainer.iteration and file != trainer for file in cosmos_files(storage))
    return trainer.iteration if has_others else None


def _order(file: CosmosFile) -> tuple[str, int, int, int]:
    return file.key, file.pp or 0, file.ep or 0, file.mp or 0


def _check_complete(found: Collection[CosmosFile], storage: Storage) -> None:
    """Every key should have the same ranks. The loss of the last rank's files of all keys cannot be seen."""
    files = [file for file in found if file.key != TRAINER_KEY]
    sizes = {}
    for axis in AXES:
        ranks = {getattr(file, axis) for file in files} - {None}
        sizes[axis] = max(2, len(ranks))  # an axis of one rank has no postfix
    for file in sorted(files, key=_order):
        ranks_by_axis: list[Any] = [[None] if getattr(file, axis) is None else range(sizes[axis]) for axis in AXES]
        for coordinates in product(*ranks_by_axis):
            expected = CosmosFile(file.iteration, file.key, *coordinates)
            if expected not in found:
                raise DamagedError(f"{storage.path(str(expected))} is missing; copy it again")
