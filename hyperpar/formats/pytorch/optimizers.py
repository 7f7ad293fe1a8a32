"""How PyTorch names an optimizer's entries: `state.<parameter>.<slot>`, and a list of `param_groups`.

A parameter is given by its name, or by its position as in `optimizer.state_dict()`.
"""

from collections.abc import Collection, Container, Mapping, Sequence
from functools import partial
from typing import Any

import msgspec

from hyperpar.errors import MismatchError
from hyperpar.formats.optimizers import ForeignOptimizer, OptimizerQuery
from hyperpar.formats.reader import Reader, read_tensor
from hyperpar.formats.run_names import OPTIMIZER
from hyperpar.formats.tiles import TileTable
from hyperpar.platform.optimizers import FIRST_MOMENT, MOMENTUM, SECOND_MOMENT, OptimizerView
from hyperpar.state.optimizers.record import RECORD, STEP, Form, OptimizerRecord, decode_each, encode_each, record_text
from hyperpar.state.paths import stored_path
from hyperpar.state.trees import stored_tree

UNNAMED_KIND = "a torch.optim optimizer"
_SLOT_KEYS = {"momentum_buffer": MOMENTUM}
_SHAPED_LIKE_PARAMETER = (FIRST_MOMENT, SECOND_MOMENT, MOMENTUM)
# The presence of these settings tells one of torch.optim's optimizers from another.
_TELLING = {"beta1", "amsgrad", "nesterov", "alpha", "rho", "lr_decay", "momentum_decay", "etas", "history_size"}
_DECOUPLED = "decoupled_weight_decay"  # tells AdamW from Adam, but older files lack it

Group = Mapping[str, Any]


def slot_name(key: str, parameter: str, optimizer: str = OPTIMIZER) -> str:
    """What hyperpar calls the slot that PyTorch keeps under a key, such as `exp_avg` or `step`."""
    return f"{optimizer}.{_SLOT_KEYS.get(key, key)}.{parameter}"


def add_records(table: TileTable, groups: Sequence[Group], keys: Collection[str], optimizer: str = OPTIMIZER) -> None:
    """Completes an optimizer whose slots a format has added under their `slot_name`, with steps as plain integers.

    Args:
        table: The checkpoint so far.
        groups: PyTorch's `param_groups`, with each parameter's name in `params`.
        keys: The keys of the slots, as PyTorch has them. A parameter may lack any.
        optimizer: The optimizer's name.
    """
    for number, group in enumerate(groups):
        settings = _settings(group)
        for parameter in group["params"]:
            names = {_SLOT_KEYS.get(key, key): slot_name(key, parameter, optimizer) for key in keys}
            found = {key: name for key, name in names.items() if name in table.tensors or name in table.values}
            record = _record(UNNAMED_KIND, settings, found, table.tensors)
            if len(groups) > 1:
                record = msgspec.structs.replace(record, group=number)
            table.values[slot_name(RECORD, parameter, optimizer)] = record_text(record)


def find_torch_optimizer(query: OptimizerQuery) -> ForeignOptimizer | None:
    group_names = [name for name in query.names if f"{name}.".startswith(f"{query.prefix}param_groups.")]
    if not group_names:
        return None
    groups = _read_groups(query.reader, group_names)
    slots_by_parameter = _slots_by_parameter(query)

    slots: dict[str, str] = {}
    records = {}
    for group, parameters in zip(groups, _parameter_names(query, groups), strict=True):
        settings = _settings(group)
        kind = query.site.view.kind if _is_own_kind(query.site.view, settings) else UNNAMED_KIND
        for torch_key, parameter in zip(group["params"], parameters, strict=True):
            own_slots = slots_by_parameter.get(str(torch_key), {})
            slots |= {query.stored_name(key, parameter): name for key, name in own_slots.items()}
            record = _record(kind, settings, own_slots, query.reader.metadata.tensors)
            records[query.stored_name(RECORD, parameter)] = record_text(record)
    # An optimizer that has not run yet has an empty dict as its `state`.
    return ForeignOptimizer(slots, records, consumed={*group_names, f"{query.prefix}state"})


def identify_torch_optimizer(record: OptimizerRecord, view: OptimizerView) -> OptimizerRecord | None:
    if record.optimizer != UNNAMED_KIND or not _is_own_kind(view, decode_each(record.hyperparameters)):
        return None
    return msgspec.structs.replace(record, optimizer=view.kind)


def _read_groups(reader: Reader, names: Sequence[str]) -> list[Group]:
    groups = stored_tree(reader.metadata, names, partial(read_tensor, reader))
    for _, key in stored_path(reader.metadata, names[0]):
        groups = groups[key]
        if key == "param_groups":
            break
    if isinstance(groups, dict):
        groups = list(groups.values())
    if not isinstance(groups, list) or not all(isinstance(group, dict) and "params" in group for group in groups):
        raise MismatchError(f"{names[0]} is not part of a list of parameter groups; leave it out with ignore=")
    return groups


def _slots_by_parameter(query: OptimizerQuery) -> dict[str, dict[str, str]]:
    """For each parameter, as PyTorch refers to it, the stored name of each slot."""
    state_prefix = f"{query.prefix}state."
    slots: dict[str, dict[str, str]] = {}
    for name in query.names:
        if name.startswith(state_prefix):
            parameter, _, key = name.removeprefix(state_prefix).rpartition(".")
            slots.setdefault(parameter, {})[_SLOT_KEYS.get(key, key)] = name
    return slots


def _parameter_names(query: OptimizerQuery, groups: Sequence[Group]) -> list[list[str]]:
    stored = [group.get("param_names", group["params"]) for group in groups]
    if all(isinstance(name, str) for names in stored for name in names):
        return stored

    own = query.parameters_by_group()
    stored_sizes = [len(names) for names in stored]
    own_sizes = [len(names) for names in own]
    view = query.site.view
    if not view.lazy or stored_sizes != own_sizes:
        raise MismatchError(
            f"{query.prefix}state is stored by position, in groups of {stored_sizes} parameters, so only a PyTorch "
            f"optimizer with the same groups can take it; this is {view.kind} with {own_sizes}. Load it there and "
            f"save it again, or leave it out with ignore={query.site.name!r}"
        )
    return own


def _settings(group: Group) -> dict[str, Any]:
    settings = {key: value for key, value in group.items() if key not in ("params", "param_names")}
    betas = settings.pop("betas", ())
    return settings | dict(zip(("beta1", "beta2"), betas, strict=False))


def _is_own_kind(view: OptimizerView, stored: Mapping[str, Any]) -> bool:
    """The file does not name the optimizer's class, so its settings have to tell."""
    if not view.lazy:
        return False
    own = view.hyperparameters(0)
    decays_alike = _DECOUPLED not in stored or stored[_DECOUPLED] == own.get(_DECOUPLED)
    return _TELLING & stored.keys() == _TELLING & own.keys() and decays_alike


def _record(
    kind: str, settings: Mapping[str, Any], slot_names: Mapping[str, str], tensors: Container[str]
) -> OptimizerRecord:
    return OptimizerRecord(
        optimizer=kind,
        hyperparameters=encode_each(settings),
        slots={key: _form(tensors, key, name) for key, name in slot_names.items()},
        details={STEP: "float32"} if STEP in slot_names else {},
    )


def _form(tensors: Container[str], key: str, stored_name: str) -> Form:
    if key in _SHAPED_LIKE_PARAMETER:  # so that the load checks their shapes
        return "like_parameter"
    return "tensor" if stored_name in tensors and key != STEP else "value"
