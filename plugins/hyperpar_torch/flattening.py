"""Takes a tensor subclass apart through PyTorch's own protocol: `__tensor_flatten__` and `__tensor_unflatten__`."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from enum import Enum
from typing import Any

import torch

from hyperpar.errors import InvalidValueError
from hyperpar_torch import internals

InnerPath = tuple[str, ...]
"""The attributes that lead from a subclass to one of its inner tensors. Nested subclasses give several."""

_MAX_CONTEXT_DEPTH = 8
_SELF_DESCRIBING_TYPES = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.layout, Enum)


def is_flattenable(value: Any) -> bool:
    """Whether a value is a tensor subclass that names the inner tensors which hold its data. A DTensor is not one."""
    if not hasattr(type(value), "__tensor_flatten__") or not isinstance(value, torch.Tensor):
        return False
    is_handled_elsewhere = internals.is_dtensor(value) or internals.is_pending_collective(value) or value.is_nested
    return internals.is_wrapper_subclass(value) and not is_handled_elsewhere


def inner_tensors(tensor: torch.Tensor) -> dict[InnerPath, torch.Tensor]:
    """The tensors that hold a subclass's data, through any depth of nesting."""
    if not is_flattenable(tensor):
        return {(): tensor}
    parts, _ = _flatten(tensor)
    found = {}
    for name, part in parts.items():
        for path, inner in inner_tensors(part).items():
            found[(name, *path)] = inner
    return found


def with_inner_tensors(
    tensor: Any, replace: Callable[[torch.Tensor], torch.Tensor], shape: Sequence[int] | None = None
) -> torch.Tensor:
    """A new tensor of the same class and context, over other inner tensors. By default, it has the same shape."""
    if not is_flattenable(tensor):
        return replace(tensor)
    parts, context = _flatten(tensor)
    new_parts = {name: with_inner_tensors(part, replace) for name, part in parts.items()}
    like = tensor if shape is None else torch.empty(shape, device="meta")
    twin: torch.Tensor = type(tensor).__tensor_unflatten__(new_parts, context, like.shape, like.stride())
    return twin


def settings(tensor: torch.Tensor, cut_dims: Collection[int] = ()) -> dict[str, str]:
    """Describes, as text, all but the inner tensors that decides a subclass's values.

    Args:
        tensor: A subclass that `is_flattenable`.
        cut_dims: The dims along which it is only a shard. What the context says of their lengths is left out.
    """
    parts, context = _flatten(tensor)
    # A scalar may be a cache that only a running job has, as the precomputed scale of a float8 weight is.
    lasting_names = sorted(name for name, part in parts.items() if part.dim())
    found = {"class": type(tensor).__name__, "inner tensors": ", ".join(lasting_names)}
    found.update(_ContextReader(tensor.dim(), cut_dims).entries("context", context))
    for name, part in parts.items():
        if is_flattenable(part):
            found.update({f"{name}.{key}": text for key, text in settings(part, cut_dims).items()})
    return found


def _flatten(tensor: Any) -> tuple[dict[str, torch.Tensor], Any]:
    try:
        names, context = tensor.__tensor_flatten__()
    except NotImplementedError as error:
        raise InvalidValueError(f"a {type(tensor).__name__} does not list its inner tensors: {error}") from error
    parts = {name: getattr(tensor, name) for name in names}
    for name, part in parts.items():
        if part is not None and not isinstance(part, torch.Tensor):
            raise InvalidValueError(
                f"expected a tensor as {name} of a {type(tensor).__name__}, found a {type(part).__name__}; "
                "convert the subclass to a plain tensor"
            )
    return {name: part for name, part in parts.items() if part is not None}, context


@dataclasses.dataclass(frozen=True)
class _ContextReader:
    """Turns a context, which may be any object, into text that is the same in every process."""

    ndim: int
    cut_dims: Collection[int]

    def entries(self, key: str, value: Any, depth: int = 0) -> Iterator[tuple[str, str]]:
        if isinstance(value, _SELF_DESCRIBING_TYPES):
            yield key, repr(value)
            return
        if isinstance(value, torch.device):
            return
        yield key, _kind_of(value)
        if depth < _MAX_CONTEXT_DEPTH:
            for name, item in self._items(value).items():
                yield from self.entries(f"{key}.{name}", item, depth + 1)

    def _items(self, value: Any) -> Mapping[Any, Any]:
        field_names = getattr(value, "_fields", None) if isinstance(value, tuple) else None
        if field_names is not None:
            return _without_autograd_flag(dict(zip(field_names, value, strict=True)))
        if isinstance(value, list | tuple):
            is_like_shape = len(value) == self.ndim and all(type(item) is int for item in value)
            left_out = self.cut_dims if is_like_shape else ()
            return {position: item for position, item in enumerate(value) if position not in left_out}
        if isinstance(value, Mapping):
            return _without_autograd_flag(value)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return _without_autograd_flag({item.name: getattr(value, item.name) for item in dataclasses.fields(value)})
        if callable(value) or isinstance(value, torch.Tensor):
            return {}
        attributes = getattr(value, "__dict__", {})
        return _without_autograd_flag({name: item for name, item in attributes.items() if not name.startswith("_")})


def _kind_of(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"{len(value)} items"
    return str(getattr(value, "__qualname__", type(value).__name__))


def _without_autograd_flag(items: Mapping[Any, Any]) -> dict[Any, Any]:
    """Whether a tensor trains says nothing about its values."""
    return {name: item for name, item in items.items() if name != "requires_grad"}
