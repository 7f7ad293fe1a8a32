"""PyTorch's distributed checkpoints: a pickled `.metadata`, and files that are runs of small `torch.save` archives."""

import io
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import IO, Any

from hyperpar.checkpoint.foreign import Export
from hyperpar.checkpoint.format.manifest import Origin
from hyperpar.checkpoint.source import Source, StoredTensor
from hyperpar.checkpoint.state.nests import steps_of
from hyperpar.dtypes import Array
from hyperpar.errors import DamagedError, UnsupportedFormatError
from hyperpar.formats.chunks import Chunk, ChunkedSource, FileArray, slabs_of
from hyperpar.formats.files import Files, truncated
from hyperpar.formats.pytorch.saved import DTYPE_NAMES, SavedFile, add_nest, understanding
from hyperpar.formats.pytorch.unpickling import unpickle
from hyperpar.formats.pytorch.writing import Call, Name, Pickler, Tensor, torch_save
from hyperpar.layout import Box
from hyperpar.storage import Storage

_METADATA = ".metadata"
_RESAVE = "load it in PyTorch, and save it with the default settings"
_CLASSES = "torch.distributed.checkpoint.metadata."
_STORAGE_INFO = "torch.distributed.checkpoint.filesystem._StorageInfo"
_ALLOWED = {
    *DTYPE_NAMES,
    *(f"{_CLASSES}{kind}StorageMetadata" for kind in ("Tensor", "Chunk", "Bytes")),
    *(_CLASSES + name for name in ("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties")),
    f"{_CLASSES}_MEM_FORMAT_ENCODING",
    _STORAGE_INFO,
    "torch.Size",
    "torch.serialization._get_layout",
    "pathlib.PosixPath",
    "pathlib._local.PosixPath",
}


def open_dcp(storage: Storage, file: str | None) -> Source | None:
    if file is not None:
        return None
    if storage.size(_METADATA) is None:
        if storage.size(f"__0{_METADATA}") is not None:
            raise UnsupportedFormatError(f"{storage.location} was saved by DCP with use_collectives=False; {_RESAVE}")
        if any(name.endswith(".distcp") for name in storage.names()):
            raise DamagedError(f"{storage.path(_METADATA)} is missing: the save did not finish, or a copy left it out")
        return None
    with understanding(storage.path(_METADATA)):
        return _DcpSource(storage)


class _DcpSource(ChunkedSource):
    def __init__(self, storage: Storage) -> None:
        super().__init__("dcp", storage.location, f"{_METADATA} has no checksum; the data's CRCs were checked")
        self._files, self._ends = Files(storage), dict[str, int]()
        metadata = unpickle(io.BytesIO(self._files.whole(_METADATA)), _ALLOWED, storage.path(_METADATA)).state
        items = {}
        for index, info in metadata["storage_data"].items():
            if info.state.get("transform_descriptors"):
                raise UnsupportedFormatError(f"{self.location} is compressed or encrypted by a DCP extension")
            file, offset, length = (info.state[key] for key in ("relative_path", "offset", "length"))
            items[index.state["fqn"], _size(index.state.get("offset"))] = (file, offset, length)
            self._ends[file] = max(self._ends.get(file, 0), offset + length)
        if (
            self._ends
            and self._files.storage.size(first := min(self._ends))
            and self._files.head(first, 9)[4:] == b"\0\0\0\0{"
        ):
            raise UnsupportedFormatError(f"{self.location} was saved by DCP as safetensors; {_RESAVE}")
        origins, paths = {}, metadata.get("planner_data") or {}
        for name, entry in metadata["state_dict_metadata"].items():
            steps: list[Any] = [("list" if type(key) is int else "dict", key) for key in paths.get(name) or (name,)]
            if entry.name.endswith("BytesStorageMetadata"):
                add_nest(self, {name: self._item(*items[name, None])}, items[name, None][0])
            else:
                self._add_tensor(name, entry.state, items)
            origins[name] = Origin(steps, "torch" if name in self.tensors else None)
        self.origins = {**self.origins, **origins}

    def check_files(self, rank: int = 0, world_size: int = 1) -> None:
        for name in sorted(self._ends)[rank::world_size]:
            if (file := self._files.open(name)).size < self._ends[name]:
                raise truncated(file, self._ends[name])

    def _add_tensor(self, name: str, entry: dict[str, Any], items: dict[Any, tuple[str, int, int]]) -> None:
        properties = entry["properties"].state
        dtype = DTYPE_NAMES[(properties["dtype"] if isinstance(properties, dict) else properties[0]).name]
        chunks = []
        for chunk in entry["chunks"]:
            box = Box(_size(chunk.state["offsets"]), _size(chunk.state["sizes"]))
            if box.volume:
                item = items[name, box.offset]
                array = cache(partial(self._item, *item))
                chunks.append(Chunk(box, item[0], partial(_read_chunk, array, StoredTensor(box.size, dtype))))
        self.add(name, StoredTensor(_size(entry["size"]), dtype), chunks)

    def _item(self, name: str, offset: int, length: int) -> Any:
        if (file := self._files.open(name)).size < offset + length:
            raise truncated(file, self._ends[name])
        return SavedFile(partial(self._files.open, name), offset, length).value


