"""Finds the strategy that belongs to a directory of `rank_N` folders."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from hyperpar.errors import HyperparError, UnsupportedFormatError
from hyperpar.formats.files import Files
from hyperpar.formats.mindspore_runs.file_names import is_step_file
from hyperpar.formats.mindspore_runs.strategy import Strategy, parse_strategy
from hyperpar.storage import Storage, open_storage

_SUFFIXES = (".ckpt", ".json")
_WORD = "strateg"
_STAGE_KEY = b"\x08"  # a strategy starts with its stage, and a checkpoint with a tensor
_TENSOR_KEY = b"\x0a"
_LAYOUTS_KEY = b'"parallel_layout_item"'
_JSON_KEYS = (b'"current_stage"', b'"parallel_strategy_item"', _LAYOUTS_KEY)


class FoundStrategy(NamedTuple):
    stages: Strategy
    paths: Sequence[str]
    is_outside: bool
    """Whether it lies beside the directory, and so might be another's."""


def is_named_strategy(name: str) -> bool:
    return _WORD in name.lower() and not name.startswith(".") and not is_step_file(name)


def find_strategy(storage: Storage, in_rank_folders: Sequence[str]) -> FoundStrategy | None:
    """Looks in the directory and its folders, and then in the directory around it.

    Args:
        storage: The directory of the ranks' folders.
        in_rank_folders: The paths of the files in those folders that are named as strategies.
    """
    inside = _read(storage, [*_candidates(storage, by_content=True), *in_rank_folders], is_outside=False)
    parent = parent_of(storage)
    if inside is not None or parent is None:
        return inside
    candidates = []
    # Someone who may read a run need not be allowed to list the directory around it.
    with suppress(HyperparError):
        own_name = storage.location.rpartition("/")[2]
        candidates = [name for name in _candidates(parent, by_content=False) if name.partition("/")[0] != own_name]
    return _read(parent, candidates, is_outside=True)


def parent_of(storage: Storage) -> Storage | None:
    """None at the top of a store, and for a URL whose secrets have been hidden."""
    location = storage.location.rstrip("/").rpartition("/")[0]
    if not location or location.endswith(":/") or (storage.remote and "***" in storage.location):
        return None
    parent = open_storage(location)
    parent.traffic = storage.traffic
    return parent


def _candidates(storage: Storage, by_content: bool) -> Iterator[str]:
    files = Files(storage)
    for name in storage.names():
        if name.endswith(_SUFFIXES):
            if is_named_strategy(name) or (by_content and _starts_as_strategy(files, name)):
                yield name
        elif is_named_strategy(name) and storage.child(name).kind() == "directory":
            inner = [own for own in storage.child(name).names() if own.endswith(_SUFFIXES) and not own.startswith(".")]
            yield from (f"{name}/{own}" for own in inner)


def _starts_as_strategy(files: Files, name: str) -> bool:
    if name.startswith(".") or files.storage.child(name).kind() != "file":
        return False
    head = files.head(name, 256)
    return any(key in head for key in _JSON_KEYS) if name.endswith(".json") else head.startswith(_STAGE_KEY)


def _read(storage: Storage, names: Sequence[str], is_outside: bool) -> FoundStrategy | None:
    """Every rank may have written a file, and those of one stage are the same."""
    files = Files(storage)
    stages: Strategy = {}
    sources: dict[int, str] = {}
    seen = set()
    for name in names:
        data = files.whole(name)
        is_something_else = _LAYOUTS_KEY not in data if name.endswith(".json") else data.startswith(_TENSOR_KEY)
        if is_something_else or hash(data) in seen:
            continue
        seen.add(hash(data))
        for stage, layouts in parse_strategy(data, storage.path(name)).items():
            if stages.setdefault(stage, layouts) != layouts:
                raise UnsupportedFormatError(
                    f"{sources[stage]} and {storage.path(name)} are different strategies, and the ranks' files do not "
                    "say which is theirs. Put that one alone in the directory that has the rank_N folders"
                )
            sources.setdefault(stage, storage.path(name))
    return FoundStrategy(stages, [storage.path(name) for name in names], is_outside) if stages else None
