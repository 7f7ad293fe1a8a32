"""A module's tensors, under the names that they would have without wrappers."""

import inspect
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from copy import copy
from typing import Any

import torch
from torch import nn

from hyperpar.platform import Branch
from hyperpar_torch import internals
from hyperpar_torch.module_state import entries, metrics, trainable, unsaved
from hyperpar_torch.module_state import internals as module_internals
from hyperpar_torch.module_state.names import Names

_SHOWN_KEYS = 10
_log = logging.getLogger("hyperpar")


def named_parameters(model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """Each parameter of a module once, with its name."""
    _reshard(model.modules())
    parameters = dict(model.named_parameters())
    keys_by_name = Names(model).keys_by_name(parameters)
    return ((name, parameters[key]) for name, key in keys_by_name.items())


def expand(model: nn.Module) -> Branch:
    """The entries of a module's `state_dict`, by name, and the way to put loaded ones back."""
    capture = _Capture(model)
    return Branch(capture.entries(), capture.rebuild)


def expand_state(model: nn.Module) -> Branch:
    """As `expand`, but it marks the entries that may grow or cannot be loaded, and adds what `state_dict` omits."""
    capture = _Capture(model)
    return Branch(capture.children(), capture.rebuild)


def expand_trainable(model: nn.Module) -> Branch:
    """As `expand`, but everything is kept as it is except the parameters that require gradients."""
    _reshard(model.modules())
    return trainable.expand(model, list(model.named_modules(remove_duplicate=False)))


class _Capture:
    """A model's `state_dict`, as it was at the start of one save or load."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._named_modules = list(model.named_modules(remove_duplicate=False))
        self._modules = list({id(module): module for _, module in self._named_modules}.values())
        _reshard(self._modules)
        self._state, declining = _state_dict_of_all(model, self._modules)
        self._names = Names(model)
        self._keys_by_name = self._names.keys_by_name(self._state)
        self._entries = entries.sort_entries(self._state, self._names, self._modules)
        if declining:
            entries.refuse_modules(self._entries, self._state, self._names, declining)
        vacant = unsaved.vacant_buffers(self._named_modules, self._names, self._keys_by_name)
        self._vacancies = {name: (address, unsaved.vacancy(address.lineage)) for name, address in vacant.items()}

    def entries(self) -> dict[str, Any]:
        return {name: self._state[key] for name, key in self._keys_by_name.items()}

    def children(self) -> dict[str, Any]:
        children = self.entries()
        children |= {self._names.name(key): child for key, child in self._entries.children.items()}
        children |= {name: vacancy for name, (_, vacancy) in self._vacancies.items()}
        return children | unsaved.kept_children(self._named_modules, self._names, children)

    def rebuild(self, loaded: dict[Any, Any]) -> nn.Module:
        updated = self._updated_state(loaded)
        # load_state_dict takes time quadratic in the number of modules, so it is skipped if it has nothing to do.
        if not self._was_loaded_in_place(updated) or internals.has_custom_loading(*self._modules):
            self._load_state_dict(updated)
            self._warn_of_dropped_entries(updated)
        for _, metric in unsaved.metric_modules(self._named_modules):
            module_internals.forget_metric_result(metric)
        return self._model

    def _updated_state(self, loaded: Mapping[str, Any]) -> dict[str, Any]:
        """What to pass to `load_state_dict`. The buffers that have grown are put in place, so that it fits them."""
        state, keys_by_name = self._state, self._keys_by_name
        if self._fill_vacancies(loaded):
            state, _ = _state_dict_of_all(self._model, self._modules)
            keys_by_name = self._names.keys_by_name(state)

        # A copy keeps the modules' version numbers, which are an attribute of the dict.
        updated = copy(state)
        for name, key in keys_by_name.items():
            updated[key] = loaded.get(name, state[key])
        for key in self._entries.resizable:
            updated[key] = updated[key].clone()  # which can be resized again, should the module keep it
        for key, address in self._entries.replaceable.items():
            has_grown = updated[key].shape != state[key].shape
            updated[key] = address.put(updated[key]) if has_grown else state[key]
        for key, address in self._entries.added.items():
            if address.attribute in metrics.state_of(address.lineage[0]):
                updated[key] = metrics.on_own_device(address.lineage[0], updated[key])
        for key in self._entries.withheld:
            del updated[key]
        return updated

    def _fill_vacancies(self, loaded: Mapping[str, Any]) -> bool:
        """Returns whether any buffer that was None now has a tensor, and so an entry."""
        is_any_filled = False
        for name, (address, vacancy) in self._vacancies.items():
            if name in loaded and loaded[name] is not vacancy.value.value:
                address.put(loaded[name])
                is_any_filled = True
        return is_any_filled

    def _load_state_dict(self, updated: dict[str, Any]) -> None:
        """Each call gets a copy, since it may take entries out."""
        try:
            self._model.load_state_dict(copy(updated))
        except RuntimeError:
            # A module may refuse an entry once it has run, as an 8-bit layer does with its scales. If the entry is
            # the module's own memory, it has been filled already.
            state, _ = _state_dict_of_all(self._model, self._modules)
            filled = [key for key in self._entries.added if updated[key] is state.get(key)]
            if not filled:
                raise
            rest = copy(updated)
            for key in filled:
                del rest[key]
            self._model.load_state_dict(rest)

    def _was_loaded_in_place(self, updated: Mapping[str, Any]) -> bool:
        """Whether every entry is still the same object, and is a module's own tensor rather than a hook's copy."""
        own_ids = entries.own_tensor_ids(self._modules)
        return all(value is self._state.get(key) and id(value) in own_ids for key, value in updated.items())

    def _warn_of_dropped_entries(self, updated: Mapping[str, Any]) -> None:
        """A module's loading code may accept an entry and discard it, which shows only afterwards."""
        if not self._entries.added:
            return
        state, _ = _state_dict_of_all(self._model, self._modules)
        dropped = [key for key in self._entries.added if entries.differ(updated[key], state.get(key))]
        if dropped:
            _log.warning(
                "%s: load_state_dict was given the stored values, but state_dict now gives others, so they may not "
                "have been restored",
                ", ".join(map(self._names.name, dropped[:_SHOWN_KEYS])),
            )


def _reshard(modules: Iterable[Any]) -> None:
    """After a forward pass, FSDP2 may expose gathered copies of the parameters, which it later throws away."""
    for module in modules:
        if internals.is_fsdp2(module):
            module.reshard()


def _state_dict_of_all(model: nn.Module, modules: Sequence[nn.Module]) -> tuple[dict[str, Any], list[nn.Module]]:
    """The `state_dict`, and the modules that do not implement their part of it. Those may yet be ignored."""
    try:
        return _state_dict(model), []
    except NotImplementedError:
        declining = list(filter(module_internals.declines_saving, modules))
        if not declining:
            raise
    with ExitStack() as stack:
        for module in declining:
            stack.enter_context(module_internals.ordinary_saving(module))
        return _state_dict(model), declining


def _state_dict(model: nn.Module) -> dict[str, Any]:
    """Asks for the parameters themselves where it can, so that a hook's copies can be told from them."""
    try:
        inspect.signature(model.state_dict).bind(keep_vars=True)
    except TypeError:
        return model.state_dict()
    with torch.no_grad():
        return model.state_dict(keep_vars=True)
