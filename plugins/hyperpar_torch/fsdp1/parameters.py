"""Views of the parameters that FSDP1 has flattened. Each holds a range of a tensor's elements, which is a few boxes.

Such a parameter does not know its range. It is noted here whenever its model or its flat parameter is seen.
"""

from collections.abc import Hashable
from math import prod
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from hyperpar import dtypes
from hyperpar.errors import InvalidValueError
from hyperpar.layout import Box, Shape
from hyperpar.platform import TensorView
from hyperpar_torch import tensors
from hyperpar_torch.fsdp1 import internals
from hyperpar_torch.pieces import CutView, Piece, UnplacedOutline, flat_pieces

PASS_THE_MODEL = "Put the outermost FullyShardedDataParallel module itself in the state"


class _Range(NamedTuple):
    """The elements of a tensor that this rank holds."""

    shape: Shape
    strides: Shape | None
    start: int
    length: int
    identity: Hashable

    def cut(self, local: torch.Tensor) -> list[Piece]:
        if local.shape == self.shape:
            return [Piece((0,) * len(self.shape), local)]
        if self.strides is None:
            return flat_pieces(local, self.shape, self.start)

        strides = self.strides
        dims_in_memory = sorted(range(len(self.shape)), key=lambda dim: -strides[dim])
        places = [dims_in_memory.index(dim) for dim in range(len(self.shape))]
        pieces = flat_pieces(local, [self.shape[dim] for dim in dims_in_memory], self.start)
        return [Piece(tuple(offset[place] for place in places), tensor.permute(places)) for offset, tensor in pieces]


_ranges: Any = WeakIdKeyDictionary()


def is_flattened(tensor: torch.Tensor) -> bool:
    return internals.FLATTENED_MARK in tensor.__dict__


def of_member(flat: nn.Parameter, index: int, member: internals.Member) -> nn.Parameter:
    """A parameter over this rank's part of a member: the original if FSDP keeps that, and otherwise a new one."""
    if member.is_dtensor_shard:
        raise InvalidValueError("FSDP1 over tensor parallel is not supported; shard the model with fully_shard instead")
    parameters = member.originals
    identity: Hashable = (id(flat), index)
    if parameters:
        identity = id(parameters[0])
    else:
        parameters = [nn.Parameter(internals.local_shard(flat)[member.span], flat.requires_grad)]
        setattr(parameters[0], internals.FLATTENED_MARK, True)
    length = member.span.stop - member.span.start
    for parameter in parameters:
        _ranges[parameter] = _Range(member.shape, member.strides, member.start, length, identity)
    return parameters[0]


def view(parameter: torch.Tensor) -> TensorView:
    """A view of a parameter that `is_flattened`.

    Raises:
        InvalidValueError: If it is not known which elements it holds.
    """
    held = _ranges.get(parameter)
    if held is None:
        raise InvalidValueError(f"a parameter that FSDP1 flattened does not say what it holds. {PASS_THE_MODEL}")
    is_flat_range = parameter.shape == (held.length,)
    is_whole = parameter.shape == held.shape and prod(held.shape) == held.length
    if not is_flat_range and not is_whole:
        raise InvalidValueError(f"FSDP1 has gathered this parameter into a copy that it will drop. {PASS_THE_MODEL}")
    cut_view = CutView(parameter, held.shape, tensors.dense(parameter.detach()), held.cut)
    cut_view.identity = held.identity
    return cut_view


def view_for_optimizer(parameter: torch.Tensor) -> TensorView:
    """As `view`, but the model may come later in the state. The identity is then all that is known."""
    try:
        return view(parameter)
    except InvalidValueError:
        whole = Box.whole(parameter.shape)
        return UnplacedOutline(whole.size, dtypes.canonical(str(parameter.dtype)), (whole,), id(parameter))
