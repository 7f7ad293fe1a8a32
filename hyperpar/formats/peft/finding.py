"""Finds a checkpoint's adapters, and the tensors that belong in each one's file."""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import NamedTuple

from hyperpar.errors import InvalidValueError
from hyperpar.formats.huggingface.assets import ADAPTER_CONFIG
from hyperpar.formats.huggingface.configs import Config
from hyperpar.formats.huggingface.models import is_trainable_part, model_keys, names_within, weights_of
from hyperpar.formats.peft.names import MODEL_PREFIX, PROMPT, in_file, is_adapter_tensor
from hyperpar.formats.peft.reading import shows_adapters
from hyperpar.formats.saved_optimizers import find_optimizers
from hyperpar.metadata import Metadata, StoredTensor
from hyperpar.platform.registry import unwrap_name

_TRAINED_BASE_WEIGHTS = "trained_base_weights.json"
_START_OF_MODEL = re.compile(rf"(?:^|\.)({re.escape(MODEL_PREFIX)}|prompt_encoder\.|{PROMPT}$)")
_WRAPPER = re.compile(r"(?<=\.)(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_EMBEDDING = re.compile(
    r"(?:.*\.)?(?P<layer>embed_tokens|lm_head|wte|word_embeddings|embed_in|embed_out|shared)"
    r"(?P<adapted>\.base_layer)?\.(weight|bias)"
)


class Adapted(NamedTuple):
    """A model with adapters. Each table goes from a name in a file to the checkpoint's name."""

    key: str
    adapters: dict[str, dict[str, str]]
    """Each adapter's own tensors. There are none if the tensors have their file's names already."""
    others: dict[str, str]


def adapted_keys(metadata: Metadata) -> list[str]:
    """The names of the models that are surely PEFT's. Some published models have LoRA layers of their own."""
    keys = []
    for key, files in metadata.configs.items():
        has_config = any(name.endswith(ADAPTER_CONFIG) for name in files)
        names = names_within(metadata, key)
        # A model keeps its adapters' configs after they have been merged into it.
        if has_config and any(_START_OF_MODEL.match(name) or is_adapter_tensor(name) for name in names):
            keys.append(key)
    if keys:
        return keys
    starts = ((name, _START_OF_MODEL.search(name)) for name in weights_of(metadata) if is_adapter_tensor(name))
    keys = list(dict.fromkeys(name[: match.start()] for name, match in starts if match))
    return keys or ([""] if shows_adapters(metadata) else [])


def find_adapted(metadata: Metadata) -> Adapted:
    """Raises an `InvalidValueError` if several models have adapters."""
    keys = adapted_keys(metadata) or _injected_keys(metadata)
    if len(keys) > 1:
        choices = " or ".join(f"--select {key}" for key in keys)
        raise InvalidValueError(f"{metadata.location} has several models with adapters; pass {choices}")
    (key,) = keys
    weights = weights_of(metadata)
    names = {_WRAPPER.sub("", name): stored for name, stored in names_within(metadata, key).items()}
    names = {
        name: stored for name, stored in names.items() if stored in weights and stored not in metadata.guessed_ties
    }
    # `add_adapter` puts the layers into the model itself, but their file has the same names as a PeftModel's.
    prefix = "" if shows_adapters(metadata) or any(map(_START_OF_MODEL.match, names)) else MODEL_PREFIX
    adapters = {found.adapter for name in names if (found := in_file(prefix + name))}
    adapted = Adapted(key, {}, {})
    for name, stored in names.items():
        found = in_file(prefix + name, adapters)
        if found is None:
            adapted.others[prefix + name] = stored
        else:
            adapted.adapters.setdefault(found.adapter, {})[found.name] = stored
    return adapted


def _injected_keys(metadata: Metadata) -> list[str]:
    prefixes = [optimizer.model_prefix.rstrip(".") for optimizer in find_optimizers(metadata)]
    return model_keys(metadata) or list(dict.fromkeys(prefixes)) or [""]


def changed_base_weights(
    metadata: Metadata, adapted: Adapted, config: Config, vocabulary: int | None, like: Collection[str]
) -> dict[str, str]:
    """The tensors of the base model that an adapter's file must have too, for the model to be the same again.

    Args:
        metadata: The checkpoint.
        adapted: Its model.
        config: The adapter's.
        vocabulary: The base model's `vocab_size`, if that is known.
        like: The names in the file that the export is to be like.
    """
    others = adapted.others
    embeddings = {name: match for name in others if (match := _EMBEDDING.fullmatch(name))}
    is_already_chosen = shows_adapters(metadata) or is_trainable_part(metadata, adapted.key)
    if is_already_chosen or embeddings.keys() == others.keys():
        return others
    trained = _trained(metadata, adapted.key)
    keeps_embeddings = is_resized({name: metadata.tensors[others[name]] for name in embeddings}, vocabulary)
    bias = str(config.get("bias", "none"))

    def is_needed(name: str) -> bool:
        if name in embeddings and (keeps_embeddings or embeddings[name]["adapted"]):
            return True
        is_trained_bias = name.endswith(".bias" if bias == "all" else ".base_layer.bias") and bias != "none"
        return name in like or others[name] in trained or (is_trained_bias and ".original_module." not in name)

    return {name: stored for name, stored in others.items() if is_needed(name)}


def is_resized(tensors: Mapping[str, StoredTensor], vocabulary: int | None) -> bool:
    """Whether there are embeddings among a model's tensors, and none has the base model's number of tokens."""
    weights = [name for name in tensors if name.endswith(".weight") and _EMBEDDING.fullmatch(name)]
    rows = {tensors[name].shape[:1] for name in weights}
    return vocabulary is not None and bool(rows) and (vocabulary,) not in rows


def _trained(metadata: Metadata, key: str) -> set[str]:
    """Those that the save recorded as trained, and those that an optimizer has updated."""
    prefix = f"{key}." if key else ""
    trained = {
        optimizer.model_prefix + name
        for optimizer in find_optimizers(metadata)
        for name, parameter in optimizer.parameters.items()
        if any(entry in metadata.tensors for entry in parameter.entries.values())
    }
    with suppress(ValueError, TypeError, AttributeError, RecursionError):
        names = json.loads(metadata.configs.get(key, {}).get(_TRAINED_BASE_WEIGHTS, "[]"))
        trained |= {prefix + unwrap_name(name) for name in names}
    return trained
