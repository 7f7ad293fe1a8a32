"""Finds out what a module's own loading code can take, without changing the module."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from hyperpar_torch.module_state import internals
from hyperpar_torch.module_state.stand_ins import StandIns, without_side_effects

# A trial is made once for each class, since a model has many layers of one class and is saved many times.
_resizes: WeakKeyDictionary[type, dict[Hashable, bool]] = WeakKeyDictionary()
_unexpected: WeakKeyDictionary[type, dict[Hashable, Sequence[str]]] = WeakKeyDictionary()


def resizes(module: nn.Module, buffer_name: str) -> bool:
    """Whether the module's loading code gives a buffer the shape of the entry, as an observer's does."""
    loaders = internals.loaders(module)
    if not loaders:
        return False
    answers = _resizes.setdefault(type(module), {})
    question = (buffer_name, _identify(loaders))
    if question not in answers:
        answers[question] = _try_longer_buffer(module, buffer_name)
    return answers[question]


def rejected_keys(lineage: Sequence[nn.Module], added: Mapping[str, Any]) -> Sequence[str]:
    """Those of a module's added entries that `load_state_dict` would reject or drop.

    Args:
        lineage: The module, and then each one that encloses it.
        added: Its entries that are neither parameters nor buffers, by their keys within the module.
    """
    module = lineage[0]
    # A key such as `weight.absmax` describes one of the module's tensors, which no other module knows how to rebuild.
    describes_tensor = any(key.partition(".")[0] in internals.parameters(module) for key in added)
    if _outer_code_may_take(lineage, is_own_entry=internals.has_own_saving(module)) and not describes_tensor:
        return ()
    if len(lineage) == 1 and _overrides_load_state_dict(module):
        return ()

    loaders = internals.loaders(module)
    if not loaders:
        return list(added)
    if any(map(_foreign_post_hooks, lineage)):  # such a hook may strike keys off the list of unexpected ones
        return ()
    answers = _unexpected.setdefault(type(module), {})
    question = (tuple(added), _identify(loaders))
    if question not in answers:
        answers[question] = _try_added_entries(module, added)
    return answers[question]


def run_post_hooks(modules: Sequence[nn.Module]) -> None:
    """Tells the modules that their tensors were loaded in place, the innermost first."""
    for module in reversed(modules):
        for hook in _foreign_post_hooks(module):
            hook(module, internals.no_incompatible_keys())


def _outer_code_may_take(lineage: Sequence[nn.Module], *, is_own_entry: bool) -> bool:
    """PyTorch's wrappers only change prefixes, so they take no entry that a module within them added."""
    loaders = [loader for module in lineage[1:] for loader in internals.loaders(module)]
    if is_own_entry:
        loaders = [loader for loader in loaders if not _is_from_pytorch(loader)]
    return bool(loaders) or _overrides_load_state_dict(lineage[-1])


def _overrides_load_state_dict(module: nn.Module) -> bool:
    """It counts only in the outermost module, since PyTorch never calls that of a child."""
    return not _is_from_pytorch(module.load_state_dict)


def _foreign_post_hooks(module: nn.Module) -> list[Any]:
    return [hook for hook in internals.load_post_hooks(module) if not _is_from_pytorch(hook)]


def _is_from_pytorch(function: Any) -> bool:
    function = function.func if isinstance(function, partial) else function
    return str(getattr(function, "__module__", "")).startswith("torch.")


def _identify(loaders: Sequence[Any]) -> tuple[Any, ...]:
    """Each instance may have its own closure of the same code."""
    return tuple(getattr(loader, "__code__", type(loader)) for loader in loaders)


def _try_longer_buffer(module: nn.Module, name: str) -> bool:
    buffer = internals.buffers(module)[name]
    try:
        shape = torch.Size([len(buffer) + 2, *buffer.shape[1:]] if buffer.ndim else [2])
        stand_in, outcome = _try_load(module, {name: torch.empty(shape, dtype=buffer.dtype, device="meta")})
        return outcome is not None and not outcome.errors and internals.buffers(stand_in)[name].shape == shape
    except Exception:  # the loader is the program's code, and may need what a stand-in lacks
        return False


def _try_added_entries(module: nn.Module, added: Mapping[str, Any]) -> list[str]:
    try:
        _, outcome = _try_load(module, added)
    except Exception:  # likewise
        return []
    return [] if outcome is None else [key for key in added if key in outcome.unexpected_keys]


def _try_load(module: nn.Module, entries: Mapping[str, Any]) -> tuple[nn.Module, internals.LoadOutcome | None]:
    """Loads a stand-in with stand-ins of the module's own tensors and of these entries."""
    stand_ins = StandIns()
    stand_in = stand_ins.of(module)
    own = {**internals.parameters(module), **internals.buffers(module)}
    saved = {
        name: tensor for name, tensor in own.items() if tensor is not None and internals.is_persistent(module, name)
    }
    with without_side_effects(seed=0):
        return stand_in, internals.load_stand_in(module, stand_in, stand_ins.copied({**saved, **entries}))
