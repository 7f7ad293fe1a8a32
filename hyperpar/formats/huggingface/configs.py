"""Reads a model's `config.json`, and keeps its dtype in agreement with the weights."""

import json
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from math import prod
from typing import Any

from hyperpar.metadata import StoredTensor

Config = dict[str, Any]

_DTYPE_KEYS = ("dtype", "torch_dtype")
_MODEL_DTYPES = ("float16", "bfloat16", "float32", "float64")
_QUANTIZATION = "quantization_config"
# These say how a model was saved or run, and not what it is.
_INCIDENTAL = frozenset({
    *_DTYPE_KEYS, "architectures", "transformers_version", "use_cache", "_name_or_path", "_from_model_config",
    "auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version",
})  # fmt: skip
_MAX_DEPTH = 8


def parse_config(text: bytes | str | None) -> Config | None:
    """None if there is no text, or it is no JSON object."""
    try:
        config = json.loads(text or "null")
    except (ValueError, RecursionError):
        return None
    return config if isinstance(config, dict) else None


def config_bytes(config: Config) -> bytes:
    return (json.dumps(config, indent=2) + "\n").encode()


def as_plain_utf8(data: bytes) -> bytes:
    """An editor may have saved a config with a byte order mark, or as UTF-16. transformers and PEFT refuse both."""
    data = data.removeprefix(BOM_UTF8)
    config = parse_config(data)
    is_plain = parse_config(data.decode(errors="replace")) is not None
    return data if config is None or is_plain else config_bytes(config)


def main_dtype(tensors: Iterable[StoredTensor]) -> str | None:
    """Of the dtypes in which transformers builds a model, the one that most of the weights have."""
    counts: Counter[str] = Counter()
    for tensor in tensors:
        if tensor.dtype in _MODEL_DTYPES:
            counts[tensor.dtype] += prod(tensor.shape)
    return max(counts, key=counts.__getitem__, default=None)


def with_dtype_of(text: bytes, tensors: Collection[StoredTensor]) -> bytes:
    """The config, with the dtype of these weights. `from_pretrained` casts them to what it says."""
    config = parse_config(text)
    dtype = main_dtype(tensors)
    if config is None or dtype is None:
        return text
    present = {tensor.dtype for tensor in tensors}
    # A quantized model's scales may outnumber its weights, and a part such as a vision tower may have its own dtype.
    outvoted = [] if config.get(_QUANTIZATION) else [config.get(key) for key in _DTYPE_KEYS]
    is_changed = False
    for section in _sections(config):
        for key in _DTYPE_KEYS:
            declared = section.get(key)
            if declared in _MODEL_DTYPES and declared != dtype and (declared in outvoted or declared not in present):
                section[key] = dtype
                is_changed = True
    return config_bytes(config) if is_changed else text


def differences(first: Mapping[str, Any], second: Mapping[str, Any], depth: int = 0) -> list[str]:
    """The settings that both configs have, and that differ."""
    found = []
    for key in sorted(first.keys() & second.keys() - _INCIDENTAL):
        one, other = first[key], second[key]
        if isinstance(one, dict) and isinstance(other, dict) and depth < _MAX_DEPTH:
            found += [f"{key}.{inner}" for inner in differences(one, other, depth + 1)]
        elif _comparable(key, one) != _comparable(key, other):
            found.append(key)
    return found


def generation_differences(given: bytes, saved: str) -> list[str]:
    """A `generation_config.json` leaves its defaults out, so a setting that only the saved one has counts too."""
    settings = parse_config(saved) or {}
    unset = {key: None for key, value in settings.items() if value}
    return differences(unset | (parse_config(given) or {}), settings)


def _comparable(key: str, value: Any) -> Any:
    """PEFT writes a set of modules or parameters in any order."""
    is_set = isinstance(value, list) and ("modules" in key or key == "target_parameters")
    return sorted(map(str, value)) if is_set else value


def _sections(config: Config) -> Iterator[Config]:
    """The config, and those of the model's parts."""
    pending = [config]
    while pending:
        section = pending.pop()
        yield section
        pending += [value for key, value in section.items() if isinstance(value, dict) and key != _QUANTIZATION]
