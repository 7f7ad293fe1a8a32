"""Tells an optimizer's entries from a model's. MindSpore keeps both in one flat list, under each `Parameter.name`.

A slot is named `<prefix><parameter>`. The file does not name the optimizer's class, so the set of prefixes has to tell.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from hyperpar.platform.beta_powers import count_updates
from hyperpar.platform.optimizers import FIRST_MOMENT, MOMENTUM, SECOND_MOMENT
from hyperpar.state.optimizers.record import MASTER_COPY

UNNAMED_KIND = "a MindSpore optimizer"
GLOBAL_STEP = "global_step"
STEP_COUNTERS = ("state_step", "step_t", GLOBAL_STEP, "afactor_step")
POWERS = ("beta1_power", "beta2_power")
COUNTERS = (*STEP_COUNTERS, *POWERS)
SETTINGS = {"learning_rate": "lr", "momentum": "momentum"}
RATE = re.compile(r"learning_rate(_group_\d+)?")
RENAMED_PREFIX = "optimizer."
"""What a training Cell puts before its optimizer's names, if any two of its Parameters had the same."""
NOT_STARTED = "stat"
"""SGD's tensor of ones, which its first update makes zero."""
MAXIMUM = "max_exp_avg_sq"
"""AMSGrad's slot, which some optimizers store whether or not they use it."""

USUAL_BETAS = {"beta1": 0.9, "beta2": 0.999}


class _Kind(NamedTuple):
    """Some optimizers' slots: the key that hyperpar's backend gives each, by its prefix."""

    always: Mapping[str, str]
    sometimes: Mapping[str, str] = {}
    counter: str | None = None
    """A name that must be stored too, where that tells two kinds apart."""


_KINDS = (
    _Kind({"moment1.": FIRST_MOMENT, "moment2.": SECOND_MOMENT}, {"vhat.": MAXIMUM}),
    _Kind({"adam_m.": FIRST_MOMENT, "adam_v.": SECOND_MOMENT}),
    _Kind({"lamb_m.": FIRST_MOMENT, "lamb_v.": SECOND_MOMENT}),
    _Kind({"exp_avg.": FIRST_MOMENT, "exp_avg_sq.": SECOND_MOMENT}, {"max_exp_avg_sq.": MAXIMUM}),
    _Kind({"exp_avg.": FIRST_MOMENT, "exp_inf.": "exp_inf"}),
    _Kind(
        {"exp_avg_sq_row_": "exp_avg_sq_row", "exp_avg_sq_col_": "exp_avg_sq_col", "exp_avg_sq_": SECOND_MOMENT},
        {"exp_avg.": FIRST_MOMENT},
    ),
    _Kind({"moments.": MOMENTUM}),
    _Kind({"moments.": "moments", "linear.": "linear"}),
    _Kind({"momentum_buf.": MOMENTUM}),
    _Kind({"accum.": "accum"}),
    _Kind({"accum.": MOMENTUM, "stat.": NOT_STARTED}),
    _Kind({"accum.": "accum", "accum_update.": "accum_update"}),
    _Kind({"mean_square.": "ms", "moment.": "moment"}, {"mean_grad.": "mg"}, GLOBAL_STEP),
    _Kind({"mean_square.": "mean_square", "moment.": "moment", "mean_grad.": "mean_grad"}),
    _Kind({"prev.": "prev", "step_size.": "step_size"}),
    _Kind({"ax_.": "ax", "mu_": "mu", "eta_": "eta"}),
    _Kind({"ax.": "ax"}, {"mu_": "mu", "eta_": "eta"}, "step_t"),
)
# MindFormers' optimizers have these for some parameters, beside Adam's slots or in their place.
_BESIDE_ANY_KIND = {"main_param.": MASTER_COPY, "muon_m.": "muon_m"}
_PREFIXES = (*{prefix for kind in _KINDS for prefix in (*kind.always, *kind.sometimes)}, *_BESIDE_ANY_KIND)

Slots = dict[str, dict[str, str]]
"""For each parameter, the stored name of each slot by its key."""


