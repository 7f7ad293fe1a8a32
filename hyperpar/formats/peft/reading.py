"""Opens what a `PeftModel`'s `save_pretrained` writes: the default adapter, and each other in a folder of its name."""

from collections.abc import Sequence
from typing import NamedTuple

from hyperpar.formats.any_file import open_any_file
from hyperpar.formats.files import Files
from hyperpar.formats.huggingface.assets import ADAPTER_CONFIG, may_name_adapter
from hyperpar.formats.huggingface.configs import Config, parse_config
from hyperpar.formats.huggingface.reading import ModelWeights, has_weights_of_its_own
from hyperpar.formats.moving import add_renamed
from hyperpar.formats.optimizers import ALL_CONVENTIONS
from hyperpar.formats.peft.names import DEFAULT_ADAPTER, KNOWN_METHODS, names_in_model
from hyperpar.formats.reader import Reader
from hyperpar.formats.renaming import WithUnread
from hyperpar.formats.tiles import TiledReader, TileTable, first_unchecked
from hyperpar.formats.unread import unread_entries
from hyperpar.storage import Storage

FORMAT = "peft"
STEM = "adapter_model"
ADAPTER_NOTE = "hyperpar_adapter"
"""An export notes the name of a lone adapter, which it writes at the top so that the ordinary call opens it."""

_FILES = (f"{STEM}.safetensors", f"{STEM}.bin")


class _Adapter(NamedTuple):
    name: str
    entry: str
    """Its file, or its folder."""
    reader: TiledReader
    config: Config
    unread: Sequence[str] = ()


def open_peft(storage: Storage, file: str | None) -> Reader | None:
    """A lone adapter has its file's names. Several have their model's, which alone tell them apart."""
    if file is not None:
        return None
    names = storage.names()
    if has_weights_of_its_own([name for name in names if name not in _FILES]):
        return None
    weights = open_adapters(Files(storage), names)
    return None if weights is None else WithUnread(weights.reader, unread_entries(names, weights.entries))


def open_adapters(files: Files, names: Sequence[str]) -> ModelWeights | None:
    """The adapters among these entries of a directory; None if there are none."""
    location = files.storage.location
    top = _open_adapter(files, names, "")
    inner = [adapter for name in names if (adapter := _open_folder(files.storage, name)) is not None]
    if top is None:
        return _as_in_model(location, inner) if inner else None
    if not inner or not _is_known(top):
        in_model = [_as_in_model(location, [top]).reader] if _is_known(top) else []
        return ModelWeights(_as_in_file(location, top, in_model), [top.entry])
    return _as_in_model(location, [top, *inner], [_as_in_file(location, top, [], [own.entry for own in inner])])


def _open_adapter(files: Files, names: Sequence[str], folder: str) -> _Adapter | None:
    file = next((file for file in _FILES if file in names), None)
    if file is None or ADAPTER_CONFIG not in names:
        return None
    reader = open_any_file(files, file)
    config = parse_config(files.whole(ADAPTER_CONFIG)) or {}
    if folder:
        return _Adapter(folder, folder, reader, config, unread_entries(names, [file], folder))
    return _Adapter(reader.metadata.annotations.get(ADAPTER_NOTE, DEFAULT_ADAPTER), file, reader, config)


def _open_folder(storage: Storage, name: str) -> _Adapter | None:
    if not may_name_adapter(name) or name == DEFAULT_ADAPTER:
        return None
    folder = storage.child(name)
    adapter = _open_adapter(Files(folder), folder.names(), name) if folder.kind() == "directory" else None
    return adapter if adapter is not None and _is_known(adapter) else None


def _is_known(adapter: _Adapter) -> bool:
    return adapter.config.get("peft_type") in KNOWN_METHODS


def _as_in_file(location: str, adapter: _Adapter, views: Sequence[Reader], unread: Sequence[str] = ()) -> TiledReader:
    table = TileTable(location)
    table.add_all(adapter.reader)
    table.unread += unread
    return _reader(table, [adapter], views)


def _as_in_model(location: str, adapters: Sequence[_Adapter], views: Sequence[Reader] = ()) -> ModelWeights:
    table = TileTable(location)
    for adapter in adapters:
        stored = adapter.reader.metadata
        names = names_in_model(stored.names, adapter.config, adapter.name)
        # Each adapter's file may have a copy of the same weights of the base model.
        add_renamed(table, adapter.reader, {name: own for name, own in names.items() if name not in table.tensors})
        table.unread += [*stored.unread, *adapter.unread]
        table.notes += stored.notes
    return ModelWeights(_reader(table, adapters, views), [adapter.entry for adapter in adapters])


def _reader(table: TileTable, adapters: Sequence[_Adapter], views: Sequence[Reader]) -> TiledReader:
    return TiledReader(
        table,
        format=FORMAT,
        optimizer_conventions=ALL_CONVENTIONS,
        unchecked=first_unchecked(adapter.reader for adapter in adapters),
        details={"adapters": ", ".join(adapter.name for adapter in adapters)},
        other_views=lambda: views,
    )
