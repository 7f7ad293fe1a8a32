"""Undoes the two ways in which `torch_dist` rearranges a tensor: stacking layers and experts, and flattening."""

import re
from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import product
from math import prod

from hyperpar.dtypes import Array
from hyperpar.errors import DamagedError
from hyperpar.formats.file_arrays import FileArray
from hyperpar.formats.late_tiles import flattened, late_flat_tiles
from hyperpar.formats.pytorch.dcp_reading import DcpReader
from hyperpar.formats.tiles import ForeignTile, ReadRegion
from hyperpar.layout import Box, Shape
from hyperpar.metadata import StoredTensor

# A key without a number where a module has one stands for a stack. The axes come in this order.
_STACKS = (
    (re.compile(r"(?<![^.])layers\.(?!\d+\.)"), "layers.{}."),
    (re.compile(r"(?<=experts\.)experts\.(?!\d+\.)"), "local_experts.{}."),
)
_MAX_STACKED = 1_000_000


def stacked_axis_count(key: str) -> int:
    return sum(bool(pattern.search(key)) for pattern, _ in _STACKS)


def numbered_key(key: str, indices: Sequence[int]) -> str:
    """The name of one layer's or expert's tensor, as `decoder.layers.3.mlp.linear_fc1.weight`."""
    stacks = [(pattern, numbered) for pattern, numbered in _STACKS if pattern.search(key)]
    for (pattern, numbered), index in zip(stacks, indices, strict=False):
        key = pattern.sub(numbered.format(index), key, count=1)
    return key


def unstacked(
    key: str, tensor: StoredTensor, tiles: Sequence[ForeignTile]
) -> Iterator[tuple[str, StoredTensor, list[ForeignTile]]]:
    """Each layer's and each expert's name, tensor and tiles. A tensor that is no stack comes as it is."""
    count = min(stacked_axis_count(key), len(tensor.shape))
    if prod(tensor.shape[:count]) > _MAX_STACKED:
        raise DamagedError(f"{key} is {tensor}, and the limit is {_MAX_STACKED:,} layers and experts in a stack")
    tiles_by_indices: dict[Shape, list[ForeignTile]] = {}
    for tile in tiles:
        box = Box(tile.box.offset[count:], tile.box.size[count:])
        for own in product(*map(range, tile.box.size[:count])):
            indices = tuple(start + index for start, index in zip(tile.box.offset, own, strict=False))
            read_into = partial(_read_layer, tile.read_into, own) if count else tile.read_into
            tiles_by_indices.setdefault(indices, []).append(tile._replace(box=box, read_into=read_into))
    layer = StoredTensor(tensor.shape[count:], tensor.dtype)
    for indices in product(*map(range, tensor.shape[:count])):
        yield numbered_key(key, indices), layer, tiles_by_indices.get(indices, [])


def _read_layer(read_into: ReadRegion, indices: Shape, region: Box, out: Array) -> None:
    ones = (1,) * len(indices)
    read_into(Box(indices + region.offset, ones + region.size), out[(None,) * len(indices)])


def unflattened(dcp: DcpReader, name: str, parameter_shape: Shape | None) -> tuple[StoredTensor, list[ForeignTile]]:
    """A tensor in its own shape.

    Up to Megatron-Core 0.14, the distributed optimizer stored each rank's block of a slot flat. The stored tensor then
    has an axis for the number of blocks along each dim, and a last one for the elements of a block.
    """
    stored = dcp.metadata.tensors[name]
    recorded = dcp.megatron_data.get(name, {}).get("nd_reformulated_orig_global_shape", parameter_shape)
    if recorded is None or len(stored.shape) != len(recorded) + 1:
        return stored, dcp.foreign_tiles(name)

    shape = tuple(map(int, recorded))
    *block_counts, block_volume = stored.shape
    block_size = tuple(length // count for length, count in zip(shape, block_counts, strict=True))
    if prod(block_size) != block_volume or prod(stored.shape) != prod(shape):
        raise DamagedError(f"{name} in {dcp.metadata.location} is {stored}, which is no flattening of {list(shape)}")
    tiles = []
    for tile in dcp.foreign_tiles(name):
        locate = cache(partial(_flat_chunk, dcp, name, tile.box))
        *first_block, start = tile.box.offset
        *block_span, length = tile.box.size
        for number, own in enumerate(product(*map(range, block_span))):
            corner = tuple(
                (first + index) * size for first, index, size in zip(first_block, own, block_size, strict=True)
            )
            elements = range(start, start + length)
            tiles += late_flat_tiles(Box(corner, block_size), elements, locate, number * length, tile.file)
    return StoredTensor(shape, stored.dtype), tiles


def _flat_chunk(dcp: DcpReader, name: str, box: Box) -> FileArray:
    array = dcp.stored(name, box.offset)
    expected = StoredTensor(box.size, dcp.metadata.tensors[name].dtype)
    flat = flattened(array) if isinstance(array, FileArray) else None
    if flat is None or StoredTensor(array.shape, array.dtype) != expected:
        raise DamagedError(f"a chunk is not the contiguous {expected} that the metadata says")
    return flat
