"""The quick way to the memory of an ordinary tensor on the CPU."""

import torch
from torch.autograd.graph import increment_version

from hyperpar import dtypes
from hyperpar.dtypes import Array
from hyperpar_torch.transfer import as_array


def host_array(tensor: torch.Tensor, will_write: bool) -> tuple[Array, str] | None:
    """None for any tensor that needs the checks of a view. One with attributes may be another library's shard."""
    if type(tensor) is not torch.Tensor or not tensor.is_cpu or tensor.layout is not torch.strided:
        return None
    is_special = tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    if is_special or vars(tensor) or not tensor.data_ptr() or not tensor.is_contiguous():
        return None
    if will_write:
        increment_version(tensor)
    return as_array(tensor), dtypes.canonical(tensor.dtype)
