"""Writes a checkpoint's items, each as its own handler would, and the files that say that it is whole."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hyperpar.formats.orbax.export.layout import JSON_HANDLER, STANDARD_HANDLER, Layout
from hyperpar.formats.orbax.export.leaves import Tensor, Tree, Value
from hyperpar.formats.orbax.export.one_tree import write_one_tree
from hyperpar.formats.orbax.export.writing import write_json, write_tree
from hyperpar.formats.orbax.items import JSON_FILE, METRICS
from hyperpar.formats.orbax.tree_metadata import CHECKPOINT_FILE, COMMIT_FILE
from hyperpar.formats.pytree_outlines import ItemOutline, Kind, PathKey, TreePath
from hyperpar.formats.reader import Reader

_ONE_ARRAY = (PathKey("checkpoint"),)
_ITERATOR_FILE = "process_0-of-1.json"
_VERSION_1_FILE = "orbax.checkpoint"


@dataclass(frozen=True)
class Contents:
    layout: Layout
    trees: dict[str, Tree]
    """By the name of their item, which is empty for one pytree."""
    custom_metadata: Any
    metrics: Any


def write_checkpoint(reader: Reader, contents: Contents, destination: Path) -> None:
    layout = contents.layout
    directory = destination / layout.folder
    directory.mkdir(exist_ok=True)
    custom_metadata = contents.custom_metadata
    handlers = {name: item.handler for name, item in layout.items.items() if item.handler}
    if not layout.items:
        write_tree(reader, contents.trees[""], directory, custom_metadata if layout.has_custom_metadata else None)
    folders: dict[TreePath, Path] = {}
    for name, item in layout.items.items():
        own_metadata = None
        if item.has_custom_metadata and isinstance(custom_metadata, dict):
            own_metadata = custom_metadata.get(name)
            custom_metadata = {key: value for key, value in custom_metadata.items() if key != name}
        own_folders = _write_item(reader, item, contents.trees[name], directory / name, own_metadata)
        folders |= {layout.prefix_of(name) + path: folder for path, folder in own_folders.items()}
        _commit(directory / name)
    if layout.items:
        write_one_tree(layout, contents.trees, folders, destination)
    if contents.metrics is not None:
        handlers[METRICS] = JSON_HANDLER
        write_json(directory / METRICS / METRICS, contents.metrics)
        _commit(directory / METRICS)
    if any(".v1." in handler for handler in handlers.values()):
        (directory / _VERSION_1_FILE).touch()

    now = time.time_ns()
    description = {
        "item_handlers": handlers if layout.items else STANDARD_HANDLER,
        "init_timestamp_nsecs": now,
        "commit_timestamp_nsecs": now,
        "custom_metadata": custom_metadata or {},
    }
    write_json(directory / CHECKPOINT_FILE, description)
    _commit(directory)
    if layout.folder:
        _commit(destination)


def as_json(tree: Tree) -> Any:
    """Puts a tree of plain values together."""
    root = tree.get(())
    if isinstance(root, Value):
        return root.value
    children: dict[PathKey, Tree] = {}
    for path, leaf in tree.items():
        children.setdefault(path[0], {})[path[1:]] = leaf
    if children and all(key.is_index for key in children):
        return [as_json(children[key]) for key in sorted(children, key=lambda key: int(key.text))]
    return {key.text: as_json(child) for key, child in children.items()}


def _write_item(
    reader: Reader, item: ItemOutline, tree: Tree, folder: Path, custom_metadata: Any
) -> dict[TreePath, Path]:
    """Returns the folder of each array."""
    folder.mkdir()
    folders = {}
    if item.kind is Kind.JSON:
        write_json(folder / (item.file or JSON_FILE), as_json(tree))
    elif item.kind is Kind.GRAIN:
        state = as_json(tree)
        if isinstance(state, bytes):  # a `DataLoader`'s state is the JSON itself
            (folder / _ITERATOR_FILE).write_bytes(state)
        else:
            write_json(folder / _ITERATOR_FILE, state)
    elif item.kind is Kind.KEY:
        folders = write_tree(reader, _without_key_types(tree), folder / item.file)
        write_json(folder / f"{item.file}_metadata" / JSON_FILE, item.key_description)
        _commit(folder / item.file)
        _commit(folder / f"{item.file}_metadata")
    else:
        folders = write_tree(reader, {path or _ONE_ARRAY: leaf for path, leaf in tree.items()}, folder, custom_metadata)
    is_one_array = () in tree
    return {() if is_one_array else path: own for path, own in folders.items()}


def _without_key_types(tree: Tree) -> Tree:
    """The handler of a random key stores only its bits."""
    leaf = tree.get(())
    if isinstance(leaf, Tensor):
        return {_ONE_ARRAY: Tensor(leaf.name)}
    return {_ONE_ARRAY: Value(leaf.value)} if isinstance(leaf, Value) else tree


def _commit(directory: Path) -> None:
    (directory / COMMIT_FILE).write_text("Checkpoint commit was successful")
