"""Writes one pytree as Orbax does without OCDBT."""

import json
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from hyperpar import dtypes
from hyperpar.checkpoint.aliasing import names_of
from hyperpar.checkpoint.foreign import Export
from hyperpar.checkpoint.source import Source
from hyperpar.checkpoint.state.nests import nest_of
from hyperpar.errors import StorageError, UnsupportedFormatError
from hyperpar.formats.chunks import SLAB_BYTES, slabs_of
from hyperpar.formats.orbax.arrays import array_spec, tensorstore
from hyperpar.formats.orbax.reading import CHECKPOINT, DICT, SEQUENCE, STRINGS, TREE
from hyperpar.layout import Box, Shape

_HANDLER = "orbax.checkpoint._src.handlers.standard_checkpoint_handler.StandardCheckpointHandler"
_EMPTY = {type(None): "None", dict: "Dict", list: "List", tuple: "Tuple"}

Keys = tuple[tuple[str, int], ...]


class _Stored(NamedTuple):
    name: str


def cannot_store(source: Source) -> list[str]:
    return [name for name, value in source.values.items() if not all(_kind(leaf) for _, leaf in _leaves(value, ()))]


def write(export: Export) -> None:
    source, tree, strings = export.source, {}, {}
    if empty := [name for name, tensor in source.tensors.items() if not tensor.nbytes]:
        raise UnsupportedFormatError(f"Orbax cannot hold a tensor with no elements, as {empty[0]} is; leave it out")
    for keys, leaf in _leaves(nest_of(source, names_of(source), _Stored), ()):
        name, kind = ".".join(key for key, _ in keys), _kind(leaf)
        try:
            if isinstance(leaf, _Stored):
                tensor = source.tensors[leaf.name]
                store = _create(export, name, tensor.shape, dtypes.numpy_dtype(tensor.dtype))
                for box, array in slabs_of(source, leaf.name):
                    store[box.slices()].write(array.view(dtypes.numpy_dtype(tensor.dtype))).result()
            elif kind == "scalar":
                _create(export, name, (), np.array(leaf).dtype).write(np.array(leaf)).result()
            elif kind == "string":
                strings[name] = leaf
        except ValueError as error:
            raise StorageError(f"cannot write {name}: {str(error).partition(' [')[0]}") from None
        tree[str(tuple(key for key, _ in keys))] = {
            "key_metadata": [{"key": key, "key_type": key_type} for key, key_type in keys],
            "value_metadata": {"value_type": kind, "skip_deserialize": kind in _EMPTY.values()},
        }
    settings = {"use_ocdbt": False, "use_zarr3": False, "store_array_data_equal_to_fill_value": True}
    times = dict.fromkeys(("init_timestamp_nsecs", "commit_timestamp_nsecs"), time.time_ns())
    documents = {TREE: {"tree_metadata": tree, **settings}, CHECKPOINT: {"item_handlers": _HANDLER, **times}}
    for file, document in (documents | ({STRINGS: strings} if strings else {})).items():
        (export.path / file).write_text(json.dumps(document))
    (export.path / "commit_success.txt").write_text("Checkpoint commit was successful")


def _create(export: Export, name: str, shape: Shape, dtype: np.dtype[Any]) -> Any:
    chunks = next(Box.whole(shape).slabs(SLAB_BYTES // dtype.itemsize)).size
    metadata = {"shape": shape, "chunks": chunks, "compressor": {"id": "zstd", "level": 1}}
    spec = array_spec(str(export.path), name) | {"metadata": metadata, "store_data_equal_to_fill_value": True}
    context = tensorstore().Context({"file_io_sync": False})  # the whole export is synced at its end
    return tensorstore().open(spec, create=True, dtype=dtype, context=context).result()


def _leaves(node: Any, keys: Keys) -> Iterator[tuple[Keys, Any]]:
    """Names do not say whether `layers.0` was in a list, but it nearly always was."""
    if isinstance(node, dict) and node:
        is_list = set(map(str, node)) == set(map(str, range(len(node))))
        for key, child in node.items():
            yield from _leaves(child, (*keys, (str(key), SEQUENCE if is_list else DICT)))
    elif type(node) in (list, tuple) and node:
        yield from _leaves(dict(enumerate(node)), keys)
    else:
        yield keys, node


def _kind(leaf: Any) -> str | None:
    if isinstance(leaf, _Stored):
        return "np.ndarray"
    if isinstance(leaf, str):
        return "string"
    if isinstance(leaf, bool | int | float | np.number | np.bool_):
        return None if np.array(leaf).dtype == object else "scalar"
    return _EMPTY.get(type(leaf))
