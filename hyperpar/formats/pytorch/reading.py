"""Reads a file that `torch.save` wrote."""

from collections.abc import Iterator
from typing import Any

from hyperpar.errors import InvalidValueError, UnsupportedFormatError
from hyperpar.formats.file_arrays import FileArray
from hyperpar.formats.files import Files
from hyperpar.formats.optimizers import TORCH
from hyperpar.formats.pytorch.inert import Inert
from hyperpar.formats.pytorch.numpy_values import PickledArray
from hyperpar.formats.pytorch.saved_file import LEGACY_MAGIC, NO_CRCS, ZIP_MAGIC
from hyperpar.formats.pytorch.small_reads import saved_file
from hyperpar.formats.pytorch.unread_objects import UnreadObjects, is_slice, lone_object_error, slice_message
from hyperpar.formats.tiles import TiledReader, TileTable
from hyperpar.metadata import is_under
from hyperpar.platform.codec import SCALARS
from hyperpar.state.containers import container_kind, is_one_value, is_plain_key
from hyperpar.state.order import containers_along
from hyperpar.state.paths import Path, Position

_PICKLE_STARTS = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))


def open_torch_file(files: Files, name: str, lone_name: str = "tensor") -> TiledReader | None:
    """A file that holds a bare tensor shows it under `lone_name`."""
    head = files.head(name, 32)
    file = files.open(name)
    if not head.startswith(ZIP_MAGIC) and LEGACY_MAGIC not in head:
        if head.startswith(_PICKLE_STARTS):
            raise UnsupportedFormatError(f"{file.path} is a plain pickle, which could run code; use torch.save")
        return None
    saved = saved_file(files, name)
    if isinstance(saved.value, Inert) and lone_name:
        raise lone_object_error(saved.value, file.path)
    found_slice = _first_slice(saved.value)
    if found_slice is not None:
        raise UnsupportedFormatError(slice_message(file.path, found_slice.name))
    table = TileTable(file.path)
    tree = {lone_name: saved.value} if lone_name and isinstance(saved.value, FileArray) else saved.value
    add_subtree(table, "", tree, name)
    unchecked = None if saved.has_checksums else NO_CRCS
    return TiledReader(table, format="torch", optimizer_conventions=[TORCH], unchecked=unchecked)


def add_subtree(table: TileTable, prefix: str, tree: Any, file: str) -> None:
    """Adds a part of what a pickle held under a dotted name, with the records that let it load into its own class.

    For example, a scheduler's `state_dict` goes under `"scheduler"`. With an empty prefix, it is the whole checkpoint.
    """
    position = Position()
    for key in prefix.split(".") if prefix else ():
        position = position.child("dict", key)
    containers = containers_along(add_tree(table, tree, file, position))
    # Those above the prefix have other children too, which are not known here.
    table.containers |= {name: found for name, found in containers.items() if is_under(name, prefix)}


def add_tree(table: TileTable, tree: Any, file: str, root: Position | None = None) -> list[Path]:
    """Adds what a pickle held, naming its leaves as a save would. Returns their paths, in order.

    Inert objects go in `table.unread`, and whatever is around them is read.
    """
    paths = []
    first_names: dict[FileArray, str] = {}
    unread = UnreadObjects()
    for position, leaf in _leaves(tree, root or Position(), unread):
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
            table.origins[name] = position.origin(leaf.platform if isinstance(leaf, PickledArray) else "torch")
        else:
            table.values[name] = leaf
            origin = position.value_origin()
            if origin is not None:
                table.origins[name] = origin
    table.unread += unread.entries()
    table.notes += unread.notes(file)
    return paths


def _first_slice(tree: Any) -> Inert | None:
    if not isinstance(tree, dict | list | tuple):
        return tree if is_slice(tree) else None
    children = tree.values() if isinstance(tree, dict) else tree
    return next(filter(None, (_first_slice(child) for child in children if type(child) not in SCALARS)), None)


def _leaves(tree: Any, position: Position, unread: UnreadObjects) -> Iterator[tuple[Position, Any]]:
    if isinstance(tree, FileArray) or (is_one_value(tree) and not _has_object_for_key(tree)):
        yield position, tree
    elif isinstance(tree, dict | list | tuple):
        for key, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
            if type(key) in (str, int) or is_plain_key(key):
                yield from _leaves(child, position.child(container_kind(tree), key), unread)
            else:
                unread.add_key(position.name, key)
    else:
        unread.add(position.name, tree)


def _has_object_for_key(value: Any) -> bool:
    """Whether a value counts as plain only because nothing looked at the keys of its dicts."""
    if isinstance(value, dict):
        return not all(map(is_plain_key, value)) or any(map(_has_object_for_key, value.values()))
    return isinstance(value, list | tuple) and any(map(_has_object_for_key, value))
