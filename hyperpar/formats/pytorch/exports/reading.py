"""Reads the source of an export, or the checkpoint that it is to be like, into PyTorch's terms."""

from collections.abc import Mapping, Sequence

from hyperpar.formats.pytorch.exports.contents import Contents, Entry, Optimizer
from hyperpar.formats.pytorch.exports.leaves import Leaves
from hyperpar.formats.pytorch.exports.named_optimizers import from_saved
from hyperpar.formats.pytorch.exports.state_dict_optimizers import state_dict_optimizers
from hyperpar.formats.reader import Reader, read_tensor
from hyperpar.formats.registry import NATIVE_NAME
from hyperpar.formats.saved_optimizers import find_optimizers
from hyperpar.metadata import Metadata
from hyperpar.state.order import saved_order

STEP_KEYS = ("step", "global_step")
_USUAL_MODEL_KEYS = ("model", "params")
_STATE_DICT_KEYS = ("state_dict", "model_state_dict")


def read_contents(reader: Reader, *, keeps_state_dicts: bool = False) -> Contents:
    """Sorts a checkpoint's leaves into its optimizers and the rest.

    Args:
        reader: The checkpoint.
        keeps_state_dicts: Whether an optimizer that has PyTorch's names already stays among the other leaves.
    """
    metadata = reader.metadata
    saved = find_optimizers(metadata)
    state_dicts = list(state_dict_optimizers(reader))
    prefixes = list(dict.fromkeys([*(own.model_prefix for own in saved), *(own.model_prefix for own in state_dicts)]))
    leaves = Leaves(reader, prefixes)
    notes: list[str] = []
    optimizers = [from_saved(own, leaves, notes) for own in saved] + ([] if keeps_state_dicts else state_dicts)

    taken = {name for optimizer in optimizers for name in optimizer.stored_names()}
    names = [name for name in saved_order(metadata) if name not in taken and name not in metadata.per_rank]
    entries = {name: leaves.entry(name) for name in names}
    model_prefixes = prefixes or [_lone_model_prefix(metadata, entries)]
    return Contents(reader, entries, optimizers, model_prefixes, _step(reader, optimizers), notes=notes)


def _lone_model_prefix(metadata: Metadata, entries: Mapping[str, Entry]) -> str:
    """Where the model is, with no optimizer to tell. A model's own first module may be called `model` too."""
    is_state_dict = any("." in str(key) for container in metadata.containers.get("", ()) for key in container.keys)
    if metadata.format == "hf" or is_state_dict:
        return ""
    weights = [name for name, entry in entries.items() if entry.is_float and entry.tensor and entry.tensor.shape]
    keys = list(dict.fromkeys(name.partition(".")[0] for name in weights if "." in name))
    is_only_key = len(keys) == 1
    is_whole_state = metadata.format == NATIVE_NAME or bool(metadata.values)
    for key in keys:
        containers = metadata.containers.get(key, ())
        if key in _STATE_DICT_KEYS:
            return f"{key}."
        if key in _USUAL_MODEL_KEYS and (containers or (is_only_key and is_whole_state)):
            return f"{key}."
        if is_only_key and f"{key}.model" in metadata.containers:
            return f"{key}.model."
        if is_only_key and any(container.type_name for container in containers):
            return f"{key}."
    return ""


def _step(reader: Reader, optimizers: Sequence[Optimizer]) -> int | None:
    metadata = reader.metadata
    if metadata.step is not None:
        return metadata.step
    for name in STEP_KEYS:
        tensor = metadata.tensors.get(name)
        count = read_tensor(reader, name).item() if tensor and not tensor.shape else metadata.values.get(name)
        if type(count) is int:
            return count
    return max((step for optimizer in optimizers for step in optimizer.steps.values()), default=None)
