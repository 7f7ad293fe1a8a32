"""Lightning's own bookkeeping. It is the same in its files and in the `client_state` that it gives to DeepSpeed."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from hyperpar.formats.run_names import BATCHES, EPOCH, STEP

VERSION = "pytorch-lightning_version"
GLOBAL_STEP = "global_step"
SCHEDULERS = "lr_schedulers"
_EPOCHS_BEGUN = "loops.fit_loop.epoch_progress.current.ready"
_BATCHES_DONE = "loops.fit_loop.epoch_loop.batch_progress.current.processed"
_IS_LAST_BATCH = "loops.fit_loop.epoch_loop.batch_progress.is_last_batch"

_Item = TypeVar("_Item")


def position(values: Mapping[str, Any], prefix: str = "") -> dict[str, int]:
    """The step and the position in the data. Lightning's own `epoch` depends on which hook saved, so it is not used.

    Args:
        values: A checkpoint's plain values.
        prefix: What Lightning's names start with there.
    """
    found = {STEP: values.get(prefix + GLOBAL_STEP)}
    epochs_begun = values.get(prefix + _EPOCHS_BEGUN)
    if type(epochs_begun) is int:
        is_within_epoch = epochs_begun > 0 and not values.get(prefix + _IS_LAST_BATCH)
        found[EPOCH] = epochs_begun - 1 if is_within_epoch else epochs_begun
        found[BATCHES] = values.get(prefix + _BATCHES_DONE) if is_within_epoch else 0
    return {name: number for name, number in found.items() if type(number) is int}


def one_or_several(name: str, items: Sequence[_Item]) -> dict[str, _Item]:
    """One is `optimizer`, and several are `optimizers.0`, `optimizers.1` and so on."""
    if len(items) == 1:
        return {name: items[0]}
    return {f"{name}s.{number}": item for number, item in enumerate(items)}
