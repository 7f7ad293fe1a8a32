"""Finds another tool's optimizer in a checkpoint, by the conventions that the checkpoint's format declares."""

from hyperpar.formats.mindspore.adapting import match_native_names
from hyperpar.formats.mindspore.optimizers import find_mindspore_optimizer
from hyperpar.formats.optimizers import (
    MINDSPORE,
    OPTAX,
    TORCH,
    Convention,
    ForeignOptimizer,
    Identification,
    OptimizerQuery,
)
from hyperpar.formats.orbax.optimizers import find_optax_optimizer
from hyperpar.formats.pytorch.guesses import check_guessed_records
from hyperpar.formats.pytorch.older_names import weight_norm_names
from hyperpar.formats.pytorch.optimizers import find_torch_optimizer, identify_torch_optimizer
from hyperpar.state.optimizers.record import RECORD, OptimizerRecord, parse_record, record_text

__all__ = ["find_foreign_optimizer", "identified_records", "match_native_names", "weight_norm_names"]

# The surest signs come first.
_CONVENTIONS: dict[str, Convention] = {
    TORCH: find_torch_optimizer,
    OPTAX: find_optax_optimizer,
    MINDSPORE: find_mindspore_optimizer,
}
_IDENTIFICATIONS: dict[str, Identification] = {
    TORCH: identify_torch_optimizer,
}


def find_foreign_optimizer(query: OptimizerQuery) -> ForeignOptimizer | None:
    for name, find in _CONVENTIONS.items():
        if name in query.reader.metadata.optimizer_conventions:
            found = find(query)
            if found is not None:
                return found
    return None


def identified_records(query: OptimizerQuery) -> dict[str, str]:
    """New text, by stored name, for the records that name no class and prove to be of the optimizer's own kind.

    Raises:
        MismatchError: If their names were guessed, and the optimizer casts doubt on them.
    """
    metadata = query.reader.metadata
    identifications = [_IDENTIFICATIONS[name] for name in metadata.optimizer_conventions if name in _IDENTIFICATIONS]
    if not identifications:
        return {}
    record_prefix = query.stored_name(RECORD, "")
    names_by_text: dict[str, list[str]] = {}
    for name in query.names:
        if name.startswith(record_prefix) and isinstance(metadata.values.get(name), str):
            names_by_text.setdefault(metadata.values[name], []).append(name)

    texts: dict[str, str] = {}
    records: dict[str, OptimizerRecord] = {}
    for text, names in names_by_text.items():
        record = parse_record(text, names[0])
        records |= {name.removeprefix(record_prefix): record for name in names}
        for identify in identifications:
            identified = identify(record, query.site.view)
            if identified is not None:
                texts |= dict.fromkeys(names, record_text(identified))
    check_guessed_records(query, records)
    return texts
