"""What MindSpore's optimizers call their state, for sources that did not record it."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from hyperpar.formats.mindspore.slots import GLOBAL_STEP, MAXIMUM, POWERS, UNNAMED_KIND
from hyperpar.formats.mindspore_export.entries import as_number
from hyperpar.layout import Shape
from hyperpar.platform.optimizers import FIRST_MOMENT, MOMENTUM, SECOND_MOMENT

OWN_PREFIX = "mindspore."
STATE_STEP = "state_step"
MAX_STEP = 2**31 - 1
ADAM = "mindspore.nn.Adam"
SGD = "mindspore.nn.SGD"
COUNTING_FROM_MINUS_ONE = ("mindspore.mint.AdamW", "mindspore.mint.FusedAdamW")

_ADAM_SLOTS = {FIRST_MOMENT: "moment1.", SECOND_MOMENT: "moment2.", MAXIMUM: "vhat."}
_SLOT_PREFIXES: dict[str, Mapping[str, str]] = {
    **{f"nn.{name}": _ADAM_SLOTS for name in ("Adam", "LazyAdam", "AdamOffload", "AdaMax")},
    "nn.AdamWeightDecay": {FIRST_MOMENT: "adam_m.", SECOND_MOMENT: "adam_v."},
    "nn.Lamb": {FIRST_MOMENT: "lamb_m.", SECOND_MOMENT: "lamb_v."},
    "nn.AdaFactor": {key: f"{key}_" for key in (SECOND_MOMENT, "exp_avg_sq_row", "exp_avg_sq_col")},
    "nn.Momentum": {MOMENTUM: "moments."},
    "nn.SGD": {MOMENTUM: "accum."},
    "nn.RMSProp": {"ms": "mean_square.", "mg": "mean_grad."},
    "nn.ASGD": {"ax": "ax_.", "mu": "mu_", "eta": "eta_"},
    "experimental.SGD": {MOMENTUM: "accum."},
    "experimental.ASGD": {"mu": "mu_", "eta": "eta_"},
    "experimental.NAdam": {"mu_product": "mu_product_"},
    "mint.SGD": {MOMENTUM: "momentum_buf."},
}
"""Any other slot's prefix is its key and a dot."""

_NUMBER_NAMES = {("mindspore.nn.AdaFactor", "step"): "afactor_step", ("mindspore.nn.LARS", "lr"): "fake_lr"}


class UsualOptimizer(NamedTuple):
    """The class that stands in for another framework's optimizer."""

    kind: str
    slots: tuple[str, ...]
    counters: tuple[str, ...]
    caveat: str = ""


_MOMENTS = (FIRST_MOMENT, SECOND_MOMENT)
_USUAL_ADAM = UsualOptimizer(ADAM, _MOMENTS, (GLOBAL_STEP, *POWERS), ", which adds epsilon before the bias correction")
_USUAL_ADAMW = UsualOptimizer(
    "mindspore.experimental.AdamW", _MOMENTS, (STATE_STEP,), ", since nn.AdamWeightDecay has no bias correction"
)
_USUAL_MOMENTUM = UsualOptimizer("mindspore.nn.Momentum", (MOMENTUM,), (GLOBAL_STEP,))
_USUAL_SGD = UsualOptimizer(SGD, (MOMENTUM,), (GLOBAL_STEP,))


def usual_optimizer(kind: str, keys: Collection[str], settings: Mapping[str, Any]) -> UsualOptimizer | None:
    """Goes by the slots, or by the settings if the optimizer has not made its slots yet."""
    is_adam = set(keys) - {MAXIMUM} == set(_MOMENTS) if keys else "amsgrad" in settings
    if is_adam:
        is_decoupled = "adamw" in kind.lower() or settings.get("decoupled_weight_decay") is True
        has_optax_decay = kind.startswith("optax.") and bool(as_number(settings.get("weight_decay")))
        return _USUAL_ADAMW if is_decoupled or has_optax_decay else _USUAL_ADAM
    is_sgd = set(keys) == {MOMENTUM} if keys else "dampening" in settings
    if is_sgd:
        return _USUAL_SGD if as_number(settings.get("dampening")) or not keys else _USUAL_MOMENTUM
    return None


def is_mindspores(kind: str) -> bool:
    return kind.startswith(OWN_PREFIX) or kind == UNNAMED_KIND


def public_name(kind: str) -> str:
    """The class as a program spells it."""
    family, _, name = kind.removeprefix(OWN_PREFIX).partition(".")
    return f"{family}.{name}" if family == "nn" else f"{family}.optim.{name}"


def slot_prefix(kind: str, key: str) -> str:
    return _SLOT_PREFIXES.get(kind.removeprefix(OWN_PREFIX), {}).get(key, f"{key}.")


def number_name(kind: str, key: str) -> str:
    return _NUMBER_NAMES.get((kind, key), "learning_rate" if key == "lr" else key)


def counter_shape(kind: str, name: str, dtype: str) -> Shape:
    """`load_param_into_net` puts a tensor of shape [1] into a scalar, but not the other way round."""
    is_scalar = (
        name in ("step_t", "fake_param")
        or (name == STATE_STEP and dtype.startswith("int"))
        or (name in POWERS and kind == ADAM)
    )
    return () if is_scalar else (1,)


def beta_power(beta: float, step: int) -> float:
    """The optimizer multiplies by a float32."""
    return float(float(np.float32(beta)) ** step) if 0 <= beta <= 1 else 1.0
