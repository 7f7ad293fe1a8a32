"""Gives a transformers model back the output layer that its files leave out, because that is tied to the embedding."""

from collections.abc import Mapping
from dataclasses import replace

from hyperpar.formats.huggingface.configs import parse_config
from hyperpar.formats.huggingface.ties import ties_embeddings
from hyperpar.formats.pytorch.exports.contents import Contents, path_of

_OUTPUT_LAYER = "lm_head.weight"
_EMBEDDINGS = (".embed_tokens.weight", ".wte.weight", ".word_embeddings.weight")
_HAVE_OUTPUT_LAYERS = ("ForCausalLM", "LMHeadModel")


def add_tied_output_layer(contents: Contents, assets: Mapping[str, bytes]) -> None:
    """The model's `state_dict` has both names, and PyTorch's loaders ask for both."""
    config = parse_config(assets.get("config.json")) or {}
    classes = config.get("architectures")
    has_output_layer = isinstance(classes, list) and any(str(name).endswith(_HAVE_OUTPUT_LAYERS) for name in classes)
    if not has_output_layer or not ties_embeddings(config):
        return
    for prefix in contents.model_prefixes:
        names = contents.model_names(prefix)
        embeddings = [name for name in names if name.removeprefix(prefix).endswith(_EMBEDDINGS)]
        if len(embeddings) == 1 and not any(name.endswith(_OUTPUT_LAYER) for name in names):
            path = (*path_of(prefix), ("dict", _OUTPUT_LAYER))
            contents.entries[prefix + _OUTPUT_LAYER] = replace(contents.entries[embeddings[0]], path=path, source=None)
            contents.notes.append(f"{prefix}{_OUTPUT_LAYER} is {embeddings[0]} again, since config.json ties them")
