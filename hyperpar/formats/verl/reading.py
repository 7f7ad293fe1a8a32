"""Reads one step of verl's: `global_step_N/` with a folder for each worker, or, after fine-tuning, with the files."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from hyperpar.errors import DamagedError, UnsupportedFormatError
from hyperpar.formats import run_names
from hyperpar.formats.file_arrays import FileArray
from hyperpar.formats.files import Files
from hyperpar.formats.found_steps import FoundStep
from hyperpar.formats.lone_ranks import as_one_ranks_slice
from hyperpar.formats.optimizers import TORCH
from hyperpar.formats.pytorch.reading import add_subtree, open_torch_file
from hyperpar.formats.pytorch.saved_file import NO_CRCS, as_damage
from hyperpar.formats.pytorch.small_reads import check_ending, saved_file
from hyperpar.formats.reader import Reader
from hyperpar.formats.tiles import TiledReader, TileTable
from hyperpar.formats.trackers import step_in_name, tracked_folders
from hyperpar.formats.unread import unread_entries
from hyperpar.formats.verl.optimizers import add_optimizer
from hyperpar.formats.verl.rank_files import EXTRAS, RANK_FILE, SLOTS, WEIGHTS, RankFiles, has_rank_files
from hyperpar.formats.verl.shards import is_tensor
from hyperpar.formats.verl.weights import Weights
from hyperpar.garbage_collection import garbage_collection_paused
from hyperpar.storage import Storage

_STEP_PREFIX = "global_step_"
_ACTOR = "actor"
_CRITIC = "critic"
_ASSETS = "huggingface"
_LOADER_FILES = ("data.pt", "data_0.pt")
_MEGATRON_FOLDER = "dist_ckpt"


def open_verl(storage: Storage, file: str | None) -> Reader | None:
    if file is not None:
        return _open_lone_file(storage, file)
    names = storage.names()
    return _StepReader(storage, names) if _workers(storage, names) else None


def find_verl_steps(storage: Storage, names: Sequence[str]) -> Iterator[FoundStep]:
    folders, tracked = tracked_folders(storage, names, _STEP_PREFIX)
    for step, name in folders.items():
        if step == tracked or _is_finished(storage.child(name), has_tracker=tracked is not None):
            yield FoundStep(step, name, partial(_open_step, storage.child(name)))


def _is_finished(folder: Storage, has_tracker: bool) -> bool:
    """verl prunes a step by removing its workers' folders, which leaves the loader's file behind."""
    if folder.kind() != "directory":
        return False
    names = folder.names()
    if _MEGATRON_FOLDER not in names and _ACTOR not in names and not has_rank_files(names):
        return False
    # The loader's file is written last, but early releases had none, and a copy may leave it out.
    if has_tracker or any(name in names for name in _LOADER_FILES):
        return True
    try:
        return bool([RankFiles(*worker) for worker in _workers(folder, names).values()])
    except DamagedError:
        return False
    except UnsupportedFormatError:
        return True


def _open_step(folder: Storage) -> Reader:
    names = folder.names() if folder.kind() == "directory" else []
    if _workers(folder, names):
        return _StepReader(folder, names)
    actor = folder.child(_ACTOR) if _ACTOR in names else folder
    if actor.child(_MEGATRON_FOLDER).kind() == "directory":
        raise UnsupportedFormatError(
            f"{folder.location} was saved by verl's Megatron workers, and only its FSDP workers' runs are continued. "
            f"To take its weights, use a new directory, with start=StartingPoint({actor.path(_MEGATRON_FOLDER)!r})"
        )
    raise DamagedError(f"{actor.location} is missing, or has none of the ranks' files; copy it again")


def _workers(storage: Storage, names: Sequence[str]) -> dict[str, tuple[Storage, Sequence[str], str]]:
    """The arguments of each worker's `RankFiles`, by the prefix of its names here."""
    if has_rank_files(names):
        return {"": (storage, names, "")}
    workers: dict[str, tuple[Storage, Sequence[str], str]] = {}
    for prefix, name in ("", _ACTOR), (f"{_CRITIC}.", _CRITIC):
        folder = storage.child(name)
        listing = folder.names() if name in names and folder.kind() == "directory" else []
        if has_rank_files(listing):
            workers[prefix] = folder, listing, f"{name}/"
    return workers if "" in workers else {}


