"""Shows MindSpore's flat list of names as a training run, and keeps the flat names as another view."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from hyperpar.formats.mindspore.index import INDEX_KEY
from hyperpar.formats.mindspore.optimizers import is_number_of_optimizer, unnamed_record
from hyperpar.formats.mindspore.slots import MAXIMUM, NOT_STARTED, Slots, find_slots_of_run, optimizer_step
from hyperpar.formats.mindspore_runs.exported import ExportedView
from hyperpar.formats.mindspore_runs.flat import Flat
from hyperpar.formats.mindspore_runs.progress import Progress
from hyperpar.formats.reader import Reader
from hyperpar.formats.renaming import RenamedReader
from hyperpar.formats.run_names import MODEL, OPTIMIZER, SCALER, TRAINER
from hyperpar.metadata import Metadata, StoredTensor, renamed
from hyperpar.state.optimizers.record import MASTER_COPY, RECORD, STEP, record_text

_SCALER_NAMES = ("scale_sense", "current_iterator_step", "last_overflow_iterator_step", "loss_scale")
_BOOKKEEPING = re.compile(
    r"accu_grads\..+|\w+\.placeholder\.\d+|fake_param|fake_lr|accumulation_step|epoch_num|step_num"
)
_WRAPPERS = ("network.", "_network.", "_backbone.")


class _View(RenamedReader):
    def __init__(self, flat: Flat, stored_names: Mapping[str, str], metadata: Metadata) -> None:
        super().__init__(flat.reader, stored_names, metadata)
        self.others: Sequence[Reader] = ()
        self.is_as_stored = all(name == stored for name, stored in stored_names.items())

    def other_views(self) -> Sequence[Reader]:
        return self.others


def show(flat: Flat, progress: Progress, notes: Sequence[str] = (), unread: Sequence[str] = ()) -> Reader:
    """An export is shown under its source's names first, a training run under hyperpar's, and the rest as stored."""
    first, *others = _views(flat, progress, notes, unread)
    first.others = others
    index_text = flat.reader.metadata.annotations.get(INDEX_KEY)
    if index_text is None:
        return first
    as_stored = next(view for view in (first, *others) if view.is_as_stored)
    return ExportedView(as_stored, index_text, [first, *others])


def _views(flat: Flat, progress: Progress, notes: Sequence[str], unread: Sequence[str]) -> list[_View]:
    usual = flat.with_usual_names()
    slots = find_slots_of_run(usual.reader.metadata.tensors)

    def describe(own: Flat) -> Metadata:
        stored = own.reader.metadata
        return replace(
            stored,
            format="mindspore" if slots else stored.format,
            step=progress.step,
            native_names={name: name for name in stored.tensors},
            annotations={key: text for key, text in stored.annotations.items() if key != INDEX_KEY},
            notes=(*stored.notes, *notes, *progress.notes),
            unread=(*stored.unread, *unread),
        )

    own_names = {name: name for name in flat.reader.metadata.names}
    if not slots and progress.step is None:
        return [_View(flat, own_names, describe(flat))]

    run = _run_view(usual, describe(usual), slots, progress)
    optional = frozenset(run.stored_names[name] for name in run.metadata.optional if name in run.stored_names)
    as_stored = _View(flat, own_names, replace(describe(flat), optional=optional))
    if not slots:
        return [as_stored, run]
    return [run, as_stored, _weights_view(usual, describe(usual), run)]


def is_bookkeeping(name: str, tensor: StoredTensor) -> bool:
    """Whether a tensor that has no slots is no part of the model. `append_info` adds numbers and generators' states."""
    looks_appended = "." not in name and (not tensor.shape or tensor.dtype == "uint8")
    is_known = name in _SCALER_NAMES or is_number_of_optimizer(name) or _BOOKKEEPING.fullmatch(name) is not None
    return is_known or looks_appended


def _run_view(flat: Flat, stored: Metadata, slots: Slots, progress: Progress) -> _View:
    slot_names = {name for own in slots.values() for name in own.values()}
    others = [name for name in stored.tensors if name not in slot_names]
    weights = [name for name in others if name in slots or not is_bookkeeping(name, stored.tensors[name])]
    bare_names = _without_wrappers(weights)
    names = {f"{MODEL}.{bare}": name for name, bare in bare_names.items()}

    numbers = flat.numbers(lambda name: is_number_of_optimizer(name) and name not in slots)
    step = optimizer_step(numbers, progress.step)
    values: dict[str, Any] = {}
    records: dict[tuple[str, ...], str] = {}
    idle_keys = _idle_keys(flat, slots)
    for parameter, own in slots.items():
        keys = tuple(key for key in own if key not in idle_keys)
        if keys not in records:
            records[keys] = record_text(unnamed_record(keys, numbers))
        bare = bare_names.get(parameter, parameter)
        names |= {f"{OPTIMIZER}.{key}.{bare}": own[key] for key in keys}
        values[f"{OPTIMIZER}.{RECORD}.{bare}"] = records[keys]
        if step is not None:
            values[f"{OPTIMIZER}.{STEP}.{bare}"] = step

    shown = set(names.values())
    optional = {
        f"{SCALER if name in _SCALER_NAMES else TRAINER}.{name}": name for name in stored.names if name not in shown
    }
    metadata = renamed(stored, names | optional)
    # Not every optimizer or group has a place for these.
    spare_prefixes = tuple(f"{OPTIMIZER}.{key}." for key in (STEP, MAXIMUM, MASTER_COPY))
    spare = [name for name in (*names, *values) if name.startswith(spare_prefixes)]
    metadata = replace(
        metadata,
        values={**metadata.values, **values, **progress.values()},
        optional=frozenset((*optional, *progress.values(), *spare)),
    )
    return _View(flat, names | optional, metadata)


def _idle_keys(flat: Flat, slots: Slots) -> set[str]:
    """The stored slots that no optimizer has a place for. Without AMSGrad, its maximum stays zero."""
    uses_maximum = any(flat.peek(own[MAXIMUM]).any() for own in slots.values() if MAXIMUM in own)
    return {NOT_STARTED} if uses_maximum else {NOT_STARTED, MAXIMUM}


def _without_wrappers(names: Sequence[str]) -> dict[str, str]:
    """Takes off the prefixes of wrappers that are around the whole model."""
    prefix = ""
    while names:
        wrapper = next((own for own in _WRAPPERS if all(name.startswith(prefix + own) for name in names)), None)
        if wrapper is None:
            break
        prefix += wrapper
    return {name: name.removeprefix(prefix) for name in names}


def _weights_view(flat: Flat, stored: Metadata, run: _View) -> _View:
    prefix = f"{MODEL}."
    names = {name.removeprefix(prefix): own for name, own in run.stored_names.items() if name.startswith(prefix)}
    notes = (*stored.notes, "only the model's weights are taken, although the checkpoint has an optimizer's state too")
    return _View(flat, names, replace(renamed(stored, names), optimizer_conventions=(), notes=notes))