def find_slots(names: Collection[str], more_parameters: Collection[str] = ()) -> Slots:
    """The slots of the kind of optimizer that explains most of the names.

    Args:
        names: The stored tensors.
        more_parameters: Parameters that need not be stored. Otherwise, `moments.low` is a slot only beside a `low`.
    """
    endings: dict[str, dict[str, str]] = {prefix: {} for prefix in _PREFIXES}
    for name in (name for name in names if name.startswith(_PREFIXES)):
        for prefix in filter(name.startswith, _PREFIXES):
            endings[prefix][name.removeprefix(prefix)] = name
    kinds = [kind for kind in _KINDS if kind.counter is None or kind.counter in names]
    candidates = [_of_parameters(_slots_of(kind, endings), names, more_parameters) for kind in kinds]
    slots = max(candidates, key=lambda found: sum(map(len, found.values())))
    for prefix, key in _BESIDE_ANY_KIND.items() if slots else ():
        for parameter in filter(names.__contains__, endings[prefix]):
            slots.setdefault(parameter, {})[key] = endings[prefix][parameter]
    return slots


def find_slots_of_run(names: Collection[str]) -> Slots:
    """For a file that need not hold an optimizer. A model may have both `weight` and `accum.weight`."""
    slots = find_slots(names)
    has_counter = any(name in names for name in (*COUNTERS, "step_num"))
    return slots if has_counter or any(len(own) > 1 for own in slots.values()) else {}


def _of_parameters(slots: Slots, names: Collection[str], more_parameters: Collection[str]) -> Slots:
    """Keeps the slots that have a parameter.

    A Cell that adopts the model after the optimizer was made renames the parameters, but not their slots.
    """
    exact = {name: own for name, own in slots.items() if name in names or name in more_parameters}
    if exact or not slots or not any(counter in names for counter in COUNTERS):
        return exact
    ending = f".{next(iter(slots))}"
    others = [name for name in names if name.endswith(ending) and not name.startswith(_PREFIXES)]
    prefixes = [f"{name.removesuffix(ending)}." for name in others]
    fitting = [prefix for prefix in prefixes if all(prefix + name in names for name in slots)]
    return {fitting[0] + name: own for name, own in slots.items()} if len(fitting) == 1 else {}


def _slots_of(kind: _Kind, found: Mapping[str, Mapping[str, str]]) -> Slots:
    keys = {**kind.always, **kind.sometimes}
    slots = {}
    for parameter in found[next(iter(kind.always))]:
        if all(parameter in found[prefix] for prefix in kind.always):
            slots[parameter] = {
                key: found[prefix][parameter] for prefix, key in keys.items() if parameter in found[prefix]
            }
    return slots


def update_count(counters: Mapping[str, Any], own_betas: Mapping[str, Any] = USUAL_BETAS) -> int | None:
    """The number of updates that an optimizer's counters show, if it has any.

    Some optimizers advance only their betas' powers. The file lacks the betas, so a guess must fit both powers.
    """
    counts = [int(counters[name]) for name in STEP_COUNTERS if name in counters and 0 <= counters[name] < 2**63]
    if any(counts):
        return next(filter(None, counts))
    for betas in (own_betas, USUAL_BETAS):
        alone = [count_updates(0, {name: counters[name]}, betas) for name in POWERS if name in counters]
        if len(alone) == len(POWERS) and alone[0] == alone[1] and alone[0].is_exact:
            return alone[0].step
    return 0 if counts else None


def may_be_one_behind(counters: Mapping[str, Any]) -> bool:
    """Only mint's optimizers count in a float. Its AdamW starts at -1 and its Adam at 0, and their files look alike."""
    return "state_step" in counters and counters["state_step"].dtype.kind == "f"


def optimizer_step(
    counters: Mapping[str, Any], run_step: int | None, own_betas: Mapping[str, Any] = USUAL_BETAS
) -> int | None:
    """As `update_count`, but the run's step stands in where the counters fall short."""
    count = update_count(counters, own_betas)
    if run_step is None:
        return count
    is_behind = may_be_one_behind(counters) and count == run_step - 1
    return count if count and not is_behind else run_step
