"""Host memory that JAX adopts as an array's own, so that a load on the CPU copies nothing a second time."""

import ctypes
import mmap
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np

from hyperpar.dtypes import Array
from hyperpar.layout import Shape

# XLA's CPU client copies a buffer that is not aligned to this many bytes.
_ALIGNMENT = 64
_HUGE_PAGE_BYTES = 2 << 20


def allocate(shape: Shape, dtype: np.dtype[Any]) -> Array:
    """An aligned, contiguous array with unspecified values."""
    nbytes = prod(shape) * dtype.itemsize
    if nbytes >= _HUGE_PAGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        return np.ndarray(shape, dtype, _huge_pages(nbytes))
    memory = np.empty(nbytes + _ALIGNMENT, np.uint8)
    # NumPy's own `memory.ctypes.data` takes three times as long.
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory.data))
    padding = -address % _ALIGNMENT
    return np.ndarray(shape, dtype, memory, padding)


def _huge_pages(nbytes: int) -> mmap.mmap:
    """Faulting in ordinary pages would take longer than reading into them."""
    pages = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    with suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages
