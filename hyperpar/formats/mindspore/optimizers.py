"""Finds a MindSpore optimizer in a checkpoint that has MindSpore's flat names, for an optimizer of any framework."""

from collections.abc import Iterable, Mapping
from math import prod
from typing import Any

from hyperpar.formats.mindspore.slots import (
    COUNTERS,
    MAXIMUM,
    NOT_STARTED,
    RATE,
    SETTINGS,
    UNNAMED_KIND,
    find_slots,
    optimizer_step,
)
from hyperpar.formats.optimizers import ForeignOptimizer, OptimizerQuery
from hyperpar.formats.reader import read_tensor
from hyperpar.state.optimizers.record import MASTER_COPY, RECORD, STEP, OptimizerRecord, encode_each, record_text


def find_mindspore_optimizer(query: OptimizerQuery) -> ForeignOptimizer | None:
    tensors = query.reader.metadata.tensors
    # The names do not say whose they are, so there must be no choice.
    if not query.is_only_optimizer:
        return None
    found = find_slots(tensors, {name for group in query.parameters_by_group() for name in group})
    if not found:
        return None
    number_names = [name for name in tensors if is_number_of_optimizer(name)]
    numbers = {name: _read_number(query, name) for name in number_names if prod(tensors[name].shape) == 1}
    step = optimizer_step(numbers, query.reader.metadata.step, query.site.view.hyperparameters(0))
    record = record_text(unnamed_record(next(iter(found.values())), numbers, _kind(query, numbers)))

    slots: dict[str, str] = {}
    values: dict[str, str | int] = {}
    consumed = [*COUNTERS, *number_names]
    for parameter, names in found.items():
        slots |= {query.stored_name(key, parameter): name for key, name in names.items()}
        consumed += [name for key, name in names.items() if key in (NOT_STARTED, MAXIMUM)]
        values[query.stored_name(RECORD, parameter)] = record
        if step is not None:
            values[query.stored_name(STEP, parameter)] = step
    return ForeignOptimizer(slots, values, consumed)


def is_number_of_optimizer(name: str) -> bool:
    """Whether a name is that of a counter, a setting, or a table of learning rates."""
    return name in COUNTERS or name in SETTINGS or RATE.fullmatch(name) is not None


def unnamed_record(keys: Iterable[str], numbers: Mapping[str, Any], kind: str = UNNAMED_KIND) -> OptimizerRecord:
    """What can be said of a parameter without the optimizer, which alone knows the groups that the rates belong to."""
    settings = {SETTINGS.get(name, name): number for name, number in numbers.items() if name not in COUNTERS}
    return OptimizerRecord(
        optimizer=kind,
        hyperparameters=encode_each(settings),
        slots={key: "like_parameter" for key in keys if key not in (NOT_STARTED, MASTER_COPY)},
        counters=encode_each({name: number for name, number in numbers.items() if name in COUNTERS}),
    )


def _read_number(query: OptimizerQuery, name: str) -> Any:
    return read_tensor(query.reader, name).reshape(())


def _kind(query: OptimizerQuery, numbers: Mapping[str, Any]) -> str:
    """The file does not name the optimizer's class, so its counters have to tell."""
    view = query.site.view
    has_one_rate = all(name in COUNTERS or name in SETTINGS for name in numbers)
    is_own_kind = view.kind.startswith("mindspore.") and numbers.keys() & COUNTERS == view.counters().keys()
    return view.kind if is_own_kind and has_one_rate else UNNAMED_KIND
