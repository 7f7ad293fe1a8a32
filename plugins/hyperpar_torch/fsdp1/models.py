"""Makes a model under FSDP1 look like the plain one for a moment, so that it is taken apart without gathering."""

from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from hyperpar.errors import InvalidValueError
from hyperpar.platform import Branch, Kept
from hyperpar_torch.fsdp1 import internals, parameters

_ABSENT = object()


def named_parameters(
    model: nn.Module, of_plain: Callable[[nn.Module], Iterator[tuple[str, nn.Parameter]]]
) -> Iterator[tuple[str, nn.Parameter]]:
    """Applies `of_plain` to any model. Without `use_orig_params`, the parameters are views that get no gradients."""
    with _Disguise(_wrappers(model)).applied():
        return of_plain(model)


def expand(model: nn.Module, expand_plain: Callable[[nn.Module], Branch]) -> Branch:
    """Applies `expand_plain` to any model."""
    wrappers = _wrappers(model)
    if not wrappers:
        return expand_plain(model)
    disguise = _Disguise(wrappers)
    with disguise.applied():
        branch = expand_plain(model)
    disguise.check_has_all_parameters(branch)

    def rebuild(loaded: dict[Any, Any]) -> Any:
        with disguise.applied():
            rebuilt = branch.rebuild(loaded)
        disguise.cast_buffers_back()
        return rebuilt

    return Branch(branch.children, rebuild)


def _wrappers(model: nn.Module) -> list[nn.Module]:
    if not internals.is_imported():
        return []
    wrapper_type = internals.wrapper_type()
    modules = list(model.modules())
    wrappers = [module for module in modules if isinstance(module, wrapper_type)]
    if not isinstance(model, wrapper_type):
        _check_none_was_taken_out(modules, wrappers)
    return wrappers


def _check_none_was_taken_out(modules: Sequence[nn.Module], wrappers: Sequence[nn.Module]) -> None:
    """Without `use_orig_params`, a layer has handed its parameters to its wrapper, and so seems to have none."""
    wrapped = {module for wrapper in wrappers for module in wrapper.modules()}
    for module in modules:
        has_parameters = any(parameter is not None for parameter in internals.parameter_table(module).values())
        if has_parameters or module in wrapped:
            continue
        if any(map(internals.is_view_of_flat_parameter, vars(module).values())):
            raise InvalidValueError(
                f"the weights of a {type(module).__name__} belong to an FSDP1 wrapper. {parameters.PASS_THE_MODEL}"
            )


class _Disguise:
    """The changes to the modules' tables that hide FSDP: no hooks, no flat parameters, and no cast buffers."""

    def __init__(self, wrappers: Sequence[nn.Module]) -> None:
        self._changes: list[tuple[MutableMapping[str, Any], str, Any]] = []
        self._parameters: list[nn.Parameter] = []
        self._buffer_copies: dict[torch.Tensor, torch.Tensor] = {}
        for wrapper in wrappers:
            if internals.is_summoned(wrapper):
                raise InvalidValueError("FSDP1's parameters are gathered; call this outside summon_full_params")
            for attribute, hooks in internals.hook_tables_without_fsdp(wrapper).items():
                self._changes.append((vars(wrapper), attribute, hooks))
            self._show_members(wrapper)
            self._show_original_dtypes(wrapper)

    def _show_members(self, wrapper: Any) -> None:
        flat = internals.flat_parameter(wrapper)
        if flat is None:
            return
        internals.reshard(wrapper)
        self._changes.append((internals.parameter_table(wrapper.module), internals.FLAT_PARAMETER, _ABSENT))
        for index, member in enumerate(internals.members(flat)):
            parameter = parameters.of_member(flat, index, member)
            self._parameters.append(parameter)
            for module, attribute in member.homes:
                self._changes.append((internals.parameter_table(module), attribute, parameter))

    def _show_original_dtypes(self, wrapper: nn.Module) -> None:
        """A fresh model has not cast its buffers yet, and a plain one never does."""
        for module, attribute, dtype in internals.cast_buffers(wrapper):
            table = internals.buffer_table(module)
            buffer = table[attribute]
            if buffer not in self._buffer_copies:
                self._buffer_copies[buffer] = buffer.to(dtype)
            self._changes.append((table, attribute, self._buffer_copies[buffer]))

    @contextmanager
    def applied(self) -> Iterator[None]:
        before = [(table, key, table.get(key, _ABSENT)) for table, key, _ in self._changes]
        try:
            _put(self._changes)
            yield
        finally:
            _put(before)

    def check_has_all_parameters(self, branch: Branch) -> None:
        """A hook's copy of a flat range would pass for a whole tensor."""
        shown_ids = {id(child.value if isinstance(child, Kept) else child) for child in branch.children.values()}
        hidden_sizes = {parameter.numel() for parameter in self._parameters if id(parameter) not in shown_ids}
        tensors = [child for child in branch.children.values() if isinstance(child, torch.Tensor)]
        if any(not parameters.is_flattened(tensor) and tensor.numel() in hidden_sizes for tensor in tensors):
            raise InvalidValueError(
                "the model's state_dict gives copies of parameters that FSDP1 has flattened; shard the model with "
                "fully_shard instead"
            )

    def cast_buffers_back(self) -> None:
        with torch.no_grad():
            for buffer, copy in self._buffer_copies.items():
                buffer.copy_(copy)


def _put(changes: Sequence[tuple[MutableMapping[str, Any], str, Any]]) -> None:
    for table, key, value in changes:
        if value is _ABSENT:
            table.pop(key, None)
        else:
            table[key] = value
