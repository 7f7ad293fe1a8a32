"""Says how the stored hyperparameters differ from an optimizer's own."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

_FLOAT32_ROUNDING = 1e-6


def differences(stored: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, str]:
    """A sentence for each hyperparameter that both sides have, with different values."""
    return {
        key: f"{key} is {_shown(own[key])} here and {_shown(value)} in the checkpoint"
        for key, value in stored.items()
        if key in own and not _same(_plain(value), _plain(own[key]))
    }


def remarks(stored: Mapping[str, Any], own: Mapping[str, Any]) -> Iterator[str]:
    """The differences, and the hyperparameters that only one side has."""
    yield from differences(stored, own).values()
    if only_stored := _only_in(stored, own):
        yield f"not carried over, and not shown by this optimizer: {only_stored}"
    if only_own := _only_in(own, stored):
        yield f"set here, and not shown by the checkpoint: {only_own}"


def _only_in(these: Mapping[str, Any], those: Mapping[str, Any]) -> str:
    """Zero, False and None mean that a feature is off, so they are not worth a remark."""
    return ", ".join(f"{key}={_shown(value)}" for key, value in these.items() if key not in those and _plain(value))


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.item() if value.size == 1 else value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=_FLOAT32_ROUNDING)
    return bool(first == second)


def _shown(value: Any) -> str:
    value = _plain(value)
    return f"{value:.7g}" if isinstance(value, float) else f"{value!r:.40}"
