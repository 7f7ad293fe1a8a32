"""How MindSpore names an optimizer's entries: `<slot>.<parameter>` and a few counters, in one flat list of names."""

import re
from math import prod

from hyperpar.formats.optimizers import ForeignOptimizer, OptimizerQuery
from hyperpar.formats.reader import read_tensor
from hyperpar.platform.beta_powers import count_updates
from hyperpar.platform.optimizers import FIRST_MOMENT, MOMENTUM, SECOND_MOMENT
from hyperpar.state.optimizers.record import RECORD, STEP, OptimizerRecord, decode_each, encode_each, record_text

_SLOT_KEYS = {
    "moment1": FIRST_MOMENT,
    "moment2": SECOND_MOMENT,
    "adam_m": FIRST_MOMENT,
    "adam_v": SECOND_MOMENT,
    "moments": MOMENTUM,
}
_SLOT = re.compile(rf"(?P<slot>{'|'.join(_SLOT_KEYS)})\.(?P<parameter>.+)")
_STEP_COUNTER = "global_step"
_POWERS = ("beta1_power", "beta2_power")
_COUNTERS = (_STEP_COUNTER, *_POWERS)
_USUAL_BETAS = {"beta1": 0.9, "beta2": 0.999}
_SETTINGS = {"learning_rate": "lr", "momentum": "momentum"}


def find_mindspore_optimizer(query: OptimizerQuery) -> ForeignOptimizer | None:
    # The names do not say whose they are, so there must be no choice.
    matches = _slot_matches(query) if query.is_only_optimizer else {}
    if not matches:
        return None
    metadata = query.reader.metadata
    own_record = _record(query, [_SLOT_KEYS[match["slot"]] for match in matches.values()])
    record = record_text(own_record)
    step = _step(query, own_record) if _STEP_COUNTER in metadata else None

    slots = {}
    values: dict[str, str | int] = {}
    for name, match in matches.items():
        parameter = match["parameter"]
        slots[query.stored_name(_SLOT_KEYS[match["slot"]], parameter)] = name
        values[query.stored_name(RECORD, parameter)] = record
        if step is not None:
            values[query.stored_name(STEP, parameter)] = step
    return ForeignOptimizer(slots, values, consumed=(*_COUNTERS, *_SETTINGS))


def _step(query: OptimizerQuery, record: OptimizerRecord) -> int:
    """Some optimizers advance only their betas' powers. The file lacks the betas, so a guess must fit both powers."""
    counted = query.read_count(_STEP_COUNTER)
    if counted:
        return counted
    counters = decode_each(record.counters)
    for betas in (query.site.view.hyperparameters(0), _USUAL_BETAS):
        alone = [count_updates(0, {key: counters[key]}, betas) for key in _POWERS if key in counters]
        if len(alone) == len(_POWERS) and alone[0] == alone[1] and alone[0].is_exact:
            return alone[0].step
    return counted


def _slot_matches(query: OptimizerQuery) -> dict[str, re.Match[str]]:
    """A name such as `moments.low` is a slot only if the rest of it is a parameter, stored or the optimizer's."""
    metadata = query.reader.metadata
    candidates = {name: match for name in metadata.tensors if (match := _SLOT.fullmatch(name))}
    if not candidates:
        return {}
    parameters = {name for group in query.parameters_by_group() for name in group} | metadata.tensors.keys()
    return {name: match for name, match in candidates.items() if match["parameter"] in parameters}


def _record(query: OptimizerQuery, slot_keys: list[str]) -> OptimizerRecord:
    tensors = query.reader.metadata.tensors
    scalars = {
        name: read_tensor(query.reader, name).reshape(())
        for name in (*_COUNTERS, *_SETTINGS)
        if name in tensors and prod(tensors[name].shape) == 1
    }
    counters = {name: scalars[name] for name in _COUNTERS if name in scalars}
    settings = {own_name: scalars[name] for name, own_name in _SETTINGS.items() if name in scalars}
    # The file does not name the optimizer's class, so its counters have to tell.
    view = query.site.view
    is_own_kind = view.kind.startswith("mindspore.") and counters.keys() == view.counters().keys()
    return OptimizerRecord(
        optimizer=view.kind if is_own_kind else "a MindSpore optimizer",
        hyperparameters=encode_each(settings),
        slots=dict.fromkeys(slot_keys, "like_parameter"),
        counters=encode_each(counters),
    )
