"""What an adapter's tensors are called in its model, and in its file, which leaves the adapter's name out."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

DEFAULT_ADAPTER = "default"
MODEL_PREFIX = "base_model.model."
"""A `PeftModel` has the base model here."""
PROMPT = "prompt_embeddings"
KNOWN_METHODS = ("LORA", "IA3", "LOHA", "LOKR", "OFT", "PROMPT_TUNING")
"""The others have names of their own, or compute what they store."""

# Each of these is a dict of modules or parameters, by the adapter's name.
_DICTS = r"lora_(?:embedding_)?[ABE]|ia3_l|(?:hada|lokr)_[wt]\w+|oft_R|trainable_tokens_delta"
_DORA_DICT = "lora_magnitude_vector"
_ADAPTER_DICT = re.compile(rf"(?<=\.)({_DICTS})(?=\.|$)")
_ADAPTER = r"(?!(?:weight|bias)$)(?P<adapter>[^.]+)"
# The parts of a name in the model, and what the file has for it.
_FILE_NAMES = (
    (re.compile(rf"(?P<outer>.*\.{_DORA_DICT})\.{_ADAPTER}(\.weight)?"), r"\g<outer>"),
    (re.compile(rf"(?P<outer>.*\.(?:{_DICTS}))\.{_ADAPTER}(?P<inner>(\.weight|\.bias)?)"), r"\g<outer>\g<inner>"),
    (re.compile(rf"(?P<outer>.*?)\.modules_to_save\.{_ADAPTER}(?P<inner>\..+)"), r"\g<outer>\g<inner>"),
    (re.compile(rf"prompt_encoder\.{_ADAPTER}\.embedding\.weight"), PROMPT),
)
_OF_VARIANT = re.compile(rf"(?P<outer>.*\.lora_\w+)\.{_ADAPTER}(?P<inner>(\..+)?)")


class InFile(NamedTuple):
    adapter: str
    name: str


def in_file(name: str, adapters: Collection[str] = ()) -> InFile | None:
    """For a name in a model; None if it is no adapter's tensor, or is a file's name already.

    The tensors that LoRA's variants add are recognised only for the adapters that are named here.
    """
    for pattern, template in _FILE_NAMES:
        match = pattern.fullmatch(name)
        if match is not None:
            return InFile(match["adapter"], match.expand(template))
    match = _OF_VARIANT.fullmatch(name)
    if match is None or match["adapter"] not in adapters:
        return None
    is_nested = match["inner"].count(".") > 1  # PEFT takes the adapter's name only from the last two parts
    return InFile(match["adapter"], name if is_nested else match["outer"] + match["inner"])


def is_adapter_tensor(name: str) -> bool:
    """For a name in a model or in a file."""
    return name == PROMPT or _ADAPTER_DICT.search(name) is not None or in_file(name) is not None


def is_magnitude(name: str) -> bool:
    """Whether a name in a file is that of DoRA's vector."""
    return name.removesuffix(".weight").endswith(f".{_DORA_DICT}")


def for_transformers(name: str) -> str:
    """transformers misses DoRA's vector under the name that PEFT writes. Both find it under this one."""
    return f"{name}.weight" if name.endswith(f".{_DORA_DICT}") else name


def names_in_model(
    stored_names: Iterable[str], config: Mapping[str, Any], adapter: str = DEFAULT_ADAPTER
) -> dict[str, str]:
    """For each name that a `PeftModel` has, the stored one. Those of a method that is not known stay as stored."""
    if config.get("peft_type") == "PROMPT_TUNING":  # other methods store their encoder's output under this name
        prompt = f"prompt_encoder.{adapter}.embedding.weight"
        return {prompt if name == PROMPT else name: name for name in stored_names}
    copied_modules = config.get("modules_to_save")
    copied_modules = copied_modules if isinstance(copied_modules, list) else []
    return {_in_model(name, copied_modules, adapter): name for name in stored_names}


def _in_model(name: str, copied_modules: Iterable[str], adapter: str) -> str:
    match = _ADAPTER_DICT.search(name)
    if match is not None:
        return f"{name[: match.end()]}.{adapter}{name[match.end() :]}"
    if is_magnitude(name):
        return f"{name.removesuffix('.weight')}.{adapter}.weight"
    for module in copied_modules:
        outer, found, inner = name.partition(f"{module}.")
        if found and not inner.startswith(("modules_to_save.", "original_module.")):
            return f"{outer}{found}modules_to_save.{adapter}.{inner}"
    return name
