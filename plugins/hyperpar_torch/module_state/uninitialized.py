"""Finds the non-persistent buffers that were never initialised, as after `to_empty` on a model built on `meta`.

PyTorch keeps no record of that, so there are three kinds of evidence. The model's initialisers may say what a buffer
should hold. Its own memory may show leftovers. And if the weights around it were blank before the load, it is blank
too, unless it has been written since.
"""

from collections.abc import Callable, Iterator, MutableMapping, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from hyperpar_torch.internals import is_fsdp2
from hyperpar_torch.module_state import blank_memory, internals
from hyperpar_torch.module_state.recomputing import Recomputer

_ENOUGH_WEIGHTS = 8
_REMEDY = (
    "Before the load, write their values in place, with the model's initialiser (transformers has "
    "model.initialize_weights()) or with buffer.copy_(...). If they are right, name them in ignore="
)
ON_META = (
    f"no checkpoint holds these buffers, and they are still on meta. Give them memory, as to_empty does. {_REMEDY}"
)
UNINITIALIZED = (
    "no checkpoint holds these buffers, and they seem to be uninitialised, as after to_empty, so the model's output "
    f"may be wrong. {_REMEDY}"
)


class _Blank(NamedTuple):
    """A buffer as it was when the weights around it were found blank."""

    write_count: int | None
    first_bytes: bytes


# A load overwrites the evidence, so the first finding about each buffer is kept. It is None for a sound one.
_findings: MutableMapping[torch.Tensor, _Blank | None] = WeakIdKeyDictionary()


class BufferChecks:
    """Checks the buffers of one model."""

    def __init__(self) -> None:
        self._recomputer = Recomputer()
        self._blank_counts: dict[int, int | None] = {}

    def begin(self, lineage: Sequence[nn.Module], name: str) -> Callable[[], str | None]:
        """Notes what a load would overwrite, and returns the function that gives the buffer's warning after the load.

        Args:
            lineage: The module that has the buffer, and then each one that encloses it.
            name: The buffer's name in that module.
        """
        buffer = internals.buffers(lineage[0])[name]
        if buffer not in _findings:
            _findings[buffer] = self._finding(lineage, buffer)
        return partial(self._warning, lineage, name)

    def _finding(self, lineage: Sequence[nn.Module], buffer: torch.Tensor) -> _Blank | None:
        scope = next(filter(_has_enough_weights, lineage), lineage[-1])
        if id(scope) not in self._blank_counts:
            self._blank_counts[id(scope)] = _write_count_if_blank(scope, lineage)
        blank_count = self._blank_counts[id(scope)]
        if blank_count is None or (internals.write_count(buffer) or 0) > blank_count:
            return None
        return _as_it_is(buffer)

    def _warning(self, lineage: Sequence[nn.Module], name: str) -> str | None:
        # One of the module's load hooks may have replaced the buffer.
        buffer = internals.buffers(lineage[0]).get(name)
        if buffer is None or nn.parameter.is_lazy(buffer) or not buffer.numel():
            return None
        if buffer.is_meta:
            return ON_META
        is_still_blank = _findings.get(buffer) == _as_it_is(buffer)
        is_suspect = is_still_blank or blank_memory.holds_addresses(blank_memory.sample(buffer))
        holds_initial_value = self._recomputer.holds_initial_value(lineage, name, is_suspect=is_suspect)
        is_sound = not is_suspect if holds_initial_value is None else holds_initial_value
        return None if is_sound else UNINITIALIZED


def _as_it_is(buffer: torch.Tensor) -> _Blank:
    """A write through `.data` is not counted, but shows in the bytes."""
    return _Blank(internals.write_count(buffer), blank_memory.raw_bytes(blank_memory.sample(buffer)))


def _has_enough_weights(module: nn.Module) -> bool:
    return len(list(islice(module.parameters(), _ENOUGH_WEIGHTS))) == _ENOUGH_WEIGHTS


def _write_count_if_blank(module: nn.Module, lineage: Sequence[nn.Module]) -> int | None:
    """How often a module's weights have been written, if they are blank; None if they are not.

    The count need not be 0, since `DistributedDataParallel` writes each tensor once as it broadcasts it.
    """
    if _is_mostly_unwritten([*_layer_write_counts(module), *_shard_write_counts(module, lineage)]):
        return 0
    weights = blank_memory.spread(module.parameters())
    if not blank_memory.look_blank(weights):
        return None
    return min(internals.write_count(weight) or 0 for weight in weights)


def _is_mostly_unwritten(write_counts: Sequence[int | None]) -> bool:
    """A program may replace a few weights after they were made, whereas `to_empty` replaces all."""
    return 2 * write_counts.count(0) > len(write_counts)


def _layer_write_counts(module: nn.Module) -> Iterator[int | None]:
    """The constructors of PyTorch's layers write their weights in place, so an unwritten one was put there later."""
    for layer in module.modules():
        initializer = getattr(type(layer), "reset_parameters", None)
        if str(getattr(initializer, "__module__", "")).startswith("torch.nn.modules."):
            weights = internals.parameters(layer).values()
            yield from (internals.write_count(own) for own in weights if type(own) is nn.Parameter and not own.is_meta)


def _shard_write_counts(module: nn.Module, lineage: Sequence[nn.Module]) -> Iterator[int | None]:
    """FSDP2 writes each shard as it makes it. A change of dtype replaces the shard too, and so tells nothing."""
    own_ids = set(map(id, module.parameters()))
    holders = {id(holder): holder for holder in (*lineage, *module.modules()) if is_fsdp2(holder)}
    for holder in holders.values():
        for weight, memory in internals.fsdp2_memory(holder):
            if id(weight) in own_ids and weight.dtype == torch.get_default_dtype() and not weight.is_meta:
                yield internals.write_count(weight) or internals.write_count(memory)
