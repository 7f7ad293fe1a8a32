"""JAX's scalar types and devices, as values that a state may hold."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_ScalarType = type(jnp.float32)


def describe(value: Any) -> tuple[str, str] | None:
    if isinstance(value, _ScalarType):
        return "dtype", np.dtype(value).name
    if isinstance(value, jax.Device):
        return "device", f"{value.platform}:{value.id}"
    return None


def find(kind: str, text: str) -> Any:
    if kind == "dtype":
        scalar_type = vars(jnp).get(text)
        return scalar_type if isinstance(scalar_type, _ScalarType) else None
    return _device(text) if kind == "device" else None


def _device(text: str) -> Any:
    try:
        devices = jax.devices(text.partition(":")[0])
    except RuntimeError:  # this process has no such backend
        return None
    return next((device for device in devices if describe(device) == ("device", text)), None)
