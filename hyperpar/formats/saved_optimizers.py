"""Finds the optimizers that a checkpoint holds under hyperpar's names, with no state to say what to look for."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

from hyperpar.errors import DamagedError
from hyperpar.formats.run_names import MODEL, OPTIMIZER
from hyperpar.layout import Shape
from hyperpar.metadata import Metadata, enclosing_names
from hyperpar.platform.optimizers import FIRST_MOMENT, MOMENTUM
from hyperpar.state.links import ParameterLink
from hyperpar.state.names import endings_by_prefix
from hyperpar.state.optimizers.record import RECORD, SHARED, STEP, OptimizerRecord, parse_record

_USUAL_MODEL_KEYS = ("model.", "params.", "net.", "network.")
_COPY_WORDS = frozenset({"ema", "swa", "average", "averaged", "teacher", "target", "reference"})


@dataclass(frozen=True)
class SavedParameter:
    """What an optimizer holds for one parameter."""

    record: OptimizerRecord | None
    """None if another tool wrote the checkpoint, and did not store the settings."""
    entries: Mapping[str, str]
    """The stored name of each slot, of `step` and of `hyperparameters`, by key. A nested slot has a dotted key."""


@dataclass(frozen=True)
class SavedOptimizer:
    """For `optimizer.exp_avg.layer.weight`, which is a slot of `model.layer.weight`."""

    prefix: str
    """`optimizer.`; empty if the optimizer is the whole checkpoint."""
    model_prefix: str
    """`model.`; empty if the parameters are at the top, or are not in the checkpoint."""
    parameters: Mapping[str, SavedParameter]
    """By their names within the model, such as `layer.weight`."""

    @property
    def name(self) -> str:
        return self.prefix.removesuffix(".")


def find_optimizers(metadata: Metadata) -> list[SavedOptimizer]:
    """Every optimizer with hyperpar's names, inner ones included."""
    records_by_prefix: dict[str, dict[str, OptimizerRecord | None]] = {}
    for prefix, parameter, record in _recorded_parameters(metadata):
        records_by_prefix.setdefault(prefix, {})[parameter] = record
    for prefix, parameter in _unrecorded_parameters(metadata):
        records_by_prefix.setdefault(prefix, {}).setdefault(parameter, None)

    entries_by_prefix = {prefix: _entries(metadata, prefix, records) for prefix, records in records_by_prefix.items()}
    # Another optimizer's slots, and a copy that an optimizer keeps, have the parameters' names too.
    slots = {name for entries in entries_by_prefix.values() for own in entries.values() for name in own.values()}
    shared = tuple(f"{prefix}{SHARED}." for prefix in records_by_prefix if prefix)
    no_weights = slots | {name for name in metadata.tensors if name.startswith(shared)}

    optimizers: list[SavedOptimizer] = []
    for prefix, records in records_by_prefix.items():
        entries = entries_by_prefix[prefix]
        parameters = {name: SavedParameter(record, entries[name]) for name, record in records.items()}
        taken = _taken_models(optimizers, prefix, parameters)
        model_prefix = _model_prefix(metadata, prefix, parameters, no_weights, taken)
        optimizers.append(SavedOptimizer(prefix, model_prefix, parameters))
    return optimizers


def parameter_links(metadata: Metadata) -> dict[str, ParameterLink]:
    """Ties each optimizer's entries to their parameters, so that rules treat them as they would in a state."""
    links = {}
    for optimizer in find_optimizers(metadata):
        for name, parameter in optimizer.parameters.items():
            weights = metadata.tensors.get(optimizer.model_prefix + name)
            shape = _shape_from_slots(metadata, parameter) if weights is None else weights.shape
            for key, stored in parameter.entries.items():
                slot_prefix = f"{optimizer.prefix}{key.partition('.')[0]}."
                links[stored] = ParameterLink(slot_prefix, optimizer.model_prefix, name, shape)
    return links


def _recorded_parameters(metadata: Metadata) -> Iterator[tuple[str, str, OptimizerRecord]]:
    for name, value in metadata.values.items():
        for prefix, parameter in _around(name, RECORD) if isinstance(value, str) else ():
            record = _as_record(value)
            if record is not None:
                yield prefix, parameter, record
            break


