"""The config files that `save_pretrained` would write for a model of transformers or of PEFT."""

import json
import sys
from typing import Any

_DEFAULT_ADAPTER = "default"


def find_configs(value: object) -> dict[str, dict[str, str]]:
    """Finds the outermost such models in an object, such as a wrapper or a LightningModule."""
    if "transformers.modeling_utils" not in sys.modules or "torch" not in sys.modules:
        return {}
    found = {}
    seen = set()
    pending: list[tuple[str, Any]] = [("", value)] if isinstance(value, sys.modules["torch"].nn.Module) else []
    while pending:
        path, module = pending.pop()
        if _is_peft_model(module) or _is_pretrained(module):
            found[path.removeprefix(".")] = _files(module)
        elif id(module) not in seen:
            seen.add(id(module))
            pending += [(f"{path}.{name}", child) for name, child in module.named_children()]
    return found


def _is_pretrained(module: Any) -> bool:
    return isinstance(module, sys.modules["transformers.modeling_utils"].PreTrainedModel)


def _is_peft_model(module: Any) -> bool:
    return isinstance(module, getattr(sys.modules.get("peft.peft_model"), "PeftModel", ()))


def _files(model: Any) -> dict[str, str]:
    if _is_peft_model(model):
        return _adapter_files(model, model.get_base_model())

    config = json.loads(model.config.to_json_string())
    config["architectures"] = [_class_name(model)]
    files = {"config.json": _text(config)}
    if model.can_generate() and getattr(model, "generation_config", None) is not None:
        files["generation_config.json"] = model.generation_config.to_json_string()
    if getattr(model, "peft_config", None):  # `add_adapter` puts an adapter into the model itself
        files |= _adapter_files(model, model)
    return files


def _adapter_files(model: Any, base: Any) -> dict[str, str]:
    files = {}
    for adapter, peft_config in model.peft_config.items():
        config = peft_config.to_dict() | {"inference_mode": True}
        config["base_model_name_or_path"] = config.get("base_model_name_or_path") or vars(base).get("name_or_path")
        if config.get("task_type") is None:
            own_class = type(base).__bases__[-1] if type(base).__name__.startswith("FSDP") else type(base)
            config["auto_mapping"] = {"base_model_class": own_class.__name__, "parent_library": own_class.__module__}
        folder = "" if adapter == _DEFAULT_ADAPTER else f"{adapter}/"
        files[f"{folder}adapter_config.json"] = _text(config)
    # A program may train some of the base model too, which no config says.
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    from_base = [name for name in trained if model.peft_config.keys().isdisjoint(name.split("."))]
    if from_base:
        files["trained_base_weights.json"] = _text(from_base)
    return files


def _class_name(model: Any) -> str:
    """FSDP2 gives a model a subclass of its own."""
    return type(model).__name__.removeprefix("FSDP")


def _text(contents: object) -> str:
    """PEFT's configs hold sets, whose order would differ between ranks."""
    return json.dumps(contents, indent=2, sort_keys=True, default=sorted) + "\n"
