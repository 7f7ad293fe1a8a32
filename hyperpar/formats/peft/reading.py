"""Opens what a `PeftModel`'s `save_pretrained` writes: the default adapter, and each other in a folder of its name."""

from collections.abc import Sequence
from typing import NamedTuple

from hyperpar.formats.any_file import open_any_file
from hyperpar.formats.files import Files
from hyperpar.formats.huggingface.assets import ADAPTER_CONFIG, may_name_adapter
from hyperpar.formats.huggingface.configs import Config, parse_config
from hyperpar.formats.huggingface.reading import ModelWeights, has_weights_of_its_own, open_weights
from hyperpar.formats.moving import add_renamed
from hyperpar.formats.optimizers import ALL_CONVENTIONS
from hyperpar.formats.peft.names import DEFAULT_ADAPTER, KNOWN_METHODS, names_in_model
from hyperpar.formats.reader import Reader
from hyperpar.formats.renaming import WithUnread, WithViews
from hyperpar.formats.tiles import TiledReader, TileTable, first_unchecked
from hyperpar.formats.unread import unread_entries
from hyperpar.metadata import Metadata
from hyperpar.storage import Storage

STEM = "adapter_model"
ADAPTER_NOTE = "hyperpar_adapter"
"""An export notes the name of a lone adapter, which it writes at the top so that the ordinary call opens it."""

_ADAPTERS_DETAIL = "adapters"
_FILES = (f"{STEM}.safetensors", f"{STEM}.bin")


class _Adapter(NamedTuple):
    name: str
    entry: str
    """Its file, or its folder."""
    reader: TiledReader
    config: Config
    unread: Sequence[str] = ()


def shows_adapters(metadata: Metadata) -> bool:
    """Whether it was read from adapters' files. Their format is `hf`, or `torch` for a `.bin`, as a model's is."""
    return metadata.format in ("hf", "torch") and _ADAPTERS_DETAIL in metadata.details


def open_peft(storage: Storage, file: str | None) -> Reader | None:
    """Opens a directory that has adapters. If it has a model's weights too, those come first among its views."""
    if file is not None:
        return None
    names = storage.names()
    if not _has_other_weights(names):
        return _open_as_adapters(storage, names)
    model = open_weights(storage, None) if ADAPTER_CONFIG in names and _FILES[0] in names else None
    if model is None:
        return None

    def other_views() -> list[Reader]:
        adapters = _open_as_adapters(storage, names)
        return [*model.other_views(), *([] if adapters is None else [adapters, *adapters.other_views()])]

    return WithViews(model, other_views)


def open_adapters(files: Files, names: Sequence[str]) -> ModelWeights | None:
    """The adapters among these entries of a directory; None if there are none.

    The one at the top has its file's names. Another view has all of them, under their model's names, which alone tell
    them apart.
    """
    location = files.storage.location
    top = _open_adapter(files, names, "")
    inner = [adapter for name in names if (adapter := _open_folder(files.storage, name)) is not None]
    if top is None:
        return ModelWeights(_as_in_model(location, inner), [own.entry for own in inner]) if inner else None
    # Only a known method's names in the model can be derived.
    shown = [top, *inner] if _is_known(top) else [top]
    views = [_as_in_model(location, shown)] if _is_known(top) else []
    table = TileTable(location)
    table.add_all(top.reader)
    table.unread += [own.entry for own in shown[1:]]
    return ModelWeights(_reader(table, [top], views), [own.entry for own in shown])


def _has_other_weights(names: Sequence[str]) -> bool:
    """Beside an adapter's safetensors, a file such as `optimizer.pt` is no model."""
    others = [name for name in names if name not in _FILES]
    if _FILES[0] in names:
        others = [name for name in others if ".safetensors" in name or name.startswith("pytorch_model.")]
    return has_weights_of_its_own(others)


def _open_as_adapters(storage: Storage, names: Sequence[str]) -> Reader | None:
    weights = open_adapters(Files(storage), names)
    return None if weights is None else WithUnread(weights.reader, unread_entries(names, weights.entries))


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


def _as_in_model(location: str, adapters: Sequence[_Adapter]) -> TiledReader:
    table = TileTable(location)
    for adapter in adapters:
        stored = adapter.reader.metadata
        names = names_in_model(stored.names, adapter.config, adapter.name)
        # Each adapter's file may have a copy of the same weights of the base model.
        add_renamed(table, adapter.reader, {name: own for name, own in names.items() if name not in table.tensors})
        table.unread += [*stored.unread, *adapter.unread]
        table.notes += stored.notes
    return _reader(table, adapters, views=())


def _reader(table: TileTable, adapters: Sequence[_Adapter], views: Sequence[Reader]) -> TiledReader:
    return TiledReader(
        table,
        format=adapters[0].reader.metadata.format,
        optimizer_conventions=ALL_CONVENTIONS,
        unchecked=first_unchecked(adapter.reader for adapter in adapters),
        details={_ADAPTERS_DETAIL: ", ".join(adapter.name for adapter in adapters)},
        other_views=lambda: views,
    )
