"""`.layout` files: JSON of the form `{"<rank>": {"<parameter>": entry}}`."""

import json
import os
import re
from collections import Counter
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn

from hyperpar.errors import InvalidValueError, NotFoundError, StorageError, name_ranks
from hyperpar.files import write_atomically
from hyperpar.layout.entries import Entry, checked_entry, entry_boxes

__all__ = ["Layout", "combine_layout", "entry_boxes", "load_layout", "save_layout"]

Layout = dict[str, dict[str, Entry]]

MAX_FILE_BYTES = 256 * 2**20
_MAX_LISTED_RANKS = 1000


def save_layout(layout: Mapping[Any, Mapping[str, Any]], path: str | os.PathLike[str]) -> None:
    """Checks `layout` and writes it atomically, creating parent folders."""
    checked = _checked(layout, "the layout")
    try:
        data = _render(checked).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidValueError(f"the layout holds something that JSON cannot: {error}") from None
    if len(data) > MAX_FILE_BYTES:
        raise InvalidValueError(f"the layout takes over {MAX_FILE_BYTES >> 20} MiB; save one file for each rank")
    try:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, data)
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}") from error


def load_layout(path: str | os.PathLike[str]) -> Layout:
    """Reads and checks one file. Dtypes come back canonical, and `mesh_shape` as `device_matrix`."""
    try:
        with open(path, "rb") as file:
            too_large = os.fstat(file.fileno()).st_size > MAX_FILE_BYTES
            data = b"" if too_large else file.read(MAX_FILE_BYTES + 1)  # a pipe has no size
    except (FileNotFoundError, NotADirectoryError):
        raise NotFoundError(f"there is no layout file at {path}") from None
    except IsADirectoryError:
        raise InvalidValueError(f"{path} is a directory; read it with combine_layout") from None
    except OSError as error:
        raise StorageError(f"cannot read {path}: {error.strerror}") from error
    if too_large or len(data) > MAX_FILE_BYTES:
        raise InvalidValueError(f"{path} is larger than a layout file may be ({MAX_FILE_BYTES >> 20} MiB)")
    try:
        # msgspec's parser would keep the last of two equal keys without a word.
        parsed = json.loads(data, object_pairs_hook=_without_duplicates, parse_constant=_refuse_constant)
    except RecursionError:
        raise InvalidValueError(f"{path} is nested too deeply to be a layout") from None
    except ValueError as error:
        raise InvalidValueError(f"{path} is not a valid UTF-8 JSON layout: {error}") from None
    return _checked(parsed, str(path))


def combine_layout(directory: str | os.PathLike[str]) -> Layout:
    """Merges the directory's `*.layout` files, which must hold each rank of the job exactly once."""
    try:
        names = sorted(name for name in os.listdir(directory) if name.endswith(".layout") and name[0] != ".")
    except FileNotFoundError:
        raise NotFoundError(f"there is no directory at {directory}") from None
    except NotADirectoryError:
        raise InvalidValueError(f"{directory} is not a directory; read one file with load_layout") from None
    except OSError as error:
        raise StorageError(f"cannot list {directory}: {error.strerror}") from error
    if not names:
        raise InvalidValueError(f"{directory} has no *.layout files; write each rank's with save_layout")
    combined: Layout = {}
    sources: dict[str, Path] = {}
    for path in (Path(directory, name) for name in names):
        for rank, entries in load_layout(path).items():
            if rank in combined:
                raise InvalidValueError(f"rank {rank} is in both {sources[rank]} and {path}; remove one")
            combined[rank], sources[rank] = entries, path
    _check_complete(combined, sources, directory)
    return {rank: combined[rank] for rank in sorted(combined, key=int)}


def _check_complete(layout: Layout, sources: dict[str, Path], directory: str | os.PathLike[str]) -> None:
    last_rank = max(map(int, layout))
    stated: dict[int, Path] = {}
    for rank, entries in layout.items():
        for entry in entries.values():
            if entry.get("world_size"):
                stated.setdefault(entry["world_size"], sources[rank])
            elif not entry.get("interleaved_parallel"):
                last_rank = max([last_rank, *(entry.get("rank_list") or ())])
    if len(stated) > 1:
        jobs = ", ".join(f"{size} in {path}" for size, path in stated.items())
        raise InvalidValueError(f"the files come from jobs of different world sizes ({jobs}); remove the stale ones")
    size = max([last_rank + 1, *stated])
    if size > len(layout):
        missing = list(islice((rank for rank in range(size) if str(rank) not in layout), _MAX_LISTED_RANKS))
        more = " and more" if len(missing) < size - len(layout) else ""
        raise InvalidValueError(
            f"{directory} is missing {name_ranks(missing)}{more} of a job of {size}; every rank must save its layout"
        )


def _checked(layout: Any, source: str) -> Layout:
    if not isinstance(layout, Mapping) or not layout:
        found = "no ranks" if isinstance(layout, Mapping) else f"a {type(layout).__name__}"
        raise InvalidValueError(f'{source}: expected {{"<rank>": {{"<parameter>": entry}}}}, found {found}')
    checked: Layout = {}
    for key, entries in layout.items():
        rank = str(key)
        if not re.fullmatch("0|[1-9][0-9]{0,8}", rank):
            raise InvalidValueError(f'{source}: expected a rank such as "0" as the key, found {rank[:80]!r}')
        if rank in checked:
            raise InvalidValueError(f"{source}: rank {rank} appears twice, as a number and as text; keep one")
        if not isinstance(entries, Mapping) or not all(isinstance(name, str) for name in entries):
            raise InvalidValueError(f"{source}: rank {rank} must map parameter names to entries")
        checked[rank] = {}
        for name, entry in entries.items():
            try:
                checked[rank][name] = checked_entry(entry, int(rank))
            except InvalidValueError as error:
                raise InvalidValueError(f"{source}: rank {rank}, parameter {name!r}: {error}") from None
    return checked


def _render(layout: Layout) -> str:
    """One line for each parameter, so that files can be searched and compared."""
    encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode
    blocks = []
    for rank, entries in layout.items():
        lines = ",".join(f"\n    {encode(name)}: {encode(entry)}" for name, entry in entries.items())
        blocks.append(f'  "{rank}": {{{lines}\n  }}')
    return "{\n" + ",\n".join(blocks) + "\n}\n"


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"the key {repeated!r} appears twice in one object")
    return mapping


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")
