"""What a checkpoint holds in place of a value whose class belongs to a program or to a framework.

A stand-in only names that class. It can be compared, shown and stored again by a process that lacks the class.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, Protocol


class StandIn:
    """The base of all stand-ins. `str` gives the text that the value has as a key in a leaf's name."""


@dataclass(frozen=True, repr=False)
class StoredMember(StandIn):
    """A member of an enum."""

    class_name: str
    name: str
    """For flags that have no name, their value in decimal."""
    plain: Any
    """The number or string that the member also is, as in an `IntEnum`; otherwise None."""

    def __str__(self) -> str:
        return str(self.plain) if isinstance(self.plain, str | int) else self.name

    def __repr__(self) -> str:
        return f"{short_name(self.class_name)}.{self.name}"


@dataclass(frozen=True, repr=False)
class StoredInstance(StandIn):
    """An instance of a subclass of a plain type."""

    class_name: str
    plain: Any

    def __str__(self) -> str:
        return str(self.plain)

    def __repr__(self) -> str:
        return f"{short_name(self.class_name)}({self.plain!r})"


@dataclass(frozen=True, repr=False)
class StoredNative(StandIn):
    """One of a framework's own values, as `Platform.describe_value` gave it."""

    platform: str
    kind: str
    text: str

    def __repr__(self) -> str:
        return f"{self.platform}.{self.kind}({self.text})"


class ValueSource(Protocol):
    """The part of `Platform` that deals with a framework's own values."""

    @property
    def name(self) -> str: ...

    def describe_value(self, value: Any) -> tuple[str, str] | None: ...

    def find_value(self, kind: str, text: str) -> Any: ...


_list_sources: Callable[[], Sequence[ValueSource]] = tuple

_PLAIN_COPIERS: dict[type, Callable[[Any], Any]] = {
    str: str.__str__,
    int: int.__int__,
    float: float.__float__,
    complex: lambda number: complex(number.real, number.imag),
    bytes: lambda data: bytes(memoryview(data)),
    bytearray: bytearray,
    set: set,
    frozenset: frozenset,
    tuple: tuple,
}


def use_sources(list_sources: Callable[[], Sequence[ValueSource]]) -> None:
    """Is told how to list the imported platforms. Their registry is built on this module, and cannot be imported."""
    global _list_sources
    _list_sources = list_sources


def sources() -> dict[str, ValueSource]:
    return {source.name: source for source in _list_sources()}


def stand_in_for(value: Any) -> StandIn | None:
    """None if the value is no member of an enum, no instance of a plain type's subclass, and no framework's own."""
    if isinstance(value, StandIn):
        return value
    if isinstance(value, Enum):
        name = str(value.value) if value.name is None else value.name
        is_scalar = isinstance(value, str | int | float | bytes)
        return StoredMember(class_name(type(value)), name, _plain_copy(value) if is_scalar else None)
    if isinstance(value, tuple(_PLAIN_COPIERS)) and not _has_attributes(value):
        return StoredInstance(class_name(type(value)), _plain_copy(value))
    return native_stand_in(value)


def native_stand_in(value: Any) -> StoredNative | None:
    for source in _list_sources():
        described = source.describe_value(value)
        if described is not None:
            return StoredNative(source.name, *described)
    return None


def class_name(cls: type) -> str:
    """A class's dotted name. A script has the same name whether it runs by itself or under `multiprocessing`."""
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
    return f"{module}.{cls.__qualname__}"


def short_name(dotted_name: str) -> str:
    return dotted_name.rpartition(".")[2]


def _plain_copy(value: Any) -> Any:
    return next(copy(value) for base, copy in _PLAIN_COPIERS.items() if isinstance(value, base))


def _has_attributes(value: Any) -> bool:
    """Whether the instance holds more than its plain value, which would be lost."""
    has_slots = any(vars(cls).get("__slots__") for cls in type(value).__mro__)
    return has_slots or bool(getattr(value, "__dict__", None))
