"""The files of one iteration, each under its own key and ranks, as in `model_mp_1.weight`."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

from hyperpar.checkpoint.format.manifest import Origin
from hyperpar.checkpoint.naming import LATEST_POINTER, TRAINER_KEY, CosmosFile
from hyperpar.checkpoint.source import Source
from hyperpar.errors import DamagedError
from hyperpar.formats.chunks import ChunkedSource
from hyperpar.formats.cosmos.merging import merge
from hyperpar.formats.files import Files
from hyperpar.formats.huggingface import open_any_file
from hyperpar.storage import Storage

_AXES = ("mp", "pp", "ep")
_MAX_POINTER_BYTES = 256


def key_of(file: CosmosFile) -> str:
    return TRAINER_KEY if file.key == TRAINER_KEY else str(file).split("_", 2)[2].removesuffix(".pt")


def listed(storage: Storage) -> list[CosmosFile]:
    return [file for file in map(CosmosFile.parse, storage.names()) if file is not None]


def open_cosmos(storage: Storage, file: str | None) -> Source | None:
    """A directory stands for its latest iteration, and a trainer file for its own."""
    if file is not None:
        trainer = CosmosFile.parse(file)
        if trainer is None or trainer.key != TRAINER_KEY:
            return None
        has_others = any(other.iteration == trainer.iteration and other != trainer for other in listed(storage))
        return Iteration(storage, trainer.iteration) if has_others else None
    if storage.size(LATEST_POINTER) is not None:
        text = Files(storage).head(LATEST_POINTER, _MAX_POINTER_BYTES).decode("utf-8-sig", "replace").strip()
        if (latest := CosmosFile.parse(text)) is not None:
            return Iteration(storage, latest.iteration)
    iterations = [file.iteration for file in listed(storage) if file.key == TRAINER_KEY]
    return Iteration(storage, max(iterations)) if iterations else None


class Iteration(ChunkedSource):
    def __init__(self, storage: Storage, iteration: int) -> None:
        super().__init__("cosmos", storage.path(str(CosmosFile(iteration))))
        self.step, self.details, files = iteration, {"iteration": iteration}, Files(storage)
        found = {file for file in listed(storage) if file.iteration == iteration} | {CosmosFile(iteration)}
        _check_complete(found, storage)
        self.files = {file: open_any_file(files, str(file)) for file in sorted(found, key=_order)}
        origins = {}
        for file, source in self.files.items():
            self.add_all(source, f"{key_of(file)}.")
            self.unchecked = self.unchecked or source.unchecked
            for name, origin in source.origins.items():
                origins[f"{key_of(file)}.{name}"] = Origin([("dict", key_of(file)), *origin.path], origin.platform)
        self.origins = origins

    def merged(self, rules: Sequence[Any], ignore: Callable[[str], bool]) -> Source:
        if all(key_of(file) == file.key for file in self.files):
            return self
        return merge(self, self.files, rules, ignore)


def _order(file: CosmosFile) -> tuple[Any, ...]:
    return file.key, file.pp or 0, file.ep or 0, file.mp or 0


def _check_complete(found: set[CosmosFile], storage: Storage) -> None:
    """Every key should have the same ranks. The loss of the last rank's files of all keys cannot be seen."""
    split = [file for file in found if file.key != TRAINER_KEY]
    # An axis of one rank has no postfix.
    counts = [max(2, len({getattr(file, axis) for file in split} - {None})) for axis in _AXES]
    for file in sorted(split, key=_order):
        ranks: list[Any] = [
            [None] if getattr(file, axis) is None else range(count) for axis, count in zip(_AXES, counts, strict=True)
        ]
        for place in product(*ranks):
            if (expected := CosmosFile(file.iteration, file.key, *place)) not in found:
                raise DamagedError(f"{storage.path(str(expected))} is missing; copy it again")
