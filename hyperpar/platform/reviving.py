"""Turns the stand-ins in a decoded value back into the values that they stand for. No module is ever imported."""

import copy
import operator
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from enum import Enum, Flag
from functools import cached_property, reduce
from itertools import chain, repeat
from typing import Any

from hyperpar.errors import MismatchError
from hyperpar.platform import codec
from hyperpar.platform.stand_ins import (
    StandIn,
    StoredInstance,
    StoredMember,
    StoredNative,
    class_name,
    native_stand_in,
    short_name,
    sources,
)

_COLLECTIONS = (list, tuple, set, frozenset, deque)


def revive(value: Any, like: Any = None, on_note: Callable[[str], object] | None = None) -> Any:
    """Gives a decoded value its enums, its subclasses of plain types, and its frameworks' dtypes and devices.

    Args:
        value: What `codec.decode` returned.
        like: The program's own value in the same place, which says what classes to use.
        on_note: Is told of each part that could not be restored as it was.

    Returns:
        The value that was encoded. Where a class is lacking, a plain value or a stand-in takes the place of its part.

    Raises:
        MismatchError: An enum no longer has the stored member.

    Examples:
        >>> Mode = Enum("Mode", "TRAIN TEST")
        >>> revive(codec.decode(codec.encode([Mode.TEST])), like=[Mode.TRAIN])
        [<Mode.TEST: 2>]
    """
    return Reviver(tuple).revive(value, like, on_note or (lambda note: None))


class Reviver:
    """Finds classes by their stored names, among those that the target of a load uses.

    Args:
        list_classes: Gives those classes. It is called only once a class is needed.
    """

    def __init__(self, list_classes: Callable[[], Iterable[type]]) -> None:
        self._list_classes = list_classes

    def revive(self, value: Any, own: Any, on_note: Callable[[str], object]) -> Any:
        """As the function `revive`."""
        value_class = type(value)
        if value_class in codec.SCALARS:
            return value
        if isinstance(value, StandIn):
            return self._stand_in(value, own, on_note)
        if isinstance(value, dict):
            return self._mapping(value, own if isinstance(own, dict) else {}, on_note)
        if value_class not in _COLLECTIONS or codec.SCALARS.issuperset(map(type, value)):
            return value

        own_items = list(own) if isinstance(own, _COLLECTIONS) else []
        # Where the stored value has more items, the last of the program's own is the best guide.
        guides = chain(own_items, repeat(own_items[-1] if own_items else None))
        items = [self.revive(item, guide, on_note) for item, guide in zip(value, guides, strict=False)]
        return deque(items, value.maxlen) if value_class is deque else value_class(items)

    def find_class(self, stored_name: str) -> type | None:
        """The class of that name that the target uses, even if it has moved to another module, or a framework's."""
        found = self._classes.get(stored_name) or self._classes.get(short_name(stored_name))
        if found is not None:
            return found
        offered = (source.find_value("class", stored_name) for source in sources().values())
        return next((cls for cls in offered if cls is not None), None)

    @cached_property
    def _classes(self) -> dict[str, type]:
        """By their dotted names, and by their short ones."""
        classes = {class_name(cls): cls for cls in self._list_classes()}
        return {short_name(name): cls for name, cls in classes.items()} | classes

    def _mapping(self, mapping: dict[Any, Any], own: dict[Any, Any], on_note: Callable[[str], object]) -> Any:
        own_key, own_item = next(iter(own.items()), (None, None))
        revived = copy.copy(mapping)
        revived.clear()
        for stored_key, item in mapping.items():
            key = self.revive(stored_key, own_key, on_note)
            revived[key] = self.revive(item, own.get(key, own_item), on_note)
        return revived

    def _stand_in(self, stand_in: StandIn, own: Any, on_note: Callable[[str], object]) -> Any:
        if isinstance(stand_in, StoredMember):
            return self._member(stand_in, own, on_note)
        if isinstance(stand_in, StoredInstance):
            return self._instance(stand_in, own, on_note)
        assert isinstance(stand_in, StoredNative)
        return _native(stand_in, own, on_note)

    def _member(self, stored: StoredMember, own: Any, on_note: Callable[[str], object]) -> Any:
        enum_class = self._enum_class(stored, own, on_note)
        if enum_class is not None:
            return _member_of(enum_class, stored)
        result = "a stand-in that only names it" if stored.plain is None else repr(stored.plain)
        on_note(
            f"the program has not defined the enum {stored.class_name}, so {stored!r} was loaded as {result}; import "
            "the enum before the load, or put one of its members there"
        )
        return stored if stored.plain is None else stored.plain

    def _enum_class(self, stored: StoredMember, own: Any, on_note: Callable[[str], object]) -> type[Enum] | None:
        own_class = type(own) if isinstance(own, Enum) else None
        if own_class is not None and own_class.__name__ == short_name(stored.class_name):
            return own_class
        used = self.find_class(stored.class_name)
        if used is not None and not issubclass(used, Enum):
            used = None
        if used is not None and class_name(used) == stored.class_name:
            return used

        # A member is only looked up, so any enum that the program has defined can serve without running its code.
        defined = [cls for cls in dict.fromkeys(_subclasses(Enum)) if class_name(cls) == stored.class_name]
        defined = [cls for cls in defined if _is_in_its_module(cls)] or defined
        if len(defined) > 1:
            on_note(f"the program has defined {stored.class_name} more than once, so the latest was used")
        return defined[-1] if defined else used or own_class

    def _instance(self, stored: StoredInstance, own: Any, on_note: Callable[[str], object]) -> Any:
        plain = self.revive(stored.plain, own, on_note)
        base = type(plain)
        has_own_class = type(own).__name__ == short_name(stored.class_name)
        cls = type(own) if has_own_class else self.find_class(stored.class_name)
        if cls is not None and issubclass(cls, base) and not issubclass(cls, Enum):
            return instance_of(cls, plain)
        if type(own) is not base:
            on_note(lacking_class_note(stored.class_name, base))
        return plain


