"""Narrow signs that weights do not fit a config. Without transformers, nothing says which names it expects."""

import re
from collections.abc import Iterator, Mapping

from hyperpar.formats.huggingface.configs import Config
from hyperpar.metadata import StoredTensor

Tensors = Mapping[str, StoredTensor]

# Models use the name `module` themselves, so it is a wrapper's only at the start.
_WRAPPER = re.compile(r"^(module)(?:\.|$)|(?:^|\.)(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)(?:\.|$)")
_OUTER_KEY = re.compile(
    r"(params|state_dict|model_state_dict)\..*|(model)\.(?:model|transformer)\..*|(\w+)\.lm_head\.weight"
)
_OTHER_FRAMEWORKS = re.compile(r".*\.(kernel|embedding|embedding_table)(\.value)?")
_CONV1D_FAMILIES = ("gpt2", "openai-gpt", "imagegpt")
_TOKEN_EMBEDDING = re.compile(r"(\w+\.)?(embed_tokens|wte|embed_in|shared|embeddings\.word_embeddings)\.weight")
_LAYER = re.compile(r"(?:\w+\.)?(?:layers|h|encoder\.layer)\.(\d{1,6})\.")
_CLASSIFIERS = ("classifier.weight", "score.weight", "classifier.out_proj.weight")
_DEFAULT_LABEL_COUNT = 2
# These repeat their layers, add rows to their embedding, or wrap a whole model, so the signs would mislead.
_UNUSUAL_FAMILIES = re.compile(r"(dory|hrm|mllama|molmo2|moshi|kyutai|shieldgemma2).*")


def wrapper_sign(tensors: Tensors) -> str | None:
    for name in tensors:
        match = _WRAPPER.search(name)
        if match is not None:
            wrapper = match[1] or match[2]
            return f"transformers will not know names with the wrapper's {wrapper!r}; use --select, or a rename rule"
    return None


def name_signs(tensors: Tensors, config: Config) -> Iterator[str]:
    """Each sign that the names or the layout are not transformers', with its remedy."""
    foreign = [name for name in tensors if _OTHER_FRAMEWORKS.fullmatch(name)]
    own = [name for name in tensors if ".weight" in name]
    is_mindspores = any(name.endswith(".embedding_table") for name in foreign)
    if tensors and (len(foreign) > len(own) or not own or is_mindspores):
        yield (
            f"names such as {(foreign or list(tensors))[0]} are not transformers', which end in weight or bias; "
            "pass the rules with which the model was loaded, as --rules"
        )
    key = None if _is_unusual(config) else _outer_key(tensors)
    if key is not None:
        yield f"every name starts with {key!r}, which is no part of the model; pass --select {key}, after any other key"
    if config.get("model_type") in _CONV1D_FAMILIES:
        yield from _linear_layout(tensors)


def size_signs(tensors: Tensors, config: Config) -> Iterator[str]:
    """Each size in the config that the weights contradict."""
    yield from _label_sign(tensors, config)
    vocabulary = config.get("vocab_size")
    has_parts = any(key.endswith("_config") and isinstance(value, dict) for key, value in config.items())
    if type(vocabulary) is not int or has_parts or _is_unusual(config):
        return
    rows = _rows(tensors, [name for name in tensors if _TOKEN_EMBEDDING.fullmatch(name)])
    if rows and vocabulary not in rows:
        yield f"vocab_size is {vocabulary}, but the embedding has {min(rows)} rows"

    layer_count = config.get("num_hidden_layers", config.get("n_layer"))
    found_count = len({match[1] for match in map(_LAYER.match, tensors) if match})
    has_extra_layers = any("nextn" in key or "mtp" in key for key in config)
    if type(layer_count) is int and found_count and found_count != layer_count and not has_extra_layers:
        yield f"it has {layer_count} layers, but the weights have {found_count}"


def _label_sign(tensors: Tensors, config: Config) -> Iterator[str]:
    labels = config.get("id2label")
    label_count = len(labels) if isinstance(labels, dict) else config.get("num_labels", _DEFAULT_LABEL_COUNT)
    rows = _rows(tensors, [name for name in _CLASSIFIERS if name in tensors])
    # A choice among answers has one score.
    if type(label_count) is int and rows and rows.isdisjoint((label_count, 1)):
        yield f"it has {label_count} labels, but the classifier has {min(rows)}"


def _is_unusual(config: Config) -> bool:
    """A model with code of its own may be built in any way."""
    return bool(config.get("auto_map") or _UNUSUAL_FAMILIES.fullmatch(str(config.get("model_type"))))


def _rows(tensors: Tensors, names: list[str]) -> set[int]:
    return {tensors[name].shape[0] for name in names if len(tensors[name].shape) == 2}


def _outer_key(tensors: Tensors) -> str | None:
    if len({name.partition(".")[0] for name in tensors}) != 1:
        return None
    match = next(filter(None, map(_OUTER_KEY.fullmatch, tensors)), None)
    return None if match is None else match[1] or match[2] or match[3]


def _linear_layout(tensors: Tensors) -> Iterator[str]:
    for name, (shape, _) in tensors.items():
        if name.endswith(".c_attn.weight") and len(shape) == 2 and shape[0] > shape[1] > 1:
            yield (
                f"{name} is {list(shape)}, as a Linear layer's, but this model's Conv1D has it the other way round; "
                "add a transpose rule for the weights of c_attn, c_fc and each c_proj, the square one too"
            )
            return
