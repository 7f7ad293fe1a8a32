"""What stands for a pickled object whose class is never imported."""

from collections.abc import Iterable
from typing import Any

# These are shared and never changed, since a large checkpoint has millions of objects with neither.
_NO_ITEMS: dict[Any, Any] = {}
_NO_ELEMENTS: list[Any] = []


class Inert:
    """A record of how a pickle asked for an object to be made. None of that was done.

    Its parts are plain values, a `FileArray` for each tensor, and other inert objects. They may lead back to this one.
    Two inert objects are equal only if they are the same object.

    Attributes:
        name: The dotted name of the class or function. For a subclass of tensor, such as a DTensor, it is the class's.
        arguments: What it was to be called with. A subclass of tensor has one argument, the tensor that it is built on.
        state: What it was to be given afterwards. That is a dict of attributes, unless the class chose otherwise.
        items: The entries of a subclass of dict.
        elements: Those of a subclass of list or set.
    """

    __slots__ = ("arguments", "elements", "items", "name", "state")

    def __init__(self, name: str, arguments: tuple[Any, ...] = ()) -> None:
        self.name = name
        self.arguments = arguments
        self.state: Any = None
        self.items: dict[Any, Any] = _NO_ITEMS
        self.elements: list[Any] = _NO_ELEMENTS

    def __repr__(self) -> str:
        return f"Inert({self.name!r})"

    @property
    def attributes(self) -> dict[str, Any]:
        """The object's attributes, if its state has one of the two usual forms. Otherwise there are none."""
        parts = self.state if isinstance(self.state, tuple) and len(self.state) == 2 else (self.state,)
        return {name: value for part in parts if isinstance(part, dict) for name, value in part.items()}


class Call(Inert):
    """An object whose parts are not yet plain. The unpickler fills it through these methods."""

    __slots__ = ()

    def __call__(self, *arguments: Any) -> "Call":
        return Call(self.name, (self, *arguments))

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        if self.items is _NO_ITEMS:
            self.items = {}
        self.items[key] = value

    def extend(self, elements: Iterable[Any]) -> None:
        if self.elements is _NO_ELEMENTS:
            self.elements = []
        self.elements.extend(elements)

    def append(self, element: Any) -> None:
        self.extend([element])

    add = append
