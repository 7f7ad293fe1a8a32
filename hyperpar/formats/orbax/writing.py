"""Writes one pytree as Orbax does without OCDBT."""

import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hyperpar import dtypes
from hyperpar.errors import StorageError, UnsupportedFormatError
from hyperpar.formats.export_dtypes import check_dtypes
from hyperpar.formats.orbax.arrays import array_spec, reason_of, tensorstore
from hyperpar.formats.orbax.tree_metadata import (
    CHECKPOINT_FILE,
    COMMIT_FILE,
    DICT_KEY,
    SEQUENCE_KEY,
    STRINGS_FILE,
    TREE_FILE,
)
from hyperpar.formats.reader import Reader
from hyperpar.formats.registry import Export
from hyperpar.formats.source import Source
from hyperpar.formats.tiles import SLAB_BYTES, slabs_of
from hyperpar.layout import Box, Shape
from hyperpar.state.trees import stored_tree

_HANDLER = "orbax.checkpoint._src.handlers.standard_checkpoint_handler.StandardCheckpointHandler"
_EMPTY_TYPES = {type(None): "None", dict: "Dict", list: "List", tuple: "Tuple"}

Keys = tuple[tuple[str, int], ...]
"""Each key on the way to a leaf, with Orbax's number for its type."""


class _Tensor(NamedTuple):
    name: str


def cannot_store(source: Source) -> list[str]:
    return [
        name
        for name, value in source.values.items()
        if any(_value_type(leaf) is None for _, leaf in _leaves(value, ()))
    ]


def write(export: Export) -> None:
    reader = export.reader
    check_dtypes(reader.metadata, _has_dtype, "Orbax cannot hold")
    for name, tensor in reader.metadata.tensors.items():
        if not tensor.nbytes:
            raise UnsupportedFormatError(f"Orbax cannot hold a tensor with no elements, as {name} is; leave it out")

    described = {}
    strings = {}
    for keys, leaf in _leaves(stored_tree(reader.metadata, reader.metadata.names, _Tensor), ()):
        name = ".".join(key for key, _ in keys)
        value_type = _value_type(leaf)
        if value_type == "string":
            strings[name] = leaf
        elif value_type in ("np.ndarray", "scalar"):
            _write_array(reader, leaf, export.path, name)
        described[str(tuple(key for key, _ in keys))] = {
            "key_metadata": [{"key": key, "key_type": key_type} for key, key_type in keys],
            "value_metadata": {"value_type": value_type, "skip_deserialize": value_type in _EMPTY_TYPES.values()},
        }
    _write_metadata(export.path, described, strings)


def _has_dtype(dtype: str) -> bool:
    """Whether the installed TensorStore has a dtype. Later releases have more."""
    return hasattr(tensorstore(), dtype)


def _write_array(reader: Reader, leaf: Any, directory: Path, name: str) -> None:
    try:
        if not isinstance(leaf, _Tensor):
            scalar = np.array(leaf)
            _create(directory, name, (), scalar.dtype).write(scalar).result()
            return
        tensor = reader.metadata.tensors[leaf.name]
        dtype = dtypes.numpy_dtype(tensor.dtype)
        store = _create(directory, name, tensor.shape, dtype)
        for box, array in slabs_of(reader, leaf.name):
            store[box.slices()].write(array.view(dtype)).result()
    except ValueError as error:
        raise StorageError(f"cannot write {name}: {reason_of(error)}") from None


def _create(directory: Path, name: str, shape: Shape, dtype: np.dtype[Any]) -> Any:
    chunk_shape = next(Box.whole(shape).slabs(SLAB_BYTES // dtype.itemsize)).size
    spec = array_spec(str(directory), name)
    spec["metadata"] = {"shape": shape, "chunks": chunk_shape, "compressor": {"id": "zstd", "level": 1}}
    spec["store_data_equal_to_fill_value"] = True
    context = tensorstore().Context({"file_io_sync": False})  # the whole export is synced at its end
    return tensorstore().open(spec, create=True, dtype=dtype, context=context).result()


def _write_metadata(directory: Path, described: dict[str, Any], strings: dict[str, str]) -> None:
    tree = {
        "tree_metadata": described,
        "use_ocdbt": False,
        "use_zarr3": False,
        "store_array_data_equal_to_fill_value": True,
    }
    now = time.time_ns()
    checkpoint = {"item_handlers": _HANDLER, "init_timestamp_nsecs": now, "commit_timestamp_nsecs": now}
    (directory / TREE_FILE).write_text(json.dumps(tree))
    (directory / CHECKPOINT_FILE).write_text(json.dumps(checkpoint))
    if strings:
        (directory / STRINGS_FILE).write_text(json.dumps(strings))
    (directory / COMMIT_FILE).write_text("Checkpoint commit was successful")


def _leaves(node: Any, keys: Keys) -> Iterator[tuple[Keys, Any]]:
    if isinstance(node, dict) and node:
        # Names do not say whether `layers.0` was in a list, but it nearly always was.
        is_numbered = set(map(str, node)) == set(map(str, range(len(node))))
        key_type = SEQUENCE_KEY if is_numbered else DICT_KEY
        for key, child in node.items():
            yield from _leaves(child, (*keys, (str(key), key_type)))
    elif type(node) in (list, tuple) and node:
        yield from _leaves(dict(enumerate(node)), keys)
    else:
        yield keys, node


def _value_type(leaf: Any) -> str | None:
    """Orbax's name for the type of a leaf; None if it cannot hold one."""
    if isinstance(leaf, _Tensor):
        return "np.ndarray"
    if isinstance(leaf, str):
        return "string"
    if isinstance(leaf, bool | int | float | np.number | np.bool_) and not isinstance(leaf, np.timedelta64):
        is_too_large = np.array(leaf).dtype == object
        return None if is_too_large else "scalar"
    return _EMPTY_TYPES.get(type(leaf))
