"""Finds which boxes of its inner tensors a shard of a tensor subclass holds.

Shapes cannot tell that: a lookup table may be as long as the scales, and codes may be transposed or shuffled. So the
subclass itself is asked to cut a twin that holds random bits, and the pieces show where each inner tensor was cut.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import torch

from hyperpar.layout import Box, Shape
from hyperpar_torch import flattening
from hyperpar_torch.flattening import InnerPath
from hyperpar_torch.holdings import Holding

InnerDims = Mapping[InnerPath, int | None]
"""For each inner tensor, the dim that is cut along with some outer dim; None if every piece has all of it."""

_CutInTwo = Callable[[torch.Tensor, int, int], Sequence[torch.Tensor]]

_MAX_CACHED_PROBES = 4096
_probed: dict[Hashable, InnerDims | None] = {}


class _Follower(NamedTuple):
    """A dim of an inner tensor that is cut along with a dim of the outer one."""

    outer_dim: int
    ratio: Fraction
    """Its length for each index of the outer dim."""


def cut_dims(local: torch.Tensor, outer: Holding) -> list[int]:
    """The dims of which a local tensor holds only a part."""
    return [dim for dim, length in enumerate(outer.shape) if local.shape[dim] != length]


def inner_holdings(local: torch.Tensor, outer: Holding) -> dict[InnerPath, Holding] | None:
    """Places the inner tensors of a shard in those that the whole tensor would have.

    Args:
        local: A subclass that holds some shards, and is not empty.
        outer: Those shards.

    Returns:
        A holding for each inner tensor that is sharded. None if they cannot be known exactly.
    """
    inner = flattening.inner_tensors(local)
    followers: dict[InnerPath, dict[int, _Follower]] = {}
    for dim in cut_dims(local, outer):
        inner_dims = _cached_inner_dims(local, dim)
        if inner_dims is None:
            return None
        for path, inner_dim in inner_dims.items():
            if inner_dim is None:
                continue
            own_followers = followers.setdefault(path, {})
            if inner_dim in own_followers:
                return None
            own_followers[inner_dim] = _Follower(dim, Fraction(inner[path].shape[inner_dim], local.shape[dim]))
    try:
        return {path: _scaled_holding(outer, tuple(inner[path].shape), own) for path, own in followers.items()}
    except _CutsABlock:
        return None


class _CutsABlock(Exception):
    """A shard begins or ends within one element of an inner tensor."""


def _scaled_holding(outer: Holding, inner_shape: Shape, followers: Mapping[int, _Follower]) -> Holding:
    def scaled(indices: Shape, defaults: Shape) -> Shape:
        result = list(defaults)
        for inner_dim, follower in followers.items():
            index = indices[follower.outer_dim] * follower.ratio
            if index.denominator != 1:
                raise _CutsABlock
            result[inner_dim] = int(index)
        return tuple(result)

    def scaled_box(box: Box) -> Box:
        return Box(scaled(box.offset, (0,) * len(inner_shape)), scaled(box.size, inner_shape))

    local_boxes = {scaled_box(box): scaled_box(outer.locate(box)) for box in outer.boxes}
    return Holding(scaled(outer.shape, inner_shape), local_boxes)


def _cached_inner_dims(local: torch.Tensor, dim: int) -> InnerDims | None:
    inner = flattening.inner_tensors(local)
    inner_kinds = tuple((path, tensor.shape, tensor.dtype) for path, tensor in inner.items())
    key = (type(local), local.shape, dim, inner_kinds, tuple(flattening.settings(local).items()))
    if key not in _probed:
        if len(_probed) >= _MAX_CACHED_PROBES:
            _probed.clear()
        _probed[key] = _inner_dims(local, dim)
    return _probed[key]


def _inner_dims(local: torch.Tensor, dim: int) -> InnerDims | None:
    inner = flattening.inner_tensors(local)
    is_only_wrapper = len([tensor for tensor in inner.values() if tensor.dim()]) == 1
    has_outer_shape = all(tensor.shape == local.shape for tensor in inner.values() if tensor.dim())
    # Where two dims are equally long, the inner tensor could be a transpose.
    is_unambiguous = local.shape.count(local.shape[dim]) == 1
    elementwise = {path: dim if tensor.dim() else None for path, tensor in inner.items()}
    if is_only_wrapper and has_outer_shape and is_unambiguous:
        return elementwise

    could_cut = False
    for twin, pieces in _cuts_of_twin(local, dim):
        could_cut = True
        inner_dims = _read_cut(twin, pieces, dim)
        if inner_dims is not None:
            return inner_dims
    return elementwise if has_outer_shape and not could_cut else None


def _cuts_of_twin(local: torch.Tensor, dim: int) -> Iterator[tuple[torch.Tensor, Sequence[torch.Tensor]]]:
    """Each way that the subclass agrees to cut a twin of this tensor into pieces of its own class."""
    generator = torch.Generator().manual_seed(0)
    # A subclass refuses what it cannot do with whatever error it likes.
    try:
        twin = flattening.with_inner_tensors(local, lambda inner: _random_like(inner, generator))
    except Exception:
        return
    ways: tuple[_CutInTwo, ...] = (_by_slicing, _by_splitting)
    for count in _piece_counts(local.shape[dim]):
        for cut in ways:
            try:
                with torch.no_grad():
                    pieces = cut(twin, dim, local.shape[dim] // count)
            except Exception:
                continue
            if all(type(piece) is type(local) for piece in pieces):
                yield twin, pieces


def _by_slicing(tensor: torch.Tensor, dim: int, length: int) -> Sequence[torch.Tensor]:
    first = torch.ops.aten.slice.Tensor(tensor, dim, 0, length)
    rest = torch.ops.aten.slice.Tensor(tensor, dim, length, tensor.shape[dim])
    return first, rest


def _by_splitting(tensor: torch.Tensor, dim: int, length: int) -> Sequence[torch.Tensor]:
    return torch.split(tensor, length, dim)


def _piece_counts(length: int) -> list[int]:
    """The prime factors of a length. If the dim has several blocks, one of them cuts it between two."""
    factors = []
    remaining = length
    factor = 2
    while factor * factor <= remaining:
        if remaining % factor == 0:
            factors.append(factor)
        while remaining % factor == 0:
            remaining //= factor
        factor += 1
    # A length of 1 is cut into itself and an empty piece.
    return [*factors, remaining] if remaining > 1 or not factors else factors


def _read_cut(twin: torch.Tensor, pieces: Sequence[torch.Tensor], dim: int) -> InnerDims | None:
    """None unless each inner tensor was either cut in proportion or left whole, and the context stayed the same."""
    expected_settings = flattening.settings(twin, [dim])
    if len(pieces) < 2 or any(flattening.settings(piece, [dim]) != expected_settings for piece in pieces):
        return None
    shares = [Fraction(piece.shape[dim], twin.shape[dim]) for piece in pieces]
    inner_by_piece = [flattening.inner_tensors(piece) for piece in pieces]
    inner_dims: dict[InnerPath, int | None] = {}
    for path, whole in flattening.inner_tensors(twin).items():
        parts = [inner[path] for inner in inner_by_piece if path in inner]
        if all(_same_bits(part, whole) for part in parts):
            inner_dims[path] = None
            continue
        matching_dims = [inner_dim for inner_dim in range(whole.dim()) if _is_cut(whole, inner_dim, parts, shares)]
        if not matching_dims:
            return None
        inner_dims[path] = matching_dims[0]
    return inner_dims


def _is_cut(whole: torch.Tensor, dim: int, parts: Sequence[torch.Tensor], shares: Sequence[Fraction]) -> bool:
    lengths = [share * whole.shape[dim] for share in shares]
    if sum(shares) != 1 or any(length.denominator != 1 for length in lengths):
        return False
    return all(map(_same_bits, parts, torch.split(whole, [int(length) for length in lengths], dim)))


def _random_like(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Small bytes make a finite number in every dtype. They are made on the CPU, to spare the device's memory."""
    bound = 2 if tensor.dtype == torch.bool else 64
    size = (tensor.numel() * tensor.itemsize,)
    data = torch.randint(bound, size, dtype=torch.uint8, device="cpu", generator=generator)
    return data.view(tensor.dtype).view(tensor.shape)


def _same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    return not first.numel() or torch.equal(_bytes_of(first), _bytes_of(second))


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.unsqueeze(-1).view(torch.uint8)
