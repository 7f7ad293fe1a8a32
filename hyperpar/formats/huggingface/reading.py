"""Finds the weights in a model's directory."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import msgspec

from hyperpar.errors import DamagedError, UnsupportedFormatError
from hyperpar.formats.any_file import open_any_file
from hyperpar.formats.files import Files
from hyperpar.formats.optimizers import ALL_CONVENTIONS
from hyperpar.formats.reader import Reader
from hyperpar.formats.renaming import WithUnread
from hyperpar.formats.safetensors_file import open_safetensors
from hyperpar.formats.tiles import TiledReader, TileTable, first_unchecked
from hyperpar.formats.unread import unread_entries
from hyperpar.metadata import Metadata
from hyperpar.storage import Storage

MODEL_KEY_NOTE = "hyperpar_model"
"""An export of a whole state notes the model's key there, since transformers needs the names without it."""
REST_FOLDER = "training_state"
"""Its other tensors are here. Some servers would load any safetensors file that lay beside the model's."""

_OWN_NOTES = "hyperpar_"
_INDEX_SUFFIX = ".index.json"
# Both lists are in order of preference.
_USUAL_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_SUFFIXES = (".safetensors.index.json", ".safetensors", ".bin.index.json", ".bin", ".pt", ".pth", ".ckpt")
_TRAINING_ARGUMENTS = "training_args.bin"
_NUMBERED_FILE = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.\w+)")


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class ModelWeights(NamedTuple):
    reader: TiledReader
    entries: Sequence[str]
    """The files that it reads."""


def open_weights(storage: Storage, file: str | None) -> Reader | None:
    files = Files(storage)
    if file is not None:
        return _open_index(files, file).reader if file.endswith(_INDEX_SUFFIX) else open_safetensors(files, file)
    names = storage.names()
    weights = open_model_weights(files, names)
    if weights is None:
        return None
    model = WithUnread(weights.reader, unread_entries(names, weights.entries))
    key = model.metadata.annotations.get(MODEL_KEY_NOTE)
    return _as_training_state(storage, names, weights, key, model) if key else model


def shown_annotations(metadata: Metadata) -> dict[str, str]:
    """Those of a user. hyperpar's own say how to read one export."""
    return {key: text for key, text in metadata.annotations.items() if not key.startswith(_OWN_NOTES)}


def _as_training_state(
    storage: Storage, names: Sequence[str], weights: ModelWeights, key: str, model: Reader
) -> Reader:
    """An export of a whole state, under the names that the state had. The model alone is its other view."""
    table = TileTable(storage.location)
    table.add_all(weights.reader, f"{key}.")
    folder = storage.child(REST_FOLDER)
    rest_names = folder.names() if REST_FOLDER in names else []
    rest = open_model_weights(Files(folder), rest_names)
    if rest is not None:
        table.add_all(rest.reader)
        table.unread += unread_entries(rest_names, rest.entries, REST_FOLDER)
    state = TiledReader(
        table,
        format="hf",
        optimizer_conventions=ALL_CONVENTIONS,
        unchecked=weights.reader.metadata.unchecked,
        unread=unread_entries(names, [*weights.entries, *([REST_FOLDER] if rest else [])]),
        other_views=lambda: [model],
    )
    state.metadata = replace(state.metadata, configs={key: {}})  # which marks the model, for another export
    return state


def open_model_weights(files: Files, names: Sequence[str]) -> ModelWeights | None:
    """The one model among these entries of a directory; None if none of them could be weights."""
    candidates = _candidates(files, names)
    if not candidates:
        return None
    series = _series_of(candidates[0])
    if set(candidates) <= set(series):
        return ModelWeights(_open_series(files, series), series)
    if len(candidates) > 1:
        raise UnsupportedFormatError(
            f"{files.storage.location} has several files of weights ({', '.join(candidates[:4])}), and no index or "
            ".layout files to say how they belong together; give the path of one"
        )
    (name,) = candidates
    return (
        _open_index(files, name) if name.endswith(_INDEX_SUFFIX) else ModelWeights(open_any_file(files, name), [name])
    )


def has_weights_of_its_own(names: Sequence[str]) -> bool:
    """Whether a directory's listing shows one model. A `.ckpt` may be a step of a run, or a strategy file."""
    if any(name in names for name in _USUAL_NAMES):
        return True
    found = _by_suffix([name for name in names if not name.endswith(".ckpt") and name != _TRAINING_ARGUMENTS])
    return len(found) == 1 or (bool(found) and set(found) <= set(_series_of(found[0])))


def _candidates(files: Files, names: Sequence[str]) -> list[str]:
    for name in _USUAL_NAMES:
        if name in names:
            _check_is_only_save(files, name, names)
            return [name]
    found = _by_suffix(names)
    is_a_folder = len(found) == 1 and files.storage.child(found[0]).kind() == "directory"
    return [] if is_a_folder else found


def _by_suffix(names: Sequence[str]) -> list[str]:
    for suffix in _SUFFIXES:
        found = [name for name in names if name.endswith(suffix) and not name.startswith(".")]
        if found:
            return found
    return []


def _check_is_only_save(files: Files, name: str, names: Sequence[str]) -> None:
    """Saving in one file over a save in several, or the other way round, may leave both behind."""
    index = name + _INDEX_SUFFIX
    if index in names and set(files.json(index, _Index).weight_map.values()) <= set(names):
        raise UnsupportedFormatError(
            f"{files.storage.location} has both {name} and the shards of {index}, from different saves; "
            "give the path of one, or remove the older"
        )


def _series_of(name: str) -> list[str]:
    """For a name such as `model-00001-of-00003.safetensors`, all three names; otherwise none."""
    match = _NUMBERED_FILE.fullmatch(name)
    if match is None:
        return []
    numbers = range(1, int(match["count"]) + 1)
    return [f"{match['stem']}-{number:05}-of-{match['count']}{match['suffix']}" for number in numbers]


def _open_index(files: Files, index: str) -> ModelWeights:
    weight_map = files.json(index, _Index).weight_map
    shards = sorted(set(weight_map.values()))
    reader = _open_series(files, shards)
    for name, file in weight_map.items():
        if name not in reader.metadata.tensors:
            raise DamagedError(f"{files.storage.path(index)} places {name!r} in {file}, which lacks it")
    return ModelWeights(reader, [index, *(shard.partition("/")[0] for shard in shards)])


def _open_series(files: Files, names: Sequence[str]) -> TiledReader:
    table = TileTable(files.storage.location)
    readers = [open_any_file(files, name) for name in names]
    for reader in readers:
        table.add_all(reader)
    return TiledReader(
        table,
        format="hf",
        optimizer_conventions=ALL_CONVENTIONS,
        unchecked=first_unchecked(readers),
        details={"shards": len(names)},
    )
