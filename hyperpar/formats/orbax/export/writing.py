"""Writes one pytree as Orbax does without OCDBT."""

import base64
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from hyperpar import dtypes
from hyperpar.errors import StorageError
from hyperpar.formats.orbax.arrays import array_spec, reason_of, tensorstore
from hyperpar.formats.orbax.export.leaves import EMPTY_TYPES, Leaf, Tensor, Tree, Value, Zeros, pieces, value_type
from hyperpar.formats.orbax.tree_metadata import (
    ARRAYS_FILE,
    DICT_KEY,
    SEQUENCE_KEY,
    SHARDING_FILE,
    STRINGS_FILE,
    TREE_FILE,
)
from hyperpar.formats.pytree_outlines import TreePath, name_of
from hyperpar.formats.reader import Reader
from hyperpar.formats.tiles import SLAB_BYTES, slabs_of
from hyperpar.layout import Box, Shape
from hyperpar.metadata import Metadata, StoredTensor

# Orbax can make a random key only with a sharding, which an abstract target may lack. A mesh of shape -1 fits any job.
_REPLICATED = json.dumps({"sharding_type": "NamedSharding", "shape": [-1], "axis_names": ["all"], "partition_spec": []})


def write_tree(reader: Reader, tree: Tree, directory: Path, custom_metadata: Any = None) -> dict[TreePath, Path]:
    """Returns the folder of each array."""
    folders = {}
    random_keys = []
    for path, leaf in orbax_leaves(tree):
        name = name_of(path)
        tensor = array_of(reader.metadata, leaf)
        if tensor is None:
            continue
        _write_array(reader, leaf, tensor, directory, name)
        folders[path] = directory / name
        if not isinstance(leaf, Zeros) and leaf.key_impl is not None:
            random_keys.append(_describe_key(name, tensor.shape, leaf.key_impl))

    describe_tree(tree, directory, custom_metadata)
    if random_keys:
        write_json(directory / ARRAYS_FILE, {"array_metadatas": [{"array_metadata": key} for key in random_keys]})
        names = (base64.urlsafe_b64encode(key["param_name"].encode()).decode() for key in random_keys)
        write_json(directory / SHARDING_FILE, dict.fromkeys(names, _REPLICATED))
    return folders


def describe_tree(tree: Tree, directory: Path, custom_metadata: Any = None, *, use_ocdbt: bool = False) -> None:
    """Writes the structure and the strings."""
    described = {}
    strings = {}
    for path, leaf in sorted(orbax_leaves(tree), key=lambda entry: _as_orbax_sorts(entry[0])):
        leaf_type = _leaf_type(leaf)
        if isinstance(leaf, Value) and leaf_type == "string":
            strings[name_of(path)] = leaf.value
        described[str(tuple(key.text for key in path))] = {
            "key_metadata": [{"key": key.text, "key_type": SEQUENCE_KEY if key.is_index else DICT_KEY} for key in path],
            "value_metadata": {"value_type": leaf_type, "skip_deserialize": leaf_type in EMPTY_TYPES.values()},
        }

    settings = {"use_ocdbt": use_ocdbt, "use_zarr3": False, "store_array_data_equal_to_fill_value": True}
    write_json(directory / TREE_FILE, {"tree_metadata": described, **settings, "custom_metadata": custom_metadata})
    if strings:
        write_json(directory / STRINGS_FILE, strings)


def write_json(path: Path, value: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def orbax_leaves(tree: Tree) -> Iterator[tuple[TreePath, Leaf]]:
    """The tree with its lists and dicts of plain values taken apart."""
    for path, leaf in tree.items():
        if isinstance(leaf, Value):
            yield from ((own, Value(piece, leaf.name, leaf.key_impl)) for own, piece in pieces(leaf.value, path))
        else:
            yield path, leaf


def array_of(metadata: Metadata, leaf: Leaf) -> StoredTensor | None:
    """The array that one of Orbax's leaves is stored as. None for a string or an empty node."""
    if isinstance(leaf, Tensor):
        return metadata.tensors[leaf.name]
    if isinstance(leaf, Zeros):
        return leaf.tensor
    if value_type(leaf.value) not in ("scalar", "np.ndarray"):
        return None
    array = np.asarray(leaf.value)
    return StoredTensor(array.shape, array.dtype.name)


def _leaf_type(leaf: Leaf) -> str | None:
    if not isinstance(leaf, Zeros) and leaf.key_impl is not None:
        return "jax.Array"
    return value_type(leaf.value) if isinstance(leaf, Value) else "np.ndarray"


def _as_orbax_sorts(path: TreePath) -> list[tuple[int, str]]:
    """Orbax rebuilds a list by appending to it, so the items must be in order."""
    return [(len(key.text) if key.is_index else 0, key.text) for key in path]


def _describe_key(name: str, shape: Shape, generator: str) -> dict[str, Any]:
    extension = {"random_key_impl": generator}
    return {"param_name": name, "write_shape": shape, "chunk_shape": shape, "ext_metadata": extension}


def _write_array(reader: Reader, leaf: Leaf, tensor: StoredTensor, directory: Path, name: str) -> None:
    dtype = dtypes.numpy_dtype(tensor.dtype)
    try:
        store = _create(directory, name, tensor.shape, dtype)
        if isinstance(leaf, Value):
            store.write(np.asarray(leaf.value)).result()
        elif isinstance(leaf, Tensor):
            for box, array in slabs_of(reader, leaf.name):
                store[box.slices()].write(array.view(dtype)).result()
        elif tensor.nbytes:
            for box in Box.whole(tensor.shape).slabs(SLAB_BYTES // dtype.itemsize):
                store[box.slices()].write(np.zeros(box.size, dtype)).result()
    except ValueError as error:
        raise StorageError(f"cannot write {name}: {reason_of(error)}") from None


def _create(directory: Path, name: str, shape: Shape, dtype: np.dtype[Any]) -> Any:
    at_least_one = tuple(max(length, 1) for length in shape)
    chunk_shape = next(Box.whole(at_least_one).slabs(SLAB_BYTES // dtype.itemsize)).size
    spec = array_spec(str(directory), name)
    spec["metadata"] = {"shape": shape, "chunks": chunk_shape, "compressor": {"id": "zstd", "level": 1}}
    spec["store_data_equal_to_fill_value"] = True
    context = tensorstore().Context({"file_io_sync": False})  # the whole export is synced at its end
    return tensorstore().open(spec, create=True, dtype=dtype, context=context).result()
