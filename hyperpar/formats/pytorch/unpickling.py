"""Reads a pickle without importing or calling anything that it names."""

import io
import pickle
from collections.abc import Callable
from functools import lru_cache
from typing import IO, Any

from hyperpar.errors import DamagedError, HyperparError
from hyperpar.formats.pytorch.inert import Call
from hyperpar.formats.pytorch.opcodes import TooLongError, read_pickle
from hyperpar.formats.pytorch.plain_values import MAX_ITEMS, as_damage, made_plain, too_many_items
from hyperpar.garbage_collection import garbage_collection_paused

_MAX_NAME_LENGTH = 2000

# Protocols up to 2 write the names that Python 2 had.
_RENAMED_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}


@garbage_collection_paused()
def unpickle(file: IO[bytes], path: str, max_items: int = MAX_ITEMS) -> Any:
    """A pickle's value, with an `Inert` for each object that is neither a plain value nor NumPy's data.

    Raises:
        DamagedError: It is no pickle, or has more than `max_items` items.
    """
    with as_damage(path):
        return made_plain(recorded(file, path, max_items=max_items), path, max_items)


def recorded(
    file: IO[bytes], path: str, persistent: Callable[[Any], Any] | None = None, max_items: int = MAX_ITEMS
) -> Any:
    """A pickle's value, with a `Call` for every call, and a class with a `name` for every name that is not called."""
    try:
        return _Unpickler(read_pickle(file, max_items), persistent).load()
    except TooLongError:
        raise too_many_items(path, max_items) from None
    except HyperparError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise DamagedError(f"{path} is truncated or damaged: {type(error).__name__}: {error!s:.200}") from None


class _Name:
    """A subclass stands for a name. It is a class, since a pickle may ask for an instance without calling anything."""

    name: str

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        if cls.name == "builtins.getattr" and isinstance(arguments[0], type):  # a nested class, or a class's method
            owner, attribute = arguments[:2]
            return _named(owner.name + "." + attribute)
        if cls.name == "copyreg._reconstructor":  # how the oldest protocols make an object
            made_class, _, base_value = arguments
            return Call(made_class.name, () if base_value is None else (base_value,))
        return Call(cls.name, (*arguments, keywords) if keywords else arguments)

    @classmethod
    def __setstate__(cls, state: Any) -> None:
        """Without this, a pickle could set the attributes of a class that other files share."""
        raise pickle.UnpicklingError("it changes a class")


def _named(name: str) -> type:
    if len(name) > _MAX_NAME_LENGTH:
        raise pickle.UnpicklingError(f"it has a name of {len(name)} characters")
    return _class_for(name)


@lru_cache(1024)
def _class_for(name: str) -> type:
    return type("Name", (_Name,), {"name": name})


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, persistent: Callable[[Any], Any] | None) -> None:
        # It reads in large steps only from a file that can peek.
        super().__init__(io.BufferedReader(io.BytesIO(data)), encoding="utf-8")
        self._persistent = persistent

    def find_class(self, module: str, name: str) -> Any:
        return _named(f"{_RENAMED_MODULES.get(module, module)}.{name}")

    def persistent_load(self, identifier: Any) -> Any:
        if self._persistent is None:
            raise pickle.UnpicklingError("it refers to data outside itself")
        return self._persistent(identifier)
