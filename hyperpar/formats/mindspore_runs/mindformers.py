"""MindFormers' `iteration_N` directories: the ranks' safetensors files, `metadata.json` and `common.json`.

A chunk's `global_offset` is not an offset. It is the chunk's number, in row-major order, in the grid that
`axis_fragmentations` describes.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from math import prod
from typing import Annotated, Any

import msgspec

from hyperpar.errors import DamagedError, HyperparError, UnsupportedFormatError
from hyperpar.formats.files import Files
from hyperpar.formats.found_steps import FoundStep, numbered
from hyperpar.formats.mindspore_runs.flat import Flat, joined, open_flat
from hyperpar.formats.mindspore_runs.progress import Progress, progress_of
from hyperpar.formats.mindspore_runs.views import show
from hyperpar.formats.reader import Reader
from hyperpar.formats.run_names import SAMPLES, SCALER, TRAINER
from hyperpar.formats.step_names import read_pointer
from hyperpar.formats.tiles import ForeignTile, TileTable
from hyperpar.formats.trackers import TRACKER
from hyperpar.formats.unread import unread_entries
from hyperpar.layout import Box, Shape
from hyperpar.metadata import StoredTensor
from hyperpar.reshard.tiling import Count
from hyperpar.state.names import some_names
from hyperpar.storage import Storage

_METADATA = "metadata.json"
_COMMON = "common.json"
_PREFIX = "iteration_"
RANK_FILE = re.compile(r"(?!\.)(?P<stem>(.*-)?(model|opt))-(?P<index>\d{7})-(?P<count>\d{7})\.safetensors", re.ASCII)


class _Chunk(msgspec.Struct):
    global_offset: tuple[Count, ...]


class _Tensor(msgspec.Struct):
    global_shape: tuple[Count, ...]
    axis_fragmentations: tuple[Annotated[int, msgspec.Meta(ge=1)], ...]
    chunk: list[_Chunk]


class _Copy(msgspec.Struct):
    file_name: str
    storage_rank: int | None = None


class _Metadata(msgspec.Struct):
    state_dict_metadata: dict[str, _Tensor]
    storage_data: dict[str, list[_Copy]]


def find_iterations(storage: Storage, names: Sequence[str]) -> list[FoundStep]:
    """The tracker is written once every rank has finished, so later iterations have not."""
    folders = {step: name for step, name in numbered(names, _PREFIX) if _has_rank_files(storage.child(name))}
    latest = _tracked(storage) if folders and TRACKER in names else None
    later = [name for step, name in folders.items() if latest is not None and step > latest]
    notes = [f"{TRACKER} names iteration {latest}, so {some_names(later)} is passed over"] if later else []
    steps = {step: name for step, name in folders.items() if name not in later}
    if latest is not None:  # if it has gone, that is damage
        steps.setdefault(latest, f"{_PREFIX}{latest:08}")
    return [FoundStep(step, name, partial(open_iteration, storage.child(name), notes)) for step, name in steps.items()]


def _has_rank_files(folder: Storage) -> bool:
    return folder.kind() == "directory" and any(map(RANK_FILE.fullmatch, folder.names()))


def _tracked(storage: Storage) -> int | None:
    with suppress(HyperparError, ValueError):
        return abs(int(read_pointer(storage, TRACKER) or ""))
    return None


def open_iteration(storage: Storage, notes: Sequence[str] = ()) -> Reader:
    files = Files(storage)
    names = storage.names()
    parts = {name: open_flat(files, name) for name in _rank_files(storage, names)}
    is_one_rank = all(name.endswith("-0000001.safetensors") for name in parts)
    if _METADATA in names or not is_one_rank:
        table = _table(storage, files.json(_METADATA, _Metadata), parts)
    else:
        table = TileTable(storage.location)
    _add_unlisted(table, parts)
    flat = joined(table, list(parts.values()), {"files": len(parts)})

    common = files.json(_COMMON, dict[str, Any]) if _COMMON in names else {}
    unread = unread_entries(names, {*parts, _METADATA, _COMMON})
    return show(flat, _progress(storage, flat, common), notes, unread)


def _rank_files(storage: Storage, names: Sequence[str]) -> list[str]:
    """All the files that there should be, since each name says how many there are."""
    series = dict.fromkeys((match["stem"], match["count"]) for name in names if (match := RANK_FILE.fullmatch(name)))
    if not series:
        raise DamagedError(f"{storage.location} has no files of weights; download or copy it again")
    present = set(names)
    expected = []
    for stem, count in series:
        for index in range(int(count)):
            expected.append(f"{stem}-{index:07}-{count}.safetensors")
            if expected[-1] not in present:
                raise DamagedError(f"{storage.path(expected[-1])} is missing; download or copy it again")
    return expected


def _table(storage: Storage, metadata: _Metadata, parts: Mapping[str, Flat]) -> TileTable:
    table = TileTable(storage.location)
    unsaved = []
    for name, tensor in metadata.state_dict_metadata.items():
        tiles: list[ForeignTile] = []
        dtype = None
        for chunk in tensor.chunk:
            box = _box(tensor, chunk, f"{name!r} in {storage.path(_METADATA)}")
            for copy in metadata.storage_data.get(str((name, chunk.global_offset)), ()):
                if copy.file_name not in parts:
                    raise DamagedError(f"{storage.path(copy.file_name)} is missing; download or copy it again")
                part = parts[copy.file_name]
                local = part.reader.metadata.tensors.get(name)
                if local is None:
                    continue
                dtype = dtype or local.dtype
                if local != (box.size, dtype):
                    path = storage.path(copy.file_name)
                    raise DamagedError(f"{name!r} is {local} in {path}, but {_METADATA} gives {dtype}{list(box.size)}")
                tiles += [tile._replace(box=box, rank=copy.storage_rank) for tile in part.reader.foreign_tiles(name)]
        if dtype is None:
            unsaved.append(name)
        else:
            table.add(name, StoredTensor(tensor.global_shape, dtype), tiles)
    if unsaved:
        table.notes.append(f"{_METADATA} lists {some_names(unsaved)}, which the files named there do not hold")
    return table


def _box(tensor: _Tensor, chunk: _Chunk, subject: str) -> Box:
    shape = tensor.global_shape
    grid = tensor.axis_fragmentations
    if prod(grid) == 1:
        return Box.whole(shape)
    if len(grid) != len(shape) or len(chunk.global_offset) != 1 or chunk.global_offset[0] >= prod(grid):
        raise DamagedError(f"{subject} has a chunk outside its shape {list(shape)}; download or copy it again")
    if any(length % count for length, count in zip(shape, grid, strict=True)):
        raise UnsupportedFormatError(
            f"{subject} is split unevenly, {list(shape)} by {list(grid)}; merge it with MindFormers"
        )
    size: Shape = tuple(length // count for length, count in zip(shape, grid, strict=True))
    indices = [chunk.global_offset[0] // prod(grid[dim + 1 :]) % grid[dim] for dim in range(len(grid))]
    return Box(tuple(index * length for index, length in zip(indices, size, strict=True)), size)


def _add_unlisted(table: TileTable, parts: Mapping[str, Flat]) -> None:
    """What has no layout, such as the optimizer's step, is replicated."""
    copies: dict[str, list[Flat]] = {}
    for part in parts.values():
        for name in part.reader.metadata.tensors:
            if name not in table.tensors:
                copies.setdefault(name, []).append(part)
    for name, holders in copies.items():
        tensor = holders[0].reader.metadata.tensors[name]
        if any(part.reader.metadata.tensors[name] != tensor for part in holders):
            raise DamagedError(f"{name!r} has several shapes in {table.location}, and {_METADATA} does not place it")
        table.add(name, tensor, [tile for part in holders for tile in part.reader.foreign_tiles(name)])


def _progress(storage: Storage, flat: Flat, common: Mapping[str, Any]) -> Progress:
    """The directory's number is the trainer's own step. A copy under another name has it in `common.json`."""
    counts = {key: value for key, value in common.items() if type(value) is int}
    numbers = [step for step, _ in numbered([storage.location.rstrip("/").rpartition("/")[2]], _PREFIX)]
    numbers += [counts[key] for key in ("global_step", "step_num") if key in counts]
    step = numbers[0] if numbers else progress_of(flat).step
    values = {
        f"{SCALER if key == 'loss_scale' else TRAINER}.{key}": own for key, own in common.items() if own is not None
    }
    if "consumed_samples" in counts:
        values[SAMPLES] = counts["consumed_samples"]
    elif "global_batch_size" in counts and step is not None:
        values[SAMPLES] = step * counts["global_batch_size"]
    notes = []
    if counts.get("global_step", step) != step:
        notes.append(f"the step is {step}, as the directory's name says, but global_step is {counts['global_step']}")
    return Progress(step, values, notes)
