"""Reads from an optimizer's class which names its methods use. Nothing else tells its settings from its state."""

import dis
import inspect
from collections.abc import Iterable
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

from hyperpar_torch import internals

_BUILDING_METHODS = ("__init__", "add_param_group")
_RUNNING_METHODS = ("step", "train", "eval")
_SAVING_METHODS = ("state_dict", "load_state_dict")


class Names(NamedTuple):
    """What the methods of one class use, apart from the methods that it inherits from PyTorch."""

    constructor_arguments: frozenset[str]
    keys_while_building: frozenset[str]
    keys_while_running: frozenset[str]
    attributes_assigned_while_running: frozenset[str]
    attributes_while_saving: frozenset[str]


@lru_cache(maxsize=256)
def names_used_by(optimizer_type: type) -> Names:
    constructors = [vars(base).get("__init__") for base in optimizer_type.__mro__]
    signatures = map(inspect.signature, filter(inspect.isfunction, constructors))
    running = _reachable_code(optimizer_type, _RUNNING_METHODS)
    instructions = (instruction for code in running for instruction in dis.get_instructions(code))
    saving = _reachable_code(optimizer_type, _SAVING_METHODS)
    return Names(
        constructor_arguments=frozenset(name for signature in signatures for name in signature.parameters),
        keys_while_building=_strings(_reachable_code(optimizer_type, _BUILDING_METHODS)),
        keys_while_running=_strings(running),
        attributes_assigned_while_running=frozenset(own.argval for own in instructions if own.opname == "STORE_ATTR"),
        attributes_while_saving=frozenset(name for code in saving for name in code.co_names),
    )


def _strings(codes: Iterable[CodeType]) -> frozenset[str]:
    return frozenset(constant for code in codes for constant in code.co_consts if isinstance(constant, str))


def _reachable_code(optimizer_type: type, method_names: Iterable[str]) -> list[CodeType]:
    """The code of these methods, and of the class's other methods that they mention."""
    own_classes = [base for base in optimizer_type.__mro__ if not internals.is_from_pytorch(base)]
    waiting = list(method_names)
    seen = set(waiting)
    found = []
    while waiting:
        name = waiting.pop()
        methods = [inspect.unwrap(vars(base)[name]) for base in own_classes if name in vars(base)]
        for method in filter(inspect.isfunction, methods):
            found.append(method.__code__)
            waiting += set(method.__code__.co_names) - seen
            seen.update(method.__code__.co_names)
    return found
