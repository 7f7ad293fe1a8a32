"""Writes a PyTorch distributed checkpoint, as one rank would."""

import io
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from hyperpar.formats.pytorch.dcp_entries import Item
from hyperpar.formats.pytorch.exports.contents import Stored
from hyperpar.formats.pytorch.exports.source_view import SOURCE_KEY
from hyperpar.formats.pytorch.exports.values import as_pickled, pickled_entry, pickled_tree
from hyperpar.formats.pytorch.names import DCP_ALIASES_KEY, DCP_METADATA_FILE, DCP_MODULE, DCP_STORAGE_INFO
from hyperpar.formats.pytorch.pickling import Call, Items, Name, Pickler, Tensor, torch_save
from hyperpar.formats.tiles import slabs_of
from hyperpar.layout import Box, Shape
from hyperpar.metadata import StoredTensor

_DATA_FILE = "__0_0.distcp"

_Chunks = list[tuple[Box, Call]]
"""Each part of a tensor, and DCP's note of where it is."""


def write_dcp(items: Mapping[str, Item], aliases: list[str], source: str | None, path: Path) -> None:
    """Writes the items into a directory.

    Args:
        items: By name.
        aliases: The items that only repeat others, and that hyperpar therefore does not read.
        source: What `describe_source` gave, if the export has other names.
        path: The directory.
    """
    entries = {}
    archives: list[tuple[Call, Call]] = []
    chunks_by_identity: dict[str, _Chunks] = {}  # tied tensors share their data
    with open(path / _DATA_FILE, "xb") as file:
        for name, item in items.items():
            if item.tensor is None:
                archives.append((_dcp_object("MetadataIndex", fqn=name, index=None), _append(file, _value(item))))
                entries[name] = _dcp_object("BytesStorageMetadata")
                continue
            content = item.entries[0].content
            identity = content.identity if isinstance(content, Stored) else f"own {name}"
            if identity not in chunks_by_identity:
                chunks_by_identity[identity] = list(_write_tensor(content, item.tensor, file))
            chunks = chunks_by_identity[identity]
            entries[name] = _tensor_entry(item.tensor, chunks)
            for number, (box, place) in enumerate(chunks):
                index = _dcp_object("MetadataIndex", fqn=name, index=number, offset=_torch_size(box.offset))
                archives.append((index, place))
    dcp_metadata = _dcp_object(
        "Metadata",
        state_dict_metadata=entries,
        planner_data={name: item.keys for name, item in items.items()},
        storage_data=Items(archives),
        storage_meta=None,
        **({DCP_ALIASES_KEY: aliases} if aliases else {}),
        **({} if source is None else {SOURCE_KEY: source}),
    )
    (path / DCP_METADATA_FILE).write_bytes(Pickler().dumps(dcp_metadata))


def _value(item: Item) -> Any:
    if not item.entries[0].path:
        return pickled_entry(item.entries[0])
    return pickled_tree({str(number): entry for number, entry in enumerate(item.entries)})


def _write_tensor(content: Any, tensor: StoredTensor, file: IO[bytes]) -> Iterator[tuple[Box, Call]]:
    """Appends each slab as a chunk."""
    if not isinstance(content, Stored) or not tensor.nbytes:
        yield Box.whole(tensor.shape), _append(file, as_pickled(content))
        return
    for box, slab in slabs_of(content.reader, content.name):
        yield box, _append(file, Tensor(content.name, box.size, tensor.dtype, [slab]))


def _tensor_entry(tensor: StoredTensor, chunks: _Chunks) -> Call:
    boxes = [
        _dcp_object("ChunkStorageMetadata", offsets=_torch_size(box.offset), sizes=_torch_size(box.size))
        for box, _ in chunks
    ]
    return _dcp_object(
        "TensorStorageMetadata", properties=_properties(tensor.dtype), size=_torch_size(tensor.shape), chunks=boxes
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


def _dcp_object(class_name: str, /, **state: Any) -> Call:
    return Call(f"{DCP_MODULE}.{class_name}", state=state or None, is_bare=True)


def _torch_size(numbers: Shape) -> Call:
    return Call("torch.Size", (numbers,))
