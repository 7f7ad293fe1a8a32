"""Python's and NumPy's random number generators, which are restored in place."""

import random
import sys
from collections.abc import Callable
from typing import Any

from hyperpar.errors import InvalidValueError
from hyperpar.platform import Branch


def expand_generator(value: Any) -> Branch | None:
    if isinstance(value, random.SystemRandom):
        raise InvalidValueError("a SystemRandom has no state, so it cannot be replayed; use random.Random")
    if value is random or isinstance(value, random.Random):
        return _branch(value, "state", value.getstate(), value.setstate)
    module = sys.modules.get("numpy.random")  # NumPy 2 imports it on first use
    if module is None:
        return None
    if value is module or isinstance(value, module.RandomState):
        return _numpy_branch(value, value.get_state(legacy=False), value.set_state)
    bits = value.bit_generator if isinstance(value, module.Generator) else value
    if isinstance(bits, module.BitGenerator):
        return _numpy_branch(value, bits.state, lambda state: setattr(bits, "state", state))
    return None


def _numpy_branch(generator: Any, state: Any, set_state: Callable[[Any], None]) -> Branch:
    """The algorithm is part of the names, so that loading into another fails before anything is changed."""
    return _branch(generator, state["bit_generator"], state, set_state)


def _branch(generator: Any, key: str, state: Any, set_state: Callable[[Any], None]) -> Branch:
    def rebuild(loaded: dict[Any, Any]) -> Any:
        set_state(loaded[key])
        return generator

    return Branch({key: state}, rebuild)
