"""Names what an optimizer holds beside its slots. An extra's name is its key, unless the slots have that one."""

from collections.abc import Collection, Mapping
from typing import Any

from hyperpar.platform import Kept, OptimizerView
from hyperpar.state.optimizers.record import MASTER_COPY, RESERVED_KEYS, SHARED


def named_extras(view: OptimizerView) -> dict[str, Any]:
    """The optimizer's extras, by their names within its own."""
    if not view.extras:
        return {}
    slot_keys = {key for state in view.parameters for key in state.slots}
    taken = {*RESERVED_KEYS, MASTER_COPY, *slot_keys}
    return {_name_of(key, taken): value for key, value in view.extras.items()}


def saved_names(extras: Mapping[str, Any]) -> list[str]:
    return [name for name, value in extras.items() if not isinstance(value, Kept)]


def key_of(name: str) -> str:
    """The key that the optimizer knows an extra by."""
    return name.removeprefix(f"{SHARED}.")


def _name_of(key: str, taken: Collection[str]) -> str:
    return f"{SHARED}.{key}" if key.partition(".")[0] in taken else key
