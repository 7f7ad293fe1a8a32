"""Finds the steps that Lightning's `ModelCheckpoint` has saved."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from hyperpar.errors import DamagedError, UnsupportedFormatError
from hyperpar.formats.deepspeed.reading import open_deepspeed
from hyperpar.formats.files import Files
from hyperpar.formats.found_steps import FoundStep, numbered
from hyperpar.formats.lightning.reading import as_lightning, open_sharded
from hyperpar.formats.lightning_state import VERSION
from hyperpar.formats.pytorch.reading import open_torch_file
from hyperpar.formats.pytorch.saved_file import LEGACY_MAGIC, ZIP_MAGIC
from hyperpar.formats.reader import Reader
from hyperpar.formats.renaming import WithUnread
from hyperpar.formats.run_names import OPTIMIZER, TRAINER
from hyperpar.storage import Storage

_SUFFIX = ".ckpt"
_STEP_IN_NAME = re.compile(r"step=(\d{1,18})", re.ASCII)
_COUNTER_IN_NAME = re.compile(r"(step|epoch)=\d", re.ASCII)
_VERSION_IN_NAME = re.compile(r"-v(\d{1,9})\.ckpt$", re.ASCII)
# A slash in a metric's name, as in "{epoch}-{val/loss}", makes a file `loss=0.25.ckpt` in a folder `epoch=3-val`.
_START_OF_NAME = re.compile(r"(?!\.).*=-?\d.*[a-z]", re.ASCII | re.IGNORECASE)
_MAX_SLASHES = 6
_OPENED_STEPS = 4
_HEAD_BYTES = 32
_LOGS = "lightning_logs"
_VERSION_PREFIX = "version_"
_CHECKPOINTS = "checkpoints"


class _Candidate(NamedTuple):
    name: str
    step: int
    has_optimizer: bool = True
    reader: Reader | None = None
    fault: str | None = None


def find_lightning_steps(storage: Storage, names: Sequence[str]) -> list[FoundStep]:
    """The directory is the callback's own, or one of those that a logger puts around it."""
    entries = list(_checkpoint_paths(storage, names))
    # A file's name is the user's choice, so its contents have to tell. Only the old steps of a long run go by name.
    named = sorted((name for name in entries if _STEP_IN_NAME.search(name)), key=_step_in_name)
    old = [_Candidate(name, _step_in_name(name)) for name in named[:-_OPENED_STEPS]]
    opened = list(_look_at_all(storage, set(entries).difference(named[:-_OPENED_STEPS])))
    if not opened:
        return _in_logger_folders(storage, names)

    # A copy of the best weights is no reason to resume without the optimizer.
    candidates = [*([candidate for candidate in opened if candidate.has_optimizer] or opened), *old]
    unplaced = [f"{found.name} (which is damaged)" for found in opened if found.fault and found.name not in named]
    return [
        FoundStep(candidate.step, candidate.name, partial(_open_candidate, storage, candidate, unplaced))
        for candidate in sorted(candidates, key=_preference)
    ]


def _checkpoint_paths(storage: Storage, names: Iterable[str]) -> Iterator[str]:
    for name in names:
        if name.endswith(_SUFFIX) and not name.startswith("."):
            yield name
        elif _START_OF_NAME.fullmatch(name):
            yield from _split_names(storage, name, _MAX_SLASHES)


def _split_names(storage: Storage, start: str, slashes: int) -> Iterator[str]:
    """The paths in a folder that could be the rest of its name. A sweep's folder has whole names, and is no step."""
    folder = storage.child(start)
    if not slashes or folder.kind() != "directory":
        return
    for rest in folder.names():
        if rest.startswith(".") or _COUNTER_IN_NAME.match(rest) or rest == _CHECKPOINTS:
            continue
        if not rest.endswith(_SUFFIX):
            yield from _split_names(storage, f"{start}/{rest}", slashes - 1)
        elif "=" in rest:
            yield f"{start}/{rest}"


def _step_in_name(name: str) -> int:
    """It is 0 if the name has none."""
    match = _STEP_IN_NAME.search(name)
    return 0 if match is None else int(match[1])


def _preference(candidate: _Candidate) -> tuple[bool, int, str]:
    """Among the files of one step, the least is the best. A later job adds `-v1`, `-v2` and so on to a name."""
    version = _VERSION_IN_NAME.search(candidate.name)
    return candidate.fault is not None, -int(version[1]) if version else 0, candidate.name


def _in_logger_folders(storage: Storage, names: Sequence[str]) -> list[FoundStep]:
    """Each job makes a new `lightning_logs/version_N/checkpoints`, so the last that has any steps is the run."""
    folders = [name for _, name in sorted(numbered(names, _VERSION_PREFIX), reverse=True)]
    if _LOGS in names:
        folders.append(_LOGS)
    is_one_version = any(numbered([storage.location.rpartition("/")[2]], _VERSION_PREFIX))
    if _CHECKPOINTS in names and is_one_version:
        folders.append(_CHECKPOINTS)
    for name in folders:
        folder = storage.child(name)
        steps = find_lightning_steps(folder, folder.names()) if folder.kind() == "directory" else []
        if steps:
            return [step._replace(entry=f"{name}/{step.entry}") for step in steps]
    return []


def _look_at_all(storage: Storage, names: Iterable[str]) -> Iterator[_Candidate]:
    """Only the first few stay open, since each holds a file descriptor. Those are likely to be the latest."""
    for count, name in enumerate(sorted(names, key=lambda name: (_step_in_name(name), name), reverse=True)):
        candidate = _look_at(storage, name)
        if candidate is not None:
            yield candidate if count < _OPENED_STEPS else candidate._replace(reader=None)


def _look_at(storage: Storage, name: str) -> _Candidate | None:
    try:
        reader = _open(storage, name)
    except (DamagedError, UnsupportedFormatError) as error:
        return _Candidate(name, _step_in_name(name), fault=str(error))
    if reader is None or reader.metadata.step is None:
        return None
    has_optimizer = any(stored.startswith(OPTIMIZER) for stored in reader.metadata.names)
    is_pretrained = not has_optimizer and not _COUNTER_IN_NAME.search(name)
    return None if is_pretrained else _Candidate(name, reader.metadata.step, has_optimizer, reader)


def _open(storage: Storage, name: str) -> Reader | None:
    """None for another tool's checkpoint. MindSpore's have the same suffix."""
    entry = storage.child(name)
    if entry.kind() == "directory":
        return open_sharded(entry, None) or _open_under_deepspeed(entry)
    files = Files(storage)
    head = files.head(name, _HEAD_BYTES)
    if not head and _COUNTER_IN_NAME.search(name):
        raise DamagedError(f"{entry.location} is empty, as if truncated")
    is_torch_file = head.startswith(ZIP_MAGIC) or LEGACY_MAGIC in head
    stored = open_torch_file(files, name) if is_torch_file else None
    return None if stored is None else as_lightning(stored)


def _open_under_deepspeed(folder: Storage) -> Reader | None:
    reader = open_deepspeed(folder, None)
    return reader if reader is not None and f"{TRAINER}.{VERSION}" in reader.metadata else None


def _open_candidate(storage: Storage, candidate: _Candidate, unplaced: Sequence[str]) -> Reader:
    """`unplaced` are the damaged files whose steps are not known, and so may be later."""
    reader = candidate.reader or _open(storage, candidate.name)
    if reader is None:
        raise DamagedError(f"{storage.path(candidate.name)} is not one of Lightning's checkpoints")
    return WithUnread(reader, unplaced) if unplaced else reader
