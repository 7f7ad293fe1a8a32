"""Fills in what DeepSpeed leaves out of an optimizer, from the optimizer that is being loaded."""

from collections.abc import Mapping

import msgspec

from hyperpar.formats.optimizers import DEEPSPEED, OptimizerQuery
from hyperpar.formats.run_names import MODEL
from hyperpar.platform.optimizers import FIRST_MOMENT, MOMENTUM, OptimizerView
from hyperpar.platform.registry import unwrap_name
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

    blanks = _records_of_frozen(query, records)
    return {name: record_text(record) for name, record in (records | blanks).items()}


def _records_of_frozen(query: OptimizerQuery, records: Mapping[str, OptimizerRecord]) -> dict[str, OptimizerRecord]:
    """DeepSpeed drops the frozen parameters from the groups. PyTorch keeps them there, with no state."""
    prefix = query.stored_name(RECORD, "")
    # A trained parameter may have a wrapper's prefix on one side only, or be known by another of its tied names.
    trained = {unwrap_name(name.removeprefix(prefix)): record for name, record in records.items()}
    for tied_names in query.reader.metadata.ties.items():
        alias, name = (unwrap_name(name.removeprefix(f"{MODEL}.")) for name in tied_names)
        if name in trained:
            trained[alias] = trained[name]

    groups = [{name: trained.get(unwrap_name(name)) for name in names} for names in query.parameters_by_group()]
    kind = next((record.optimizer for group in groups for record in group.values() if record is not None), None)
    if kind is None:
        return {}
    blanks: dict[str, OptimizerRecord] = {}
    for group in groups:
        neighbour = next((record for record in group.values() if record is not None), OptimizerRecord(kind))
        blank = msgspec.structs.replace(neighbour, slots={}, details={})
        blanks |= {prefix + name: blank for name, record in group.items() if record is None}
    return blanks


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
