"""One file of MindSpore's that holds a whole step, or one rank's slice of a step."""

from collections.abc import Sequence
from contextlib import suppress

from hyperpar.errors import HyperparError
from hyperpar.formats.mindspore_runs.file_names import is_step_file, names_a_rank, rank_folders, step_files
from hyperpar.formats.mindspore_runs.flat import Flat
from hyperpar.formats.mindspore_runs.progress import progress_of
from hyperpar.formats.mindspore_runs.views import show
from hyperpar.formats.reader import Reader
from hyperpar.storage import Storage


def show_file(flat: Flat, storage: Storage, name: str, notes: Sequence[str] = (), unread: Sequence[str] = ()) -> Reader:
    names = [name]
    if is_step_file(name):
        # Someone who may read a file need not be allowed to list its directory.
        with suppress(HyperparError):
            names = sorted({name, *storage.names()})
    siblings = step_files(names)
    file = next((own for own in siblings if own.name == name), None)
    return show(flat, progress_of(flat, file, siblings), [*_notes_on_rank(storage, name), *notes], unread)


def _notes_on_rank(storage: Storage, name: str) -> list[str]:
    around, _, folder = storage.location.rstrip("/").rpartition("/")
    if rank_folders([folder]):
        remedy = f"give {around}"
    elif names_a_rank(name):
        remedy = "give the directory that has the rank_N folders"
    else:
        return []
    return [
        f"{storage.path(name)} is ONE RANK'S SLICE of a checkpoint, and is the whole model only if the ranks were "
        f"replicas. For whole tensors, {remedy}"
    ]
