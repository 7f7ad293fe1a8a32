"""One parameter's entry in a layout: its checks, its canonical spelling, and the boxes it stands for."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import msgspec
import numpy as np

from hyperpar import dtypes
from hyperpar.errors import InvalidValueError
from hyperpar.layout.box import Box, Shape
from hyperpar.layout.mesh import MeshLayout

Entry = dict[str, Any]

_Index = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
_Shape = Annotated[tuple[_Index, ...], msgspec.Meta(max_length=64)]
_MAX_BOXES = 4096


class _StoredBox(msgspec.Struct):
    offset: _Shape
    size: _Shape


class _Fields(msgspec.Struct):
    type: str
    full_shape: _Shape
    device_matrix: _Shape | None = None
    mesh_shape: _Shape | None = None
    tensor_map: tuple[int | tuple[int, ...], ...] | None = None
    alias_name: tuple[str, ...] | None = None
    rank_list: tuple[_Index, ...] | None = None
    interleaved_parallel: bool = False
    boxes: Annotated[tuple[_StoredBox, ...], msgspec.Meta(max_length=_MAX_BOXES)] | None = None
    world_size: Annotated[int, msgspec.Meta(ge=1)] | None = None


def make_entry(dtype: str, shape: Shape, boxes: Sequence[Box], mesh: MeshLayout | None, world_size: int) -> Entry:
    entry: Entry = {"type": dtype, "full_shape": list(shape)}
    if mesh is not None:
        entry |= {
            "device_matrix": list(mesh.device_matrix),
            "tensor_map": [list(axes) if len(axes) > 1 else axes[0] if axes else -1 for axes in mesh.tensor_map],
            "alias_name": list(mesh.alias_name),
            "rank_list": list(mesh.rank_list),
            "interleaved_parallel": False,
        }
    stored = [{"offset": list(box.offset), "size": list(box.size)} for box in boxes if box.volume]
    # The world size lets combine_layout notice that the last rank's file is missing.
    return entry | {"boxes": stored, "world_size": world_size}


def checked_entry(entry: Any, rank: int) -> Entry:
    """A copy with the canonical spellings of the dtype and `device_matrix`. Unknown fields are kept."""
    fields = _parse(entry)
    mesh = _mesh(fields)
    if fields.world_size is not None and rank >= fields.world_size:
        raise InvalidValueError(f"world_size is {fields.world_size}, which has no rank {rank}")
    if fields.boxes is not None:
        boxes = _stored_boxes(fields)
        described = boxes if mesh is None else _nonempty(mesh.boxes(fields.full_shape, rank))
        if set(described) != set(boxes):
            raise InvalidValueError(
                f"tensor_map gives {_show(described)} but boxes has {_show(boxes)}; correct or remove one of them"
            )
    copy = {key: value for key, value in entry.items() if key != "mesh_shape"}
    copy["type"] = dtypes.canonical(fields.type)
    if fields.device_matrix is not None:
        copy["device_matrix"] = list(fields.device_matrix)
    return copy


def entry_boxes(entry: Mapping[str, Any], rank: int) -> tuple[Box, ...]:
    """The non-empty boxes that `rank` holds, given its own entry for a parameter."""
    fields = _parse(entry)
    if fields.boxes is not None:
        return _stored_boxes(fields)
    if fields.interleaved_parallel:
        raise InvalidValueError("an interleaved_parallel entry does not say what each rank holds; add its boxes")
    mesh = _mesh(fields)
    return _nonempty([Box.whole(fields.full_shape)] if mesh is None else mesh.boxes(fields.full_shape, rank))


def _parse(entry: Any) -> _Fields:
    try:
        fields = msgspec.convert(entry, _Fields)
    except msgspec.ValidationError as error:
        raise InvalidValueError(str(error)) from None
    if fields.device_matrix is None:
        fields.device_matrix = fields.mesh_shape
    elif fields.mesh_shape not in (None, fields.device_matrix):
        raise InvalidValueError("device_matrix and mesh_shape mean the same, but differ; keep one")
    return fields


def _mesh(fields: _Fields) -> MeshLayout | None:
    """None for an unsharded entry, and for an interleaved one, whose matrix has an axis that is not of ranks."""
    matrix, tensor_map, ranks = fields.device_matrix, fields.tensor_map, fields.rank_list
    if matrix is None or tensor_map is None or ranks is None:
        missing = [name for name in ("device_matrix", "tensor_map", "rank_list") if getattr(fields, name) is None]
        if len(missing) < 3:
            raise InvalidValueError(f"a sharded entry needs {' and '.join(missing)} too")
        return None
    if len(tensor_map) != len(fields.full_shape):
        raise InvalidValueError(
            f"tensor_map needs one item for each dim of {list(fields.full_shape)}; found {len(tensor_map)}"
        )
    if fields.alias_name and len(fields.alias_name) != len(matrix):
        raise InvalidValueError(
            f"alias_name needs one name for each axis of {list(matrix)}; found {len(fields.alias_name)}"
        )
    if fields.interleaved_parallel:
        return None
    items = [item if isinstance(item, tuple) else (item,) for item in tensor_map]
    axes = tuple(tuple(axis for axis in item if axis != -1) for item in items)
    return MeshLayout(matrix, axes, fields.alias_name or (), ranks)


def _stored_boxes(fields: _Fields) -> tuple[Box, ...]:
    whole = Box.whole(fields.full_shape)
    listed = [Box(box.offset, box.size) for box in fields.boxes or ()]
    for box in listed:
        if not len(box.offset) == len(box.size) == len(whole.size) or (box.volume and not whole.contains(box)):
            raise InvalidValueError(
                f"the box at {list(box.offset)} of size {list(box.size)} is not within {list(whole.size)}"
            )
    boxes = _nonempty(listed)
    if len(boxes) > 1:
        starts, ends = np.array([box.offset for box in boxes]), np.array([box.end for box in boxes])
        for index, box in enumerate(boxes):
            hits = ((starts[:index] < ends[index]) & (starts[index] < ends[:index])).all(axis=1)
            if hits.any():
                raise InvalidValueError(f"the boxes {boxes[int(hits.argmax())]} and {box} overlap")
    return boxes


def _nonempty(boxes: Sequence[Box]) -> tuple[Box, ...]:
    return tuple(box for box in boxes if box.volume)


def _show(boxes: Sequence[Box]) -> str:
    return ", ".join(map(str, boxes[:8])) + (", ..." if len(boxes) > 8 else "") or "nothing"
