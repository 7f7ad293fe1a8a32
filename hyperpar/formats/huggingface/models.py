"""Finds the models of transformers and PEFT in a checkpoint that may hold a whole training state."""

import re
from collections.abc import Mapping

from hyperpar.formats.saved_optimizers import find_optimizers
from hyperpar.metadata import Metadata, StoredTensor, is_under

_MODEL_CLASS = re.compile(r"transformers\.models\.\w+\.modeling_.*|transformers_modules\..*|peft\.peft_model\..*")
_OPTIMIZER_KEYS = ("optimizer", "optimizers", "optim", "opt_state", "optimizer_states", "optimizer_state_dict")


def model_keys(metadata: Metadata) -> list[str]:
    """The names of the models that are known to be theirs, by a recorded config or else by their class."""
    if metadata.configs:
        return list(metadata.configs)
    return [key for key in metadata.containers if any(map(_MODEL_CLASS.fullmatch, _class_names(metadata, key)))]


def only_model_key(metadata: Metadata) -> str | None:
    """The name of such a model, if no other layer's weights are beside it."""
    keys = model_keys(metadata)
    if len(keys) != 1:
        return None
    (key,) = keys
    has_other_layers = any(name.endswith(".weight") and not is_under(name, key) for name in weights_of(metadata))
    return None if has_other_layers else key


def recorded_configs(metadata: Metadata) -> Mapping[str, str]:
    """The config files that a save recorded, if it did so for just one model."""
    return next(iter(metadata.configs.values())) if len(metadata.configs) == 1 else {}


def has_own_names(metadata: Metadata, key: str) -> bool:
    """Whether the tensors under a key have the names that their model gave them. Rules would have ended its record."""
    return key in model_keys(metadata) and bool(_class_names(metadata, key))


def is_trainable_part(metadata: Metadata, key: str) -> bool:
    return any(name.endswith(".Trainable") for name in _class_names(metadata, key))


def weights_of(metadata: Metadata) -> dict[str, StoredTensor]:
    """The tensors that are no optimizer's."""
    slots = {
        name
        for optimizer in find_optimizers(metadata)
        for parameter in optimizer.parameters.values()
        for name in parameter.entries.values()
    }
    return {
        name: tensor
        for name, tensor in metadata.tensors.items()
        if name not in slots and name.partition(".")[0] not in _OPTIMIZER_KEYS
    }


def names_within(metadata: Metadata, key: str) -> dict[str, str]:
    """For each tensor under a key, its name there, with the checkpoint's name for it."""
    prefix = f"{key}." if key else ""
    return {name.removeprefix(prefix): name for name in metadata.tensors if name.startswith(prefix)}


def _class_names(metadata: Metadata, key: str) -> list[str]:
    return [container.type_name for container in metadata.containers.get(key, ()) if container.type_name]
