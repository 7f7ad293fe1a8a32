"""The parameters of a model that train, with a `Kept` around everything else."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import nn

from hyperpar.platform import Branch, Kept
from hyperpar_torch.module_state import blank_memory, internals, loaders, unsaved
from hyperpar_torch.module_state.names import Names, key_in

_BUILD_AGAIN = "Load the frozen weights first, as the first job did. If they are right, name them in ignore="
FROZEN_ON_META = f"Trainable does not restore these frozen weights, and they are still on meta. {_BUILD_AGAIN}"
FROZEN_BLANK = (
    "Trainable does not restore these frozen weights, and they seem to be uninitialised, as after to_empty. "
    f"{_BUILD_AGAIN}"
)
BUFFER = (
    "Trainable does not restore buffers. If training changes these, as it does batch norm's, put them in the state "
    "too, as with dict(model.named_buffers()). If it does not, name them in ignore="
)
EXTRA_STATE = (
    "Trainable does not restore extra state. If training changes it, save the whole model, and leave the frozen "
    "weights out with ignore=. If it does not, name it in ignore="
)


def expand(model: nn.Module, modules: unsaved.NamedModules) -> Branch:
    """It does not call `state_dict`, which may copy the frozen weights or fail on them."""
    names = Names(model)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    children = _parameters({name: parameters[key] for name, key in names.keys_by_name(parameters).items()})
    children |= unsaved.kept_children(modules, names, children)
    for key, buffer in model.named_buffers(remove_duplicate=False):
        children.setdefault(names.name(key), Kept(buffer, BUFFER))
    for path, module in modules:
        if internals.has_extra_state(module):
            children[names.name(key_in(path, internals.EXTRA_STATE))] = Kept(None, EXTRA_STATE)

    def rebuild(loaded: dict[Any, Any]) -> nn.Module:
        with torch.no_grad():
            for name, child in children.items():
                if not isinstance(child, Kept) and loaded[name] is not child:
                    child.copy_(loaded[name])
        loaders.run_post_hooks(list(model.modules()))
        return model

    return Branch(children, rebuild)


def _parameters(parameters: dict[str, nn.Parameter]) -> dict[str, Any]:
    frozen = [parameter for parameter in parameters.values() if not parameter.requires_grad]
    warning = cache(lambda: _warning_if_blank(frozen))
    children: dict[str, Any] = {}
    for name, parameter in parameters.items():
        if parameter.requires_grad:
            children[name] = parameter
        else:
            children[name] = Kept(parameter, FROZEN_ON_META if parameter.is_meta else warning)
    return children


def _warning_if_blank(frozen: Sequence[torch.Tensor]) -> str | None:
    return FROZEN_BLANK if blank_memory.look_blank(blank_memory.spread(frozen)) else None
