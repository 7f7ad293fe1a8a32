"""Reads a pickle without importing or calling anything that it names.

Like `torch.load(weights_only=True)`, it refuses every name that is not on a list. The listed ones become inert records.
"""

import pickle
from collections.abc import Callable, Container
from typing import IO, Any

from hyperpar.errors import DamagedError, HyperparError, UnsupportedFormatError


class Recorded:
    """A call that a pickle asked for, and what it then did to the result. A subclass stands for the name itself."""

    name: str
    arguments: tuple[Any, ...]
    state: Any
    items: dict[Any, Any]

    def __new__(cls, *arguments: Any) -> "Recorded":
        self = super().__new__(cls)
        self.arguments = arguments
        self.state = None
        self.items = {}
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value


class _Unpickler(pickle._Unpickler):  # the C one allocates whatever size of memo a file asks for
    def __init__(self, file: IO[bytes], allowed: Container[str], path: str) -> None:
        super().__init__(file, encoding="utf-8")
        self._allowed = allowed
        self._path = path

    def find_class(self, module: str, name: str) -> Any:
        dotted = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if dotted not in self._allowed:
            raise UnsupportedFormatError(
                f"{self._path} is a pickle that needs {dotted:.200}, and reading a file never runs code; if you trust "
                "it, load it in PyTorch and save only its tensors and plain values"
            )
        return type("Recorded", (Recorded,), {"name": dotted})  # new each time, since a pickle can set its attributes

    def get_extension(self, code: int) -> None:
        raise pickle.UnpicklingError("it uses the extension registry")


def unpickle(
    file: IO[bytes], allowed: Container[str], path: str, persistent: Callable[[Any], Any] | None = None
) -> Any:
    unpickler = _Unpickler(file, allowed, path)
    if persistent is not None:
        unpickler.persistent_load = persistent  # type: ignore[method-assign, assignment]
    try:
        return unpickler.load()
    except HyperparError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise DamagedError(f"{path} is truncated or damaged: {type(error).__name__}: {error!s:.200}") from None
