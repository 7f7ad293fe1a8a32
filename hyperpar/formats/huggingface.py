"""A Hugging Face model: one file of weights, or shards and an index."""

import json
import re
from pathlib import Path

import msgspec

from hyperpar.checkpoint.blocks import bytes_of
from hyperpar.checkpoint.foreign import Export
from hyperpar.checkpoint.format.data_file import safetensors_header
from hyperpar.checkpoint.source import Source
from hyperpar.dtypes import itemsize
from hyperpar.errors import DamagedError, UnsupportedFormatError
from hyperpar.formats.chunks import ChunkedSource, slabs_of
from hyperpar.formats.files import Files
from hyperpar.formats.mindspore_ckpt import open_ckpt_file
from hyperpar.formats.pytorch.saved import open_saved
from hyperpar.formats.safetensors_file import DTYPE_CODES, open_safetensors
from hyperpar.storage import Storage

_PREFERRED = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_SUFFIXES = (".safetensors.index.json", ".safetensors", ".bin.index.json", ".bin", ".pt", ".pth", ".ckpt")
_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.\w+)")
_OUTPUT_LAYER = re.compile(r"(^|\.)(lm_head|embed_out|proj_out|lm_head\.decoder|predictions\.decoder)\.weight$")

# Where a config does not say, the model's class does. A copy is the safe side, since a missing layer starts at random.
_TIED_BY_DEFAULT = ("gpt2", "gpt_neo", "gpt_bigcode", "bert", "roberta", "bloom", "opt", "t5", "gemma", "gemma2")


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def open_weights(storage: Storage, file: str | None) -> Source | None:
    files = Files(storage)
    if file is not None:
        return _open_index(files, file) if file.endswith(".index.json") else open_safetensors(files, file)
    names = storage.names()
    found = [name for name in _PREFERRED if name in names][:1]
    if found and (index := f"{found[0]}.index.json") in names and set(_shards_of(files, index).values()) <= set(names):
        raise UnsupportedFormatError(
            f"{storage.location} has both {found[0]} and the shards of {index}, from different saves; "
            "give the path of one, or remove the older"
        )
    for suffix in _SUFFIXES:
        found = found or [name for name in names if name.endswith(suffix) and not name.startswith(".")]
    if not found:
        return None
    if shard := _SHARD.fullmatch(found[0]):
        shards = [f"{shard[1]}-{number + 1:05}-of-{shard[3]}{shard[4]}" for number in range(int(shard[3]))]
        if set(found) <= set(shards):
            return _open_shards(files, shards)
    if len(found) > 1:
        raise UnsupportedFormatError(
            f"{storage.location} has several files of weights ({', '.join(found[:4])}), and no index or .layout files "
            "to say how they belong together; give the path of one"
        )
    return _open_index(files, found[0]) if found[0].endswith(".index.json") else open_any_file(files, found[0])


def open_any_file(files: Files, name: str) -> ChunkedSource:
    source = open_safetensors(files, name) or open_saved(files, name) or open_ckpt_file(files, name)
    if source is None:
        found = f"starts with {files.head(name, 16)!r}" if files.open(name).size else "is empty, as if truncated"
        raise UnsupportedFormatError(f"{files.storage.path(name)} is in an unknown format: it {found}")
    return source


def _shards_of(files: Files, index: str) -> dict[str, str]:
    return files.json(index, _Index).weight_map


def _open_index(files: Files, name: str) -> Source:
    weight_map = _shards_of(files, name)
    source = _open_shards(files, sorted(set(weight_map.values())))
    if absent := [key for key in weight_map if key not in source.tensors]:
        raise DamagedError(
            f"{files.storage.path(name)} places {absent[0]!r} in {weight_map[absent[0]]}, which lacks it"
        )
    return source


def _open_shards(files: Files, names: list[str]) -> ChunkedSource:
    source = ChunkedSource("hf", files.storage.location)
    for name in names:
        shard = open_any_file(files, name)
        source.add_all(shard)
        source.unchecked = source.unchecked or shard.unchecked
    source.details = {"shards": len(names)}
    return source


def write(export: Export) -> None:
    source = export.source
    if unnamed := [name for name, tensor in source.tensors.items() if tensor.dtype not in DTYPE_CODES]:
        raise UnsupportedFormatError(f"safetensors has no {source.tensors[unnamed[0]].dtype}, as {unnamed[0]} is")
    dropped = _tied_output_layers(source, export.path)
    shards: list[list[str]] = [[]]
    filled = total = 0
    for name in (name for name in source.tensors if name not in dropped):
        nbytes = source.tensors[name].nbytes
        if shards[-1] and filled + nbytes > export.shard_bytes:
            shards.append([])
            filled = 0
        shards[-1].append(name)
        filled, total = filled + nbytes, total + nbytes
    if len(shards) == 1:
        _write_file(source, shards[0], dropped, export.path / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        _write_file(source, names, dropped, export.path / file)
        weight_map |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (export.path / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _tied_output_layers(source: Source, directory: Path) -> dict[str, str]:
    """transformers ties these again as it loads. It cannot know of other ties, so they are written as copies."""
    try:
        config = json.loads((directory / "config.json").read_bytes())
        if not config.get(
            "tie_word_embeddings", config["model_type"] in _TIED_BY_DEFAULT if "model_type" in config else True
        ):
            return {}
    except (OSError, ValueError, AttributeError, TypeError):
        pass
    groups: dict[str, list[str]] = {}
    for alias, name in source.ties.items():
        groups.setdefault(name, [name]).append(alias)
    dropped: dict[str, str] = {}
    for names in groups.values():
        if kept := [name for name in names if not _OUTPUT_LAYER.search(name)]:
            dropped |= {name: kept[0] for name in names if name not in kept}
    return dropped


def _write_file(source: Source, names: list[str], dropped: dict[str, str], path: Path) -> None:
    names = sorted(names, key=lambda name: -itemsize(source.tensors[name].dtype))  # keeps every tensor aligned
    metadata = {"format": "pt"} | {alias: kept for alias, kept in dropped.items() if kept in names}
    header: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name in names:
        tensor = source.tensors[name]
        offsets = (end, end := end + tensor.nbytes)
        header[name] = {"dtype": DTYPE_CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets}
    with open(path, "xb") as file:
        file.write(safetensors_header(header))
        for name in names:
            for _, array in slabs_of(source, name):
                file.write(bytes_of(array))