def _open_lone_file(storage: Storage, name: str) -> Reader | None:
    """The flat arrays of FSDP1's optimizer are plain tensors, so such a file has always opened."""
    match = RANK_FILE.fullmatch(name)
    if match is None or match[1] == EXTRAS:
        return None
    files = Files(storage)
    if _holds_shards(saved_file(files, name).value):
        raise UnsupportedFormatError(
            f"{storage.path(name)} is one rank's slice of verl's checkpoint; give its directory, {storage.location}"
        )
    reader = open_torch_file(files, name) if match[2] != "1" else None
    return None if reader is None else as_one_ranks_slice(reader, storage.location)


def _holds_shards(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_holds_shards, value.values()))
    return is_tensor(value) and not isinstance(value, FileArray)


class _StepReader(TiledReader):
    def __init__(self, storage: Storage, names: Sequence[str]) -> None:
        table = TileTable(storage.location)
        self._workers = []
        read = {*_LOADER_FILES}
        for prefix, (folder, listing, path) in _workers(storage, names).items():
            files = RankFiles(folder, listing, path)
            self._workers.append(files)
            with garbage_collection_paused():
                _add_worker(table, files, prefix)
            table.unread += _unread_of_worker(files, listing, is_step=not path)
            read.update([path.removesuffix("/")] if path else names)
        table.make_optional(_CRITIC)
        table.unread += unread_entries(names, read)
        _add_loader(table, storage, names)

        step = _step_of(storage)
        if step is not None:
            table.add_optional_values({run_names.STEP: step})
        details = {"ranks": self._workers[0].world_size}
        unchecked = None if self._workers[0].parsed(WEIGHTS, 0).has_checksums else NO_CRCS
        super().__init__(
            table, format="verl", optimizer_conventions=[TORCH], unchecked=unchecked, step=step, details=details
        )

    def check_files(self, rank: int = 0, world_size: int = 1) -> None:
        for worker in self._workers:
            for name in worker.names[rank::world_size]:
                check_ending(worker.files, name)


def _step_of(storage: Storage) -> int | None:
    """Only the name of the step's folder says it. That is the one above, if a worker's own folder was opened."""
    above, _, name = storage.location.rstrip("/").rpartition("/")
    return step_in_name(above if name in (_ACTOR, _CRITIC) else name, _STEP_PREFIX)


def _add_worker(table: TileTable, files: RankFiles, prefix: str) -> None:
    if WEIGHTS not in files.kinds:
        raise DamagedError(f"{files.path(WEIGHTS, 0)} is missing, as are the other ranks' weights; copy them again")
    with as_damage(files.path(WEIGHTS, 0)):
        weights = Weights(files)
        weights.add_to(table, prefix + run_names.MODEL)
    if SLOTS in files.kinds:
        with as_damage(files.path(SLOTS, 0)):
            add_optimizer(table, files, weights, prefix + run_names.OPTIMIZER)
    if EXTRAS in files.kinds:
        with as_damage(files.path(EXTRAS, 0)):
            _add_extras(table, files, prefix)


def _add_extras(table: TileTable, files: RankFiles, prefix: str) -> None:
    file = files.folder + files.name(EXTRAS, 0)
    for key, value in files.parsed(EXTRAS, 0).value.items():
        if key == "rng":  # they belong to ranks that there may no longer be
            table.unread.append(f"rng (the random generators) in each rank's {files.folder}{EXTRAS} file")
        elif value is not None:
            name = prefix + (run_names.SCHEDULER if key == "lr_scheduler" else f"{run_names.TRAINER}.{key}")
            add_subtree(table, name, value, file)
            table.make_optional(name)


def _add_loader(table: TileTable, storage: Storage, names: Sequence[str]) -> None:
    """The file holds the `state_dict` of torchdata's `StatefulDataLoader`."""
    name = next((name for name in _LOADER_FILES if name in names), None)
    if name is None:
        return
    state = saved_file(Files(storage), name).value
    add_subtree(table, run_names.LOADER, state, name)
    table.make_optional(run_names.LOADER)
    if not isinstance(state, dict):  # early releases pickled the loader itself
        return
    with as_damage(storage.path(name)):
        if "_snapshot" in state:  # a loader with workers
            batches = state["_snapshot"]["_snapshot_step"] + state["_steps_since_snapshot"]
        else:
            batches = state.get("_num_yielded")
    if batches is not None:
        table.add_optional_values({run_names.BATCHES: batches})


def _unread_of_worker(files: RankFiles, listing: Sequence[str], is_step: bool) -> list[str]:
    read = {*files.names, _ASSETS, *(_LOADER_FILES if is_step else ())}
    unread = unread_entries(listing, read, files.folder.removesuffix("/"))
    if _ASSETS in listing:  # it may hold another copy of the weights
        unread += unread_entries(files.storage.child(_ASSETS).names(), (), files.folder + _ASSETS)
    return unread
