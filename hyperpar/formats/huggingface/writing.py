"""Writes weights as `save_pretrained` does."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from hyperpar.dtypes import itemsize
from hyperpar.formats.blocks import bytes_of
from hyperpar.formats.dropped_names import WHOLE_TIES
from hyperpar.formats.export_dtypes import check_dtypes
from hyperpar.formats.reader import Reader
from hyperpar.formats.registry import Export
from hyperpar.formats.safetensors_file import DTYPE_CODES, METADATA_KEY, header_shape
from hyperpar.formats.safetensors_header import encode_header
from hyperpar.formats.source import Source
from hyperpar.formats.tiles import slabs_of
from hyperpar.metadata import Metadata, StoredTensor

_OUTPUT_LAYER = re.compile(r"(^|\.)(lm_head|embed_out|proj_out|lm_head\.decoder|predictions\.decoder)\.weight$")
# Where a config does not say, the model's class does. A copy is the safe side, since a missing layer starts at random.
_TIED_BY_DEFAULT = ("gpt2", "gpt_neo", "gpt_bigcode", "bert", "roberta", "bloom", "opt", "t5", "gemma", "gemma2")
# Models use the name `module` themselves, so it is a wrapper's only at the start.
_WRAPPER = re.compile(r"^(module)(?:\.|$)|(?:^|\.)(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)(?:\.|$)")


def cannot_store(source: Source) -> list[str]:
    return list(source.values)


def export_notes(metadata: Metadata) -> list[str]:
    """A warning if transformers will not recognise the tensors' names."""
    for name in metadata.tensors:
        match = _WRAPPER.search(name)
        if match is not None:
            wrapper = match[1] or match[2]
            return [f"transformers will not know names with the wrapper's {wrapper!r}; use --select, or a rename rule"]
    return []


def write(export: Export) -> None:
    reader = export.reader
    check_dtypes(reader.metadata, lambda dtype: dtype in DTYPE_CODES, "safetensors has no")
    guessed = reader.metadata.guessed_ties
    ties = {alias: name for alias, name in reader.metadata.ties.items() if alias not in guessed}
    dropped = _tied_output_layers(ties) if _ties_embeddings(export.path / "config.json") else {}
    dropped |= {alias: dropped.get(name, name) for alias, name in reader.metadata.ties.items() if alias in guessed}
    tensors = {name: tensor for name, tensor in reader.metadata.tensors.items() if name not in dropped}
    groups = _group_into_files(tensors, export.shard_bytes)
    if len(groups) == 1:
        _write_file(reader, groups[0], dropped, export.path / "model.safetensors")
        return

    weight_map: dict[str, str] = {}
    for number, names in enumerate(groups, 1):
        file = f"model-{number:05}-of-{len(groups):05}.safetensors"
        _write_file(reader, names, dropped, export.path / file)
        weight_map |= dict.fromkeys(names, file)
    total_size = sum(tensor.nbytes for tensor in tensors.values())
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    (export.path / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _group_into_files(tensors: Mapping[str, StoredTensor], max_bytes: int) -> list[list[str]]:
    groups: list[list[str]] = [[]]
    filled_bytes = 0
    for name, tensor in tensors.items():
        if groups[-1] and filled_bytes + tensor.nbytes > max_bytes:
            groups.append([])
            filled_bytes = 0
        groups[-1].append(name)
        filled_bytes += tensor.nbytes
    return groups


def _ties_embeddings(config_path: Path) -> bool:
    """Whether transformers will tie the output layer again as it loads. With no usable config, that is assumed."""
    try:
        config = json.loads(config_path.read_bytes())
        by_default = "model_type" not in config or config["model_type"] in _TIED_BY_DEFAULT
        return bool(config.get("tie_word_embeddings", by_default))
    except (OSError, ValueError, AttributeError, TypeError):
        return True


def _tied_output_layers(ties: Mapping[str, str]) -> dict[str, str]:
    """Each name to drop, with the one to keep. transformers cannot know of other ties, so those become copies."""
    names_by_tensor: dict[str, list[str]] = {}
    for alias, name in ties.items():
        names_by_tensor.setdefault(name, [name]).append(alias)
    dropped: dict[str, str] = {}
    for names in names_by_tensor.values():
        kept = [name for name in names if not _OUTPUT_LAYER.search(name)]
        if kept:
            dropped |= {name: kept[0] for name in names if name not in kept}
    return dropped


def _write_file(reader: Reader, names: Sequence[str], dropped: Mapping[str, str], path: Path) -> None:
    tensors = reader.metadata.tensors
    widest_first = sorted(names, key=lambda name: -itemsize(tensors[name].dtype))  # keeps every tensor aligned
    ties = {alias: kept for alias, kept in dropped.items() if kept in names}
    are_whole = bool(ties) and reader.metadata.guessed_ties.isdisjoint(ties)
    notes = {"format": "pt"} | ties | (WHOLE_TIES if are_whole else {})
    header: dict[str, object] = {METADATA_KEY: notes}
    start = 0
    for name in widest_first:
        tensor = tensors[name]
        end = start + tensor.nbytes
        shape = header_shape(name, tensor)
        header[name] = {"dtype": DTYPE_CODES[tensor.dtype], "shape": shape, "data_offsets": (start, end)}
        start = end
    with open(path, "xb") as file:
        file.write(encode_header(header))
        for name in widest_first:
            for _, array in slabs_of(reader, name):
                file.write(bytes_of(array))
