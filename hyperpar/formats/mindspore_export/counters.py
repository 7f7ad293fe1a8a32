"""Works out what the counters of the optimizer in `--like` would hold after the source's steps."""

import numpy as np

from hyperpar.formats.mindspore.slots import POWERS, STEP_COUNTERS, UNNAMED_KIND, USUAL_BETAS
from hyperpar.formats.mindspore_export import classes
from hyperpar.formats.mindspore_export.entries import Entry, OptimizerFacts, as_number


def counter_after(
    step: int | None, entry: Entry, source: OptimizerFacts, like: OptimizerFacts, notes: list[str]
) -> float | None:
    """None if the entry is no counter that hyperpar knows."""
    if entry.key in POWERS:
        return classes.beta_power(_beta(entry, source, like, notes), step or 0)
    if entry.key not in STEP_COUNTERS and entry.name not in STEP_COUNTERS:
        return None
    if step is None and entry.key == "step_t":
        notes.append(f"the source has no count of steps, so {entry.name} is 1: at 0, mint's SGD drops its momentum")
        return 1
    if step is None:
        notes.append(f"the source has no count of steps, so {entry.name} starts again")
    return min(step or 0, classes.MAX_STEP) + _first_count(entry, source, like, notes)


def _first_count(entry: Entry, source: OptimizerFacts, like: OptimizerFacts, notes: list[str]) -> int:
    """mint's AdamW counts from -1 and its Adam from 0, and their files look alike."""
    if entry.key != classes.STATE_STEP or not entry.tensor.dtype.startswith("float"):
        return 0
    if like.kind != UNNAMED_KIND:
        return -1 if like.kind in classes.COUNTING_FROM_MINUS_ONE else 0
    if (as_number(entry.array()) or 0) < 0:
        return -1
    is_adamw = "adamw" in source.kind.lower()
    notes.append(
        f"--like is taken to be from mint.optim.{'AdamW' if is_adamw else 'Adam'}. AdamW's count is one behind "
        "Adam's; a checkpoint from hp.save says which of the two it is"
    )
    return -1 if is_adamw else 0


def _beta(entry: Entry, source: OptimizerFacts, like: OptimizerFacts, notes: list[str]) -> float:
    key = entry.key.removesuffix("_power")
    for beta in (like.setting(key), source.setting(key)):
        if beta is not None:
            return beta
    power = as_number(entry.array())
    if like.step and power is not None and np.finfo("float32").tiny < power < 1:
        return float(power ** (1 / like.step))
    notes.append(
        f"neither checkpoint shows {key}, so {entry.name} is a GUESS, from {key}={USUAL_BETAS[key]}. If that is "
        "wrong, save --like after a few steps, or with hp.save"
    )
    return USUAL_BETAS[key]
