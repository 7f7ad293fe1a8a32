"""Works out how many updates an Adam has made from the powers of its betas, which some keep instead of a count."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from hyperpar.dtypes import Array

STEP_IS_LOWER_BOUND = "step_is_lower_bound"
"""The key in `Progress.details` that says that the step count may be too low. A load into another kind warns of it."""

BETA_NAMES = ("beta1", "beta2")

_LONGEST_REPLAY = 10_000_000


class UpdateCount(NamedTuple):
    """A number of updates.

    Attributes:
        step: The number.
        is_exact: Whether it is certain. If not, the optimizer may have made more.
    """

    step: int
    is_exact: bool = True


def count_updates(counted: int, counters: Mapping[str, Any], betas: Mapping[str, Any]) -> UpdateCount:
    """Corrects an optimizer's own count of its updates.

    Args:
        counted: What its step counter holds, which it may never advance.
        counters: Its counters as NumPy numbers, which may include `beta1_power` and `beta2_power`.
        betas: Its `beta1` and `beta2`, as far as they are known.

    Returns:
        The count that the powers give, if that is higher, and otherwise `counted`.
    """
    powers = {name: np.asarray(counters[f"{name}_power"]) for name in BETA_NAMES if f"{name}_power" in counters}
    if all(power == 1 for power in powers.values()):
        return UpdateCount(counted)
    counts = [_exponent(power, float(betas[name])) for name, power in powers.items() if 0 < betas.get(name, 0) < 1]
    exact = {count.step for count in counts if count.is_exact}
    highest = max((count.step for count in counts), default=0)
    # Some optimizers keep their powers one update ahead.
    if counted and highest <= counted + 1:
        return UpdateCount(counted)
    if exact == {highest}:
        return UpdateCount(highest)
    # Powers that disagree were made with other betas, and then say nothing.
    return UpdateCount(counted, is_exact=counted > 0) if exact else UpdateCount(highest, is_exact=False)


def _exponent(power: Array, beta: float) -> UpdateCount:
    """The number of times that 1 was multiplied by `beta` to give `power`."""
    dtype = power.dtype if power.dtype.kind == "f" else np.dtype("float32")
    rounded_beta = float(dtype.type(beta))
    if not 0 < rounded_beta < 1 or not 0 <= float(power) <= 1:
        return UpdateCount(0, is_exact=False)
    # Below this, a power is flushed to zero, or loses its digits and then stops changing.
    smallest = float(np.finfo(dtype).tiny)
    if float(power) < smallest:
        return UpdateCount(int(math.log(smallest) / math.log(rounded_beta)), is_exact=False)

    estimate = round(math.log(float(power)) / math.log(rounded_beta))
    if estimate > _LONGEST_REPLAY:
        return UpdateCount(estimate, is_exact=False)
    # Each multiplication was rounded. With a beta very near 1 that adds up to whole steps, so they are done again.
    replayed = np.cumprod(np.full(estimate + estimate // 100 + 2, rounded_beta, dtype), dtype=dtype)
    matches = np.flatnonzero(replayed == power)
    return UpdateCount(int(matches[0]) + 1 if len(matches) else estimate)
