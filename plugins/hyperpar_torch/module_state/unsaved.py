"""What a module holds beside its `state_dict`, which a load must report since it cannot restore it."""

from collections.abc import Container, Iterator, Sequence
from itertools import chain
from typing import Any

import torch
from torch import nn

from hyperpar.platform import Growing, Kept
from hyperpar_torch.module_state import internals, metrics
from hyperpar_torch.module_state.names import Address, Names, key_in
from hyperpar_torch.module_state.uninitialized import BufferChecks

NamedModules = Sequence[tuple[str, nn.Module]]


def kept_children(modules: NamedModules, names: Names, saved: Container[str]) -> dict[str, Kept]:
    """The non-persistent buffers and the metrics' state, by name, apart from the names that are `saved`."""
    checks = BufferChecks()
    children = {}
    for key, module, attribute, buffer in _buffers(modules):
        if buffer is not None and not internals.is_persistent(module, attribute):
            children[names.name(key)] = Kept(buffer, checks.begin(names.address(key).lineage, attribute))
    for path, module in metric_modules(modules):
        for attribute, value in metrics.state_of(module).items():
            children[names.name(key_in(path, attribute))] = Kept(value, metrics.NOT_PERSISTENT)
        for attribute, value in metrics.unregistered_state(module).items():
            children[names.name(key_in(path, attribute))] = Kept(value, metrics.UNREGISTERED)
    return {name: child for name, child in children.items() if name not in saved}


def vacant_buffers(modules: NamedModules, names: Names, saved: Container[str]) -> dict[str, Address]:
    """The persistent buffers that are None so far, by name. A running module may have put a tensor there."""
    vacant = {}
    for key, module, attribute, buffer in _buffers(modules):
        if buffer is None and internals.is_persistent(module, attribute):
            name = names.name(key)
            if name not in saved and not internals.has_switchable_buffers(module):
                vacant[name] = names.address(key)
    return vacant


def vacancy(lineage: Sequence[nn.Module]) -> Growing:
    """A place that takes a stored tensor, on the device of the module's nearest tensor."""
    tensors = (tensor for module in lineage for tensor in chain(module.parameters(), module.buffers()))
    device = next((tensor.device for tensor in tensors if not tensor.is_meta), "cpu")
    return Growing(Kept(torch.empty(0, device=device)))


def metric_modules(modules: NamedModules) -> NamedModules:
    module_types: set[type] = {type(module) for _, module in modules}
    metric_types = set(filter(metrics.is_metric, module_types))
    return [(path, module) for path, module in modules if type(module) in metric_types] if metric_types else []


def _buffers(modules: NamedModules) -> Iterator[tuple[str, nn.Module, str, Any]]:
    """Each buffer's key, module, attribute and value."""
    for path, module in modules:
        for attribute, buffer in internals.buffers(module).items():
            yield key_in(path, attribute), module, attribute, buffer
