"""Writes tensors as one safetensors file, or as shards with an index, as `save_pretrained` does."""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hyperpar.dtypes import itemsize
from hyperpar.errors import UnsupportedFormatError
from hyperpar.formats.blocks import bytes_of
from hyperpar.formats.dropped_names import WHOLE_TIES
from hyperpar.formats.export_dtypes import check_dtypes
from hyperpar.formats.reader import Reader
from hyperpar.formats.safetensors_file import DTYPE_CODES, METADATA_KEY, header_shape
from hyperpar.formats.safetensors_header import encode_header
from hyperpar.formats.tiles import slabs_of
from hyperpar.metadata import StoredTensor


@dataclass(frozen=True)
class Shards:
    """Weights that are ready to be written. Making this raises an `UnsupportedFormatError` if they cannot be.

    Args:
        reader: The tensors, under the names that they are to have.
        stem: The path of their file within the export, without a suffix.
        notes: What each file's header is to note.
        dropped: The tied names that are only noted, each with the one that is written.
        max_bytes: The size of the largest file, unless one tensor is larger.
    """

    reader: Reader
    stem: str
    notes: Mapping[str, str] = field(default_factory=dict)
    dropped: Mapping[str, str] = field(default_factory=dict)
    max_bytes: int = sys.maxsize

    def __post_init__(self) -> None:
        check_dtypes(self.reader.metadata, lambda dtype: dtype in DTYPE_CODES, "safetensors has no")
        for name, tensor in self.reader.metadata.tensors.items():
            header_shape(name, tensor)
        if METADATA_KEY in self.reader.metadata.tensors:
            raise UnsupportedFormatError(
                f"safetensors keeps the name {METADATA_KEY} for itself, and a tensor has it; rename that with a rule, "
                "or leave it out with --ignore"
            )

    def write(self, export: Path) -> None:
        (export / self.stem).parent.mkdir(exist_ok=True)
        tensors = {name: tensor for name, tensor in self.reader.metadata.tensors.items() if name not in self.dropped}
        groups = _group_into_files(tensors, self.max_bytes)
        if len(groups) == 1:
            self._write_file(groups[0], export / f"{self.stem}.safetensors")
            return

        weight_map: dict[str, str] = {}
        for number, names in enumerate(groups, 1):
            path = export / f"{self.stem}-{number:05}-of-{len(groups):05}.safetensors"
            self._write_file(names, path)
            weight_map |= dict.fromkeys(names, path.name)
        total_size = sum(tensor.nbytes for tensor in tensors.values())
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        (export / f"{self.stem}.safetensors.index.json").write_text(json.dumps(index, indent=2))

    def _write_file(self, names: Sequence[str], path: Path) -> None:
        tensors = self.reader.metadata.tensors
        widest_first = sorted(names, key=lambda name: -itemsize(tensors[name].dtype))  # keeps every tensor aligned
        ties = {alias: kept for alias, kept in self.dropped.items() if kept in names}
        are_whole = bool(ties) and self.reader.metadata.guessed_ties.isdisjoint(ties)
        notes = {**self.notes, "format": "pt", **ties, **(WHOLE_TIES if are_whole else {})}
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
                for _, array in slabs_of(self.reader, name):
                    file.write(bytes_of(array))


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
