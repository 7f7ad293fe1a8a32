"""Remembers what a load put into each parameter's slots, so that a save can tell whether this rank has updated them.

An optimizer such as Muon updates each parameter on one rank. A load cannot know which, and gives the slots to all.
"""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from hyperpar_torch.optimizer_state import nests

_SAMPLE_LENGTH = 1024

_samples_by_parameter: Any = WeakIdKeyDictionary()
"""For each parameter, a sample of the loaded slots by the kind of optimizer, since an inner one has the same."""


def remember(parameter: torch.Tensor, kind: str, slots: Mapping[str, Any]) -> None:
    has_other_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
    sample = _sample(slots) if has_other_ranks else None
    _samples_by_parameter.setdefault(parameter, {})[kind] = sample


def are_unchanged(parameter: torch.Tensor, kind: str, slots: Mapping[str, Any]) -> bool:
    samples = _samples_by_parameter.get(parameter, {})
    if samples.get(kind) is not None and samples[kind] != _sample(slots):
        del samples[kind]
    return samples.get(kind) is not None


def _sample(slots: Mapping[str, Any]) -> Hashable:
    """None for sharded slots, which every rank updates. Values tell, since not every update raises a version."""
    items = dict(nests.find(slots, lambda item: isinstance(item, torch.Tensor | int | float)))
    tensors = nests.tensors_in(items).values()
    if any(type(tensor) is not torch.Tensor or tensor.layout is not torch.strided for tensor in tensors):
        return None
    return hash(tuple((path, _some_bits(item)) for path, item in items.items()))


def _some_bits(item: torch.Tensor | int | float) -> Hashable:
    if not isinstance(item, torch.Tensor):
        return repr(item)
    spread = item.detach().flatten()[:: 1 + item.numel() // _SAMPLE_LENGTH]
    return spread.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy(force=True).tobytes()
