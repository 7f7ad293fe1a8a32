"""Copies thousands of ordinary small tensors on the CPU in one call."""

from collections.abc import Sequence
from operator import attrgetter

import torch

from hyperpar import dtypes
from hyperpar.dtypes import Array
from hyperpar_torch.transfer import as_array


@torch.no_grad()
def stack(tensors: Sequence[torch.Tensor]) -> Array | None:
    if not _are_ordinary(tensors):
        return None
    try:
        return as_array(torch.stack(list(tensors)))
    except (RuntimeError, TypeError):  # some are sparse, say; a view of each will tell
        return None


@torch.no_grad()
def unstack(array: Array, stacked: torch.Tensor, into: Sequence[torch.Tensor] | None) -> Sequence[torch.Tensor] | None:
    """`stacked` is a new tensor with the array's shape, and with the dtype that its bits stand for."""
    if into is not None and not _are_ordinary(into):
        return None
    dtypes.as_raw(as_array(stacked))[...] = array
    try:
        if into is None:
            return torch.unbind_copy(stacked)  # type: ignore[func-returns-value]
        torch.unbind_copy(stacked, out=list(into))
    except RuntimeError:  # one is expanded, say, or PyTorch cannot copy this dtype
        return None
    return into


def _are_ordinary(tensors: Sequence[torch.Tensor]) -> bool:
    """A tensor with attributes may be another library's shard, and one with no address has had its memory freed."""
    if type(tensors[0]) is not torch.Tensor or any(map(vars, tensors)) or not all(map(attrgetter("is_cpu"), tensors)):
        return False
    try:
        return all(map(torch.Tensor.data_ptr, tensors))
    except RuntimeError:  # a sparse one has no storage
        return False
