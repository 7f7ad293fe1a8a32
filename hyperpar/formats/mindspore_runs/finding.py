"""Finds the steps that `ModelCheckpoint` has left in a directory, or in its `rank_N` folders."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NoReturn

from hyperpar.errors import UnsupportedFormatError
from hyperpar.formats.files import Files
from hyperpar.formats.found_steps import FoundStep
from hyperpar.formats.mindspore_runs.file_names import StepFile, is_step_file, rank_folders, step_files
from hyperpar.formats.mindspore_runs.flat import files_of_tensors, is_pytorchs, open_flat
from hyperpar.formats.mindspore_runs.mindformers import find_iterations
from hyperpar.formats.mindspore_runs.numbering import number_steps, without_replaced
from hyperpar.formats.mindspore_runs.pretrained import pretrained_files
from hyperpar.formats.mindspore_runs.rank_folders import RankFolders
from hyperpar.formats.mindspore_runs.single_files import show_file
from hyperpar.formats.reader import Reader
from hyperpar.state.names import some_names
from hyperpar.storage import Storage

_MINDFORMERS_STEPS = "checkpoint"
_MINDFORMERS_OUTPUT = {"strategy", "checkpoint_network"}


def find_mindspore_steps(storage: Storage, names: Sequence[str]) -> list[FoundStep]:
    if any(name.endswith(".layout") for name in names):  # these say that the files are in the per-rank format
        return []
    found = [*find_iterations(storage, names), *_in_directory(storage, names), *_in_rank_folders(storage, names)]
    if not found and _MINDFORMERS_STEPS in names and _MINDFORMERS_OUTPUT.intersection(names):
        inner = storage.child(_MINDFORMERS_STEPS)
        steps = find_mindspore_steps(inner, inner.names() if inner.kind() == "directory" else [])
        return [step._replace(entry=f"{_MINDFORMERS_STEPS}/{step.entry}".rstrip("/")) for step in steps]
    return found


def _in_directory(storage: Storage, names: Sequence[str]) -> list[FoundStep]:
    pretrained = pretrained_files(Files(storage), names)
    files = step_files(name for name in names if name not in pretrained)
    unread = [name for name in files_of_tensors(names) if name in pretrained or not is_step_file(name)]

    def open_step(file: StepFile, notes: Sequence[str]) -> Reader:
        return show_file(open_flat(Files(storage), file.name), storage, file.name, notes, unread)

    # Ranks that share a directory put their numbers in their prefixes.
    prefixes = {file.name.rpartition("-")[0] for file in files if not file.rerun}
    steps = _found(storage, {file: file.name for file in files}, prefixes, open_step)
    return [found._replace(entry=file.name) for file, found in steps]


def _in_rank_folders(storage: Storage, names: Sequence[str]) -> list[FoundStep]:
    folder_names = rank_folders(names)
    if not folder_names:
        return []
    folders = RankFolders(storage, folder_names)
    paths: dict[StepFile, str] = {}
    positions = set()
    prefixes: set[str] = set()
    for rank, files in folders.steps.items():
        prefixes = max(prefixes, {file.prefix for file in files}, key=len)
        for file in files:
            if file.position not in positions:
                positions.add(file.position)
                paths[file] = folders.path(rank, file.name)
    siblings = sorted(paths, key=lambda file: file.position)
    steps = _found(storage, paths, prefixes, lambda file, notes: folders.open_step(file, siblings, notes))
    return [found for _, found in steps]


def _found(
    storage: Storage,
    paths: Mapping[StepFile, str],
    prefixes: set[str],
    open_step: Callable[[StepFile, Sequence[str]], Reader],
) -> list[tuple[StepFile, FoundStep]]:
    latest = max(paths, key=lambda file: file.position, default=None)
    if latest is None or is_pytorchs(Files(storage), paths[latest]):
        return []
    steps = number_steps(storage, paths)
    if len(prefixes) > 1:
        refuse = partial(_refuse_several_runs, storage, sorted(prefixes))
        return [(step.file, FoundStep(step.number, "", refuse)) for step in steps]
    current, replaced = without_replaced(steps)
    notes = []
    if replaced:
        notes.append(
            f"{current[-1].file.name} is from the last run in the directory, so these, which an earlier run wrote at "
            f"its steps or beyond, are passed over: {some_names([step.file.name for step in replaced])}"
        )
    return [(step.file, FoundStep(step.number, "", partial(open_step, step.file, notes))) for step in current]


def _refuse_several_runs(storage: Storage, prefixes: Sequence[str]) -> NoReturn:
    raise UnsupportedFormatError(
        f"{storage.location} has ModelCheckpoint's files under several prefixes ({some_names(prefixes)}), and nothing "
        "says which is meant. Give the path of one file. To continue from it, give the Checkpointer a new directory, "
        "and pass start=StartingPoint(file, everything=True). If they are the ranks' files, move each into its own "
        "rank_N folder"
    )
