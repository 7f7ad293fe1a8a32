"""Works out the slots that MindSpore leaves out of its files, because an optimizer keeps them in a plain list."""

from collections.abc import Mapping
from typing import Any

import numpy as np

# Each factor is about beta1 at most, so after this many, the product is zero in float32.
_LONGEST_PRODUCT = 1_000_000


def unsaved_slots(kind: str, settings: Mapping[str, Any], step: int) -> dict[str, float]:
    """What the optimizer's own updates leave in them after that many steps, by their keys."""
    if kind == "mindspore.experimental.NAdam":
        return {"mu_product": _mu_product(settings["beta1"], settings["momentum_decay"], step)}
    if kind == "mindspore.experimental.ASGD":
        rate = float(settings["lr"])
        eta = rate / (1 + settings["lambd"] * rate * step) ** settings["alpha"]
        mu = 1 / max(1, step - settings["t0"])
        return {"eta": float(np.float32(eta)), "mu": float(np.float32(mu))}
    return {}


def _mu_product(beta1: float, decay: float, step: int) -> float:
    steps = np.arange(1, min(step, _LONGEST_PRODUCT) + 1)
    return float(np.float32(np.prod(beta1 * (1 - 0.5 * 0.96 ** (steps * decay)))))
