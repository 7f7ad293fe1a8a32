"""The slots that a save takes from an optimizer."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from hyperpar.errors import InvalidValueError
from hyperpar.state.optimizers.record import RECORD, SHARED, STEP, Form, OptimizerRecord, encode_each, record_text
from hyperpar.state.optimizers.sites import OptimizerSite, Slot


def saved_slots(site: OptimizerSite) -> list[Slot]:
    """For each parameter whose state this rank holds: its slots, its step count, and its record."""
    view = site.view
    counters = encode_each(view.counters())
    has_several_groups = view.lazy and any(state.group for state in view.parameters)

    @cache  # most parameters have the same record
    def record(group: int, forms: tuple[tuple[str, Form], ...], details: tuple[tuple[str, Any], ...]) -> str:
        return record_text(
            OptimizerRecord(
                optimizer=view.kind,
                hyperparameters=encode_each(view.hyperparameters(group)),
                slots=dict(forms),
                counters=counters,
                details=encode_each(dict(details)),
                group=group if has_several_groups else None,
            )
        )

    slots = []
    for position, (state, places) in enumerate(zip(view.parameters, site.places, strict=True)):
        if state.elsewhere:
            continue
        _check_keys(state.slots)
        place = places[0]
        step, details = view.progress(position)
        own_slots = [site.slot(key, place, value) for key, value in state.slots.items()]
        if step is not None:
            own_slots.append(Slot(STEP, place, "value", step))
        forms = tuple((slot.key, slot.form) for slot in own_slots)
        slots += own_slots
        slots.append(Slot(RECORD, place, "value", record(state.group, forms, tuple(details.items()))))
    return slots


def outline_slots(site: OptimizerSite) -> list[Slot]:
    """The slots that the optimizer has now, and an empty record for each parameter. This reads no data."""
    slots = []
    for state, places in zip(site.view.parameters, site.places, strict=True):
        slots += [site.slot(key, places[0], value) for key, value in state.slots.items()]
        slots.append(Slot(RECORD, places[0], "value", ""))
    return slots


def _check_keys(slots: Mapping[str, Any]) -> None:
    for key in slots:
        if type(key) is not str or key in (RECORD, STEP, SHARED):
            raise InvalidValueError(
                f"the optimizer has a slot called {key!r}; expected a string other than {RECORD!r}, {STEP!r} and "
                f"{SHARED!r}. Store optimizer.state_dict() instead"
            )
