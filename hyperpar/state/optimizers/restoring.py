"""Hands an optimizer what was loaded for it."""

from collections.abc import Mapping, Sequence
from typing import Any

from hyperpar.dtypes import Array
from hyperpar.layout import Box
from hyperpar.platform import Kept, Progress, Restored, Sharded
from hyperpar.platform.reviving import revive
from hyperpar.state.optimizers.planning import OptimizerPlan, ParameterPlan
from hyperpar.state.optimizers.record import RECORD, STEP, decode_each
from hyperpar.state.optimizers.sites import OptimizerSite, Slot


def restore(plan: OptimizerPlan, loaded: Mapping[tuple[str, str], Any], shared: Mapping[str, Any]) -> Any:
    """Returns the optimizer: itself, updated, or a new one.

    Args:
        plan: What it takes from the checkpoint.
        loaded: Each slot, by its key and its parameter's name. Those that a partial load left out are absent.
        shared: The state that belongs to no parameter, and the extras.
    """
    is_same_kind = plan.is_same_kind
    parameters: dict[int, tuple[Mapping[str, Any], Progress]] = {}
    hyperparameters: dict[int, Mapping[str, Any]] = {}
    for position, parameter in enumerate(plan.parameters):
        name = parameter.place.name
        found = {slot.key: loaded[slot.key, name] for slot in parameter.slots if (slot.key, name) in loaded}
        # Hyperparameters and details mean something only to the same kind of optimizer.
        own_record = parameter.record if is_same_kind else None
        if own_record is not None and RECORD in found and parameter.group not in hyperparameters:
            hyperparameters[parameter.group] = decode_each(own_record.hyperparameters)

        has_state = bool(found.keys() - {RECORD})
        is_known_to_be_blank = parameter.is_blank and RECORD in found
        if has_state or is_known_to_be_blank:
            step = int(found[STEP]) if STEP in found else None
            details = {} if own_record is None else decode_each(own_record.details)
            parameters[position] = (_slots(plan.site, position, parameter, found), Progress(step, details))

    # Running state belongs with the slots, so it comes back only where they do.
    restored_groups = {plan.parameters[position].group for position in parameters}
    for group, stored in plan.ignored_hyperparameters().items():
        if group in restored_groups and group not in hyperparameters:
            running_state = plan.site.view.running_state(group, stored)
            if running_state:
                hyperparameters[group] = running_state

    for group, values in hyperparameters.items():  # such as a dtype or an enum
        hyperparameters[group] = revive(values, like=plan.site.view.hyperparameters(group))

    restored = [plan.parameters[position] for position in parameters]
    steps = [progress.step for _, progress in parameters.values() if progress.step is not None]
    was_never_used = bool(restored) and all(parameter.is_blank for parameter in restored)
    counters = _stored_counters(restored)
    return plan.site.view.restore(
        Restored(
            parameters=parameters,
            hyperparameters=hyperparameters,
            counters=counters if is_same_kind else None,
            step=max(steps, default=0 if was_never_used else None),
            shared=shared,
            other_counters={} if is_same_kind or counters is None else counters,
        )
    )


def _stored_counters(parameters: Sequence[ParameterPlan]) -> dict[str, Any] | None:
    """Every parameter's record repeats the optimizer's counters."""
    for parameter in parameters:
        if parameter.record is not None:
            return decode_each(parameter.record.counters)
    return None


def _slots(site: OptimizerSite, position: int, parameter: ParameterPlan, found: Mapping[str, Any]) -> dict[str, Any]:
    """All the slots of one parameter. One that was not loaded stays as it is.

    If it is new, a tensor is zero and a container is left out. Whatever the optimizer itself made for the load stays as
    it is too: either fresh, or filled in place with this rank's part of what is stored.
    """
    own = site.view.parameters[position].slots
    slots: dict[str, Any] = {}
    if parameter.is_blank:
        if not site.view.lazy:
            for key, value in own.items():
                slots[key] = _unwrapped(_zeroed(site, site.slot(key, parameter.place, value)), value)
        return slots

    for slot in parameter.slots:
        if slot.key in (RECORD, STEP):
            continue
        if slot.key in found:
            slots[slot.key] = _unwrapped(found[slot.key], own.get(slot.key))
        elif slot.key in own:
            slots[slot.key] = own[slot.key]
        elif isinstance(slot.value, Kept):
            slots[slot.key] = slot.value.value
        elif slot.value is not None and not isinstance(slot.value, dict | list | tuple):
            slots[slot.key] = _unwrapped(_zeroed(site, slot), None)
    return slots


def _zeroed(site: OptimizerSite, slot: Slot) -> Any:
    def fill(_: Box, out: Array) -> None:
        out[...] = 0

    view = site.dispatcher.view_tensor(slot.value)
    return slot.value if view is None else view.load(fill)


def _unwrapped(value: Any, own: Any) -> Any:
    """Takes off the `Sharded` that hyperpar put around a slot, but not one that the optimizer had itself."""
    return value.local if isinstance(value, Sharded) and not isinstance(own, Sharded) else value
