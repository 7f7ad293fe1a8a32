"""The kinds of state that come with hyperpar: random generators, backends' containers, and stateful objects."""

import inspect
import random
import sys
from collections.abc import Callable
from typing import Any

from hyperpar.errors import InvalidValueError
from hyperpar.platform import Branch
from hyperpar.platform.dispatch import Dispatcher
from hyperpar.state.containers import expand_container, is_stateful
from hyperpar.state.kinds import StateKind
from hyperpar.state.trainable import expand_trainable


def _expand_python_generator(value: Any) -> Branch | None:
    if isinstance(value, random.SystemRandom):
        raise InvalidValueError("a SystemRandom has no state, so it cannot be replayed; use random.Random")
    if value is random or isinstance(value, random.Random):
        return _restored_in_place(value, "state", value.getstate(), value.setstate)
    return None


def _expand_numpy_generator(value: Any) -> Branch | None:
    """The algorithm is part of the leaves' names, so that loading into another fails before anything is changed."""
    numpy_random = sys.modules.get("numpy.random")  # NumPy 2 imports it on first use
    if numpy_random is None:
        return None
    if value is numpy_random or isinstance(value, numpy_random.RandomState):
        state = value.get_state(legacy=False)
        return _restored_in_place(value, state["bit_generator"], state, value.set_state)
    bits = value.bit_generator if isinstance(value, numpy_random.Generator) else value
    if isinstance(bits, numpy_random.BitGenerator):
        state = bits.state
        return _restored_in_place(value, state["bit_generator"], state, lambda loaded: setattr(bits, "state", loaded))
    return None


def _expand_backend_container(value: Any) -> Branch | None:
    return Dispatcher().expand(value)


def _expand_stateful(value: Any) -> Branch | None:
    if not is_stateful(value):
        return None
    # The empty key adds nothing to the leaves' names.
    return _restored_in_place(value, "", value.state_dict(), value.load_state_dict)


def _expand_by_get_state(value: Any) -> Branch | None:
    has_methods = _takes(getattr(value, "get_state", None), 0) and _takes(getattr(value, "set_state", None), 1)
    # Checkpoints hold a dataclass or a dict by its contents, whatever methods it has.
    if not has_methods or isinstance(value, type) or expand_container(value) is not None:
        return None
    return _restored_in_place(value, "", value.get_state(), value.set_state)


def _takes(method: Any, argument_count: int) -> bool:
    """These names are common, and a method that wants other arguments means something else by them."""
    try:
        inspect.signature(method).bind(*[None] * argument_count)
    except TypeError:
        return False
    except ValueError:  # a method that is written in C may have no signature
        pass
    return True


def _restored_in_place(owner: Any, key: str, state: Any, set_state: Callable[[Any], object]) -> Branch:
    def rebuild(children: dict[Any, Any]) -> Any:
        set_state(children[key])
        return owner

    return Branch({key: state}, rebuild)


# A model has a `state_dict` too, but its backend knows better, so the backends come first.
STATE_KINDS = [
    StateKind("Python's random generator", _expand_python_generator),
    StateKind("NumPy's random generator", _expand_numpy_generator),
    StateKind("the part of a model that trains", expand_trainable),
    StateKind("a backend's container", _expand_backend_container),
    StateKind("an object with a state_dict", _expand_stateful, grows=True),
    StateKind("an object with get_state", _expand_by_get_state, grows=True),
]
