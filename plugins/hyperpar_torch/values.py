"""PyTorch's dtypes, devices and other constants, as values that a state may hold."""

from typing import Any

import torch

_CONSTANT_CLASSES: dict[str, type] = {
    "dtype": torch.dtype,
    "layout": torch.layout,
    "memory_format": torch.memory_format,
    "qscheme": torch.qscheme,
}


def describe(value: Any) -> tuple[str, str] | None:
    if isinstance(value, torch.device):
        return "device", str(value)
    for kind, constant_class in _CONSTANT_CLASSES.items():
        if isinstance(value, constant_class):
            return kind, str(value).removeprefix("torch.")
    return None


def find(kind: str, text: str) -> Any:
    if kind == "class":
        return torch.Size if text == "torch.Size" else None
    if kind == "device":
        return _device(text)
    constant = vars(torch).get(text)  # getattr would import a submodule of that name
    return constant if isinstance(constant, _CONSTANT_CLASSES.get(kind, ())) else None


def _device(text: str) -> torch.device | None:
    try:
        return torch.device(text)
    except RuntimeError:  # a type of device that an extension adds
        return None
