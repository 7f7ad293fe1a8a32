"""Fills in what DeepSpeed leaves out of an optimizer, from the optimizer that is being loaded."""

from collections.abc import Mapping

import msgspec

from hyperpar.formats.optimizers import DEEPSPEED, OptimizerQuery
from hyperpar.platform.optimizers import FIRST_MOMENT, MOMENTUM, OptimizerView
from hyperpar.state.optimizers.record import RECORD, OptimizerRecord, parse_record, record_text


def completed_records(query: OptimizerQuery, identified: Mapping[str, str]) -> dict[str, str]:
    """Adds to the records that have been identified. Both those and the result are new text by stored name."""
    metadata = query.reader.metadata
    if DEEPSPEED not in metadata.optimizer_conventions:
        return dict(identified)
    prefix = query.stored_name(RECORD, "")
    texts = {name: identified.get(name, metadata.values[name]) for name in query.names if name.startswith(prefix)}
    view = query.site.view
    by_text = {text: _identified_by_slots(parse_record(text, name), view) for text, name in _first_names(texts).items()}
    records = {name: by_text[text] for name, text in texts.items()}

    # DeepSpeed drops the frozen parameters from the groups. PyTorch keeps them there, with no state.
    groups = [[prefix + name for name in names] for names in query.parameters_by_group()]
    found = [next((records[name] for name in names if name in records), None) for names in groups]
    kind = next((record.optimizer for record in found if record is not None), None)
    if kind is None:  # the names differ, as by a wrapper's prefix, so nothing shows which are frozen
        groups = []
    for names, neighbour in zip(groups, found, strict=False):
        blank = OptimizerRecord(kind or "") if neighbour is None else neighbour
        blank = msgspec.structs.replace(blank, slots={}, details={})
        records |= {name: blank for name in names if name not in records}
    return {name: record_text(record) for name, record in records.items()}


def _first_names(texts: Mapping[str, str]) -> dict[str, str]:
    """One name for each text, since thousands of parameters share a few."""
    return {text: name for name, text in texts.items()}


def _identified_by_slots(record: OptimizerRecord, view: OptimizerView) -> OptimizerRecord:
    """With `elastic_checkpoint`, at most the rate is known, so only the slots can tell the kind of optimizer."""
    if not view.lazy or not record.hyperparameters.keys() <= {"lr"}:
        return record
    own = view.hyperparameters(0)
    is_adam = FIRST_MOMENT in record.slots and own.get("amsgrad") == ("max_exp_avg_sq" in record.slots)
    is_sgd = record.slots.keys() <= {MOMENTUM} and "nesterov" in own
    return msgspec.structs.replace(record, optimizer=view.kind) if is_adam or is_sgd else record
