"""Shows another tool's optimizer under hyperpar's names without a state to go by, so that an export can rename it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from math import prod
from typing import Any

from hyperpar.formats import run_names
from hyperpar.formats.flax.training_views import training_views
from hyperpar.formats.mindspore.optimizers import is_number_of_optimizer, unnamed_record
from hyperpar.formats.mindspore.slots import NOT_STARTED, find_slots_of_run, optimizer_step
from hyperpar.formats.optimizers import MINDSPORE, OPTAX, TORCH
from hyperpar.formats.pytorch.optimizers import Group, add_records, read_groups, slot_name
from hyperpar.formats.reader import Reader, read_tensor
from hyperpar.formats.renaming import RenamedReader
from hyperpar.formats.saved_optimizers import find_optimizers
from hyperpar.formats.tiles import TileTable
from hyperpar.metadata import renamed
from hyperpar.state.optimizers.record import RECORD, STEP, record_text

_GROUPS = "param_groups"


def with_own_names(reader: Reader, convention: str) -> Reader | None:
    """The checkpoint with its optimizers under hyperpar's names; None if it has none under that convention's."""
    if convention not in reader.metadata.optimizer_conventions or convention not in _VIEWS:
        return None
    return _VIEWS[convention](reader)


def positional_optimizers(reader: Reader) -> list[str]:
    """The prefixes of PyTorch's optimizers that number their parameters, which only the program's own can undo."""
    return [prefix for prefix, _, groups in _torch_optimizers(reader) if not _has_names(groups)]


def _from_torch(reader: Reader) -> Reader | None:
    """Each optimizer stays under its own key."""
    optimizers = [found for found in _torch_optimizers(reader) if found[0] and _has_names(found[2])]
    if not optimizers:
        return None
    stored_names = {name: name for name in reader.metadata.names}
    slot_keys = set()
    for prefix, group_names, groups in optimizers:
        parameters = {
            str(key): name for group in groups for key, name in zip(group["params"], _names(group), strict=True)
        }
        for name in (*group_names, f"{prefix}state"):
            stored_names.pop(name, None)
        for name in reader.metadata.names:
            torch_key, _, key = name.removeprefix(f"{prefix}state.").rpartition(".")
            if name.startswith(f"{prefix}state.") and torch_key in parameters:
                stored_names[slot_name(key, parameters[torch_key], prefix.removesuffix("."))] = stored_names.pop(name)
                slot_keys.add(key)

    step_prefixes = tuple(f"{prefix}{STEP}." for prefix, _, _ in optimizers)
    steps = {name: _read_step(reader, own) for name, own in stored_names.items() if name.startswith(step_prefixes)}
    stored_names = {name: own for name, own in stored_names.items() if name not in steps}
    shown = renamed(reader.metadata, stored_names)
    table = TileTable(shown.location)
    table.tensors = dict(shown.tensors)
    table.values = {**shown.values, **steps}
    for prefix, _, groups in optimizers:
        named_groups = [{**group, "params": _names(group)} for group in groups]
        add_records(table, named_groups, sorted(slot_keys), prefix.removesuffix("."))
    return RenamedReader(reader, stored_names, replace(shown, values=table.values))


def _torch_optimizers(reader: Reader) -> Iterator[tuple[str, list[str], list[Group]]]:
    """For each, its prefix, the stored names of its groups, and those groups."""
    if TORCH not in reader.metadata.optimizer_conventions:
        return
    names_by_prefix: dict[str, list[str]] = {}
    for name in reader.metadata.names:
        prefix, found, _ = f".{name}.".partition(f".{_GROUPS}.")
        if found:
            names_by_prefix.setdefault(f"{prefix}.".removeprefix("."), []).append(name)
    for prefix, names in names_by_prefix.items():
        groups = read_groups(reader, names)
        if groups is not None:
            yield prefix, names, groups


def _names(group: Group) -> list[Any]:
    return list(group.get("param_names", group["params"]))


def _has_names(groups: list[Group]) -> bool:
    return all(isinstance(name, str) for group in groups for name in _names(group))


def _read_step(reader: Reader, name: str) -> int:
    values = reader.metadata.values
    return int(values[name] if name in values else read_tensor(reader, name).max())


def _from_optax(reader: Reader) -> Reader | None:
    return next((view for view in training_views(reader) if find_optimizers(view.metadata)), None)


def _from_mindspore(reader: Reader) -> Reader | None:
    """For the flat names that an early conversion of a `.ckpt` has. The file itself shows hyperpar's names."""
    stored = reader.metadata
    slots = find_slots_of_run(stored.tensors)
    if not slots:
        return None
    number_names = [
        name for name, tensor in stored.tensors.items() if is_number_of_optimizer(name) and prod(tensor.shape) == 1
    ]
    numbers = {name: read_tensor(reader, name).reshape(()) for name in number_names}
    step = optimizer_step(numbers, stored.step)

    of_optimizer = {*numbers, *(name for own in slots.values() for name in own.values())}
    stored_names = {f"{run_names.MODEL}.{name}": name for name in stored.tensors if name not in of_optimizer}
    stored_names |= {name: name for name in stored.values}
    values: dict[str, Any] = {}
    for parameter, own in slots.items():
        stored_names |= {f"{run_names.OPTIMIZER}.{key}.{parameter}": own[key] for key in own if key != NOT_STARTED}
        values[f"{run_names.OPTIMIZER}.{RECORD}.{parameter}"] = record_text(unnamed_record(own, numbers))
        if step is not None:
            values[f"{run_names.OPTIMIZER}.{STEP}.{parameter}"] = step
    shown = renamed(stored, stored_names)
    return RenamedReader(reader, stored_names, replace(shown, values={**shown.values, **values}))


_VIEWS: dict[str, Callable[[Reader], Reader | None]] = {
    TORCH: _from_torch,
    OPTAX: _from_optax,
    MINDSPORE: _from_mindspore,
}
