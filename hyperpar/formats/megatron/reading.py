"""Recognises Megatron's iterations, and finds those of a run."""

from collections.abc import Iterator, Sequence
from functools import partial

from hyperpar.errors import DamagedError, UnsupportedFormatError
from hyperpar.formats.files import Files
from hyperpar.formats.found_steps import FoundStep
from hyperpar.formats.lone_ranks import as_one_ranks_slice
from hyperpar.formats.megatron.common import STEP_PREFIX, arguments_of
from hyperpar.formats.megatron.folders import FOLDER, SLOTS_FILE, STATE_FILE
from hyperpar.formats.megatron.mp_ranks import open_rank_folders
from hyperpar.formats.megatron.torch_dist import CONFIG_FILE, open_torch_dist
from hyperpar.formats.pytorch.dcp_reading import open_dcp
from hyperpar.formats.pytorch.names import DCP_METADATA_FILE
from hyperpar.formats.pytorch.reading import open_torch_file
from hyperpar.formats.pytorch.small_reads import saved_file
from hyperpar.formats.reader import Reader
from hyperpar.formats.step_names import read_pointer
from hyperpar.formats.trackers import TRACKER, tracked_folders
from hyperpar.storage import Storage

_RELEASE = "release"
_STEP_DIGITS = 7


def open_megatron(storage: Storage, file: str | None) -> Reader | None:
    if file is not None:
        return _open_lone_file(storage, file) if file in (STATE_FILE, SLOTS_FILE) else None
    names = storage.names()
    if _RELEASE in names and TRACKER in names and read_pointer(storage, TRACKER) == _RELEASE:
        return _open_step(storage.child(_RELEASE))
    iteration = _iteration_around(storage)
    if STATE_FILE in names and iteration is not None:
        raise UnsupportedFormatError(
            f"{storage.location} is one rank's folder of Megatron's checkpoint; give the one around it, {iteration}"
        )
    return _open_iteration(storage, names)


def find_megatron_steps(storage: Storage, names: Sequence[str]) -> Iterator[FoundStep]:
    folders, tracked = tracked_folders(storage, names, STEP_PREFIX, _STEP_DIGITS)
    for step, name in folders.items():
        if step == tracked or _looks_finished(storage.child(name)):
            yield FoundStep(step, name, partial(_open_step, storage.child(name)))


def _looks_finished(folder: Storage) -> bool:
    """`torch_dist` writes its two kinds of metadata last. The ranks' folders have no such marker."""
    if folder.kind() != "directory":
        return False
    names = folder.names()
    return CONFIG_FILE in names or DCP_METADATA_FILE in names or any(map(FOLDER.fullmatch, names))


def _open_step(folder: Storage) -> Reader:
    reader = None
    if folder.kind() == "directory":
        reader = _open_iteration(folder, folder.names()) or open_dcp(folder, None)
    if reader is None:
        raise DamagedError(f"{folder.location} is missing, or has none of Megatron's files; copy it again")
    return reader


def _open_iteration(storage: Storage, names: Sequence[str]) -> Reader | None:
    folders = [name for name in names if FOLDER.fullmatch(name)]
    reader = open_torch_dist(storage, names)
    if reader is None and folders:
        return open_rank_folders(storage, names, folders)
    return reader


def _iteration_around(folder: Storage) -> str | None:
    above, _, name = folder.location.rstrip("/").rpartition("/")
    return above if FOLDER.fullmatch(name) else None


def _open_lone_file(storage: Storage, name: str) -> Reader | None:
    files = Files(storage)
    reader = open_torch_file(files, name)
    if reader is None:
        return None
    saved = saved_file(files, name).value
    arguments = arguments_of(saved) if isinstance(saved, dict) else {}
    sizes = [arguments.get(f"{axis}_model_parallel_size") for axis in ("tensor", "pipeline", "expert")]
    iteration = _iteration_around(storage)
    may_be_one_of_many = sizes[0] is None and iteration is not None
    is_slice = may_be_one_of_many or any(size not in (None, 1) for size in sizes)
    return as_one_ranks_slice(reader, iteration or "of its iteration") if is_slice else reader
