"""What the model that trains a PEFT adapter calls its tensors. The adapter's file leaves the adapter's name out."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from hyperpar.state.names import some_names

ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER = "default"
# Each of these is a dict of modules or parameters, by the adapter's name.
_ADAPTER_DICT = re.compile(r"(?<=\.)(lora_(embedding_)?[ABE]|ia3_l|(hada|lokr)_[wt]\w+|oft_R)(?=\.|$)")
_DORA_DICT = ".lora_magnitude_vector"
_PROMPT = f"prompt_encoder.{_ADAPTER}.embedding.weight"


def names_in_model(stored_names: Iterable[str], config: Mapping[str, Any]) -> dict[str, str]:
    """For each name that a `PeftModel` has, the stored one. Those of a method that is not known stay as stored."""
    if config.get("peft_type") == "PROMPT_TUNING":  # other methods store their encoder's output under this name
        return {_PROMPT if name == "prompt_embeddings" else name: name for name in stored_names}
    copied_modules = config.get("modules_to_save")
    return {_in_model(name, copied_modules if isinstance(copied_modules, list) else []): name for name in stored_names}


def is_adapters_own(name: str) -> bool:
    return _ADAPTER in name.split(".")


def adapter_note(names: Iterable[str]) -> str:
    """PEFT stores the embeddings too if they were resized or adapted, although they are frozen."""
    frozen = [name for name in names if name.endswith(".weight") and not is_adapters_own(name)]
    if frozen:
        return (
            f"its model is only a PEFT adapter and {some_names(frozen)}, so load the base weights first, and then this "
            "into the whole model with strict=False"
        )
    return "its model is only a PEFT adapter, which loads into hyperpar.Trainable(model)"


def _in_model(name: str, copied_modules: Iterable[str]) -> str:
    if _ADAPTER_DICT.search(name):
        return _ADAPTER_DICT.sub(rf"\g<0>.{_ADAPTER}", name, count=1)
    if name.endswith(_DORA_DICT):
        return f"{name}.{_ADAPTER}.weight"
    for module in copied_modules:
        outer, found, inner = name.partition(f"{module}.")
        if found:
            return f"{outer}{found}modules_to_save.{_ADAPTER}.{inner}"
    return name
