"""Finds the files that go with a model's weights: its configs, its tokenizer, its own code and its documents."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from hyperpar.errors import HyperparError
from hyperpar.formats.files import Files
from hyperpar.formats.unread import ASSET, DOCUMENT
from hyperpar.storage import Storage

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"
MAX_FOLDER_BYTES = 128 << 20
"""Assets are held in memory. The largest tokenizers have about 35 MB."""

_MAX_DEPTH = 3
_MAX_ENTRIES = 200
_STEP = re.compile(r"(tmp-)?checkpoint-\d+|step_\d{9}")
_SIGNS_OF_MODEL = frozenset({
    CONFIG, ADAPTER_CONFIG, "tokenizer_config.json", "tokenizer.json", "additional_chat_templates",
    "preprocessor_config.json", "processor_config.json", "model_index.json", "modules.json",
})  # fmt: skip
_ASSET_OF_MODEL = re.compile(
    r"(?!zero_to_fp32\.py).*\.(py|jinja|bpe|codes|tokenizer)|\.gitattributes|dict[\w.-]*\.txt"
    r"|[\w.-]*(vocab|merges|tokenizer)[\w.-]*\.(json|txt)|config_\w+\.json"
    r"|(model_index|modules|emoji|byte_maps|word_shape|word_pronunciation)\.json"
)
WEIGHTS = re.compile(r".*\.(safetensors|bin|pt|pth|ckpt|distcp|msgpack|h5|onnx|gguf)")
_LEFT_BY_MACOS = re.compile(r"\._.*|\.DS_Store")


@dataclass
class FolderAssets:
    """What a directory holds, by paths within it."""

    storage: Storage
    are_needed: bool
    """Whether a config or a tokenizer that cannot be read is an error."""
    files: dict[str, bytes] = field(default_factory=dict)
    others: list[str] = field(default_factory=list)
    """The entries that are no assets. A folder that gives none is one entry."""
    models: list[str] = field(default_factory=list)
    """Those of them that are folders with weights."""
    failures: dict[str, str] = field(default_factory=dict)
    """For each asset that was not read, the reason."""


def read_assets(storage: Storage, are_needed: bool = True) -> FolderAssets:
    """Reads a directory's assets, and those of its folders that hold no weights. A file's path has none."""
    found = FolderAssets(storage, are_needed)
    if storage.kind() == "directory":
        names = storage.names()
        _add_folder(found, storage, "", names, _is_models(storage, names))
    return found


def _is_models(storage: Storage, names: Sequence[str]) -> bool:
    """Elsewhere, a script or a folder is more likely to be a run's."""
    if not _SIGNS_OF_MODEL.isdisjoint(names):
        return True
    # PEFT leaves nothing at the top if no adapter is the default one.
    folders = (storage.child(name) for name in names[:_MAX_ENTRIES] if may_name_adapter(name))
    return any(folder.kind() == "directory" and folder.size(ADAPTER_CONFIG) is not None for folder in folders)


def may_name_adapter(entry: str) -> bool:
    """A Trainer's steps hold adapters too, but those are earlier states of the one at the top."""
    return "." not in entry and not _STEP.fullmatch(entry)


def _add_folder(found: FolderAssets, storage: Storage, prefix: str, names: Sequence[str], is_model: bool) -> None:
    # Configs come first, so that a large file cannot use up their room.
    for name in sorted(names, key=lambda name: not name.endswith(CONFIG)):
        if _LEFT_BY_MACOS.fullmatch(name):
            continue
        is_asset = _is_asset(name, is_model)
        may_be_folder = is_model and not name.startswith(".") and not WEIGHTS.fullmatch(name)
        kind = storage.child(name).kind() if is_asset or may_be_folder else None
        if kind == "directory" and may_be_folder:
            _add_subfolder(found, storage.child(name), prefix + name)
        elif kind != "directory" and is_asset:
            _add_file(found, storage, prefix, name)
        else:
            found.others.append(prefix + name)


def _is_asset(name: str, is_model: bool) -> bool:
    if WEIGHTS.fullmatch(name):
        return False
    return bool(ASSET.fullmatch(name) or DOCUMENT.fullmatch(name) or (is_model and _ASSET_OF_MODEL.fullmatch(name)))


def _add_subfolder(found: FolderAssets, storage: Storage, path: str) -> None:
    """A folder with weights is a model of its own. Its config is of no use without them, unless it is an adapter's."""
    is_out_of_reach = path.count("/") >= _MAX_DEPTH or _STEP.fullmatch(path) is not None
    names = [] if is_out_of_reach else storage.names()
    has_weights = any(WEIGHTS.fullmatch(name) and not name.startswith(".") for name in names)
    if has_weights and ADAPTER_CONFIG in names and "/" not in path:
        _add_file(found, storage, f"{path}/", ADAPTER_CONFIG)
    if has_weights:
        found.models.append(path)
    if has_weights or len(names) > _MAX_ENTRIES or not any(_is_asset(name, is_model=True) for name in names):
        found.others.append(path)
    else:
        _add_folder(found, storage, f"{path}/", names, is_model=True)


def _add_file(found: FolderAssets, storage: Storage, prefix: str, name: str) -> None:
    try:
        room = MAX_FOLDER_BYTES - sum(map(len, found.files.values()))
        if (storage.size(name) or 0) > room:
            found.failures[prefix + name] = f"a directory's assets may have {MAX_FOLDER_BYTES >> 20} MiB; copy it"
        else:
            found.files[prefix + name] = Files(storage).whole(name)
    except HyperparError as error:
        if found.are_needed and ASSET.fullmatch(name):
            raise
        found.failures[prefix + name] = str(error)
