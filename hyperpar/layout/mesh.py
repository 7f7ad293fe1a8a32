"""The mesh notation of MindSpore and `.layout` files, which describes even splits."""

from dataclasses import dataclass
from math import prod

from hyperpar.errors import InvalidValueError
from hyperpar.layout.box import Box, Shape


@dataclass(frozen=True)
class MeshLayout:
    """Ranks fill `device_matrix` in row-major order of `rank_list`. A rank with several devices is listed for each.

    `tensor_map` has one item per tensor dim: the mesh axes that split it, counted from the right, major axis first.
    An unsplit dim has none.
    """

    device_matrix: Shape
    tensor_map: tuple[tuple[int, ...], ...]
    alias_name: tuple[str, ...]
    rank_list: tuple[int, ...]

    def __post_init__(self) -> None:
        if any(size < 1 for size in self.device_matrix) or prod(self.device_matrix) != len(self.rank_list):
            raise InvalidValueError(
                f"a device matrix of {list(self.device_matrix)} needs positive sizes and one rank per position; "
                f"found {len(self.rank_list)} ranks in rank_list"
            )
        axes = [axis for item in self.tensor_map for axis in item]
        if len(set(axes)) != len(axes) or not all(0 <= axis < len(self.device_matrix) for axis in axes):
            raise InvalidValueError(
                f"tensor_map may use each of the mesh axes 0 to {len(self.device_matrix) - 1} once; found {axes}"
            )

    @property
    def splits(self) -> Shape:
        """The number of parts in each tensor dim."""
        return tuple(prod(self.device_matrix[-1 - axis] for axis in axes) for axes in self.tensor_map)

    def boxes(self, shape: Shape, rank: int) -> tuple[Box, ...]:
        """The distinct boxes that `rank` holds of a tensor of `shape`; none if it is outside the mesh."""
        if len(shape) != len(self.tensor_map) or any(n % parts for n, parts in zip(shape, self.splits, strict=True)):
            raise InvalidValueError(
                f"shape {list(shape)} does not split evenly into {list(self.splits)} parts; "
                "describe an uneven split with boxes"
            )
        positions = [position for position, holder in enumerate(self.rank_list) if holder == rank]
        return tuple(dict.fromkeys(self._box_at(shape, position) for position in positions))

    def _box_at(self, shape: Shape, position: int) -> Box:
        sizes = self.device_matrix[::-1]
        block = tuple(length // parts for length, parts in zip(shape, self.splits, strict=True))
        offset = []
        for length, axes in zip(block, self.tensor_map, strict=True):
            part = 0
            for axis in axes:
                part = part * sizes[axis] + position // prod(sizes[:axis]) % sizes[axis]
            offset.append(part * length)
        return Box(tuple(offset), block)