def _read_chunk(item: Callable[[], Any], expected: StoredTensor, region: Box, out: Array) -> None:
    array = item()
    if not isinstance(array, FileArray) or StoredTensor(array.shape, array.dtype) != expected:
        raise DamagedError(f"a chunk is not the {expected} that {_METADATA} says")
    array.read_into(region, out)


def _size(recorded: Any) -> Any:
    return None if recorded is None else tuple(map(int, recorded.arguments[0]))


def cannot_store(source: Source) -> list[str]:
    def is_storable(value: Any) -> bool:
        try:
            return bool(Pickler().dumps(value))
        except UnsupportedFormatError:
            return False

    return [name for name, value in source.values.items() if not is_storable(value)]


def write(export: Export) -> None:
    source, entries, items, paths = export.source, {}, _Pairs(), {}
    with open(export.path / "__0_0.distcp", "xb") as file:
        for name, tensor in source.tensors.items():
            chunks: list[Call] = []
            empty = [] if tensor.nbytes else [(Box.whole(tensor.shape), source.read_box(name, Box.whole(tensor.shape)))]
            for box, array in empty or slabs_of(source, name):
                index = _object("MetadataIndex", fqn=name, index=len(chunks), offset=_sized(box.offset))
                items.pairs.append((index, _append(file, Tensor(name, box.size, tensor.dtype, [array].copy))))
                chunks.append(_object("ChunkStorageMetadata", offsets=_sized(box.offset), sizes=_sized(box.size)))
            layout = Call("torch.serialization._get_layout", ("torch.strided",))
            state = (Name(f"torch.{tensor.dtype}"), layout, False, Call(f"{_CLASSES}_MEM_FORMAT_ENCODING", (0,)), False)
            properties = Call(f"{_CLASSES}TensorProperties", state=state, is_bare=True)
            entries[name] = _object(
                "TensorStorageMetadata", properties=properties, size=_sized(tensor.shape), chunks=chunks
            )
            paths[name] = _path(source, name)
        for stored, whole in source.values.items():
            for path, value in _flattened(_path(source, stored), whole):
                name = ".".join(map(str, path))
                items.pairs.append((_object("MetadataIndex", fqn=name, index=None), _append(file, value)))
                entries[name], paths[name] = _object("BytesStorageMetadata"), path
    metadata = _object(
        "Metadata", state_dict_metadata=entries, planner_data=paths, storage_data=items, storage_meta=None
    )
    (export.path / _METADATA).write_bytes(Pickler().dumps(metadata))


class _Pairs(dict[Any, Any]):
    """A dict whose keys cannot be hashed until they are unpickled."""

    def __init__(self) -> None:
        self.pairs: list[tuple[Call, Call]] = []

    def items(self) -> Any:
        return self.pairs


def _append(file: IO[bytes], value: Any) -> Call:
    archive, offset = io.BytesIO(), file.tell()
    torch_save(value, archive)
    length = file.write(archive.getbuffer())
    return Call(
        _STORAGE_INFO, state={"relative_path": "__0_0.distcp", "offset": offset, "length": length}, is_bare=True
    )


def _path(source: Source, name: str) -> tuple[Any, ...]:
    if name not in source.origins and name in source.tensors:  # its dots may be a state_dict's own
        return (name,)
    return tuple(str(key) if kind == "dict" else key for kind, key in steps_of(source, name))


def _flattened(path: tuple[Any, ...], value: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """As DCP flattens: every dict, and the lists that hold one."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flattened((*path, str(key)), item)
    elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
        for index, item in enumerate(value):
            yield from _flattened((*path, index), item)
    else:
        yield path, value


def _object(name: str, /, **state: Any) -> Call:
    return Call(_CLASSES + name, state=state or None, is_bare=True)


def _sized(numbers: tuple[int, ...]) -> Call:
    return Call("torch.Size", (numbers,))
