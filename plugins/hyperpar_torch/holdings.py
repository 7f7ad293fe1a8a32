"""Which shards of a global tensor a local tensor holds, and where it holds them."""

from collections.abc import Mapping

from hyperpar.errors import InvalidValueError
from hyperpar.layout import Box, Shape


class Holding:
    """The shards that one local tensor holds. All tensors that are laid out alike share one holding.

    Args:
        shape: The shape of the global tensor.
        local_boxes: For each shard, as a box of the global tensor, the box where it lies in the local tensor.
    """

    def __init__(self, shape: Shape, local_boxes: Mapping[Box, Box]) -> None:
        self.shape = shape
        self.boxes = tuple(local_boxes)
        self._local_boxes = local_boxes
        # Most local tensors are exactly one shard, which can then be read without any slicing.
        self.only_box = self.boxes[0] if len(self.boxes) == 1 else None

    def locate(self, box: Box) -> Box:
        """Finds a part of a shard in the local tensor.

        Args:
            box: A box of the global tensor that lies within one of `boxes`.

        Returns:
            The same elements, as a box of the local tensor.

        Raises:
            InvalidValueError: If no shard contains the box.
        """
        if box in self._local_boxes:
            return self._local_boxes[box]
        for shard, local_box in self._local_boxes.items():
            if shard.contains(box):
                within_shard = box.relative_to(shard)
                starts = zip(local_box.offset, within_shard.offset, strict=True)
                return Box(tuple(base + start for base, start in starts), box.size)
        held = ", ".join(map(str, self.boxes))
        raise InvalidValueError(f"this process does not hold {box}; it holds: {held}")
