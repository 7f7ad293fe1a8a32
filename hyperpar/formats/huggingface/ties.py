"""Which tied names an export leaves for transformers to tie again."""

import re
from collections.abc import Mapping

from hyperpar.formats.huggingface.configs import Config
from hyperpar.metadata import Metadata

_OUTPUT_LAYER = re.compile(r"(^|\.)(lm_head|embed_out|proj_out|lm_head\.decoder|predictions\.decoder)\.weight$")
# Where a config does not say, the model's class does. A copy is the safe side, since a missing layer starts at random.
_TIED_BY_DEFAULT = ("gpt2", "gpt_neo", "gpt_bigcode", "bert", "roberta", "bloom", "opt", "t5", "gemma", "gemma2")


def ties_embeddings(config: Config) -> bool:
    """Whether transformers will tie the output layer again as it loads. With no usable config, that is assumed."""
    by_default = "model_type" not in config or config["model_type"] in _TIED_BY_DEFAULT
    return bool(config.get("tie_word_embeddings", by_default))


def names_to_drop(metadata: Metadata, drops_output_layers: bool) -> dict[str, str]:
    """Each name that is only noted, with the one that is written. A guessed tie is passed on as a guess."""
    guessed = metadata.guessed_ties
    ties = {alias: name for alias, name in metadata.ties.items() if alias not in guessed}
    dropped = _tied_output_layers(ties) if drops_output_layers else {}
    return dropped | {alias: dropped.get(name, name) for alias, name in metadata.ties.items() if alias in guessed}


def _tied_output_layers(ties: Mapping[str, str]) -> dict[str, str]:
    """transformers cannot know of other ties, so those become copies."""
    names_by_tensor: dict[str, list[str]] = {}
    for alias, name in ties.items():
        names_by_tensor.setdefault(name, [name]).append(alias)
    dropped: dict[str, str] = {}
    for names in names_by_tensor.values():
        kept = [name for name in names if not _OUTPUT_LAYER.search(name)]
        if kept:
            dropped |= {name: kept[0] for name in names if name not in kept}
    return dropped
