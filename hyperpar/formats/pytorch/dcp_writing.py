"""Writes a PyTorch distributed checkpoint, as one rank would."""

import io
from collections.abc import Iterator
from typing import IO, Any

from hyperpar.errors import UnsupportedFormatError
from hyperpar.formats.export_dtypes import check_dtypes
from hyperpar.formats.pytorch.names import DCP_METADATA_FILE, DCP_MODULE, DCP_STORAGE_INFO, DTYPES
from hyperpar.formats.pytorch.pickling import Call, Items, Name, Pickler, Tensor, torch_save
from hyperpar.formats.reader import Reader, read_box
from hyperpar.formats.registry import Export
from hyperpar.formats.source import Source
from hyperpar.formats.tiles import slabs_of
from hyperpar.layout import Box, Shape
from hyperpar.metadata import Metadata
from hyperpar.state.order import saved_order
from hyperpar.state.paths import stored_path

_DATA_FILE = "__0_0.distcp"

Keys = tuple[Any, ...]


def cannot_store(source: Source) -> list[str]:
    return [name for name, value in source.values.items() if not _is_storable(value)]


def write(export: Export) -> None:
    reader = export.reader
    metadata = reader.metadata
    check_dtypes(metadata, lambda dtype: dtype in DTYPES.values(), "PyTorch has no")
    entries = {}
    keys_by_name = {}
    archives: list[tuple[Call, Call]] = []
    with open(export.path / _DATA_FILE, "xb") as file:
        for stored_name in saved_order(metadata):
            if stored_name in metadata.tensors:
                entries[stored_name] = _write_tensor(reader, stored_name, file, archives)
                keys_by_name[stored_name] = _keys(metadata, stored_name)
                continue
            for keys, value in _flattened(_keys(metadata, stored_name), metadata.values[stored_name]):
                name = ".".join(map(str, keys))
                archives.append((_dcp_object("MetadataIndex", fqn=name, index=None), _append(file, value)))
                entries[name] = _dcp_object("BytesStorageMetadata")
                keys_by_name[name] = keys
    dcp_metadata = _dcp_object(
        "Metadata",
        state_dict_metadata=entries,
        planner_data=keys_by_name,
        storage_data=Items(archives),
        storage_meta=None,
    )
    (export.path / DCP_METADATA_FILE).write_bytes(Pickler().dumps(dcp_metadata))


def _is_storable(value: Any) -> bool:
    try:
        Pickler().dumps(value)
    except UnsupportedFormatError:
        return False
    return True


def _write_tensor(reader: Reader, name: str, file: IO[bytes], archives: list[tuple[Call, Call]]) -> Call:
    """Appends each slab as a chunk, notes it in `archives`, and returns the tensor's entry."""
    tensor = reader.metadata.tensors[name]
    whole = Box.whole(tensor.shape)
    slabs = slabs_of(reader, name) if tensor.nbytes else [(whole, read_box(reader, name, whole))]
    chunks: list[Call] = []
    for box, array in slabs:
        index = _dcp_object("MetadataIndex", fqn=name, index=len(chunks), offset=_torch_size(box.offset))
        archives.append((index, _append(file, Tensor(name, box.size, tensor.dtype, [array]))))
        chunks.append(_dcp_object("ChunkStorageMetadata", offsets=_torch_size(box.offset), sizes=_torch_size(box.size)))
    return _dcp_object(
        "TensorStorageMetadata", properties=_properties(tensor.dtype), size=_torch_size(tensor.shape), chunks=chunks
    )


def _properties(dtype: str) -> Call:
    layout = Call("torch.serialization._get_layout", ("torch.strided",))
    contiguous = Call(f"{DCP_MODULE}._MEM_FORMAT_ENCODING", (0,))
    requires_grad = False
    pin_memory = False
    state = (Name(f"torch.{dtype}"), layout, requires_grad, contiguous, pin_memory)
    return Call(f"{DCP_MODULE}.TensorProperties", state=state, is_bare=True)


def _append(file: IO[bytes], value: Any) -> Call:
    """Appends a value as an archive of its own, and returns DCP's note of where it is."""
    archive = io.BytesIO()
    torch_save(value, archive)
    offset = file.tell()
    length = file.write(archive.getbuffer())
    return Call(DCP_STORAGE_INFO, state={"relative_path": _DATA_FILE, "offset": offset, "length": length}, is_bare=True)


def _keys(metadata: Metadata, name: str) -> Keys:
    if name in metadata.tensors and name not in metadata.origins:  # its dots may be a state_dict's own
        return (name,)
    return tuple(str(key) if kind == "dict" else key for kind, key in stored_path(metadata, name))


def _flattened(keys: Keys, value: Any) -> Iterator[tuple[Keys, Any]]:
    """DCP takes apart every dict, and the lists that hold one."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flattened((*keys, str(key)), item)
    elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
        for index, item in enumerate(value):
            yield from _flattened((*keys, index), item)
    else:
        yield keys, value


def _dcp_object(class_name: str, /, **state: Any) -> Call:
    return Call(f"{DCP_MODULE}.{class_name}", state=state or None, is_bare=True)


def _torch_size(numbers: Shape) -> Call:
    return Call("torch.Size", (numbers,))
