"""Replaces the calls that a pickle recorded with the values that they stand for, where those are known."""

import struct
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from hyperpar.errors import DamagedError, HyperparError
from hyperpar.formats.files import MAX_METADATA_BYTES
from hyperpar.formats.pytorch import numpy_values, tensor_values
from hyperpar.formats.pytorch.inert import Call, Inert
from hyperpar.formats.pytorch.names import DTYPES
from hyperpar.platform.codec import MAX_DEPTH, SCALARS

MAX_ITEMS = 2_000_000

_MAPPINGS = ("collections.OrderedDict", "collections.Counter", "collections.defaultdict", "builtins.dict")
_COLLECTIONS = (list, tuple, set, frozenset)
_SHORT = 16
_CYCLE = Inert("reference to a container that holds it")


def _bytes(text: str | bytes = b"", encoding: str = "latin1") -> bytes:
    return text.encode("latin1") if isinstance(text, str) else b"" + text


# Each takes a call's arguments, made plain, and returns NotImplemented if the object must stay inert after all.
_BUILDERS: dict[str, Callable[..., Any]] = {
    "torch.Size": tuple,
    "torch.device": lambda *parts: ":".join(map(str, parts)),
    "builtins.set": set,
    "builtins.frozenset": frozenset,
    "builtins.complex": complex,
    "builtins.bytes": _bytes,
    "builtins.bytearray": lambda *arguments: bytearray(_bytes(*arguments)),
    "_codecs.encode": _bytes,
    **numpy_values.BUILDERS,
    **tensor_values.BUILDERS,
}
_KNOWN = frozenset(
    {
        *_BUILDERS,
        *_MAPPINGS,
        *numpy_values.RECONSTRUCT,
        numpy_values.DTYPE,
        *tensor_values.ON_A_STORAGE,
        *tensor_values.AROUND_A_TENSOR,
        *tensor_values.FROM_TYPE,
    }
)


def made_plain(recorded: Any, path: str, max_items: int = MAX_ITEMS) -> Any:
    """Takes what `unpickling.recorded` returned, and changes its inert objects in place."""
    walk = _Walk(path, max_items)
    value = walk.plain(recorded, 0)
    walk.finish_objects()
    return value


def too_many_items(path: str, max_items: int) -> DamagedError:
    return DamagedError(
        f"{path} is past the limit of {max_items:,} items, or {MAX_METADATA_BYTES >> 20} MiB, besides its tensors' "
        "data; load it in PyTorch, and save its long lists and NumPy arrays as tensors"
    )


@contextmanager
def as_damage(path: str) -> Iterator[None]:
    """An unpickled value can have any structure at all, so an error in taking it apart means that the file is bad."""
    try:
        yield
    except HyperparError:
        raise
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError, struct.error) as error:
        raise DamagedError(f"{path} is damaged: {type(error).__name__}: {error!s:.200}") from None


class _Walk:
    def __init__(self, path: str, max_items: int) -> None:
        self._path = path
        self._max_items = max_items
        self._item_count = 0
        self._seen: dict[int, tuple[Any, Any, int]] = {}
        """By id: what was recorded, which keeps the id in use; its plain value; and the number of items in that."""
        self._unfinished: list[Inert] = []

    def plain(self, value: Any, depth: int) -> Any:
        # The first three are shortcuts, since a large job's metadata has tens of millions of items.
        value_type = type(value)
        if value_type in SCALARS or value_type is Inert:
            self._item_count += 1
            return value
        if value_type is Call and value.name not in _KNOWN:
            self._item_count += 1
            return self._leave_inert(value)
        numbers = value.arguments[0] if value_type is Call and value.name == "torch.Size" else value
        if type(numbers) is tuple and len(numbers) <= _SHORT and SCALARS.issuperset(map(type, numbers)):
            self._item_count += 1 + len(numbers)
            return numbers
        return self._plain_once(value, depth)

    def _plain_once(self, value: Any, depth: int) -> Any:
        if id(value) in self._seen:
            # What is shared counts each time, or a short file could stand for an endless tree.
            _, result, item_count = self._seen[id(value)]
            self._count(item_count)
            return result
        if depth > MAX_DEPTH:
            raise DamagedError(f"{self._path} has more than {MAX_DEPTH} levels of lists and dicts, which is the limit")

        count_before = self._item_count
        if type(value) in _COLLECTIONS and len(value) > self._max_items:
            raise too_many_items(self._path, self._max_items)
        self._count(1)
        self._seen[id(value)] = (value, _CYCLE, 1)
        result = self._convert(value, depth + 1)
        self._count(0)
        self._seen[id(value)] = (value, result, 1 if isinstance(result, Inert) else self._item_count - count_before)
        return result

    def finish_objects(self) -> None:
        """Objects wait their turn, since they may refer to one another in chains of any length, and in circles."""
        while self._unfinished:
            inert = self._unfinished.pop()
            inert.arguments = self.plain(inert.arguments, 0)
            # A dict of attributes is the object's own, so there is no need to remember it.
            inert.state = self._convert(inert.state, 0) if type(inert.state) is dict else self.plain(inert.state, 0)
            if inert.items:
                inert.items = self.plain(inert.items, 0)
            if inert.elements:
                inert.elements = self.plain(inert.elements, 0)
            self._count(0)

    def _leave_inert(self, call: Inert) -> Inert:
        call.__class__ = Inert  # which also marks it as seen
        self._unfinished.append(call)
        return call

    def _count(self, item_count: int) -> None:
        self._item_count += item_count
        if self._item_count > self._max_items:
            raise too_many_items(self._path, self._max_items)

    def _convert(self, value: Any, depth: int) -> Any:
        if type(value) is dict:
            return {self.plain(key, depth): self.plain(item, depth) for key, item in value.items()}
        if type(value) in _COLLECTIONS:
            return type(value)([self.plain(item, depth) for item in value])
        if isinstance(value, type):  # a name that was not called
            name = value.name  # type: ignore[attr-defined]
            return name if name in DTYPES else Inert(name)
        if isinstance(value, Call):
            return self._call(value, depth)
        return value

    def _call(self, call: Inert, depth: int) -> Any:
        if call.name in _MAPPINGS:
            return self._mapping(call, depth)
        tensor_values.simplify(call)
        result = NotImplemented
        if call.name in tensor_values.ON_A_STORAGE:
            result = tensor_values.on_a_storage(call)
        elif call.name in tensor_values.AROUND_A_TENSOR and call.arguments:
            result = self.plain(call.arguments[0], depth)
        elif call.name in _BUILDERS:
            result = _BUILDERS[call.name](*[self.plain(argument, depth) for argument in call.arguments])
        elif call.name in numpy_values.RECONSTRUCT:
            result = numpy_values.from_state(self.plain(call.state, depth))
        elif call.name == numpy_values.DTYPE:
            result = numpy_values.dtype_from(self.plain(call.arguments, depth), self.plain(call.state, depth))
        return self._leave_inert(call) if result is NotImplemented else result

    def _mapping(self, call: Inert, depth: int) -> dict[Any, Any]:
        given = [argument for argument in call.arguments if isinstance(argument, dict | list)]
        entries: dict[Any, Any] = self._convert(dict(*given) | call.items, depth)
        # A scheduler counts its milestones. A Counter of names stays a dict, so that each entry has a name of its own.
        counts_numbers = call.name == "collections.Counter" and all(type(key) is int for key in entries)
        return Counter(entries) if counts_numbers else entries
