"""Shows torchtitan's flat DCP checkpoint under hyperpar's names.

The model's names are bare. An optimizer's are `optimizer.state.<parameter>.<slot>`, and likewise for `param_groups`.
"""

from dataclasses import replace
from typing import Any

from hyperpar.formats import run_names
from hyperpar.formats.pytorch.optimizers import add_records, slot_name
from hyperpar.formats.reader import Reader, read_tensor
from hyperpar.formats.renaming import RenamedReader
from hyperpar.formats.tiles import TileTable
from hyperpar.metadata import renamed

_STEP = "train_state.step"
_SLOTS = "optimizer.state."
_GROUPS = "optimizer.param_groups."
_OPTIONAL_KEYS = {
    "lr_scheduler": run_names.SCHEDULER,
    "dataloader": run_names.LOADER,
    "train_state": run_names.TRAINER,
}


def recorded_step(dcp: Reader) -> int | None:
    """None for any other DCP checkpoint. Early releases stored the step as a tensor."""
    tensor = dcp.metadata.tensors.get(_STEP)
    step = read_tensor(dcp, _STEP).item() if tensor and not tensor.shape else dcp.metadata.values.get(_STEP)
    return step if type(step) is int else None


def has_flat_optimizer(dcp: Reader) -> bool:
    """Otherwise `param_groups` is a list, whose groups name their parameters."""
    names = [name for name in dcp.metadata.names if name.startswith(_GROUPS)]
    return bool(names) and not any(name.endswith(".params") for name in names)


def run_view(dcp: Reader, step: int | None) -> Reader:
    stored = dcp.metadata
    stored_names = {}
    settings: dict[str, dict[str, Any]] = {}
    slot_keys = set()
    optional = set()
    has_model_key = all(name.startswith(f"{run_names.MODEL}.") for name in stored.tensors if _is_of_model(name))
    for name in stored.names:
        first, _, rest = name.partition(".")
        if name.startswith(_SLOTS):
            parameter, _, key = name.removeprefix(_SLOTS).rpartition(".")
            stored_names[slot_name(key, parameter)] = name
            slot_keys.add(key)
        elif name.startswith(_GROUPS):
            parameter, _, key = name.removeprefix(_GROUPS).rpartition(".")
            value = stored.values[name] if name in stored.values else read_tensor(dcp, name).tolist()
            settings.setdefault(parameter, {})[key] = value
        elif first in _OPTIONAL_KEYS:
            new_name = f"{_OPTIONAL_KEYS[first]}.{rest}".removesuffix(".")
            stored_names[new_name] = name
            optional.add(new_name)
        else:
            stored_names[name if has_model_key or not _is_of_model(name) else f"{run_names.MODEL}.{name}"] = name

    shown = renamed(stored, stored_names)
    table = TileTable(stored.location)
    table.tensors = dict(shown.tensors)
    table.values = dict(shown.values)
    groups: dict[str, dict[str, Any]] = {}
    for parameter, own in settings.items():
        own.pop("param_names", None)
        groups.setdefault(repr(sorted(own.items())), {**own, "params": []})["params"].append(parameter)
    add_records(table, list(groups.values()), sorted(slot_keys))
    table.add_optional_values({} if step is None else {run_names.STEP: step})
    metadata = replace(shown, values=table.values, optional=frozenset(optional | table.optional), step=step)
    return RenamedReader(dcp, stored_names, metadata)


def _is_of_model(name: str) -> bool:
    return name.partition(".")[0] not in (run_names.OPTIMIZER, *_OPTIONAL_KEYS)
