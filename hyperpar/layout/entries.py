"""One parameter's entry in a layout: its checks, its canonical spelling, and the boxes that it stands for.

An entry may state its shards in the mesh notation (`device_matrix`, `tensor_map` and `rank_list`), as `boxes`, or both
ways. With neither, the rank holds the whole tensor.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import msgspec
import numpy as np

from hyperpar import dtypes
from hyperpar.errors import InvalidValueError
from hyperpar.layout.box import Box, Shape
from hyperpar.layout.mesh import MeshLayout

Entry = dict[str, Any]
"""What a layout says of one parameter on one rank, as JSON holds it."""

_MAX_BOXES = 4096
_MAX_BOXES_SHOWN = 8
_MESH_FIELDS = ("device_matrix", "tensor_map", "rank_list")

# In an entry's `tensor_map`, this stands for a dim that no mesh axis splits.
_NO_AXIS = -1

_Index = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
_Shape = Annotated[tuple[_Index, ...], msgspec.Meta(max_length=64)]


class _StoredBox(msgspec.Struct):
    offset: _Shape
    size: _Shape


class _Fields(msgspec.Struct):
    """The fields of an entry that hyperpar knows. `mesh_shape` is another name for `device_matrix`."""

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
    """Describes what one rank holds of a parameter.

    Args:
        dtype: The parameter's canonical dtype.
        shape: Its global shape.
        boxes: The shards that the rank holds.
        mesh: The same sharding in the mesh notation, if that can express it.
        world_size: The number of ranks in the job.

    Returns:
        The entry.
    """
    entry: Entry = {"type": dtype, "full_shape": list(shape)}
    if mesh is not None:
        entry["device_matrix"] = list(mesh.device_matrix)
        entry["tensor_map"] = [_spell_axes(axes) for axes in mesh.tensor_map]
        entry["alias_name"] = list(mesh.alias_name)
        entry["rank_list"] = list(mesh.rank_list)
        entry["interleaved_parallel"] = False
    entry["boxes"] = [{"offset": list(box.offset), "size": list(box.size)} for box in _nonempty(boxes)]
    # The world size lets `combine_layout` notice that the last rank's file is missing.
    entry["world_size"] = world_size
    return entry


def checked_entry(entry: Any, rank: int) -> Entry:
    """Checks an entry that came from a user or a file.

    Args:
        entry: What should be an entry.
        rank: The rank whose entry it is.

    Returns:
        A copy with the canonical spellings of the dtype and of `device_matrix`. Unknown fields are kept.

    Raises:
        InvalidValueError: A field is missing or invalid, or the fields contradict one another.
    """
    fields = _parse(entry)
    mesh = _mesh(fields)
    if fields.world_size is not None and rank >= fields.world_size:
        raise InvalidValueError(f"world_size is {fields.world_size}, which has no rank {rank}")

    if fields.boxes is not None:
        listed_boxes = _listed_boxes(fields)
        if mesh is not None:
            _check_same_boxes(_nonempty(mesh.boxes(fields.full_shape, rank)), listed_boxes)

    copy = dict(entry)
    copy.pop("mesh_shape", None)
    copy["type"] = dtypes.canonical(fields.type)
    if fields.device_matrix is not None:
        copy["device_matrix"] = list(fields.device_matrix)
    return copy


def entry_boxes(entry: Mapping[str, Any], rank: int) -> tuple[Box, ...]:
    """Works out the shards that a rank holds of a parameter.

    Args:
        entry: That rank's own entry for the parameter.
        rank: The rank.

    Returns:
        The shards that are not empty.

    Raises:
        InvalidValueError: The entry is invalid, or does not say what the rank holds.

    Examples:
        >>> entry = {"type": "float32", "full_shape": [8], "device_matrix": [2], "tensor_map": [0], "rank_list": [0, 1]}
        >>> entry_boxes(entry, rank=1)
        (Box(offset=(4,), size=(4,)),)
    """
    fields = _parse(entry)
    if fields.boxes is not None:
        return _listed_boxes(fields)
    if fields.interleaved_parallel:
        raise InvalidValueError("an interleaved_parallel entry does not say what each rank holds; add its boxes")

    mesh = _mesh(fields)
    if mesh is None:
        return _nonempty([Box.whole(fields.full_shape)])
    return _nonempty(mesh.boxes(fields.full_shape, rank))


def _spell_axes(axes: tuple[int, ...]) -> int | list[int]:
    """Writes the mesh axes that split one dim as an item of an entry's `tensor_map`."""
    if not axes:
        return _NO_AXIS
    if len(axes) == 1:
        return axes[0]
    return list(axes)


