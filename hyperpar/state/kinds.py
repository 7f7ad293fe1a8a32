"""Kinds of state: the classes of objects that hyperpar can take apart and put together again."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from hyperpar.errors import HyperparError, InvalidValueError
from hyperpar.hooks.plugins import BUILTIN_NAME, cache_until_reset, declarations, declared
from hyperpar.platform import Branch, codec

Instance = TypeVar("Instance")

_HOOK = "hyperpar_state_kinds"


@dataclass(frozen=True)
class StateKind:
    """A class of objects that a state may hold. A plugin declares it through the hook `hyperpar_state_kinds`.

    Tensors, optimizers, `PerRank` and Python's own scalars and containers are recognised before any kind is asked.

    Args:
        name: What messages call it.
        expand: Takes any object. If the object is of this kind, it returns the object's contents and the function
            that puts loaded contents back. Otherwise it returns None. It is called for each save or load.
        grows: Whether a running object's contents may hold more than a fresh one's, as a list of past losses does.
            A load then takes the structure of each child from the checkpoint.

    Examples:
        >>> import re
        >>> def expand(value):
        ...     if not isinstance(value, re.Pattern):
        ...         return None
        ...     return Branch({"pattern": value.pattern, "flags": value.flags}, lambda loaded: re.compile(**loaded))
        >>> kind = StateKind("regular expression", expand)
        >>> kind.expand(re.compile(b"a+")).children
        {'pattern': b'a+', 'flags': 0}
    """

    name: str
    expand: Callable[[Any], Branch | None]
    grows: bool = False


_registered: dict[type, StateKind] = {}


def register_kind(cls: type[Instance], expand: Callable[[Instance], Branch | None], *, grows: bool = False) -> None:
    """Teaches this process a class, with no need for a plugin. Every rank calls it before it saves or loads.

    The class counts before all else that hyperpar knows, so it may also be one of tensors or of optimizers. A second
    call for the same class replaces the first.

    Args:
        cls: The class. Its subclasses count too, unless they have been registered themselves.
        expand: Takes an instance, and returns its contents and the function that puts loaded contents back. If it
            returns None, the instance is treated as if the class had not been registered.
        grows: As for `StateKind`.

    Raises:
        InvalidValueError: If `cls` is no class or is one of Python's own plain types, or if `expand` is no function.

    Examples:
        >>> import hyperpar as hp
        >>> class Cursor:
        ...     def __init__(self, line=0):
        ...         self.line = line
        >>> register_kind(Cursor, lambda cursor: Branch(vars(cursor), lambda loaded: Cursor(**loaded)))
        >>> hp.save("checkpoint", {"cursor": Cursor(7)})
        >>> hp.load("checkpoint", {"cursor": Cursor()})["cursor"].line
        7
    """
    if not isinstance(cls, type) or cls in (object, *codec.SCALARS, *codec.CONTAINERS):
        raise InvalidValueError(f"register_kind expects a class that is not a plain type, found {cls!r:.80}")
    if not callable(expand):
        raise InvalidValueError(f"register_kind expects a function that returns a Branch, found {expand!r:.80}")
    _registered[cls] = StateKind(cls.__qualname__, expand, grows)


def registered_kind(value: Any) -> StateKind | None:
    """The kind of the nearest of the value's classes that `register_kind` was given."""
    if not _registered:
        return None
    return next((_registered[cls] for cls in type(value).__mro__ if cls in _registered), None)


def installed_kinds() -> tuple[StateKind, ...]:
    """The kinds of state that the plugins declare, in the order in which they are asked."""
    return declared(_HOOK, StateKind)


def is_taught(value: Any) -> bool:
    """Whether a program or a plugin has its own way to store a value, in which older checkpoints may hold it."""
    if registered_kind(value) is not None:
        return True
    try:
        return any(kind.expand(value) is not None for kind in _outside_kinds())
    except HyperparError:  # the walk meets the same error, and reports it
        return True


@cache_until_reset
def _outside_kinds() -> list[StateKind]:
    return [found.item for found in declarations(_HOOK, StateKind) if found.plugin != BUILTIN_NAME]
