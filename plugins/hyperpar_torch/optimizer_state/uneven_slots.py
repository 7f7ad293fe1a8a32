"""Slots that are quantized on some ranks and plain on others.

torchao's optimizers quantize a shard only if it is a whole number of blocks, and the last shard of a parameter may be
shorter than the others. Such shards make no whole tensor, so every rank must store its own.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from hyperpar_torch import composites, internals
from hyperpar_torch.shardings import sharding_of

_loaded: Any = WeakIdKeyDictionary()


def note_loaded(slots: Mapping[str, Any]) -> None:
    """A loaded slot has the form that the checkpoint had, whatever the optimizer would have made."""
    for slot in slots.values():
        if internals.is_dtensor(slot):
            _loaded[slot] = True


def store_by_shard_if_mixed(optimizer: Any, parameter: torch.Tensor, slots: Mapping[str, Any]) -> None:
    """Every rank comes to the same decision, without communicating."""
    make_slot = internals.slot_maker(optimizer)
    if make_slot is None or not internals.is_dtensor(parameter):
        return
    made_here = [slot for slot in slots.values() if internals.is_dtensor(slot) and slot not in _loaded]
    shapes = sharding_of(parameter).all_local_shapes
    if not made_here or len(shapes) < 2:
        return
    examples = [make_slot(torch.empty(shape, dtype=parameter.dtype, device="meta")) for shape in shapes]
    if len(set(map(composites.is_composite, examples))) > 1:
        for slot in made_here:
            composites.set_stored_by_shard(slot, True)
