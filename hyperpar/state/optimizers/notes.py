"""What a load has to say about an optimizer that it could not restore exactly as it was."""

from collections.abc import Iterator, Mapping
from typing import Any

from hyperpar.platform.beta_powers import STEP_IS_LOWER_BOUND
from hyperpar.platform.optimizers import FIRST_MOMENT
from hyperpar.state.names import some_names
from hyperpar.state.optimizers.comparing import remarks
from hyperpar.state.optimizers.planning import OptimizerPlan
from hyperpar.state.optimizers.record import STEP, decode_each

BY_POSITION = (
    "its state was matched to the parameters by position, so they must be in the order that they had at the save. "
    "To have them matched by name, save the model in the same state, or give the optimizer named parameters"
)


def optimizer_notes(plan: OptimizerPlan, values: Mapping[str, Any]) -> list[str]:
    """The notes for the load's report. Call it before the optimizer is changed.

    Args:
        plan: What the optimizer takes from the checkpoint.
        values: The plain values that the load has found, by the state's names.
    """
    if plan.is_same_kind or not plan.finds_slots:
        notes = [*_notes_on_group_order(plan), *_notes_on_running_state(plan)]
    else:
        notes = [*_notes_on_hyperparameters(plan), *_notes_on_count(plan, values), *_notes_on_progress(plan, values)]
    if plan.finds_slots:
        notes += _notes_on_parameters_outside(plan)
    return [f"{plan.site.name or 'the optimizer'}: {note}" for note in dict.fromkeys(notes)]


def _notes_on_parameters_outside(plan: OptimizerPlan) -> Iterator[str]:
    lacking = [
        parameter.place.name
        for position, parameter in enumerate(plan.parameters)
        if parameter.master_copy is None and plan.site.stores_master_copy(position)
    ]
    if lacking:
        yield (
            f"it updates tensors that are neither in the state nor in the checkpoint, so they are as they were: "
            f"{some_names(lacking)}. If they are master copies, copy the loaded weights into them"
        )
    if any(parameter.place.is_numbered for parameter in plan.parameters):
        yield BY_POSITION


def _notes_on_running_state(plan: OptimizerPlan) -> Iterator[str]:
    """Which entries of a group are settings is a guess, so the user hears what it was."""
    view = plan.site.view
    ignored = plan.ignored_hyperparameters()
    keys = {key: None for group, stored in ignored.items() for key in view.running_state(group, stored)}
    if keys and plan.loads_slots:
        yield f"its settings are the program's, but these look like running state, and were restored: {', '.join(keys)}"


def _notes_on_group_order(plan: OptimizerPlan) -> list[str]:
    if plan.are_schedulers_regrouped:
        return []
    for parameter in plan.parameters:
        record = parameter.record
        if record is not None and parameter.loads_record and record.group not in (None, parameter.group):
            return [
                f"{parameter.place.name} was in parameter group {record.group}, and is now in {parameter.group}; a "
                "scheduler keeps its rates by position, so it would give them to the wrong groups"
            ]
    return []


def _notes_on_hyperparameters(plan: OptimizerPlan) -> Iterator[str]:
    view = plan.site.view
    stored_kinds = ", ".join(sorted(plan.stored_kinds)) or "an unknown optimizer"
    yield f"the state of {stored_kinds} goes into {view.kind}, which keeps its own update rule and hyperparameters"
    compared = set()
    for parameter in plan.parameters:
        record = parameter.record
        pair = (parameter.group, id(record))  # equal records are one object
        if record is not None and parameter.loads_record and pair not in compared:
            compared.add(pair)
            yield from remarks(decode_each(record.hyperparameters), view.hyperparameters(parameter.group))


def _notes_on_count(plan: OptimizerPlan, values: Mapping[str, Any]) -> Iterator[str]:
    """Not every optimizer counts its updates, but the bias correction of the one that takes its moments needs that."""
    for parameter in plan.parameters:
        record = parameter.record
        step = values.get(plan.site.leaf_name(STEP, parameter.place))
        if record is None or step is None or FIRST_MOMENT not in record.slots:
            continue
        if step == 0:
            yield (
                "the stored step count is 0. If the saved optimizer had trained without counting its steps, the bias "
                "correction and any schedule here start again, unless you set the count"
            )
        elif STEP_IS_LOWER_BOUND in record.details:
            yield (
                f"the saved optimizer did not count its steps, and the powers of its betas show only that it took at "
                f"least {step}. That suits the bias correction, but set the count if a schedule depends on it"
            )


def _notes_on_progress(plan: OptimizerPlan, values: Mapping[str, Any]) -> Iterator[str]:
    """An optimizer that is not lazy has slots for every parameter, and one step count for all."""
    if plan.site.view.lazy:
        return
    blank = [parameter.place.name for parameter in plan.parameters if parameter.is_blank]
    if blank:
        yield f"no state is stored for {some_names(blank)}, so their slots are zero"

    names = [plan.site.leaf_name(STEP, parameter.place) for parameter in plan.parameters]
    steps = {values[name] for name in names if name in values}
    if len(steps) > 1:
        yield f"the parameters' steps range from {min(steps)} to {max(steps)}; the one count here is the greatest"
    if not steps and len(blank) < len(plan.parameters):
        yield "the checkpoint has no step count, so a schedule inside this optimizer stays where it is"
