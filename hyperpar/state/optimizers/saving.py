"""The slots that a save takes from an optimizer."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from hyperpar.errors import InvalidValueError
from hyperpar.metadata import NativeOptimizer
from hyperpar.platform import OptimizerView, Sharded, TensorView, codec
from hyperpar.state.optimizers.extras import named_extras, saved_names
from hyperpar.state.optimizers.record import (
    RECORD,
    RESERVED_KEYS,
    SHARED,
    STEP,
    Form,
    OptimizerRecord,
    encode_each,
    record_text,
)
from hyperpar.state.optimizers.schedules import schedules_by_group
from hyperpar.state.optimizers.sites import OptimizerSite, Slot, Standing

# Every rank sends its constants to the others at each save, so they must stay small.
_MAX_CONSTANT_BYTES = 512 << 10


def saved_slots(site: OptimizerSite) -> list[Slot]:
    """For each parameter whose state this rank holds: its slots, its step count, and its record."""
    view = site.view
    counters = encode_each(view.counters())
    has_several_groups = view.lazy and site.view.group_count > 1
    extras = saved_names(named_extras(view))
    schedules = schedules_by_group(site)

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
                extras=extras,
                schedules=schedules[group],
            )
        )

    @cache
    def native(group: int, is_first: bool) -> NativeOptimizer | None:
        numbers = view.native_numbers(group)
        model = _model_key(site) if is_first else ""
        if not numbers and not model:
            return None
        names = {key: name for key, name in numbers.items() if key not in counters or name != key}
        return NativeOptimizer(names, _encoded_constants(view) if is_first and numbers else {}, model)

    slots: list[Slot] = []
    for position, (state, places) in enumerate(zip(view.parameters, site.places, strict=True)):
        if state.elsewhere:
            continue
        is_first = not slots
        _check_keys(state.slots)
        place = places[0]
        step, details = view.progress(position)
        own_slots = [site.slot(key, place, value) for key, value in state.slots.items()]
        if step is not None:
            own_slots.append(Slot(STEP, place, "value", step))
        standing = _standing(site, position, own_slots)
        if standing is not Standing.CURRENT:
            own_slots = [slot._replace(standing=standing) for slot in own_slots]
        forms = tuple((slot.key, slot.form) for slot in own_slots)
        text = record(state.group, forms, tuple(details.items()))
        slots += own_slots + _master_copies(site, position)
        slots.append(Slot(RECORD, place, "value", text, standing=standing, native=native(state.group, is_first)))
    return slots


def outline_slots(site: OptimizerSite) -> list[Slot]:
    """The slots that the optimizer has now, and an empty record for each parameter. This reads no data."""
    slots = []
    for position, (state, places) in enumerate(zip(site.view.parameters, site.places, strict=True)):
        slots += _master_copies(site, position)
        slots += [site.slot(key, places[0], value) for key, value in state.slots.items()]
        slots.append(Slot(RECORD, places[0], "value", ""))
    return slots


def _model_key(site: OptimizerSite) -> str:
    """It is empty where the parameters were found by their names, which is only a guess."""
    for state, places in zip(site.view.parameters, site.places, strict=True):
        if state.parameter is not None and not places[0].is_outside:
            return places[0].model_prefix.removesuffix(".")
    return ""


def _encoded_constants(view: OptimizerView) -> dict[str, Any]:
    constants = view.native_constants()
    are_small = sum(array.nbytes for array in constants.values()) <= _MAX_CONSTANT_BYTES
    return {name: codec.encode(array) if are_small else None for name, array in constants.items()}


def _standing(site: OptimizerSite, position: int, slots: Sequence[Slot]) -> Standing:
    if not slots:
        return Standing.BLANK
    if not site.view.is_as_loaded(position):
        return Standing.CURRENT
    # No other rank could stand in for this rank's part of a slot that the program shards by hand.
    is_a_part = any(isinstance(slot.value, Sharded | TensorView) for slot in slots)
    return Standing.CURRENT if is_a_part else Standing.AS_LOADED


def _master_copies(site: OptimizerSite, position: int) -> list[Slot]:
    """One slot or none."""
    slot = site.master_copy(position, site.places[position][0]) if site.stores_master_copy(position) else None
    return [] if slot is None else [slot]


def _check_keys(slots: Mapping[str, Any]) -> None:
    for key in slots:
        if type(key) is not str or key in RESERVED_KEYS:
            raise InvalidValueError(
                f"the optimizer has a slot called {key!r}; expected a string other than {RECORD!r}, {STEP!r} and "
                f"{SHARED!r}. Give it another key"
            )
