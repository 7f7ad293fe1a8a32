"""The settings of a parameter group, under the keys that `torch.optim` has for them."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from hyperpar.formats.pytorch.optimizers import UNNAMED_KIND
from hyperpar.platform.beta_powers import BETA_NAMES
from hyperpar.platform.optimizers import FIRST_MOMENT, SECOND_MOMENT

MOMENTUM_BUFFER = "momentum_buffer"
MAX_SECOND_MOMENT = "max_exp_avg_sq"
USUAL_SLOTS = (FIRST_MOMENT, SECOND_MOMENT, MAX_SECOND_MOMENT, MOMENTUM_BUFFER)

IMPLEMENTATION = {"foreach": None, "capturable": False, "differentiable": False, "fused": None}
"""The defaults of the settings that choose a kernel. A record's details have those that differ."""

_ADAM = {
    "lr": 1e-3,
    "beta1": 0.9,
    "beta2": 0.999,
    "eps": 1e-8,
    "weight_decay": 0.0,
    "amsgrad": False,
    "maximize": False,
    "decoupled_weight_decay": False,  # AdamW sets this itself as it loads
}
_SGD = {"lr": 1e-3, "momentum": 0.9, "dampening": 0, "weight_decay": 0.0, "nesterov": False, "maximize": False}
_SWITCHES = ("amsgrad", "maximize", "nesterov")


def is_torch_kind(kind: str) -> bool:
    return kind.startswith("torch.") or kind == UNNAMED_KIND


def is_adam(slot_keys: Collection[str]) -> bool:
    return FIRST_MOMENT in slot_keys and SECOND_MOMENT in slot_keys


def from_other_framework(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that PyTorch's Adam or SGD has too, with a scheduler or without, as Python's own numbers."""
    known = {key: value for key, value in stored.items() if key in (*_ADAM, *_SGD, "initial_lr")}
    numbers = {key: np.asarray(value) for key, value in known.items()}
    return {
        key: bool(number) if key in _SWITCHES else _as_written(float(number.item()))
        for key, number in numbers.items()
        if number.size == 1 and number.dtype.kind not in "OSUc"
    }


def usual_settings(slot_keys: Collection[str], known: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults of the optimizer that has these slots, if that is Adam or SGD."""
    if is_adam(slot_keys):
        return _ADAM | {"amsgrad": MAX_SECOND_MOMENT in slot_keys}
    if set(slot_keys) == {MOMENTUM_BUFFER}:
        return dict(_SGD)
    return _SGD | {"momentum": 0} if not slot_keys and "beta1" not in known else {}


def first_slots(settings: Mapping[str, Any]) -> list[str]:
    """The slots that Adam or SGD makes at its first step. It is empty for any other optimizer."""
    if "amsgrad" in settings:
        return [FIRST_MOMENT, SECOND_MOMENT, *([MAX_SECOND_MOMENT] if settings["amsgrad"] else [])]
    return [MOMENTUM_BUFFER] if "dampening" in settings and settings.get("momentum") else []


def with_betas(settings: Mapping[str, Any]) -> dict[str, Any]:
    """PyTorch keeps the two as a pair."""
    if not all(name in settings for name in BETA_NAMES):
        return dict(settings)
    others = {key: value for key, value in settings.items() if key not in BETA_NAMES}
    return others | {"betas": tuple(settings[name] for name in BETA_NAMES)}


def _as_written(number: float) -> float:
    """Other frameworks keep 0.999 in float32, where it is 0.9990000128746033."""
    with np.errstate(over="ignore"):
        narrow = np.float32(number)
    return float(str(narrow)) if float(narrow) == number else number
