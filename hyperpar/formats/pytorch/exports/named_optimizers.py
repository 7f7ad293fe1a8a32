"""Turns an optimizer that has hyperpar's names into PyTorch's parameter groups and slots."""

from dataclasses import replace
from typing import Any

import numpy as np

from hyperpar.formats.pytorch.exports.contents import Entry, Group, Optimizer
from hyperpar.formats.pytorch.exports.leaves import Leaves
from hyperpar.formats.pytorch.exports.settings import (
    IMPLEMENTATION,
    MOMENTUM_BUFFER,
    USUAL_SLOTS,
    from_other_framework,
    is_adam,
    is_torch_kind,
)
from hyperpar.formats.pytorch.optimizers import UNNAMED_KIND
from hyperpar.formats.saved_optimizers import SavedOptimizer, SavedParameter
from hyperpar.platform.beta_powers import STEP_IS_LOWER_BOUND
from hyperpar.platform.optimizers import MOMENTUM
from hyperpar.state.optimizers.record import MASTER_COPY, RECORD, STEP, OptimizerRecord, decode_each
from hyperpar.state.paths import Path

_NO_RECORD = OptimizerRecord("an unknown optimizer")
_OWN_PREFIX = "own_"  # what the PyTorch backend puts before a key that hyperpar uses itself
_MAX_EMPTY_GROUPS = 1024
_GROUP_RATE = "group_lr"  # MindSpore's optimizers with groups have each parameter's rate as a slot too
_WITHOUT_CORRECTION = "mindspore.nn.AdamWeightDecay"
_WITHOUT_EFFECT = {"eps_root": 0.0, "loss_scale": 1.0}


def from_saved(saved: SavedOptimizer, leaves: Leaves, notes: list[str]) -> Optimizer:
    records = {name: parameter.record or _NO_RECORD for name, parameter in saved.parameters.items()}
    kind = next(iter(records.values())).optimizer
    optimizer = Optimizer(saved.prefix, saved.model_prefix, kind, has_groups=is_torch_kind(kind))
    for name, parameter in saved.parameters.items():
        _add_parameter(optimizer, name, parameter, leaves)
    _add_groups(optimizer, records, notes)

    if is_torch_kind(kind):
        forms = (record.details[STEP] for record in records.values() if STEP in record.details)
        optimizer.step_form = next((form for form in forms if isinstance(form, str)), None)
    if optimizer.step_form is None and is_adam(optimizer.slot_keys):
        optimizer.step_form = "float32"
    unknown = [key for key in optimizer.slot_keys if key not in USUAL_SLOTS]
    if unknown and not is_torch_kind(kind):
        notes.append(f"PyTorch's Adam and SGD have no use for these slots of {optimizer.name}: {', '.join(unknown)}")
    if kind.startswith("optax.") and any(group.settings.get("weight_decay") for group in optimizer.groups):
        notes.append("Optax records no mask, so its weight decay goes to all groups but those that have none in --like")
    if kind == _WITHOUT_CORRECTION:
        notes.append(f"{kind} has no bias correction, and PyTorch's AdamW has, so their updates differ early in a run")
    if any(STEP_IS_LOWER_BOUND in record.details for record in records.values()):
        notes.append(
            f"{optimizer.name} did not count its steps, so its count is the least that its betas' powers allow"
        )
    return optimizer


def _add_parameter(optimizer: Optimizer, name: str, parameter: SavedParameter, leaves: Leaves) -> None:
    record = parameter.record or _NO_RECORD
    slots = optimizer.slots.setdefault(name, {})
    for key, stored_name in parameter.entries.items():
        entry = leaves.entry(stored_name)
        if key == RECORD and parameter.record is not None:
            optimizer.absorbed.append(stored_name)
        elif key == STEP and type(entry.content) is int:
            optimizer.steps[name] = entry.content
            optimizer.absorbed.append(stored_name)
        elif key == _GROUP_RATE and "lr" in record.hyperparameters and not is_torch_kind(record.optimizer):
            optimizer.absorbed.append(stored_name)
        elif key == MASTER_COPY:
            optimizer.masters[name] = entry
        elif not record.slots or key.partition(".")[0] in record.slots:  # the rest are a wrapper's own
            torch_key = _torch_key(key, record)
            slots[torch_key] = _as_slot(entry, torch_key)


