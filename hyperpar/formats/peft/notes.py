"""What to tell the user of an adapter's export: what it must be loaded onto, and what will not load."""

import re
from collections.abc import Mapping

from hyperpar.errors import HyperparError, InvalidValueError
from hyperpar.formats.huggingface.assets import CONFIG
from hyperpar.formats.huggingface.configs import Config
from hyperpar.formats.peft.configs import BASE_KEY, vocabulary_of
from hyperpar.formats.peft.finding import Adapted, is_resized
from hyperpar.formats.peft.names import DEFAULT_ADAPTER, PROMPT
from hyperpar.metadata import StoredTensor

# These depend on chance or on data. PEFT repeats the others that change the base weights, such as exact PiSSA.
_UNREPEATABLE = re.compile(r"pissa_niter|corda|astra|lora_ga")
_USE_PEFT = "open the export with PeftModel.from_pretrained"


def warn_or_raise(problem: HyperparError, assets: Mapping[str, bytes]) -> str:
    """For an export to `hf` that transformers cannot open.

    Its tensors are still of use to `load`. But a user who passes a model's config wants transformers to open it.
    """
    if CONFIG in assets:
        raise problem
    return f"warning: transformers cannot open the export: {problem}"


def on_transformers(
    config: Config | None, tensors: Mapping[str, StoredTensor], assets: Mapping[str, bytes]
) -> list[str]:
    """What transformers will make of an export to `hf`, whose adapter at the top has this config."""
    if config is None:
        problem = f"no adapter is called {DEFAULT_ADAPTER}, which is the one that transformers takes; pass --to peft"
        return [warn_or_raise(InvalidValueError(problem), assets)]
    if not config.get(BASE_KEY):
        problem = (
            "the model has a PEFT adapter, whose config names no base model for transformers to load; pass --assets "
            "with the base model's directory, or pass --to peft"
        )
        return [warn_or_raise(InvalidValueError(problem), assets)]
    if PROMPT in tensors:
        return [f"warning: transformers cannot load a learned prompt; {_USE_PEFT}"]
    if is_resized(tensors, vocabulary_of(assets)):
        return [f"warning: transformers cannot load resized embeddings; {_USE_PEFT}, on a base that you have resized"]
    return [
        f"the model has a PEFT adapter, which transformers loads onto {config[BASE_KEY]}. "
        "For one plain model, call merge_and_unload on the PeftModel"
    ]


def on_initialisation(config: Config) -> list[str]:
    initialisation = str(config.get("init_lora_weights"))
    if not _UNREPEATABLE.match(initialisation):
        return []
    return [
        f"warning: the initialisation {initialisation!r:.40} changed the base model's weights, and PEFT does not "
        "repeat that as it loads. For the same model again, load the checkpoint into the PeftModel, and call "
        "merge_and_unload"
    ]


def on_base_weights(adapted: Adapted, carried: Mapping[str, str], assets: Mapping[str, bytes]) -> list[str]:
    frozen = [name for name in adapted.others.values() if name not in carried]
    if not frozen:
        return []
    note = f"the base model's {len(frozen)} tensors are not in the adapter, so load it onto the same weights"
    if vocabulary_of(assets) is not None:
        return [note]
    return [f"{note}. If the embeddings were resized, pass --assets with the base model's directory, to keep them"]