def _read_axes(item: int | tuple[int, ...]) -> tuple[int, ...]:
    """Undoes `_spell_axes`."""
    axes = item if isinstance(item, tuple) else (item,)
    return tuple(axis for axis in axes if axis != _NO_AXIS)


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
    """Checks and returns an entry's mesh notation, or `None` if it has none from which the shards follow."""
    if fields.device_matrix is None or fields.tensor_map is None or fields.rank_list is None:
        missing = [name for name in _MESH_FIELDS if getattr(fields, name) is None]
        if len(missing) < len(_MESH_FIELDS):
            raise InvalidValueError(f"a sharded entry needs {' and '.join(missing)} too")
        return None

    if len(fields.tensor_map) != len(fields.full_shape):
        raise InvalidValueError(
            f"tensor_map needs one item for each dim of {list(fields.full_shape)}; found {len(fields.tensor_map)}"
        )
    if fields.alias_name and len(fields.alias_name) != len(fields.device_matrix):
        raise InvalidValueError(
            f"alias_name needs one name for each axis of {list(fields.device_matrix)}; found {len(fields.alias_name)}"
        )
    # An interleaved entry's matrix has an extra axis, whose positions are not ranks.
    if fields.interleaved_parallel:
        return None

    tensor_map = tuple(_read_axes(item) for item in fields.tensor_map)
    return MeshLayout(fields.device_matrix, tensor_map, fields.alias_name or (), fields.rank_list)


def _listed_boxes(fields: _Fields) -> tuple[Box, ...]:
    """Checks the entry's `boxes`, and returns those that are not empty."""
    whole = Box.whole(fields.full_shape)
    boxes = [Box(stored.offset, stored.size) for stored in fields.boxes or ()]
    for box in boxes:
        has_right_dims = len(box.offset) == len(box.size) == len(whole.size)
        if not has_right_dims or (box.volume and not whole.contains(box)):
            raise InvalidValueError(
                f"the box at {list(box.offset)} of size {list(box.size)} is not within {list(whole.size)}"
            )

    nonempty_boxes = _nonempty(boxes)
    _check_disjoint(nonempty_boxes)
    return nonempty_boxes


def _check_disjoint(boxes: Sequence[Box]) -> None:
    if len(boxes) < 2:
        return
    # There may be thousands of boxes, so NumPy compares each with all the earlier ones at once.
    starts = np.array([box.offset for box in boxes])
    ends = np.array([box.end for box in boxes])
    for index, box in enumerate(boxes):
        overlaps_by_dim = (starts[:index] < ends[index]) & (starts[index] < ends[:index])
        overlaps = overlaps_by_dim.all(axis=1)
        if overlaps.any():
            earlier_box = boxes[int(overlaps.argmax())]
            raise InvalidValueError(f"the boxes {earlier_box} and {box} overlap")


def _check_same_boxes(mesh_boxes: Sequence[Box], listed_boxes: Sequence[Box]) -> None:
    if set(mesh_boxes) != set(listed_boxes):
        raise InvalidValueError(
            f"tensor_map gives {_describe(mesh_boxes)} but boxes has {_describe(listed_boxes)}; "
            "correct or remove one of them"
        )


def _nonempty(boxes: Sequence[Box]) -> tuple[Box, ...]:
    return tuple(box for box in boxes if box.volume)


def _describe(boxes: Sequence[Box]) -> str:
    if not boxes:
        return "nothing"
    shown = [str(box) for box in boxes[:_MAX_BOXES_SHOWN]]
    if len(boxes) > _MAX_BOXES_SHOWN:
        shown.append("...")
    return ", ".join(shown)
