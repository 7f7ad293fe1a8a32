"""Views of a global tensor whose shards are separate plain tensors, or are cut out of one."""

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import torch

from hyperpar.errors import InvalidValueError
from hyperpar.layout import Box, Shape
from hyperpar.platform import Fill, Parts, Sharded, TensorView
from hyperpar.platform.encodings import Outline
from hyperpar.platform.sharded import ShardedView
from hyperpar_torch import tensors


class Piece(NamedTuple):
    """A shard, as a tensor over the program's own memory with as many dims as the global tensor."""

    offset: Shape
    tensor: torch.Tensor


Cut = Callable[[torch.Tensor], Sequence[Piece]]
"""Finds the shards in a local tensor."""


class PiecesView(ShardedView):
    """A view that reads and writes the pieces in place.

    Args:
        native: The object that the program holds, which a load returns.
        shape: The shape of the global tensor.
        dtype: Its dtype.
        pieces: This rank's shards. There may be none.
    """

    def __init__(self, native: Any, shape: Sequence[int], dtype: torch.dtype, pieces: Sequence[Piece]) -> None:
        self._native = native
        pieces = pieces or [Piece((0,) * len(shape), torch.empty((0,) * len(shape), dtype=dtype, device="cpu"))]
        sharded = Sharded([piece.tensor for piece in pieces], shape, [piece.offset for piece in pieces])
        super().__init__(sharded, tensors.view)

    def load(self, fill: Fill) -> Any:
        super().load(fill)
        return self._native

    def start_load(self) -> tuple[Parts, Callable[[], Any]] | None:
        offer = super().start_load()
        if offer is None:
            return None
        parts, finish_pieces = offer

        def finish() -> Any:
            finish_pieces()
            return self._native

        return parts, finish


class CutView(PiecesView):
    """A parameter of which an optimizer sees only the local tensor, so that its slots do not know their sharding.

    Args:
        native: The object that the program holds, which a load returns.
        shape: The shape of the global tensor.
        local: This rank's data.
        cut: Finds the shards in `local`, or in any tensor of its shape.
    """

    def __init__(self, native: Any, shape: Sequence[int], local: torch.Tensor, cut: Cut) -> None:
        self.local_shape = local.shape
        self.cut = cut
        super().__init__(native, shape, local.dtype, cut(local.detach()))


class UnplacedOutline(Outline):
    """An optimizer's parameter that is cut, in a way that only its model can tell."""


def is_cut(parameter: TensorView | None) -> bool:
    """Whether an optimizer sees only a shard of this parameter, and does not know that it is one."""
    return isinstance(parameter, CutView | UnplacedOutline)


def placed(slot: Any, parameter: TensorView) -> Any:
    """Gives an optimizer's slot the sharding of its parameter, if the slot cannot know it.

    Raises:
        InvalidValueError: If the slot was computed from one shard, and is not shaped like it.
    """
    if isinstance(parameter, UnplacedOutline):
        raise InvalidValueError("its parameters are shards that only their model can place; put that in the state too")
    if not isinstance(parameter, CutView):
        return slot
    if type(slot) in tensors.ORDINARY_TYPES and slot.shape == parameter.local_shape:
        return CutView(slot, parameter.shape, slot, parameter.cut)
    is_whole = prod(parameter.local_shape) == prod(parameter.shape)
    if not is_whole and _holds_local_data(slot):
        raise InvalidValueError(
            "a slot was computed from one shard of its parameter and is not a plain tensor of that shape, so it is no "
            "part of a whole tensor. Store hyperpar.PerRank(optimizer.state_dict()) instead"
        )
    return slot


def _holds_local_data(slot: Any) -> bool:
    if isinstance(slot, dict):
        return any(map(_holds_local_data, slot.values()))
    if isinstance(slot, list | tuple):
        return any(map(_holds_local_data, slot))
    knows_its_sharding = hasattr(type(slot), "to_local")
    return isinstance(slot, torch.Tensor) and not knows_its_sharding and slot.dim() > 0


def flat_pieces(flat: torch.Tensor, shape: Sequence[int], start: int) -> list[Piece]:
    """Cuts consecutive elements of a tensor, in row-major order, into boxes. There are at most two for each dim.

    Args:
        flat: The elements, in one dim.
        shape: The shape of the tensor that they are from.
        start: The number of elements that come before them.
    """
    pieces = []
    taken = 0
    for box in _flat_boxes(tuple(shape), start, start + flat.numel()):
        pieces.append(Piece(box.offset, flat[taken : taken + box.volume].view(box.size)))
        taken += box.volume
    return pieces


def _flat_boxes(shape: Shape, start: int, end: int) -> Iterator[Box]:
    """The rest of a first row, then whole rows, then the beginning of a last row."""
    if start >= end:
        return
    if not shape:
        yield Box((), ())
        return
    row_shape = shape[1:]
    row_volume = prod(row_shape)
    position = start
    while position < end:
        row, within_row = divmod(position, row_volume)
        whole_rows = 0 if within_row else (end - position) // row_volume
        if whole_rows:
            yield Box((row,) + (0,) * len(row_shape), (whole_rows, *row_shape))
            position += whole_rows * row_volume
            continue
        length = min(end - position, row_volume - within_row)
        for box in _flat_boxes(row_shape, within_row, within_row + length):
            yield Box((row, *box.offset), (1, *box.size))
        position += length
