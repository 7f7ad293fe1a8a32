"""Where in its data a Trainer had got to."""

import math
from collections.abc import Mapping
from typing import Any

from hyperpar.formats.run_names import BATCHES, EPOCH, EPOCH_SAMPLES, SAMPLES


def data_position(state: Mapping[str, Any], accumulation: int | None, replicas: int | None) -> dict[str, int]:
    """As much of the position as follows exactly from what is known.

    Args:
        state: The contents of `trainer_state.json`.
        accumulation: The number of batches in one update.
        replicas: The number of processes that took batches of their own.
    """
    epoch = state.get("epoch")
    if not isinstance(epoch, int | float) or not math.isfinite(epoch):
        return {}
    finished_epochs = int(epoch)
    position = {EPOCH: finished_epochs}
    batches = _batches_in_epoch(state["global_step"], epoch, accumulation)
    if batches is None:
        return position
    position[BATCHES] = batches
    batch_size = state.get("train_batch_size")
    if replicas is not None and isinstance(batch_size, int):
        position[EPOCH_SAMPLES] = batches * batch_size * replicas
        if finished_epochs == 0:  # an epoch's last batch may be short, so later totals are not known
            position[SAMPLES] = position[EPOCH_SAMPLES]
    return position


def _batches_in_epoch(step: int, epoch: float, accumulation: int | None) -> int | None:
    """The Trainer stores the part of the epoch's batches that it has taken, but not how many there are."""
    finished_epochs, part = divmod(epoch, 1)
    if part == 0:
        return 0
    if accumulation is None:
        return None
    if finished_epochs == 0:
        return step * accumulation

    # The last update of an epoch may have fewer batches, so the number of updates is only near to this.
    estimate = round(step / epoch)
    found = set()
    for epoch_updates in (estimate - 1, estimate, estimate + 1):
        batches = (step - int(finished_epochs) * epoch_updates) * accumulation
        epoch_batches = round(batches / part)
        is_exact = batches > 0 and math.isclose(batches / epoch_batches, part, rel_tol=1e-9)
        if is_exact and math.ceil(epoch_batches / accumulation) == epoch_updates:
            found.add(batches)
    return found.pop() if len(found) == 1 else None
