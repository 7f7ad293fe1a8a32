"""Adds what PyTorch's loaders ask for and the source has no reason to hold."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hyperpar import dtypes
from hyperpar.formats.pytorch.exports.contents import Contents, Entry, Optimizer, Zeros
from hyperpar.formats.pytorch.exports.settings import USUAL_SLOTS, first_slots, is_adam
from hyperpar.metadata import enclosing_names
from hyperpar.state.optimizers.schedules import EMPTIED_LISTS

# The last four are those of Adamax, RMSprop and Adadelta.
_START_AT_ZERO = {*USUAL_SLOTS, "exp_inf", "square_avg", "grad_avg", "acc_delta"}
_LISTS_BY_GROUP = ("lrs", "_last_lr", "momentums", "lr_lambdas")


def add_first_slots(contents: Contents, optimizer: Optimizer, parameters: Sequence[str], keys: Sequence[str]) -> None:
    """Gives those that have no state the slots that their first update starts from, if these are known to be zeros."""
    if not keys or not _START_AT_ZERO.issuperset(keys):
        return
    for name in parameters:
        weights = optimizer.masters.get(name) or contents.entries.get(optimizer.model_prefix + name)
        if weights is not None and weights.tensor is not None and not optimizer.slots.get(name):
            optimizer.slots[name] = {key: Entry((("dict", key),), Zeros(weights.tensor)) for key in keys}
            optimizer.steps[name] = 0
    if is_adam(keys):
        optimizer.step_form = optimizer.step_form or "float32"


def slots_of_group(optimizer: Optimizer, parameters: Sequence[str], settings: dict[str, Any]) -> list[str]:
    """The keys of the slots that each parameter of a group has once it has been updated."""
    own = list({key: None for name in parameters for key in optimizer.slots.get(name, ())})
    is_plain_sgd = "dampening" in settings and not settings.get("momentum")
    return own or first_slots(settings) or ([] if is_plain_sgd else optimizer.slot_keys)


def add_missing_steps(contents: Contents, optimizer: Optimizer) -> None:
    """Adam's bias correction needs a count, which not every other tool's Adam keeps."""
    lacking = [name for name, slots in optimizer.slots.items() if is_adam(slots) and name not in optimizer.steps]
    if lacking:
        optimizer.steps |= dict.fromkeys(lacking, contents.step or 0)
        contents.notes.append(f"{optimizer.name} has no count of its steps, so that is set to {contents.step or 0}")


def step_as(form: str, count: int) -> Any:
    if form in ("int", "float"):
        return count if form == "int" else float(count)
    return np.array(count, dtypes.numpy_dtype(form if form in dtypes.DTYPES else "float32"))


def regroup_schedulers(contents: Contents) -> None:
    """Gives a scheduler's lists an item for each group of the export, where the source had other groups."""
    emptied = set()
    for name in [name for name in contents.entries if name.endswith(f".{EMPTIED_LISTS}")]:
        paths = contents.entries[name].content
        if isinstance(paths, list):
            emptied |= {name.removesuffix(EMPTIED_LISTS) + str(path) for path in paths}
            contents.absorbed.append(contents.entries.pop(name).source or name)

    names_by_source = {entry.source: name for name, entry in contents.entries.items()}
    for optimizer in contents.optimizers:
        schedules = [group.schedule for group in optimizer.groups]
        for list_name in schedules[0] if schedules else ():
            goes_by_group = list_name in emptied or list_name.endswith(_LISTS_BY_GROUP)
            source = next((outer for outer in enclosing_names(list_name) if outer in names_by_source), None)
            if goes_by_group and source is not None and all(list_name in schedule for schedule in schedules):
                items = [schedule[list_name] for schedule in schedules]
                _set_list(contents, names_by_source[source], list_name.removeprefix(source).split(".")[1:], items)


def _set_list(contents: Contents, name: str, keys: Sequence[str], items: list[Any]) -> None:
    entry = contents.entries[name]
    value = _with_item(entry.content, keys, items)
    if repr(value) != repr(entry.content):
        contents.entries[name] = replace(entry, content=value)
        contents.notes.append(f"{name} is rearranged, to have an item for each parameter group of the export")


def _with_item(value: Any, keys: Sequence[str], item: Any) -> Any:
    if not keys:
        return item
    if type(value) is dict:
        return {key: _with_item(own, keys[1:], item) if str(key) == keys[0] else own for key, own in value.items()}
    if type(value) is list:
        return [_with_item(own, keys[1:], item) if str(index) == keys[0] else own for index, own in enumerate(value)]
    return value
