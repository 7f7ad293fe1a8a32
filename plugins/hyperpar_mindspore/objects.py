"""Generators, schedulers and loss scalers, which hold state but are no Cells and have no `state_dict`."""

from typing import Any

import mindspore as ms
from mindspore.experimental.optim import lr_scheduler

from hyperpar.platform import Branch

_SCHEDULERS = (lr_scheduler.LRScheduler, lr_scheduler.SequentialLR, lr_scheduler.ReduceLROnPlateau)


def expand(value: Any) -> Branch | None:
    """The state of one of these objects; None for anything else."""
    if isinstance(value, ms.Generator):
        return _expand_generator(value)
    if isinstance(value, ms.amp.LossScaleManager):
        return _expand_loss_scale_manager(value)
    if isinstance(value, (*_SCHEDULERS, ms.amp.LossScaler)) and not hasattr(value, "state_dict"):
        return _expand_parameters(value)
    return None


def _expand_parameters(owner: Any) -> Branch:
    """The Parameters are loaded in place, so there is nothing to put back."""
    children = {name: item for name, item in vars(owner).items() if _is_state(item)}
    return Branch(children, lambda loaded: owner)


def _expand_generator(generator: Any) -> Branch:
    def rebuild(loaded: dict[Any, Any]) -> Any:
        generator.set_state(loaded[""])
        return generator

    return Branch({"": generator.get_state()}, rebuild)


def _expand_loss_scale_manager(manager: Any) -> Branch:
    def rebuild(loaded: dict[Any, Any]) -> Any:
        vars(manager).update(loaded)
        return manager

    numbers = {name: item for name, item in vars(manager).items() if isinstance(item, int | float)}
    return Branch(numbers, rebuild)


def _is_state(item: Any) -> bool:
    """What changes as a scheduler steps is in Parameters, its own or those of the schedulers that it holds."""
    if isinstance(item, list | tuple):
        return bool(item) and all(isinstance(inner, _SCHEDULERS) for inner in item)
    return isinstance(item, ms.Parameter)
