"""Finds the optimizer among the entries of a file that MindSpore wrote."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from hyperpar.formats import run_names
from hyperpar.formats.mindspore.optimizers import is_number_of_optimizer
from hyperpar.formats.mindspore.slots import (
    COUNTERS,
    RATE,
    RENAMED_PREFIX,
    SETTINGS,
    UNNAMED_KIND,
    find_slots_of_run,
    optimizer_step,
)
from hyperpar.formats.mindspore_export.entries import Contents, Entry, OptimizerFacts, Role


def with_roles_from_names(contents: Contents, run_step: int | None) -> Contents:
    """In what MindSpore itself wrote, only the names tell the optimizer's entries from the model's."""
    if any(facts.kind != UNNAMED_KIND for facts in contents.optimizers.values()):
        return contents
    by_name = {entry.name.removeprefix(RENAMED_PREFIX): entry for entry in contents.entries}
    slots = find_slots_of_run(by_name)
    if not slots or len(by_name) < len(contents.entries):
        return contents

    owner = next(iter(contents.optimizers), run_names.OPTIMIZER)
    trained = tuple(by_name[name].sources[0] for name in slots)
    for (name, own), parameter in zip(slots.items(), trained, strict=True):
        by_name[name] = replace(by_name[name], role=Role.WEIGHT)
        for key, slot in own.items():
            by_name[slot] = replace(by_name[slot], role=Role.SLOT, owner=owner, key=key, parameters=(parameter,))
    numbers = _mark_numbers(by_name, slots, owner)
    step = optimizer_step({name: numbers[name] for name in COUNTERS if name in numbers}, run_step)
    settings = {key: numbers[name] for name, key in SETTINGS.items() if name in numbers}
    if sum(RATE.fullmatch(name) is not None for name in by_name) > 1:
        settings.pop("lr", None)
    facts = OptimizerFacts(UNNAMED_KIND, step, dict.fromkeys(trained, settings))
    return replace(contents, entries=list(by_name.values()), optimizers={owner: facts})


def _mark_numbers(by_name: dict[str, Entry], weights: Collection[str], owner: str) -> dict[str, Any]:
    """Returns those that are single numbers. Of several rates, the names do not say whose each is."""
    names = [name for name in by_name if is_number_of_optimizer(name) and name not in weights]
    has_one_rate = sum(RATE.fullmatch(name) is not None for name in names) == 1
    numbers = {}
    for name in names:
        entry = by_name[name]
        if isinstance(entry.data, str):
            continue
        is_single = entry.tensor.shape in ((), (1,))
        is_rate = RATE.fullmatch(name) is not None
        key = ("lr" if has_one_rate and is_single else "") if is_rate else name
        by_name[name] = replace(entry, role=Role.NUMBER, owner=owner, key=key)
        if is_single:
            numbers[name] = entry.array().reshape(())
    return numbers
