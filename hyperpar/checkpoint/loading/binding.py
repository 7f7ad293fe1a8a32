"""Where one tensor of the state gets its data."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np

from hyperpar import dtypes
from hyperpar.checkpoint.source import Source, StoredTensor
from hyperpar.dtypes import Array
from hyperpar.errors import MismatchError
from hyperpar.layout import Box
from hyperpar.platform import Parts, TensorView

_COMPARED_BYTES = 16 << 20
_NUMBER_KINDS = {bool: "b", int: "iu", float: "f"}


class Binding(ABC):
    stored: tuple[str, ...]
    """The stored names it reads."""
    cast_from: str | None = None
    arrangement: Hashable = None
    """How the data is rearranged on the way, if it is."""

    @abstractmethod
    def reads(self, box: Box) -> Iterable[tuple[str, Box]]:
        """The stored boxes behind a box of the tensor."""

    @abstractmethod
    def fill(self, box: Box, out: Array) -> None:
        """`out` has a raw dtype, and is not empty."""

    def fill_together(self, parts: Parts) -> None:
        for box, out in parts:
            self.fill(box, out)


def check_stored(found: StoredTensor, expected: StoredTensor, subject: str) -> None:
    if found != expected:
        remedy = "; ask for a cast with a rule" if found.shape == expected.shape else ""
        raise MismatchError(f"{subject} {expected}, the checkpoint has {found}{remedy}")


class DirectBinding(Binding):
    def __init__(self, source: Source, name: str, view: TensorView) -> None:
        check_stored(source.tensors[name], StoredTensor(view.shape, view.dtype), "the state expects")
        self.stored, self._source = (name,), source

    def reads(self, box: Box) -> Iterable[tuple[str, Box]]:
        return ((self.stored[0], box),)

    def fill(self, box: Box, out: Array) -> None:
        self._source.read_into(self.stored[0], box, out)

    def fill_together(self, parts: Parts) -> None:
        self._source.read_together(self.stored[0], parts)


class NumberBinding(Binding):
    """A counter is a Python number in one program, or at one step, and a 0-d tensor in another."""

    def __init__(self, source: Source, name: str, view: TensorView) -> None:
        value, dtype = source.values[name], dtypes.numpy_dtype(view.dtype)
        number = value.item() if isinstance(value, np.generic) else value
        if view.shape or dtype.kind not in _NUMBER_KINDS.get(type(number), ""):
            raise MismatchError(
                f"the state expects {StoredTensor(view.shape, view.dtype)}, the checkpoint has {value!r:.40}"
            )
        try:
            with np.errstate(over="ignore"):
                self._array = np.array(number).astype(dtype)
            fits = self._array.item() == number or number != number
        except OverflowError:
            fits = False
        if not fits:
            raise MismatchError(f"the stored {number!r} does not fit {view.dtype} exactly")
        self.stored = (name,)

    def reads(self, box: Box) -> Iterable[tuple[str, Box]]:
        return ()

    def fill(self, box: Box, out: Array) -> None:
        out[...] = dtypes.as_raw(self._array)


def bind(source: Source, name: str, view: TensorView) -> Binding:
    return (DirectBinding if name in source.tensors else NumberBinding)(source, name, view)


def filled_slabs(binding: Binding, view: TensorView) -> Iterator[Array]:
    """The data that a load would give this rank, a bounded amount at a time."""
    for box in (box for box in view.boxes if box.volume):
        for slab in box.slabs(_COMPARED_BYTES // dtypes.itemsize(view.dtype)):
            array = np.empty(slab.size, dtypes.raw_dtype(view.dtype))
            binding.fill(slab, array)
            yield array


def same_data(first: Binding, second: Binding, view: TensorView) -> bool:
    return all(map(np.array_equal, filled_slabs(first, view), filled_slabs(second, view)))


def stored_value(source: Source, name: str, own: Any) -> Any:
    """What replaces the plain value `own`."""
    if name in source.values:
        return source.values[name]
    tensor = source.tensors[name]
    if tensor.shape or not isinstance(own, bool | int | float | np.generic):
        raise MismatchError(f"the state has {own!r:.40}, the checkpoint has {tensor}; put a tensor there")
    array = source.read_tensor(name)
    return array[()] if isinstance(own, np.generic) else array.item()