def _torch_key(key: str, record: OptimizerRecord) -> str:
    has_own_keys = record.optimizer.startswith("torch.") and "dampening" not in record.hyperparameters
    if key == MOMENTUM and not has_own_keys:
        return MOMENTUM_BUFFER
    return key.removeprefix(_OWN_PREFIX) if "renamed" in record.details else key


def _as_slot(entry: Entry, key: str) -> Entry:
    """A slot may be a list or a dict of tensors, as Shampoo's is."""
    outermost, *inner = key.split(".")
    is_recorded = [str(own) for _, own in entry.path[len(entry.path) - len(inner) :]] == inner
    within: Path = entry.path[len(entry.path) - len(inner) :] if is_recorded else tuple(("dict", own) for own in inner)
    return replace(entry, path=(("dict", outermost), *within), is_numpy=False)


def _add_groups(optimizer: Optimizer, records: dict[str, OptimizerRecord], notes: list[str]) -> None:
    """A pipeline's stages each number their own groups, so one number may stand for several."""
    groups: dict[tuple[int, str], Group] = {}
    group_of_record: dict[int, Group] = {}  # equal records are one object
    for name, record in records.items():
        if id(record) not in group_of_record:
            group = Group(_settings(record, optimizer.name, notes), schedule=_schedule(record))
            group_of_record[id(record)] = groups.setdefault((record.group or 0, repr(group.settings)), group)
        group_of_record[id(record)].parameters.append(name)

    numbers = {number for number, _ in groups}
    if len(numbers) < len(groups) and optimizer.has_groups:
        notes.append(
            f"the ranks had different parameter groups in {optimizer.name}, so they are numbered anew; pass --like to "
            "get those of your program"
        )
    elif optimizer.has_groups:
        first = next(iter(groups.values()))
        # Only a parameter has a record, so a group without any is known only by the gap that it leaves.
        for number in set(range(min(_group_count(records), len(groups) + _MAX_EMPTY_GROUPS))) - numbers:
            groups[number, ""] = Group(dict(first.settings))
    optimizer.groups = [groups[key] for key in sorted(groups, key=lambda key: key[0])]
    optimizer.has_groups |= len(groups) > 1


def _group_count(records: dict[str, OptimizerRecord]) -> int:
    """A record has a group's number only if there are at least two."""
    by_number = [max(record.group + 1, 2) for record in records.values() if record.group is not None]
    by_scheduler = [schedule.group_count for record in records.values() for schedule in record.schedules.values()]
    return max([1, *by_number, *by_scheduler])


def _settings(record: OptimizerRecord, optimizer_name: str, notes: list[str]) -> dict[str, Any]:
    stored = decode_each(record.hyperparameters)
    if record.optimizer == UNNAMED_KIND:
        return stored
    if is_torch_kind(record.optimizer):
        return stored | {key: record.details[key] for key in IMPLEMENTATION if key in record.details}
    settings = from_other_framework(stored)
    has_no_effect = [key for key, value in _WITHOUT_EFFECT.items() if np.array_equal(stored.get(key, ()), value)]
    dropped = [f"{key}={value!s:.20}" for key, value in stored.items() if key not in (*settings, *has_no_effect)]
    if dropped:
        notes.append(f"PyTorch has no place for these settings of {optimizer_name}: {', '.join(dropped)}")
    return settings


def _schedule(record: OptimizerRecord) -> dict[str, Any]:
    return {
        f"{scheduler}.{path}": item
        for scheduler, schedule in record.schedules.items()
        for path, item in decode_each(schedule.items).items()
    }
