"""Subclasses whose values are simply those of their one inner tensor, as a float8 training weight's are.

Such a wrapper changes how a model computes, and not what it holds. It is stored as the plain tensor, so that a plain
model's checkpoint loads into it, and the other way round.
"""

from collections.abc import Hashable
from typing import Any

import torch

from hyperpar_torch import dtensors, flattening, internals, tensors
from hyperpar_torch.tensors import LocalView

_MAX_CACHED_PROBES = 4096
_probed: dict[Hashable, bool] = {}


def view(composite: torch.Tensor) -> LocalView | None:
    """A view of the inner tensor of a thin wrapper, or of a DTensor of one. None for any other composite."""
    is_in_dtensor = internals.is_dtensor(composite)
    wrapper = internals.local_tensor(composite) if is_in_dtensor else composite
    inner = flattening.inner_tensors(wrapper)
    paths = [path for path, tensor in inner.items() if tensor.dim()]
    if len(paths) != 1 or any(len(path) > 1 for path in inner):
        return None
    data = inner[paths[0]]
    caches = [path[0] for path in inner if path not in paths]
    looks_alike = (data.shape, data.dtype) == (wrapper.shape, wrapper.dtype) and data.is_floating_point()
    if not looks_alike or (caches and not _drops_scalars(wrapper)) or not _shows_inner_values(wrapper):
        return None

    def finish_load() -> torch.Tensor:
        # They were computed from the old values.
        for name in caches:
            setattr(wrapper, name, None)
        return composite

    inner_view: LocalView
    if is_in_dtensor:
        inner_view = dtensors.view(composite, data)
    else:
        inner_view = dtensors.view(data) if internals.is_dtensor(data) else tensors.view(data)
    inner_view.finish_load = finish_load
    return inner_view


def _drops_scalars(wrapper: torch.Tensor) -> bool:
    """A `state_dict` holds detached tensors, so what `detach` leaves out is only a cache."""
    return len(flattening.inner_tensors(wrapper.detach())) == 1


def _shows_inner_values(wrapper: torch.Tensor) -> bool:
    key = (type(wrapper), wrapper.dtype, wrapper.dim(), tuple(flattening.settings(wrapper).items()))
    if key not in _probed:
        if len(_probed) >= _MAX_CACHED_PROBES:
            _probed.clear()
        _probed[key] = _probe(wrapper)
    return _probed[key]


def _probe(wrapper: Any) -> bool:
    """Wraps a small tensor in the same context, and copies the values out. All ranks thus get the same answer."""
    shape = tuple(range(2, 2 + wrapper.dim()))
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(shape, generator=generator, device="cpu", dtype=torch.float64).to(wrapper.dtype)
    shown = torch.zeros_like(values)
    # A subclass refuses what it cannot do with whatever error it likes.
    try:
        with torch.no_grad():
            twin = flattening.with_inner_tensors(wrapper.detach(), lambda _: values.clone(), shape)
            shown.copy_(twin)
            return type(twin) is type(wrapper) and torch.equal(shown, values)
    except Exception:
        return False
