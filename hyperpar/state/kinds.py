"""Kinds of state: the classes of objects that hyperpar can take apart and put together again."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hyperpar.hooks.plugins import declared
from hyperpar.platform import Branch


@dataclass(frozen=True)
class StateKind:
    """A class of objects that a state may hold. A plugin declares it through the hook `hyperpar_state_kinds`.

    Tensors, optimizers, `PerRank` and Python's own scalars and containers are recognised before any kind is asked.

    Args:
        name: What messages call it.
        expand: Takes any object. If the object is of this kind, it returns the object's contents and the function
            that puts loaded contents back. Otherwise it returns None. It is called once for each save or load.
        grows: Whether a running object's contents may hold more than a fresh one's, as a list of past losses does.
            A load then takes the structure of each child from the checkpoint.

    Examples:
        >>> from types import SimpleNamespace
        >>> def expand(value):
        ...     if not isinstance(value, SimpleNamespace):
        ...         return None
        ...     return Branch(vars(value), lambda children: SimpleNamespace(**children))
        >>> kind = StateKind("namespace", expand)
        >>> kind.expand(SimpleNamespace(epoch=3)).children
        {'epoch': 3}
    """

    name: str
    expand: Callable[[Any], Branch | None]
    grows: bool = False


def installed_kinds() -> tuple[StateKind, ...]:
    """The kinds of state that the plugins declare, in the order in which they are asked."""
    return declared("hyperpar_state_kinds", StateKind)
