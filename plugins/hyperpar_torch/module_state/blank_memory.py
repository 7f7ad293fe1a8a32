"""Tells from a small sample whether tensors look like memory that was allocated and never written."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import nn

from hyperpar_torch import internals

_SAMPLED_TENSORS = 32
_SAMPLED_ELEMENTS = 256
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# In these dtypes, the bytes of an address make a number that real data hardly ever holds.
_SHOW_ADDRESSES = (torch.float32, torch.bfloat16, torch.float64, torch.complex64, torch.int64, torch.bool)
_LOWEST_ADDRESS = 0x5500_0000_0000
_HIGHEST_ADDRESS = 0x7FFF_FFFF_FFFF


def sample(tensor: torch.Tensor) -> torch.Tensor:
    """A copy of the first elements that this rank holds. It is empty for a tensor of any unusual kind."""
    local = internals.local_tensor(tensor) if internals.is_dtensor(tensor) else tensor
    is_plain = type(local) in (torch.Tensor, nn.Parameter) and local.layout is torch.strided
    if not is_plain or local.is_meta or local.is_quantized or local.is_nested or not local.is_contiguous():
        return torch.empty(0, device="cpu")
    if not local.untyped_storage().nbytes():
        return torch.empty(0, device="cpu")
    return local.detach().view(-1)[:_SAMPLED_ELEMENTS].to("cpu", copy=True).resolve_conj()


def raw_bytes(elements: torch.Tensor) -> bytes:
    return elements.view(torch.uint8).numpy().tobytes() if elements.numel() else b""


def holds_addresses(elements: torch.Tensor) -> bool:
    """An allocator leaves its own pointers in the memory that it hands out."""
    if elements.dtype not in _SHOW_ADDRESSES:
        return False
    data = raw_bytes(elements)
    words = np.frombuffer(data, np.uint64, len(data) // 8)
    return bool(((words >= _LOWEST_ADDRESS) & (words <= _HIGHEST_ADDRESS) & (words % 8 == 0)).any())


def spread(weights: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """A few of the floating-point weights, from all over the model."""
    floats = [weight for weight in weights if weight.dtype in _FLOATS and not nn.parameter.is_lazy(weight)]
    # An odd stride does not fall into step with weights and biases that alternate.
    return floats[:: (len(floats) // _SAMPLED_TENSORS) | 1]


def look_blank(weights: Sequence[torch.Tensor]) -> bool:
    """Whether any of the weights holds leftovers, or every matrix holds zeros, as fresh pages do."""
    matrix_is_zero = []
    for weight in weights:
        elements = sample(weight)
        if holds_addresses(elements) or elements.isnan().any():
            return True
        if weight.ndim > 1 and elements.numel():
            matrix_is_zero.append(not elements.any())
    return bool(matrix_is_zero) and all(matrix_is_zero)
