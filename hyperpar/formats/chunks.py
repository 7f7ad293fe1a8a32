"""Tensors that lie in files as plain arrays, whole or in chunks. Most formats come down to this."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np

from hyperpar import dtypes
from hyperpar.checkpoint.blocks import StoredArray
from hyperpar.checkpoint.format.data_file import BLOCK_BYTES
from hyperpar.checkpoint.format.manifest import checksum
from hyperpar.checkpoint.format.tiling import MAX_DIMS
from hyperpar.checkpoint.source import Part, Source, StoredTensor
from hyperpar.dtypes import Array
from hyperpar.errors import DamagedError
from hyperpar.layout import Box, Shape
from hyperpar.layout.cover import partition, row_major_strides
from hyperpar.storage import RangeReader

SLAB_BYTES = 16 << 20
_REMOTE_BLOCK_BYTES = 8 << 20

ReadInto = Callable[[Box, Array], None]


@dataclass(frozen=True)
class FileArray:
    open: Callable[[], RangeReader]
    offset: int
    shape: Shape
    dtype: str
    strides: Shape | None = None
    """In elements; None for row-major."""
    check: Callable[[], None] | None = None

    def read_into(self, region: Box, out: Array) -> None:
        if self.check is not None:
            self.check()
        file, dense = self.open(), row_major_strides(self.shape)
        strides = self.strides or dense
        if all(length == 1 or own == other for length, own, other in zip(self.shape, strides, dense, strict=True)):
            block_bytes = _REMOTE_BLOCK_BYTES if file.remote else BLOCK_BYTES
            nbytes = prod(self.shape) * out.itemsize
            StoredArray(file, self.offset, self.shape, nbytes, block_bytes, None).read_into(region, out)
        else:
            self._read_view(file, strides, region, out)

    def _read_view(self, file: RangeReader, strides: Shape, region: Box, out: Array) -> None:
        extents = [(length - 1) * stride for length, stride in zip(region.size, strides, strict=True)]
        if (span := (sum(extents) + 1) * out.itemsize) > SLAB_BYTES:
            dim = max((dim for dim, extent in enumerate(extents) if extent), key=strides.__getitem__)
            start, half = region.offset[dim], region.size[dim] // 2
            for part in (region.along(dim, start, half), region.along(dim, start + half, region.size[dim] - half)):
                self._read_view(file, strides, part, out[part.slices(region)])
            return
        first = sum(at * stride for at, stride in zip(region.offset, strides, strict=True))
        data = file.read(self.offset + first * out.itemsize, span)
        out[...] = np.ndarray(region.size, out.dtype, data, strides=[stride * out.itemsize for stride in strides])


class Chunk(NamedTuple):
    box: Box
    file: str
    read_into: ReadInto
    """Takes a region in the chunk's own coordinates."""
    rank: int | None = None


