"""Shows what Lightning saved under hyperpar's names."""

from itertools import count, takewhile

from hyperpar.formats.lightning_state import SCHEDULERS, one_or_several, position
from hyperpar.formats.moving import add_moved, add_renamed, moved_names
from hyperpar.formats.pytorch.positions import name_positions
from hyperpar.formats.pytorch.reading import add_subtree
from hyperpar.formats.pytorch.state_dicts import add_state_dict, find_state_dict, possible_parameters
from hyperpar.formats.run_names import MODEL, OPTIMIZER, SCALER, SCHEDULER, TRAINER
from hyperpar.formats.tiles import TiledReader, TileTable
from hyperpar.metadata import Metadata, is_under

WEIGHTS = "state_dict"
_OPTIMIZERS = "optimizer_states"
_TRAINED_WEIGHTS = "current_model_state"
"""The `WeightAveraging` callback moves the model here, and puts the average in its place."""
_SCALERS = (
    "MixedPrecision",
    "MixedPrecisionPlugin",
    "NativeMixedPrecisionPlugin",
    "FSDPPrecision",
    "native_amp_scaling_state",
)


def has_optimizer(metadata: Metadata) -> bool:
    names = (name for name in metadata.names if is_under(name, _OPTIMIZERS) or is_under(name, f"{OPTIMIZER}_0"))
    return any(metadata.values.get(name) != [] for name in names)


def run_table(stored: TiledReader, weights_key: str) -> TileTable:
    """Renames a checkpoint.

    Args:
        stored: The checkpoint under Lightning's names.
        weights_key: Where it has the model.
    """
    stored = _with_lists_opened(stored)
    metadata = stored.metadata
    table = TileTable(metadata.location)
    if any(is_under(name, _TRAINED_WEIGHTS) for name in metadata.tensors):
        table.notes.append(f"{MODEL} has the weights that were trained; their average is {TRAINER}.{weights_key}")
        weights_key = _TRAINED_WEIGHTS
    add_moved(table, stored, weights_key, MODEL)

    # A sharded checkpoint gives each optimizer a key of its own.
    optimizers = _numbered_keys(metadata, f"{_OPTIMIZERS}.") or _numbered_keys(metadata, f"{OPTIMIZER}_")
    schedulers = _numbered_keys(metadata, f"{SCHEDULERS}.")
    scalers = [key for key in _SCALERS if any(is_under(name, key) for name in metadata.names)][:1]
    for name, key in (one_or_several(SCHEDULER, schedulers) | one_or_several(SCALER, scalers)).items():
        add_moved(table, stored, key, name)
        table.make_optional(name)
    for name, key in one_or_several(OPTIMIZER, optimizers).items():
        _add_optimizer(table, stored, key, name, weights_key)

    shown_keys = [weights_key, *optimizers, *schedulers, *scalers]
    rest = [name for name in metadata.names if not any(is_under(name, key) for key in shown_keys)]
    add_renamed(table, stored, moved_names(rest, "", TRAINER))
    table.make_optional(TRAINER)
    table.add_optional_values(position(metadata.values))
    return table


def _add_optimizer(table: TileTable, reader: TiledReader, key: str, name: str, weights_key: str) -> None:
    stored = find_state_dict(reader, key)
    if stored is None:
        add_moved(table, reader, key, name)
        return
    naming = stored.stored_naming()
    if naming is not None:
        add_state_dict(table, stored, naming, name)
        return

    # Unlike safetensors, a pickle keeps the model's order.
    parameters = possible_parameters(reader.metadata, moved_names(reader.metadata.names, weights_key, ""))
    naming = name_positions(stored.shapes(), parameters)
    add_state_dict(table, stored, naming, name, is_guess=True)
    outcome = "they are named by the order and the shapes of the model's"
    if naming is None:
        outcome = "the file does not say which is which, so they load only into a PyTorch optimizer that is built alike"
    table.notes.append(f"{key} knows its parameters only by position; {outcome}")


def _numbered_keys(metadata: Metadata, prefix: str) -> list[str]:
    numbers = {name.removeprefix(prefix).partition(".")[0] for name in metadata.names if name.startswith(prefix)}
    return [f"{prefix}{number}" for number in takewhile(lambda number: str(number) in numbers, count())]


def _with_lists_opened(stored: TiledReader) -> TiledReader:
    """A list that holds no tensor is one value, but each `state_dict` in these two needs names of its own."""
    metadata = stored.metadata
    lists = {key: metadata.values[key] for key in (_OPTIMIZERS, SCHEDULERS) if type(metadata.values.get(key)) is list}
    table = TileTable(metadata.location)
    add_renamed(table, stored, {name: name for name in metadata.names if name not in lists})
    for key, state_dicts in lists.items():
        for number, state_dict in enumerate(state_dicts):
            add_subtree(table, f"{key}.{number}", state_dict, metadata.location)
    return TiledReader(table, format=metadata.format, optimizer_conventions=(), unchecked=metadata.unchecked)
