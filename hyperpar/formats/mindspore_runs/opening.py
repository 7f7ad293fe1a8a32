"""Opens a file or a directory that MindSpore wrote, unless it is a run's directory of steps."""

from collections.abc import Sequence
from typing import Any

from hyperpar.errors import DamagedError
from hyperpar.formats.files import Files
from hyperpar.formats.mindspore.reading import open_ckpt_file
from hyperpar.formats.mindspore_runs.file_names import GRAPH_SUFFIX, is_step_file, rank_folders
from hyperpar.formats.mindspore_runs.flat import (
    HEAD_BYTES,
    SUFFIXES,
    Flat,
    files_of_tensors,
    is_pytorchs,
    joined,
    open_flat,
)
from hyperpar.formats.mindspore_runs.mindformers import RANK_FILE, open_iteration
from hyperpar.formats.mindspore_runs.pretrained import pretrained_files
from hyperpar.formats.mindspore_runs.progress import Progress, progress_of
from hyperpar.formats.mindspore_runs.rank_folders import RankFolders
from hyperpar.formats.mindspore_runs.single_files import show_file
from hyperpar.formats.mindspore_runs.views import show
from hyperpar.formats.reader import Reader
from hyperpar.formats.safetensors_file import is_safetensors, open_safetensors
from hyperpar.formats.tiles import TileTable
from hyperpar.formats.unread import unread_entries
from hyperpar.storage import Storage

_NAME_MAP = "param_name_map.json"
_HYPER_PARAMETERS = "hyper_param.safetensors"
_SAFETENSORS_MARK = b'"format":"ms"'
_OTHER_WEIGHTS = (".bin", ".pt", ".pth", ".index.json")


def open_mindspore(storage: Storage, file: str | None) -> Reader | None:
    files = Files(storage)
    if file is not None:
        return _open_unified(files) if file == _NAME_MAP else _open_file(files, file)
    names = storage.names()
    if _NAME_MAP in names and not any(name.endswith(".index.json") for name in names):
        return _open_unified(files)
    if any(map(RANK_FILE.fullmatch, names)):
        return open_iteration(storage)
    return _open_rank_folders(storage, names) or _open_only_file(files, names)


def _open_file(files: Files, name: str, unread: Sequence[str] = ()) -> Reader | None:
    flat = _open_if_mindspores(files, name)
    if flat is None:
        return None
    notes = []
    if (match := RANK_FILE.fullmatch(name)) and int(match["count"]) > 1:
        notes.append(f"{name} is ONE RANK'S SLICE of a checkpoint. For whole tensors, give {files.storage.location}")
    return show_file(flat, files.storage, name, notes, unread)


def _open_if_mindspores(files: Files, name: str) -> Flat | None:
    if not is_safetensors(files, name):
        reader = open_ckpt_file(files, name)
    elif is_pytorchs(files, name):
        return None
    elif is_step_file(name) or RANK_FILE.fullmatch(name) or _SAFETENSORS_MARK in files.head(name, HEAD_BYTES):
        reader = open_safetensors(files, name)
    else:
        return None
    return None if reader is None else Flat(reader, reader.arrays)


def _open_only_file(files: Files, names: Sequence[str]) -> Reader | None:
    candidates = files_of_tensors(names)
    if len(candidates) != 1 or any(name.endswith(_OTHER_WEIGHTS) for name in names):
        return None
    (name,) = candidates
    is_model_directory = name == "model.safetensors" or "-of-" in name
    if is_model_directory or files.storage.child(name).kind() != "file":
        return None
    unread = unread_entries([own for own in names if not own.endswith(GRAPH_SUFFIX)], [name])
    if name in pretrained_files(files, names) and not is_pytorchs(files, name):
        return show(open_flat(files, name), Progress(None), unread=unread)
    return _open_file(files, name, unread)


def _open_rank_folders(storage: Storage, names: Sequence[str]) -> Reader | None:
    folder_names = rank_folders(names)
    if not folder_names:
        return None
    folders = RankFolders(storage, folder_names)
    paths = [folders.path(rank, name) for rank in folder_names for name in folders.tensor_files(rank)]
    if not paths or (folders.strategy is None and _open_if_mindspores(folders.files, paths[0]) is None):
        return None
    # A merged model beside the folders is what the directory stands for.
    strategy_paths = folders.strategy.paths if folders.strategy else ()
    own_files = [name for name in names if name.endswith((*SUFFIXES, *_OTHER_WEIGHTS)) and not name.startswith(".")]
    has_own_weights = any(storage.path(name) not in strategy_paths for name in own_files)
    return None if has_own_weights else folders.open_only_files()


def _open_unified(files: Files) -> Reader:
    """What `unified_safetensors` writes. Older releases wrote the bare map, without `weight_map` around it."""
    storage = files.storage
    content = files.json(_NAME_MAP, dict[str, Any])
    name_map = content.get("weight_map", content)
    if not isinstance(name_map, dict) or not all(isinstance(file, str) for file in name_map.values()):
        raise DamagedError(f"{storage.path(_NAME_MAP)} is damaged: expected a file for each tensor; copy it again")
    names = storage.names()
    file_names = sorted(set(name_map.values())) + [name for name in names if name == _HYPER_PARAMETERS]
    parts = {name: open_flat(files, name) for name in file_names}
    table = TileTable(storage.location)
    for file, part in parts.items():
        for name, tensor in part.reader.metadata.tensors.items():
            if name_map.get(name, file) != file:
                continue
            # Gradients that were being summed are set aside with the numbers, as the first rank's slices.
            if file == _HYPER_PARAMETERS and name.startswith("accu_grads"):
                table.unread.append(f"{name} in {file}")
            else:
                table.add(name, tensor, part.reader.foreign_tiles(name))
    for name, file in name_map.items():
        if name not in table.tensors:
            raise DamagedError(f"{storage.path(_NAME_MAP)} places {name!r} in {file}, which lacks it")
    flat = joined(table, list(parts.values()), {"files": len(parts)})
    return show(flat, progress_of(flat), unread=unread_entries(names, {*parts, _NAME_MAP}))
