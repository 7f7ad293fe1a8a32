"""The dtypes in which a model of mixed precision is offered. A load never casts, but it takes the view that fits."""

from collections.abc import Mapping
from typing import NamedTuple

from hyperpar.formats.deepspeed.arrays import Tensor
from hyperpar.formats.deepspeed.weights import Weights
from hyperpar.state.names import some_names

_FULL = "float32"
_BFLOAT16 = "bfloat16"
_LOW = (_BFLOAT16, "float16")
_ROUNDED_SLOTS = (
    f"DeepSpeed updated master weights in {_FULL}, and this optimizer updates the model's own, so its state is rounded "
    f"to {_BFLOAT16} and small updates will be lost. To continue as precisely, keep the model in {_FULL} and compute "
    "under autocast"
)


class Precision(NamedTuple):
    tensors: Mapping[str, Tensor]
    has_masters: bool
    """Whether the master weights are the model's. Otherwise they belong with the optimizer."""
    notes: tuple[str, ...] = ()
    slot_dtype: str | None = None
    """What the optimizer's slots are rounded to, if anything."""


def precisions(weights: Weights, masters: Mapping[str, Tensor]) -> list[Precision]:
    """Each differs from those before it. The first is all in float32, with the values that `zero_to_fp32` gives."""
    stored = weights.tensors
    low = next((stored[name].array.dtype for name in masters if stored[name].array.dtype in _LOW), None)
    if low is None or all(master.array.dtype in _LOW for master in masters.values()):
        return [Precision({**stored, **masters}, has_masters=True)]

    widened = {name: tensor.as_dtype(_FULL) for name, tensor in stored.items() if tensor.array.dtype in _LOW}
    # Whether a model's buffers are cast with its parameters depends on the program, and on DeepSpeed's version.
    wide_buffers = {name: tensor for name, tensor in widened.items() if name in weights.buffers}
    low_buffers = {name: stored[name].as_dtype(low) for name in weights.buffers if stored[name].array.dtype == _FULL}
    rounding = f"these buffers are stored in {_FULL}, and are rounded to {low}: {some_names(list(low_buffers))}"
    candidates = [
        Precision({**stored, **widened, **masters}, has_masters=True),
        Precision(stored, has_masters=False),
        Precision({**stored, **masters}, has_masters=True),  # as float32 adapters on a frozen model are
        Precision({**stored, **wide_buffers}, has_masters=False),
        Precision({**stored, **low_buffers}, has_masters=False, notes=(rounding,)),
    ]
    by_dtypes: dict[tuple[str, ...], Precision] = {}
    for candidate in candidates:
        by_dtypes.setdefault(tuple(tensor.array.dtype for tensor in candidate.tensors.values()), candidate)
    distinct = list(by_dtypes.values())
    # Adam's second moment is far too small for float16.
    rounded = [
        precision._replace(notes=(*precision.notes, _ROUNDED_SLOTS), slot_dtype=low)
        for precision in distinct
        if low == _BFLOAT16 and not precision.has_masters
    ]
    return distinct + rounded
