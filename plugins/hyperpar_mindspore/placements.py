"""Which shards of a global tensor a local one holds, and what both of MindSpore's notations for that have in common."""

from functools import lru_cache
from operator import index
from typing import Any, NamedTuple

from hyperpar.errors import InvalidValueError
from hyperpar.layout import Box, MeshLayout, Shape

MAX_CACHED_PLACEMENTS = 4096

TensorMap = tuple[tuple[int, ...], ...]
"""For each dim, the mesh axes that split it, counted from the right."""

_UNSPLIT = -1


class Placement(NamedTuple):
    """This rank's part of a tensor. Tensors that are laid out alike share one placement."""

    shape: Shape
    """The shape of the global tensor."""
    boxes: tuple[Box, ...]
    """The shards that this rank holds."""
    local_boxes: tuple[Box, ...]
    """Where each of `boxes` lies in the local tensor."""
    mesh: MeshLayout | None = None

    def locate(self, box: Box) -> Box:
        """Where a part of a shard lies in the local tensor. Raises an `InvalidValueError` if no shard contains it."""
        if box in self.boxes:
            return self.local_boxes[self.boxes.index(box)]
        for shard, local_box in zip(self.boxes, self.local_boxes, strict=True):
            if shard.contains(box):
                within_shard = box.relative_to(shard)
                starts = zip(local_box.offset, within_shard.offset, strict=True)
                return Box(tuple(base + start for base, start in starts), box.size)
        raise InvalidValueError(f"this process does not hold {box}; it holds {', '.join(map(str, self.boxes))}")


@lru_cache(maxsize=MAX_CACHED_PLACEMENTS)
def whole(shape: Shape) -> Placement:
    """This rank holds all of the tensor."""
    boxes = (Box.whole(shape),)
    return Placement(shape, boxes, boxes)


def absent(shape: Shape) -> Placement:
    """This rank holds nothing of the tensor."""
    return Placement(shape, (), ())


def parse_integers(values: Any) -> tuple[int, ...]:
    """Raises a `TypeError` unless `values` is a sequence of integers."""
    return tuple(map(index, values))


def parse_tensor_map(items: Any) -> TensorMap:
    """MindSpore gives each dim one axis, a sequence of axes, or -1 for none."""
    tensor_map = []
    for item in items:
        axes = parse_integers(item if isinstance(item, list | tuple) else [item])
        tensor_map.append(tuple(axis for axis in axes if axis != _UNSPLIT))
    return tuple(tensor_map)


def default_axis_names(device_matrix: Shape) -> tuple[str, ...]:
    return tuple(f"axis{position}" for position in range(len(device_matrix)))


def global_shape(shard_shape: Shape, mesh: MeshLayout) -> Shape:
    """The shape of the tensor that a mesh cuts into shards of `shard_shape`."""
    return tuple(length * parts for length, parts in zip(shard_shape, mesh.splits, strict=True))
