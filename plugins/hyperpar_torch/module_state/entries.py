"""Sorts the entries of a `state_dict` by what a load can do with them.

Parameters, and nearly all buffers, are filled in place. An *added* entry is any other, such as extra state or a
quantizer's scales. Only the module's own loading code can take that.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from hyperpar.platform import Growing, Kept
from hyperpar_torch.internals import own_tensors
from hyperpar_torch.module_state import internals, loaders
from hyperpar_torch.module_state.names import Address, Names

_REMEDY = (
    "If the layer is frozen, put hyperpar.Trainable(model) in the state, or leave the layer out with ignore=, and "
    "build it again before you load. Otherwise, give it the code to load what it saves"
)


@dataclass
class Entries:
    """What is unusual among a model's entries. The tables go by key."""

    children: dict[str, Growing | Kept] = field(default_factory=dict)
    """What stands for an entry in the state, where that is not the entry itself."""
    resizable: set[str] = field(default_factory=set)
    """The buffers that their modules' loading code resizes."""
    replaceable: dict[str, Address] = field(default_factory=dict)
    """The buffers that may grow, in modules with no such code."""
    added: dict[str, Address] = field(default_factory=dict)
    """The added entries that the model's loading code takes, apart from extra state."""
    withheld: set[str] = field(default_factory=set)
    """What `load_state_dict` must not be given."""


def sort_entries(state: Mapping[str, Any], names: Names, modules: Sequence[nn.Module]) -> Entries:
    """Sorts every entry.

    Args:
        state: The model's `state_dict`.
        names: Leads from its keys to their modules.
        modules: All the model's modules.
    """
    entries = Entries()
    fixed_ids = _fixed_buffer_ids(modules)
    unusual = {
        key: value for key, value in state.items() if type(value) is not nn.Parameter and id(value) not in fixed_ids
    }
    # A hook may have put a module's own tensor under another key.
    own_ids = own_tensor_ids(modules) if unusual else set()
    added_by_module: dict[str, dict[str, Any]] = {}
    for key, value in unusual.items():
        address = names.address(key)
        module = address.lineage[0]
        if address.attribute in internals.buffers(module):
            _sort_buffer(entries, key, value, address)
        elif address.attribute == internals.EXTRA_STATE and internals.takes_extra_state(module):
            entries.children[key] = Growing(value, any_shape=True)
        elif address.attribute not in internals.parameters(module) and id(value) not in own_ids:
            added_by_module.setdefault(key.removesuffix(address.attribute), {})[address.attribute] = value
    for prefix, added in added_by_module.items():
        lineage = names.address(prefix + next(iter(added))).lineage
        _sort_added(entries, state, prefix, lineage, added)
    return entries


def own_tensor_ids(modules: Sequence[nn.Module]) -> set[int]:
    return {id(tensor) for module in modules for tensor in own_tensors(module)}


def refuse_modules(entries: Entries, state: Mapping[str, Any], names: Names, modules: Sequence[nn.Module]) -> None:
    """Refuses the tensors of the modules whose own `state_dict` is not implemented."""
    refused_ids = set(map(id, modules))
    for key, value in state.items():
        module = names.address(key).lineage[0]
        if id(module) in refused_ids:
            error = f"{type(module).__name__} does not implement state_dict, so it cannot be restored. {_REMEDY}"
            entries.children[key] = Kept(value, error=error)


def differ(given: Any, found: Any) -> bool:
    """Whether two values of an entry are sure to differ. Only numbers, text and plain tensors are compared."""
    if isinstance(given, bool | int | str):
        return isinstance(found, bool | int | str) and given != found
    if isinstance(given, float):
        return isinstance(found, float) and repr(given) != repr(found)
    if given is found or not _is_plain_tensor(given) or not _is_plain_tensor(found):
        return False
    if (given.shape, given.dtype, given.device) != (found.shape, found.dtype, found.device):
        return bool(given.shape != found.shape)
    return not torch.equal(_as_bytes(given), _as_bytes(found))


def _is_plain_tensor(value: Any) -> bool:
    return type(value) is torch.Tensor and value.layout is torch.strided and not (value.is_quantized or value.is_meta)


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A NaN equals itself in this form."""
    return tensor.detach().resolve_conj().resolve_neg().flatten().contiguous().view(torch.uint8)


def _fixed_buffer_ids(modules: Sequence[nn.Module]) -> set[int]:
    """The buffers that cannot grow, since they are not empty and their modules have no code to resize them."""
    ordinary = [module for module in modules if internals.buffers(module) and not internals.loaders(module)]
    buffers = (buffer for module in ordinary for buffer in internals.buffers(module).values())
    return {id(buffer) for buffer in buffers if type(buffer) is torch.Tensor and buffer.numel()}


def _sort_buffer(entries: Entries, key: str, buffer: Any, address: Address) -> None:
    """A buffer that may grow is shown as a copy, since PyTorch never resizes memory that NumPy has once seen."""
    if type(buffer) is not torch.Tensor:
        return
    if loaders.resizes(address.lineage[0], address.attribute):
        entries.children[key] = Growing(buffer.detach().clone(), any_shape=True)
        entries.resizable.add(key)
    elif not buffer.numel():
        entries.children[key] = Growing(buffer.detach().clone())
        entries.replaceable[key] = address


def _sort_added(
    entries: Entries, state: Mapping[str, Any], prefix: str, lineage: Sequence[nn.Module], added: Mapping[str, Any]
) -> None:
    module = lineage[0]
    rejected = loaders.rejected_keys(lineage, added)
    for attribute, value in added.items():
        key = prefix + attribute
        if attribute not in rejected:
            entries.added[key] = Address(tuple(lineage), attribute)
            if _may_grow(internals.metric_defaults(module).get(attribute, value)):
                entries.children[key] = Growing(value, any_shape=True)
            continue

        entries.withheld.add(key)
        is_filled_in_place = isinstance(value, torch.Tensor) and vars(module).get(attribute) is value
        if is_filled_in_place:
            continue
        error = (
            f"{type(module).__name__} puts {attribute!r} in its state_dict, but its load_state_dict cannot take that "
            f"back, so it cannot be restored. {_REMEDY}"
        )
        # A quantized weight means nothing without its scales, so the weight is what must be left out.
        described_key = prefix + attribute.partition(".")[0]
        refused_key = described_key if described_key in state else key
        entries.children[key] = Kept(value)
        entries.children[refused_key] = Kept(state[refused_key], error=error)


def _may_grow(value: Any) -> bool:
    """A single number may stand for a vector until the first update, as in many metrics. A larger tensor is strict."""
    if isinstance(value, torch.Tensor):
        return type(value) is torch.Tensor and value.numel() <= 1
    return value is None or isinstance(value, list | tuple | dict)
