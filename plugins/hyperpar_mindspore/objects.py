"""Generators, schedulers and loss scalers, which hold state but are no Cells and have no `state_dict`."""

from typing import Any

import mindspore as ms
from mindspore.experimental.optim import lr_scheduler

from hyperpar.platform import Branch

_SCHEDULERS = (lr_scheduler.LRScheduler, lr_scheduler.SequentialLR, lr_scheduler.ReduceLROnPlateau)


def expand(value: Any) -> Branch | None:
    if isinstance(value, ms.Generator):
        return _expand_generator(value)
    if isinstance(value, ms.amp.LossScaleManager):
        return _expand_numbers(value)
    if isinstance(value, (*_SCHEDULERS, ms.amp.LossScaler)) and not hasattr(value, "state_dict"):
        return Branch({name: item for name, item in vars(value).items() if _is_state(item)}, lambda loaded: value)
    return None


def _expand_generator(generator: Any) -> Branch:
    def rebuild(loaded: dict[Any, Any]) -> Any:
        generator.set_state(loaded[""])
        return generator

    return Branch({"": generator.get_state()}, rebuild)


def _expand_numbers(manager: Any) -> Branch:
    def rebuild(loaded: dict[Any, Any]) -> Any:
        vars(manager).update(loaded)
        return manager

    return Branch({name: item for name, item in vars(manager).items() if isinstance(item, int | float)}, rebuild)


def _is_state(item: Any) -> bool:
    """What changes as a scheduler steps is in Parameters, its own or those of the schedulers that it holds."""
    if isinstance(item, list | tuple):
        return bool(item) and all(isinstance(inner, _SCHEDULERS) for inner in item)
    return isinstance(item, ms.Parameter)
