"""Guesses the Optax state of an optimizer whose checkpoint has no outline."""

from typing import Any, NamedTuple

from hyperpar.formats.orbax.export.leaves import BOX_KEY
from hyperpar.formats.orbax.export.optax_names import (
    FIELD_OF_SLOT,
    OPTAX_KIND,
    SETTING_NAMES,
    SUMS,
    first_record,
    slot_keys,
)
from hyperpar.formats.saved_optimizers import SavedOptimizer
from hyperpar.metadata import Metadata
from hyperpar.platform.optimizers import FIRST_MOMENT, MOMENTUM, SECOND_MOMENT
from hyperpar.state.optimizers.record import decode_each

ALL_SLOTS = "slots:"
"""The start of a leaf that stands for a tree with one slot of every parameter."""

_INJECTED = "InjectStatefulHyperparams"
_KNOWN_STATES = {"Optimizer", "MultiSteps", _INJECTED, "WrappedSchedule", "ScaleByAdam", "Trace", "ScaleBySchedule"}
_ARGUMENT_NAMES = {setting: argument for argument, setting in SETTING_NAMES.items()}


class UsualState(NamedTuple):
    outline: Any
    description: str


def usual_state(metadata: Metadata, optimizer: SavedOptimizer) -> UsualState | None:
    """The state of `optax.adam`, `adamw` or `sgd` with momentum, in the wrappers that its records name, or None."""
    record = first_record(optimizer, optimizer.parameters)
    is_optax = record.optimizer.startswith(OPTAX_KIND)
    states = set(record.optimizer.removeprefix(OPTAX_KIND).split("+")) if is_optax else set()
    keys = slot_keys(optimizer) - ({SUMS} if "MultiSteps" in states else set())
    is_adam = keys == {FIRST_MOMENT, SECOND_MOMENT}
    if not (is_adam or keys == {MOMENTUM}) or not states <= _KNOWN_STATES or _holds_more(metadata, optimizer):
        return None

    settings = decode_each(record.hyperparameters)
    has_decay = "weight_decay" in settings if is_optax else bool(settings.get("decoupled_weight_decay"))
    is_adamw = is_adam and (has_decay or "AdamW" in record.optimizer)
    has_schedule = "ScaleBySchedule" in states
    moments = {FIELD_OF_SLOT[key]: ALL_SLOTS + key for key in sorted(keys)}
    outline: Any = [
        {"count": "count", **moments} if is_adam else moments,
        *([None] if is_adamw else []),
        {"count": "counter:ScaleBySchedule.count"} if has_schedule else None,
    ]
    description = "optax.adamw" if is_adamw else "optax.adam" if is_adam else "optax.sgd with momentum"
    if _INJECTED in states:
        outline = _injected(outline, list(settings), has_schedule="WrappedSchedule" in states)
        description += " under inject_hyperparams"
    else:
        description += ", with a schedule" if has_schedule else ", with a constant rate"
    if "MultiSteps" in states:
        counters = {field: f"counter:MultiSteps.{field}" for field in ("mini_step", "gradient_step")}
        outline = {**counters, "inner_opt_state": outline, SUMS: ALL_SLOTS + SUMS, "skip_state": None}
        description += ", in MultiSteps"
    if "Optimizer" in states:
        outline = _as_nnx_state({"step": "counter:Optimizer.step", "opt_state": outline})
    return UsualState(outline, description)


def _holds_more(metadata: Metadata, optimizer: SavedOptimizer) -> bool:
    """Whether it has something that belongs to no parameter, such as a wrapper's state or an inner optimizer."""
    entries = {name for parameter in optimizer.parameters.values() for name in parameter.entries.values()}
    return any(name.startswith(optimizer.prefix) and name not in entries for name in metadata.names)


def _injected(inner: Any, settings: list[str], *, has_schedule: bool) -> Any:
    schedules = {"learning_rate": {"count": "counter:WrappedSchedule.count"}} if has_schedule else None
    return {
        "count": f"counter:{_INJECTED}.count",
        "hyperparams": {_ARGUMENT_NAMES.get(name, name): f"setting:{name}" for name in settings},
        "hyperparams_states": schedules,
        "inner_state": inner,
    }


def _as_nnx_state(node: Any) -> Any:
    """`nnx.state` has dicts for lists, drops what is empty, and has a variable around each array."""
    if isinstance(node, str):
        return node if node.startswith(ALL_SLOTS) else {BOX_KEY.text: node}
    children = enumerate(node) if isinstance(node, list) else node.items()
    return {str(key): _as_nnx_state(child) for key, child in children if child is not None}
