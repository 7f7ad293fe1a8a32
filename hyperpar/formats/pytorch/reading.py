"""Reads a file that `torch.save` wrote."""

from functools import partial
from typing import Any

from hyperpar.errors import InvalidValueError, UnsupportedFormatError
from hyperpar.formats.file_arrays import FileArray
from hyperpar.formats.files import Files
from hyperpar.formats.optimizers import TORCH
from hyperpar.formats.pytorch.saved_file import LEGACY_MAGIC, ZIP_MAGIC, SavedFile
from hyperpar.formats.reader import Reader
from hyperpar.formats.tiles import TiledReader, TileTable
from hyperpar.state.containers import is_plain
from hyperpar.state.order import containers_along
from hyperpar.state.paths import Path, Position
from hyperpar.state.trees import tree_leaves
from hyperpar.storage import Storage

_PICKLE_STARTS = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))
_UNCHECKED = "it has no CRCs, so a changed value would not be noticed"


def open_torch(storage: Storage, file: str | None) -> Reader | None:
    return None if file is None else open_torch_file(Files(storage), file)


def open_torch_file(files: Files, name: str, lone_name: str = "tensor") -> TiledReader | None:
    """A file that holds a bare tensor shows it under `lone_name`."""
    head = files.head(name, 32)
    file = files.open(name)
    if not head.startswith(ZIP_MAGIC) and LEGACY_MAGIC not in head:
        if head.startswith(_PICKLE_STARTS):
            raise UnsupportedFormatError(f"{file.path} is a plain pickle, which could run code; use torch.save")
        return None
    saved = SavedFile(partial(files.open, name), 0, file.size)
    table = TileTable(file.path)
    tree = {lone_name: saved.value} if lone_name and isinstance(saved.value, FileArray) else saved.value
    table.containers = containers_along(add_tree(table, tree, name))
    unchecked = None if saved.has_checksums else _UNCHECKED
    return TiledReader(table, format="torch", optimizer_conventions=[TORCH], unchecked=unchecked)


def add_tree(table: TileTable, tree: Any, file: str) -> list[Path]:
    """Adds what a pickle held, naming its leaves as a save would. Returns their paths, in order."""
    paths = []
    first_names: dict[FileArray, str] = {}
    for position, leaf in tree_leaves(tree, Position()):
        name = position.name
        paths.append(position.path)
        if name in table.tensors or name in table.values:
            raise InvalidValueError(
                f"{name} in {table.location}: two leaves have this name, since names join keys with dots; rename one"
            )
        if isinstance(leaf, FileArray):
            first_name = first_names.setdefault(leaf, name)
            # Tensors with no elements may be equal without being one and the same.
            if first_name != name and 0 not in leaf.shape:
                table.add_tie(name, first_name)
            else:
                table.add_array(name, leaf, file)
            table.origins[name] = position.origin("torch")
        elif is_plain(leaf):
            table.values[name] = leaf
            origin = position.value_origin()
            if origin is not None:
                table.origins[name] = origin
        else:
            raise InvalidValueError(
                f"{name} in {table.location} is a {type(leaf).__name__} that has no names for its contents; "
                "load it in PyTorch, and save it as a list or a dict"
            )
    return paths
