"""Lets `StandardCheckpointer` open an export that has items, as one pytree.

A `CheckpointManager` takes each folder in a step for an item. So this pytree has only files: its metadata, and an index
that points to the items' arrays.
"""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from hyperpar.formats.orbax.export.layout import Layout
from hyperpar.formats.orbax.export.leaves import (
    KEY_DATA,
    KEY_IMPL,
    Leaf,
    Tree,
    Value,
    Zeros,
    pieces,
    value_type,
    with_whole_lists,
)
from hyperpar.formats.orbax.export.ocdbt import write_database
from hyperpar.formats.orbax.export.writing import describe_tree, orbax_leaves
from hyperpar.formats.pytree_outlines import Kind, PathKey, TreePath, name_of
from hyperpar.platform import codec

_MAX_LIST_LEAVES = 50_000  # each takes about 3 kB of memory
# A database needs an entry, even if the pytree has only strings.
_ZARR_GROUP = {".zgroup": b'{"zarr_format": 2}'}


def long_lists(layout: Layout, trees: Mapping[str, Tree]) -> list[TreePath]:
    """The values of JSON items that the pytree goes without, since it would take an array for each of their numbers."""
    json_trees = {name: trees[name] for name, item in layout.items.items() if item.kind in (Kind.JSON, Kind.GRAIN)}
    values = {path: leaf.value for path, leaf in layout.joined(json_trees).items() if isinstance(leaf, Value)}
    return [path for path, value in values.items() if sum(1 for _ in pieces(value)) > _MAX_LIST_LEAVES]


def write_one_tree(
    layout: Layout, trees: Mapping[str, Tree], folders: Mapping[TreePath, Path], directory: Path
) -> None:
    """Writes the pytree. A value that no pytree can hold is only in its item.

    Args:
        layout: The items.
        trees: The leaves of each item.
        folders: Where each array lies. The numbers of a JSON item have no folder.
        directory: The export's destination.
    """
    tree = layout.joined(trees)
    for path in long_lists(layout, trees):
        del tree[path]
    leaves = dict(orbax_leaves(tree))
    counts = Counter(map(name_of, leaves))
    shown: Tree = {}
    entries: dict[str, Path | bytes] = dict(_ZARR_GROUP)
    for path, leaf in leaves.items():
        name = name_of(path)
        has_type = not isinstance(leaf, Value) or value_type(leaf.value) is not None
        if not (has_type and counts[name] == 1 and codec.is_unicode(name)):
            continue
        if isinstance(leaf, Zeros) or leaf.key_impl is None:
            shown[path] = leaf
        else:  # Orbax would need a folder to describe a typed key
            shown[(*path, PathKey(KEY_DATA[1:]))] = replace(leaf, key_impl=None)
            shown[(*path, PathKey(KEY_IMPL[1:]))] = Value(leaf.key_impl)
            name += KEY_DATA
        entries |= {f"{name}/{file}": contents for file, contents in _zarr_files(leaf, folders.get(path)).items()}
    describe_tree(with_whole_lists(shown), directory, use_ocdbt=True)
    write_database(directory, entries)


def _zarr_files(leaf: Leaf, folder: Path | None) -> Mapping[str, Path | bytes]:
    if folder is not None:
        return {file.name: file for file in folder.iterdir() if file.is_file()}
    if not isinstance(leaf, Value) or value_type(leaf.value) != "scalar":
        return {}
    number = np.asarray(leaf.value)
    description = {"zarr_format": 2, "shape": [], "chunks": [], "dtype": number.dtype.str, "order": "C"}
    description |= dict.fromkeys(("compressor", "filters", "fill_value"))
    return {".zarray": json.dumps(description).encode(), "0": number.tobytes()}
