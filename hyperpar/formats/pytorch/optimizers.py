"""How PyTorch names an optimizer's entries: `state.<parameter>.<slot>`, and a list of `param_groups`.

A parameter is given by its name, or by its position as in `optimizer.state_dict()`.
"""

from collections.abc import Collection, Container, Mapping, Sequence
from functools import partial
from typing import Any

import msgspec

from hyperpar.errors import MismatchError
from hyperpar.formats.optimizers import TRAINER, ForeignOptimizer, OptimizerQuery
from hyperpar.formats.pytorch.guesses import GUESSED_POSITION, check_guessed_names
from hyperpar.formats.pytorch.positions import has_trainer_groups, name_trainer_positions
from hyperpar.formats.pytorch.schedulers import stored_schedules
from hyperpar.formats.reader import Reader, read_tensor
from hyperpar.formats.run_names import OPTIMIZER
from hyperpar.formats.tiles import TileTable
from hyperpar.layout import Shape
from hyperpar.metadata import StoredTensor
from hyperpar.platform.optimizers import FIRST_MOMENT, MOMENTUM, SECOND_MOMENT, OptimizerView
from hyperpar.state.optimizers.record import RECORD, STEP, Form, OptimizerRecord, decode_each, encode_each, record_text
from hyperpar.state.paths import stored_path
from hyperpar.state.trees import stored_tree

UNNAMED_KIND = "a torch.optim optimizer"
_SLOT_KEYS = {"momentum_buffer": MOMENTUM}
_SHAPED_LIKE_PARAMETER = (FIRST_MOMENT, SECOND_MOMENT, MOMENTUM)
# The last three are RMSprop's, Adagrad's and bitsandbytes'.
_TELLS_SHAPE = (*_SHAPED_LIKE_PARAMETER, *_SLOT_KEYS, "square_avg", "sum", "state1")
_FACTORED_ROWS = "exp_avg_sq_row"
_FACTORED_COLUMNS = "exp_avg_sq_col"
_BY_MODEL_ORDER = "its state is stored by position, and was matched by the order and shapes of the model's parameters"
# The presence of these settings tells one of torch.optim's optimizers from another.
_TELLING = {"beta1", "amsgrad", "nesterov", "alpha", "rho", "lr_decay", "momentum_decay", "etas", "history_size"}
_DECOUPLED = "decoupled_weight_decay"  # tells AdamW from Adam, but older files lack it

Group = Mapping[str, Any]


def slot_name(key: str, parameter: str, optimizer: str = OPTIMIZER) -> str:
    """What hyperpar calls the slot that PyTorch keeps under a key, such as `exp_avg` or `step`."""
    return f"{optimizer}.{_SLOT_KEYS.get(key, key)}.{parameter}"


def add_records(
    table: TileTable,
    groups: Sequence[Group],
    keys: Collection[str],
    optimizer: str = OPTIMIZER,
    *,
    is_guess: bool = False,
) -> None:
    """Completes an optimizer whose slots a format has added under their `slot_name`, with steps as plain integers.

    If the table has the scheduler already, that can then be loaded beside an optimizer with other groups.

    Args:
        table: The checkpoint so far.
        groups: PyTorch's `param_groups`, with each parameter's name in `params`.
        keys: The keys of the slots, as PyTorch has them. A parameter may lack any.
        optimizer: The optimizer's name.
        is_guess: Whether the names rest on the guess that each group was in the model's order. A load checks that.
    """
    schedules = stored_schedules(table.values if optimizer == OPTIMIZER else {}, len(groups))
    for number, group in enumerate(groups):
        settings = group_settings(group)
        for position, parameter in enumerate(group["params"]):
            names = {_SLOT_KEYS.get(key, key): slot_name(key, parameter, optimizer) for key in keys}
            found = {key: name for key, name in names.items() if name in table.tensors or name in table.values}
            record = _record(UNNAMED_KIND, settings, found, table.tensors)
            record = msgspec.structs.replace(
                record,
                group=number if len(groups) > 1 else None,
                schedules=schedules[number],
                details=record.details | ({GUESSED_POSITION: position} if is_guess else {}),
            )
            table.values[slot_name(RECORD, parameter, optimizer)] = record_text(record)