@lru_cache(maxsize=256)
def _as_record(text: str) -> OptimizerRecord | None:
    """A program may have a key called `hyperparameters` of its own. Thousands of parameters share a few texts."""
    with suppress(DamagedError):
        return parse_record(text, RECORD)
    return None


def _unrecorded_parameters(metadata: Metadata) -> Iterator[tuple[str, str]]:
    """Without a record, the sign is a moment with a step count beside it, or with the usual keys of a run."""
    for name in metadata.tensors:
        for prefix, parameter in (*_around(name, FIRST_MOMENT), *_around(name, MOMENTUM)):
            has_usual_keys = prefix == f"{OPTIMIZER}." and f"{MODEL}.{parameter}" in metadata.tensors
            if has_usual_keys or f"{prefix}{STEP}.{parameter}" in metadata:
                yield prefix, parameter


def _around(name: str, key: str) -> Iterator[tuple[str, str]]:
    """What comes before and after each part of the name that is `key`."""
    if key not in name:
        return
    parts = name.split(".")
    for position, part in enumerate(parts[:-1]):
        if part == key:
            yield "".join(f"{outer}." for outer in parts[:position]), ".".join(parts[position + 1 :])


def _entries(metadata: Metadata, prefix: str, parameters: Collection[str]) -> dict[str, dict[str, str]]:
    entries: dict[str, dict[str, str]] = {parameter: {} for parameter in parameters}
    for name in metadata.names:
        if not name.startswith(prefix):
            continue
        key, _, rest = name.removeprefix(prefix).partition(".")
        parameter = next((outer for outer in enclosing_names(rest) if outer in entries), None)
        if parameter is not None and key != SHARED:
            entries[parameter][key + rest.removeprefix(parameter)] = name
    return entries


def _taken_models(optimizers: Iterable[SavedOptimizer], prefix: str, parameters: Collection[str]) -> set[str]:
    """The models in which another optimizer trains these parameters. A wrapper and its inner optimizer share theirs."""
    return {
        other.model_prefix
        for other in optimizers
        if not (prefix.startswith(other.prefix) or other.prefix.startswith(prefix))
        and not other.parameters.keys().isdisjoint(parameters)
    }


def _model_prefix(
    metadata: Metadata,
    optimizer_prefix: str,
    parameters: Mapping[str, SavedParameter],
    no_weights: Collection[str],
    taken: Collection[str],
) -> str:
    """The prefix under which the checkpoint has most of these parameters, with their slots' shapes."""
    shapes = {name: _shape_from_slots(metadata, parameter) for name, parameter in parameters.items()}
    found = endings_by_prefix((name for name in metadata.tensors if name not in no_weights), parameters)

    def preference(prefix: str) -> tuple[int, ...]:
        """An actor and a critic may have the same names, and so may a model and its running average."""
        return (
            len(found[prefix]),
            sum(metadata.tensors[prefix + name].shape == shapes[name] for name in found[prefix]),
            is_recorded_model(metadata, optimizer_prefix, prefix),
            len(_words(prefix) & _words(optimizer_prefix)),
            not names_a_copy(prefix),
            prefix not in taken,
            prefix.endswith(_USUAL_MODEL_KEYS),
        )

    return max(found, key=preference, default="")


def is_recorded_model(metadata: Metadata, optimizer_prefix: str, model_prefix: str) -> bool:
    """Whether the save recorded that the optimizer trains this model. A selection may have dropped its outer keys."""
    records = f"{optimizer_prefix}{RECORD}."
    models = (native.model for name, native in metadata.native_optimizers.items() if name.startswith(records))
    return any(f".{model}.".endswith(f".{model_prefix}") for model in models if model and model_prefix)


def names_a_copy(key: str) -> bool:
    """Whether a model's key, such as `ema_model`, says that it follows another model rather than being trained."""
    return not _COPY_WORDS.isdisjoint(_words(key))


def _words(name: str) -> set[str]:
    return set(name.replace("_", ".").split(".")) - {""}


def _shape_from_slots(metadata: Metadata, parameter: SavedParameter) -> Shape:
    shapes = [metadata.tensors[name].shape for name in parameter.entries.values() if name in metadata.tensors]
    return max(shapes, key=len, default=())