class ChunkedSource(Source):
    """Chunks with the same box are replicas, and are compared as they are read."""

    tensors: dict[str, StoredTensor]
    values: dict[str, Any]
    ties: dict[str, str]

    def __init__(self, format: str, location: str, unchecked: str | None = None) -> None:
        self.format, self.location, self.unchecked = format, location, unchecked
        self.tensors, self.values, self.ties = {}, {}, {}
        self._chunks: dict[str, dict[Box, list[Chunk]]] = {}
        self._covers: set[tuple[Shape, tuple[Box, ...]]] = set()

    @property
    def fingerprint(self) -> str:  # type: ignore[override]
        """Mount points may differ between machines, so only the last part of the path counts."""
        return checksum(repr((self.location.rpartition("/")[2], self.step, self.tensors)).encode())

    def add(self, name: str, tensor: StoredTensor, chunks: Iterable[Chunk]) -> None:
        if name in self.tensors or name in self.values:
            raise DamagedError(f"{self.location} has {name!r} twice")
        if len(tensor.shape) > MAX_DIMS or min(tensor.shape, default=0) < 0 or prod(filter(None, tensor.shape)) > 2**58:
            raise DamagedError(f"{name!r} in {self.location} has the impossible shape {list(tensor.shape)!r:.80}")
        by_box: dict[Box, list[Chunk]] = {}
        for chunk in chunks:
            if chunk.box.volume:
                by_box.setdefault(chunk.box, []).append(chunk)
        self._check_cover(name, tensor.shape, tuple(by_box))
        self.tensors[name], self._chunks[name] = tensor, by_box

    def add_array(self, name: str, array: FileArray, file: str) -> None:
        self.add(name, StoredTensor(array.shape, array.dtype), [Chunk(Box.whole(array.shape), file, array.read_into)])

    def add_tie(self, alias: str, name: str) -> None:
        self.tensors[alias], self._chunks[alias], self.ties[alias] = self.tensors[name], self._chunks[name], name

    def add_all(self, other: "ChunkedSource", prefix: str = "") -> None:
        for name, tensor in other.tensors.items():
            self.add(prefix + name, tensor, other.chunks(name))
        self.values |= {prefix + name: value for name, value in other.values.items()}
        self.ties |= {prefix + alias: prefix + name for alias, name in other.ties.items()}

    def chunks(self, name: str) -> list[Chunk]:
        return [chunk for replicas in self._chunks[name].values() for chunk in replicas]

    def read_into(self, name: str, box: Box, out: Array) -> None:
        for held, (first, *others) in self._chunks[name].items():
            if (overlap := held.intersect(box)) is None:
                continue
            region, part = overlap.relative_to(held), out[overlap.slices(box)]
            try:
                first.read_into(region, part)
                for other in others:
                    if not _agrees(other, region, part):
                        raise DamagedError(f"its copies in {first.file} and {other.file} differ")
            except DamagedError as error:
                raise DamagedError(f"tensor {name!r} is damaged: {error}") from None

    def parts(self, name: str) -> Iterable[Part]:
        return [Part(chunk.box, chunk.file, chunk.rank) for chunk in self.chunks(name)]

    def find_damage(self) -> Iterator[str]:
        for name in (name for name in self.tensors if name not in self.ties):
            try:
                for box in self._chunks[name]:
                    for slab in box.slabs(SLAB_BYTES // dtypes.itemsize(self.tensors[name].dtype)):
                        self.read_box(name, slab)
            except DamagedError as error:
                yield str(error)

    def _check_cover(self, name: str, shape: Shape, boxes: tuple[Box, ...]) -> None:
        whole = Box.whole(shape)
        if boxes == (whole,) or (shape, boxes) in self._covers:
            return
        if not all(len(box.offset) == len(box.size) == len(shape) and whole.contains(box) for box in boxes):
            raise DamagedError(f"{name!r} in {self.location} has a chunk outside its shape {list(shape)}")
        for cell, members in partition(shape, boxes):
            if len(members) != 1:
                fault = "an overlap" if members else "a hole, as when a rank's file is missing,"
                raise DamagedError(f"{name!r} in {self.location} has {fault} at {cell}")
        self._covers.add((shape, boxes))


def _agrees(chunk: Chunk, region: Box, expected: Array) -> bool:
    for slab in region.slabs(SLAB_BYTES // expected.itemsize):
        found = np.empty(slab.size, expected.dtype)
        chunk.read_into(slab, found)
        if not np.array_equal(found, expected[slab.slices(region)]):
            return False
    return True


def slabs_of(source: Source, name: str) -> Iterator[tuple[Box, Array]]:
    """A tensor in row-major order, a bounded part at a time."""
    tensor = source.tensors[name]
    if tensor.nbytes:
        for slab in Box.whole(tensor.shape).slabs(SLAB_BYTES // dtypes.itemsize(tensor.dtype)):
            yield slab, source.read_box(name, slab)
