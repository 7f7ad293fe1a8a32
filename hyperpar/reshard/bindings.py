"""A binding says where one tensor of the state gets its data."""

from collections.abc import Hashable, Sequence
from typing import Any

import msgspec
import numpy as np

from hyperpar import dtypes
from hyperpar.dtypes import Array
from hyperpar.errors import MismatchError
from hyperpar.layout import Box
from hyperpar.metadata import Metadata, StoredTensor
from hyperpar.platform import TensorView
from hyperpar.rules.casting import is_rounding
from hyperpar.rules.mapping import Target
from hyperpar.rules.routes import Route

_NUMPY_KINDS = {bool: "b", int: "iu", float: "f"}


class DirectBinding(msgspec.Struct, frozen=True):
    """The tensor is stored as it is."""

    stored_name: str

    @property
    def stored_names(self) -> tuple[str, ...]:
        return (self.stored_name,)

    def stored_boxes(self, box: Box) -> list[tuple[str, Box]]:
        return [(self.stored_name, box)]


class NumberBinding(msgspec.Struct, frozen=True):
    """The tensor is 0-d, and is stored as a plain number, as a counter may be in another program."""

    stored_name: str
    array: Array

    @property
    def stored_names(self) -> tuple[str, ...]:
        return (self.stored_name,)

    def stored_boxes(self, box: Box) -> list[tuple[str, Box]]:
        return []


class RoutedBinding(msgspec.Struct, frozen=True):
    """Rules rearrange or cast the tensor, or relate it to several stored ones."""

    stored_names: tuple[str, ...]
    routes: tuple[tuple[str, Route], ...]
    """Each stored name with a route to it. What no route covers is padding."""
    dtype: str
    cast_from: tuple[str, ...]
    """The stored dtypes that differ from the tensor's."""
    arrangement: Hashable
    """Equal for bindings that rearrange their stored tensors alike; None if nothing is rearranged."""

    @property
    def may_not_fit(self) -> bool:
        """Whether a cast could meet a value that the tensor's dtype cannot hold."""
        return not all(is_rounding(stored, self.dtype) for stored in self.cast_from)

    def stored_boxes(self, box: Box) -> list[tuple[str, Box]]:
        return [(name, stored_box) for name, route in self.routes for stored_box in route.project(box)]


Binding = DirectBinding | NumberBinding | RoutedBinding


def bind(metadata: Metadata, stored_name: str, view: TensorView) -> Binding:
    """Binds a tensor to a stored leaf that no rule rearranges.

    Raises:
        MismatchError: If their shapes or dtypes differ.
    """
    if stored_name not in metadata.tensors:
        return NumberBinding(stored_name, _as_array(metadata.values[stored_name], view))
    _check_stored(metadata.tensors[stored_name], StoredTensor(view.shape, view.dtype), "the state expects")
    return DirectBinding(stored_name)


def bind_targets(metadata: Metadata, targets: Sequence[Target], view: TensorView) -> Binding:
    """Binds a tensor to the stored leaves that the rules relate it to.

    Raises:
        MismatchError: If one of them is not what the rules expect.
    """
    if len(targets) == 1 and not targets[0].route.transforms:
        leaf, route = targets[0]
        is_cast = leaf.dtype != view.dtype or route.any_dtype
        if leaf.name in metadata.values or not is_cast:
            return bind(metadata, leaf.name, view)

    for leaf, route in targets:
        found = metadata.tensors.get(leaf.name)
        if found is None:
            raise MismatchError(f"the rules expect a tensor as {leaf.name}, the checkpoint has a plain value")
        expected = StoredTensor(leaf.shape or (), found.dtype if route.any_dtype else leaf.dtype)
        _check_stored(found, expected, f"the rules expect {leaf.name} to be")

    stored_names = tuple(dict.fromkeys(leaf.name for leaf, _ in targets))
    routes = tuple((leaf.name, route) for leaf, route in targets if not route.is_padding)
    arrangement = None
    if any(route.transforms for _, route in targets):
        arrangement = tuple((stored_names.index(name), route.transforms) for name, route in routes)
    stored_dtypes = {metadata.tensors[name].dtype for name in stored_names}
    return RoutedBinding(stored_names, routes, view.dtype, tuple(sorted(stored_dtypes - {view.dtype})), arrangement)


def check_fits_value(metadata: Metadata, stored_name: str, own: Any) -> None:
    """A plain value takes any stored value, and a number also takes a stored 0-d tensor.

    Raises:
        MismatchError: If another tensor is stored.
    """
    tensor = metadata.tensors.get(stored_name)
    if tensor is not None and (tensor.shape or not isinstance(own, bool | int | float | np.generic)):
        raise MismatchError(f"the state has {own!r:.40}, the checkpoint has {tensor}; put a tensor there")


def _check_stored(found: StoredTensor, expected: StoredTensor, subject: str) -> None:
    if found != expected:
        remedy = "; ask for a cast with a rule" if found.shape == expected.shape else ""
        raise MismatchError(f"{subject} {expected}, the checkpoint has {found}{remedy}")


def _as_array(value: Any, view: TensorView) -> Array:
    dtype = dtypes.numpy_dtype(view.dtype)
    number = value.item() if isinstance(value, np.generic) else value
    if view.shape or dtype.kind not in _NUMPY_KINDS.get(type(number), ""):
        expected = StoredTensor(view.shape, view.dtype)
        raise MismatchError(f"the state expects {expected}, the checkpoint has {value!r:.40}")

    does_not_fit = MismatchError(f"the stored {number!r} does not fit {view.dtype} exactly")
    try:
        with np.errstate(over="ignore"):
            array = np.array(number).astype(dtype)
    except OverflowError:
        raise does_not_fit from None
    is_nan = number != number
    if array.item() != number and not is_nan:
        raise does_not_fit
    return array
