"""Reads a pickle without importing or calling anything that it names."""

import pickle
from collections.abc import Callable
from typing import IO, Any

from hyperpar.errors import DamagedError, HyperparError
from hyperpar.formats.pytorch.inert import Inert
from hyperpar.formats.pytorch.plain_values import MAX_ITEMS, as_damage, made_plain

# Protocols up to 2 write the names that Python 2 had.
_RENAMED_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}


def unpickle(file: IO[bytes], path: str, max_items: int = MAX_ITEMS) -> Any:
    """A pickle's value, with an `Inert` for each object that is neither a plain value nor NumPy's data.

    Raises:
        DamagedError: It is no pickle, or has more than `max_items` items.
    """
    with as_damage(path):
        return made_plain(recorded(file, path), path, max_items)


def recorded(file: IO[bytes], path: str, persistent: Callable[[Any], Any] | None = None) -> Any:
    """A pickle's value, with an `Inert` for every call, and a class with a `name` for every name that is not called."""
    unpickler = _Unpickler(file, encoding="utf-8")
    if persistent is not None:
        unpickler.persistent_load = persistent  # type: ignore[method-assign, assignment]
    try:
        return unpickler.load()
    except HyperparError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise DamagedError(f"{path} is truncated or damaged: {type(error).__name__}: {error!s:.200}") from None


class _Name:
    """A subclass stands for a name. It is a class, since a pickle may ask for an instance without calling anything."""

    name: str

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        if cls.name == "builtins.getattr" and isinstance(arguments[0], type):  # a nested class, or a class's method
            return _named(f"{arguments[0].name}.{arguments[1]}")  # type: ignore[attr-defined]
        if cls.name == "copyreg._reconstructor":  # how the oldest protocols make an object
            made_class, _, base_value = arguments
            return _Call(made_class.name, () if base_value is None else (base_value,))
        return _Call(cls.name, (*arguments, keywords) if keywords else arguments)


class _Call(Inert):
    __slots__ = ()

    def __call__(self, *arguments: Any) -> "_Call":
        return _Call(self.name, (self, *arguments))


def _named(name: str) -> type:
    """The class is new each time, since a pickle can set its attributes."""
    return type("Name", (_Name,), {"name": name})


class _Unpickler(pickle._Unpickler):  # the C one allocates whatever size of memo a file asks for
    def find_class(self, module: str, name: str) -> Any:
        return _named(f"{_RENAMED_MODULES.get(module, module)}.{name}")

    def get_extension(self, code: int) -> None:
        raise pickle.UnpicklingError("it uses the extension registry")
