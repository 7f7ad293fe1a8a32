"""Finds the pytrees in an Orbax checkpoint, or in the latest step of a CheckpointManager's directory."""

from functools import partial
from typing import Any

import msgspec
import numpy as np

from hyperpar import dtypes
from hyperpar.checkpoint.format.manifest import Origin, Step
from hyperpar.checkpoint.source import Source, StoredTensor
from hyperpar.errors import DamagedError, UnsupportedFormatError
from hyperpar.formats.chunks import Chunk, ChunkedSource
from hyperpar.formats.files import Files
from hyperpar.formats.orbax.arrays import ChunkCache, array_spec, reading, tensorstore
from hyperpar.layout import Box
from hyperpar.storage import Storage

TREE, CHECKPOINT, STRINGS = "_METADATA", "_CHECKPOINT_METADATA", "_strings.json"
SEQUENCE, DICT = 1, 2
_ARRAYS = "array_metadatas/process_0"
_TREE_HANDLERS = ("StandardCheckpointHandler", "PyTreeCheckpointHandler")
_UNFINISHED = ".orbax-checkpoint-tmp"
_UNCHECKED = "Orbax keeps no checksums of array data, so a changed value is noticed only if it breaks decompression"


class _Key(msgspec.Struct):
    key: str | int
    key_type: int = DICT

    @property
    def step(self) -> Step:
        is_index = self.key_type == SEQUENCE and str(self.key).isdecimal()
        return ("list", int(self.key)) if is_index else ("dict", str(self.key))


class _Value(msgspec.Struct):
    value_type: str
    skip_deserialize: bool = False


class _Leaf(msgspec.Struct):
    key_metadata: list[_Key]
    value_metadata: _Value


class _Tree(msgspec.Struct):
    tree_metadata: dict[str, _Leaf]
    use_zarr3: bool = False
    store_array_data_equal_to_fill_value: bool = False


class _Items(msgspec.Struct):
    item_handlers: Any = None


class _Array(msgspec.Struct):
    param_name: str
    ext_metadata: dict[str, Any] | None = None


def open_orbax(storage: Storage, file: str | None) -> Source | None:
    if file is not None:
        return None
    names = storage.names()
    if TREE not in names and CHECKPOINT not in names:
        return _open_latest(storage, names)
    if _UNFINISHED in storage.location:
        raise DamagedError(f"{storage.location} is an Orbax save that did not finish; use another checkpoint")
    if storage.remote:
        raise UnsupportedFormatError(f"{storage.location} is an Orbax checkpoint, which is read only locally; copy it")
    source = ChunkedSource("orbax", storage.location, _UNCHECKED)
    trees = [name for name in names if storage.child(name).size(TREE) is not None]
    others = [name for name in names if name not in trees and storage.child(name).size("metadata") is not None]
    source.unread = [f"the item {name}" for name in _other_items(storage, {*trees, *others})]
    if TREE in names:
        _add_tree(source, storage, "")
    elif not trees:
        raise DamagedError(f"{storage.location} has no {TREE}; it is damaged, or from before Orbax 0.4")
    else:
        for name in trees:
            _add_tree(source, storage.child(name), f"{name}." if len(trees) + len(others) > 1 else "")
        for name in others:
            _add_json(source, name, Files(storage).json(f"{name}/metadata", object))
    return source


def _open_latest(storage: Storage, names: list[str]) -> Source | None:
    numbered = [name for name in names if name.rpartition("_")[2].isdecimal()]
    steps = {
        name: int(name.rpartition("_")[2]) for name in numbered if storage.child(name).size(CHECKPOINT) is not None
    }
    if len({name.rpartition("_")[0] for name in steps}) > 1:
        raise UnsupportedFormatError(
            f"{storage.location} holds several series of Orbax checkpoints ({', '.join(steps):.200}); name one"
        )
    name = max(steps, key=steps.__getitem__, default=None)
    if name is None or (latest := open_orbax(storage.child(name), None)) is None:
        return None
    latest.step = steps[name]
    return latest


def _other_items(storage: Storage, found: set[str]) -> list[str]:
    """Those of a composite checkpoint that are neither a pytree nor JSON."""
    handlers = None if storage.size(CHECKPOINT) is None else Files(storage).json(CHECKPOINT, _Items).item_handlers
    others = {name: kind for name, kind in handlers.items() if name not in found} if isinstance(handlers, dict) else {}
    for name, handler in others.items():
        if str(handler).endswith(_TREE_HANDLERS):
            raise DamagedError(f"{storage.path(name)} lacks its {TREE}; copy it again")
    return list(others)


def _add_json(source: ChunkedSource, name: str, value: Any) -> None:
    if isinstance(value, dict) and value:
        for key, item in value.items():
            _add_json(source, f"{name}.{key}", item)
    else:
        source.values[name] = value


def _key_generators(files: Files) -> dict[str, str]:
    if files.storage.size(_ARRAYS) is None:
        return {}
    listed = files.json(_ARRAYS, dict[str, list[dict[str, _Array]]]).get("array_metadatas", [])
    extras = {array.param_name: array.ext_metadata or {} for item in listed for array in item.values()}
    return {name: str(extra["random_key_impl"]) for name, extra in extras.items() if "random_key_impl" in extra}


def _add_tree(source: ChunkedSource, storage: Storage, prefix: str) -> None:
    files, cache, opening = Files(storage), ChunkCache(), {}
    tree, ocdbt = files.json(TREE, _Tree), storage.size("manifest.ocdbt") is not None
    strings = files.json(STRINGS, dict[str, str]) if storage.size(STRINGS) is not None else {}
    generators, origins = _key_generators(files), dict(source.origins)
    source.origins = origins
    context = tensorstore().Context({"cache_pool": {"total_bytes_limit": 1 << 20}})
    for leaf in tree.tree_metadata.values():
        name, kind = ".".join(str(key.key) for key in leaf.key_metadata), leaf.value_metadata.value_type
        if any(key.key_type == SEQUENCE for key in leaf.key_metadata) and name not in generators:
            item: list[Step] = [("dict", prefix.removesuffix("."))] if prefix else []
            origins[prefix + name] = Origin([*item, *(key.step for key in leaf.key_metadata)])
        if kind == "string" and name in strings:
            source.values[prefix + name] = strings[name]
        elif not leaf.value_metadata.skip_deserialize:
            spec = array_spec(storage.location, name, ocdbt, tree.use_zarr3)
            # Older releases left out the chunks that were all zero.
            spec["fill_missing_data_reads"] = not tree.store_array_data_equal_to_fill_value
            opening[name] = kind, tensorstore().open(spec, open=True, read=True, context=context)
        elif kind not in ("None", "Dict", "List", "Tuple", "NamedTuple"):
            raise UnsupportedFormatError(f"{name} in {storage.location} is in Orbax's old msgpack file; save it again")
    for name, (kind, future) in opening.items():
        with reading(f"{name} in {storage.location}"):
            store = future.result()
            if kind == "scalar":
                source.values[prefix + name] = np.asarray(store.read().result()).item()
                continue
        chunk = Chunk(Box.whole(store.shape), name, partial(cache.read_into, name, store))
        if name in generators:  # under the names that a save gives a PRNG key's parts
            source.values[f"{prefix}{name}.key_impl"], name = generators[name], f"{name}.key_data"
        source.add(prefix + name, StoredTensor(tuple(store.shape), dtypes.canonical(store.dtype.name)), [chunk])