def find_torch_optimizer(query: OptimizerQuery) -> ForeignOptimizer | None:
    group_names = [name for name in query.names if f"{name}.".startswith(f"{query.prefix}param_groups.")]
    if not group_names:
        return None
    groups = read_groups(query.reader, group_names)
    if groups is None:
        raise MismatchError(f"{group_names[0]} is not part of a list of parameter groups; leave it out with ignore=")
    metadata = query.reader.metadata
    slots_by_parameter = _slots_by_parameter(query)
    naming, notes = _parameter_names(query, groups, slots_by_parameter)
    # Only in a Trainer's checkpoint is it known whose the scheduler is.
    schedules = stored_schedules(metadata.values if TRAINER in metadata.optimizer_conventions else {}, len(groups))

    slots: dict[str, str] = {}
    records = {}
    for group, parameters, own_schedules in zip(groups, naming, schedules, strict=True):
        settings = group_settings(group)
        kind = query.site.view.kind if _is_own_kind(query.site.view, settings) else UNNAMED_KIND
        for torch_key, parameter in zip(group["params"], parameters, strict=True):
            own_slots = slots_by_parameter.get(str(torch_key), {})
            slots |= {query.stored_name(key, parameter): name for key, name in own_slots.items()}
            record = _record(kind, settings, own_slots, metadata.tensors)
            record = msgspec.structs.replace(record, schedules=own_schedules)
            records[query.stored_name(RECORD, parameter)] = record_text(record)
    # An optimizer that has not run yet has an empty dict as its `state`.
    return ForeignOptimizer(slots, records, consumed={*group_names, f"{query.prefix}state"}, notes=notes)


def identify_torch_optimizer(record: OptimizerRecord, view: OptimizerView) -> OptimizerRecord | None:
    if record.optimizer != UNNAMED_KIND or not _is_own_kind(view, decode_each(record.hyperparameters)):
        return None
    return msgspec.structs.replace(record, optimizer=view.kind)


def read_groups(reader: Reader, names: Sequence[str]) -> list[Group] | None:
    """The `param_groups` that these stored leaves make up; None if they are something else."""
    groups = stored_tree(reader.metadata, names, partial(read_tensor, reader))
    for _, key in stored_path(reader.metadata, names[0]):
        groups = groups[key]
        if key == "param_groups":
            break
    if isinstance(groups, dict):
        groups = list(groups.values())
    if not isinstance(groups, list) or not all(isinstance(group, dict) for group in groups):
        return None
    return groups if all(isinstance(group.get("params"), list | tuple) for group in groups) else None


def stored_shape(slot_names: Mapping[str, str], tensors: Mapping[str, StoredTensor]) -> Shape | None:
    """A parameter's shape, if its slots show it."""
    shapes = {key: tensors[name].shape for key, name in slot_names.items() if name in tensors}
    if _FACTORED_ROWS in shapes and _FACTORED_COLUMNS in shapes:
        return shapes[_FACTORED_ROWS] + shapes[_FACTORED_COLUMNS][-1:]
    return next((shapes[key] for key in _TELLS_SHAPE if key in shapes), None)


def _slots_by_parameter(query: OptimizerQuery) -> dict[str, dict[str, str]]:
    """For each parameter, as PyTorch refers to it, the stored name of each slot."""
    state_prefix = f"{query.prefix}state."
    slots: dict[str, dict[str, str]] = {}
    for name in query.names:
        if name.startswith(state_prefix):
            parameter, _, key = name.removeprefix(state_prefix).rpartition(".")
            slots.setdefault(parameter, {})[_SLOT_KEYS.get(key, key)] = name
    return slots


def _parameter_names(
    query: OptimizerQuery, groups: Sequence[Group], slots: Mapping[str, Mapping[str, str]]
) -> tuple[list[list[str]], list[str]]:
    """Each group's names, and a note if they come from the order of the state's model."""
    stored = [group.get("param_names", group["params"]) for group in groups]
    if all(isinstance(name, str) for names in stored for name in names):
        return stored, []

    view = query.site.view
    metadata = query.reader.metadata
    if view.lazy and TRAINER in metadata.optimizer_conventions:
        shapes = [[stored_shape(slots.get(str(own), {}), metadata.tensors) for own in names] for names in stored]
        naming = name_trainer_positions(shapes, query.parameters_in_model_order())
        if naming is not None:
            if not has_trainer_groups(groups):
                check_guessed_names(query, naming)
            return naming, [_BY_MODEL_ORDER]

    own = query.parameters_by_group()
    stored_sizes = [len(names) for names in stored if names]
    own_sizes = [len(names) for names in own]
    if not view.lazy or stored_sizes != own_sizes:
        raise MismatchError(
            f"{query.prefix}state is stored by position, in groups of {stored_sizes} parameters, so only a PyTorch "
            f"optimizer with the same groups can take it; this is {view.kind} with {own_sizes}. Load it there and "
            f"save it again, or leave it out with ignore={query.site.name!r}"
        )
    own_groups = iter(own)
    return [next(own_groups) if names else [] for names in stored], []


def group_settings(group: Group) -> dict[str, Any]:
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