def instance_of(cls: Any, plain: Any) -> Any:
    """A plain value as an instance of a subclass of its type, whose own constructor may take other arguments."""
    base: Any = type(plain)
    try:
        instance = base.__new__(cls, plain)
    except TypeError:  # a class that is written in C can be made only by its own constructor
        return cls(plain)
    if base in (list, set, bytearray):
        base.__init__(instance, plain)
    return instance


def lacking_class_note(stored_name: str, base: type) -> str:
    return f"a {stored_name} was loaded as a plain {base.__name__}; to get one, put one in its place in the state"


def _member_of(enum_class: type[Enum], stored: StoredMember) -> Enum:
    """Members go by name, since the values that `auto` gives change when one is added."""
    members = enum_class.__members__
    if stored.name in members:
        return members[stored.name]
    try:
        if issubclass(enum_class, Flag):
            flags = [members[part] if part in members else enum_class(int(part, 0)) for part in stored.name.split("|")]
            combined: Enum = reduce(operator.or_, flags)
            return combined
    except ValueError:
        pass
    raise MismatchError(
        f"the checkpoint has {stored!r}, but {enum_class.__name__} has only {', '.join(members):.200}; give it that "
        "name again, as an alias, or leave the value out with ignore="
    )


def _native(stored: StoredNative, own: Any, on_note: Callable[[str], object]) -> Any:
    """A dtype has the same text in every framework, so the program's own dtype says which framework's to give."""
    described = native_stand_in(own)
    own_is_alike = described is not None and described.kind == stored.kind
    platform_name = described.platform if described and own_is_alike and stored.kind == "dtype" else stored.platform
    source = sources().get(platform_name)
    found = None if source is None else source.find_value(stored.kind, stored.text)
    if found is not None:
        return found
    if own_is_alike:
        on_note(f"this process has no {stored!r}, so the value stays {own!r}")
        return own
    on_note(f"this process has no {stored!r}, so a stand-in that only names it was loaded")
    return stored


def _is_in_its_module(cls: type) -> bool:
    """False for a class that a function has made, or whose name has since been given to another."""
    holder: Any = sys.modules.get(cls.__module__)
    for name in cls.__qualname__.split("."):
        holder = getattr(holder, "__dict__", {}).get(name)
    return holder is cls


def _subclasses(cls: type[Enum]) -> Iterator[type[Enum]]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
