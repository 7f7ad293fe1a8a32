"""What the model that trains a PEFT adapter calls its tensors. The adapter's file leaves the adapter's name out."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER = "default"
_LORA_LAYER = re.compile(r"(?P<module>.*\.lora_[AB])\.(?P<tensor>weight|bias)")


def names_in_model(stored_names: Iterable[str], config: Mapping[str, Any]) -> dict[str, str]:
    """For each name that a `PeftModel` has, the stored one. Only LoRA's are known; other methods' stay as stored."""
    if config.get("peft_type") != "LORA":
        return {name: name for name in stored_names}
    copied_modules = config.get("modules_to_save")
    return {_in_model(name, copied_modules if isinstance(copied_modules, list) else []): name for name in stored_names}


def _in_model(name: str, copied_modules: Iterable[str]) -> str:
    layer = _LORA_LAYER.fullmatch(name)
    if layer is not None:
        return f"{layer['module']}.{_ADAPTER}.{layer['tensor']}"
    if name.endswith((".lora_embedding_A", ".lora_embedding_B")):
        return f"{name}.{_ADAPTER}"
    if name.endswith(".lora_magnitude_vector"):
        return f"{name}.{_ADAPTER}.weight"
    for module in copied_modules:
        outer, found, inner = name.partition(f"{module}.")
        if found:
            return f"{outer}{found}modules_to_save.{_ADAPTER}.{inner}"
    return name
