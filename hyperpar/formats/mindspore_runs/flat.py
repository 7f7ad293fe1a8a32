"""A checkpoint under the names that MindSpore gave it, from one file or from many."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from math import prod
from typing import NamedTuple

import numpy as np

from hyperpar import dtypes
from hyperpar.dtypes import Array
from hyperpar.errors import DamagedError, HyperparError
from hyperpar.formats.file_arrays import FileArray
from hyperpar.formats.files import Files
from hyperpar.formats.mindspore.reading import open_ckpt_file
from hyperpar.formats.mindspore.slots import GLOBAL_STEP, RENAMED_PREFIX
from hyperpar.formats.optimizers import ALL_CONVENTIONS
from hyperpar.formats.safetensors_file import is_safetensors, open_safetensors
from hyperpar.formats.single_pass import read_ahead
from hyperpar.formats.tiles import TiledReader, TileTable, first_unchecked

SUFFIXES = (".ckpt", ".safetensors")
HEAD_BYTES = 256
"""A safetensors file's header begins with its notes, which name the framework."""
_PYTORCH_MARK = b'"format":"pt"'
_PYTORCH_STARTS = (b"PK", b"\x80")
_PEEKED_ELEMENTS = 64


class Flat(NamedTuple):
    reader: TiledReader
    arrays: Mapping[str, FileArray]
    """For each tensor, one of its stored parts."""

    def peek(self, name: str) -> Array:
        """A tensor's first few elements. A CRC covers a whole file, so that is left to whoever reads the tensors."""
        array = self.arrays[name]
        count = min(prod(array.shape), _PEEKED_ELEMENTS)
        data = read_ahead(array.open(), array.offset, count * dtypes.itemsize(array.dtype))
        return np.frombuffer(data, dtypes.numpy_dtype(array.dtype))

    def numbers(self, is_wanted: Callable[[str], bool]) -> dict[str, Array]:
        """The wanted tensors that hold one number, as 0-d arrays."""
        tensors = self.reader.metadata.tensors
        names = [name for name in tensors if is_wanted(name) and prod(tensors[name].shape) == 1]
        return {name: self.peek(name).reshape(()) for name in names}

    def with_usual_names(self) -> "Flat":
        """If two Parameters have one name, a training Cell puts a prefix before all of its optimizer's."""
        stored = self.reader.metadata
        names = {name.removeprefix(RENAMED_PREFIX): name for name in stored.tensors}
        if RENAMED_PREFIX + GLOBAL_STEP not in stored.tensors or len(names) < len(stored.tensors):
            return self
        table = TileTable(stored.location)
        table.values |= stored.values
        table.notes += stored.notes
        table.unread += stored.unread
        for name, own in names.items():
            table.add(name, stored.tensors[own], self.reader.foreign_tiles(own))
            table.arrays[name] = self.arrays[own]
        return joined(table, [self], stored.details)


def open_flat(files: Files, name: str) -> Flat:
    """Opens a file that is known to be MindSpore's, so that anything else there is damage."""
    reader = open_safetensors(files, name) or open_ckpt_file(files, name)
    if reader is None:
        found = f"starts with {files.head(name, 16)!r}" if files.open(name).size else "is empty"
        raise DamagedError(
            f"{files.storage.path(name)} is truncated or damaged: expected MindSpore's tensors, but it {found}; "
            "download or copy it again"
        )
    return Flat(reader, reader.arrays)


def is_pytorchs(files: Files, name: str) -> bool:
    """Lightning's files end in `.ckpt` too, and anyone may call a file `model-3_100.safetensors`."""
    with suppress(HyperparError):
        head = files.head(name, HEAD_BYTES)
        return _PYTORCH_MARK in head if is_safetensors(files, name) else head.startswith(_PYTORCH_STARTS)
    return False


def joined(table: TileTable, parts: Sequence[Flat], details: Mapping[str, str | int]) -> Flat:
    """Finishes a table that has been filled from these files."""
    readers = [part.reader for part in parts]
    for own in readers:
        table.add_annotations(own.metadata)
    reader = TiledReader(
        table,
        format="mindspore",
        optimizer_conventions=ALL_CONVENTIONS,
        unchecked=first_unchecked(readers),
        details=details,
    )
    arrays: dict[str, FileArray] = {}
    for part in reversed(parts):
        arrays |= part.arrays
    return Flat(reader, arrays | table.arrays)


def files_of_tensors(names: Iterable[str]) -> list[str]:
    return [name for name in names if name.endswith(SUFFIXES) and not name.startswith(".")]
