"""Finds the optimizers that are stored as `get_state_dict` gives them, flattened or not."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from hyperpar.formats.pytorch.exports.contents import Group, Optimizer
from hyperpar.formats.pytorch.exports.leaves import Leaves
from hyperpar.formats.pytorch.optimizers import UNNAMED_KIND, group_settings, read_groups
from hyperpar.formats.reader import Reader, read_tensor
from hyperpar.metadata import enclosing_names
from hyperpar.state.names import endings_by_prefix
from hyperpar.state.optimizers.record import STEP

GROUPS = "param_groups"
STATE = "state"
PARAMETER_NAMES = "param_names"


def state_dict_optimizers(reader: Reader) -> Iterator[Optimizer]:
    """One that numbers its parameters is not among them."""
    names_by_prefix: dict[str, list[str]] = {}
    for name in reader.metadata.names:
        before, found, _ = f".{name}.".partition(f".{GROUPS}.")
        if found:
            names_by_prefix.setdefault(f"{before}.".removeprefix("."), []).append(name)
    leaves = Leaves(reader, ())
    for prefix, names in names_by_prefix.items():
        is_flat = not any(name.endswith((".params", GROUPS)) for name in names)
        groups = _flat_groups(reader, prefix, names) if is_flat else _nested_groups(reader, names)
        if any(group.parameters for group in groups):
            optimizer = Optimizer(prefix, "", UNNAMED_KIND, groups, absorbed=names, is_flat=is_flat)
            optimizer.has_torch_names = True
            optimizer.model_prefix = _model_prefix(reader, optimizer)
            _add_state(optimizer, reader, leaves)
            yield optimizer


def _nested_groups(reader: Reader, names: Sequence[str]) -> list[Group]:
    groups = read_groups(reader, names) or []
    if not all(isinstance(name, str) for group in groups for name in group["params"]):
        return []
    return [Group(group_settings(group), list(group["params"])) for group in groups]


def _flat_groups(reader: Reader, prefix: str, names: Sequence[str]) -> list[Group]:
    """Parameters with equal settings are taken to be one group."""
    values = reader.metadata.values
    by_parameter: dict[str, dict[str, Any]] = {}
    for name in names:
        parameter, _, key = name.removeprefix(f"{prefix}{GROUPS}.").rpartition(".")
        by_parameter.setdefault(parameter, {})[key] = values[name] if name in values else read_tensor(reader, name)
    if not all(parameter and "lr" in stored for parameter, stored in by_parameter.items()):
        return []
    groups: dict[str, Group] = {}
    for parameter, stored in by_parameter.items():
        settings = group_settings(stored) | {key: stored[key] for key in stored.keys() & {PARAMETER_NAMES}}
        groups.setdefault(repr(sorted(settings.items())), Group(settings)).parameters.append(parameter)
    return list(groups.values())


def _model_prefix(reader: Reader, optimizer: Optimizer) -> str:
    """Of a model and its running average, the one whose key shares most with the optimizer's, or else the first."""
    found = endings_by_prefix(reader.metadata.tensors, set(optimizer.parameters))
    own_words = set(optimizer.prefix.replace("_", ".").split("."))

    def preference(prefix: str) -> tuple[int, int, bool]:
        words = prefix.replace("_", ".").split(".")
        return len(found[prefix]), len(own_words.intersection(words)), "model" in prefix.split(".")

    return max(found, key=preference, default="")


def _add_state(optimizer: Optimizer, reader: Reader, leaves: Leaves) -> None:
    prefix = f"{optimizer.prefix}{STATE}."
    optimizer.slots = {name: {} for name in optimizer.parameters}
    if reader.metadata.values.get(prefix.removesuffix(".")) == {}:
        optimizer.absorbed.append(prefix.removesuffix("."))
    for name in reader.metadata.names:
        rest = name.removeprefix(prefix) if name.startswith(prefix) else ""
        parameter = next((outer for outer in enclosing_names(rest) if outer != rest and outer in optimizer.slots), None)
        if parameter is None:
            continue
        key = rest.removeprefix(f"{parameter}.")
        entry = leaves.entry(name)
        count = read_tensor(reader, name).item() if entry.tensor and not entry.tensor.shape else entry.content
        if key == STEP and type(count) in (int, float) and count % 1 == 0:
            optimizer.steps[parameter] = int(count)
            optimizer.step_form = entry.tensor.dtype if entry.tensor else type(count).__name__
            optimizer.absorbed.append(name)
        else:
            optimizer.slots[parameter][key] = replace(entry, path=(("dict", key),))
