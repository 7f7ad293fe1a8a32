"""Slots that are not simply like their parameter: sharded in a way of their own, tensor subclasses, or objects.

A save notes the *form* of each such tensor, so that a load into a fresh optimizer can make one like it. A form is
`plain`, `column-major`, or `own` for one that only the optimizer can make, or else a DTensor's placements on its
parameter's mesh.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from enum import Enum
from pathlib import PurePath
from typing import Any

import torch

from hyperpar.errors import InvalidValueError
from hyperpar.layout import Shape
from hyperpar.platform import Kept
from hyperpar_torch import composites, internals
from hyperpar_torch.optimizer_state import nests
from hyperpar_torch.shardings import sharding_of

_FORMS = "forms"
_PARAMETER_FORM = "parameter_form"
_PLAIN = "plain"
_COLUMN_MAJOR = "column-major"
_OWN = "own"
_REPLICATED = "replicated"
_LIKE_PARAMETER = "like the parameter"

Form = str | tuple[str | int, ...]
"""Among placements, a number is the dim that is sharded."""


def describe(parameter: torch.Tensor, slots: Mapping[str, Any]) -> dict[str, Any]:
    """The details to store for a parameter's slots. Most have none."""
    if type(parameter) is torch.nn.Parameter and all(map(_is_ordinary, slots.values())):
        return {}
    forms = []
    for path, part in _parts(slots).items():
        form = _form_of(part, parameter, is_nested=path not in slots)
        if form is not None:
            forms.append((path, form))
    if not forms:
        return {}
    details: dict[str, Any] = {_FORMS: tuple(forms)}
    if internals.is_dtensor(parameter):
        details[_PARAMETER_FORM] = _placements_form(parameter)
    return details


class SlotTensors:
    """Makes the tensors to load one parameter's slots into.

    Args:
        parameter: The parameter.
        own: The slots that the optimizer has for it now.
        rehearse: Gives the slots that the optimizer would make for a parameter.
    """

    def __init__(self, parameter: torch.Tensor, own: Mapping[str, Any], rehearse: Callable[[Any], Any]) -> None:
        self._parameter = parameter
        self._own = _parts(own)
        self._rehearse = rehearse
        self._rehearsed: dict[str, Any] | None = None

    def make(self, key: str, stored: Mapping[str, tuple[Shape, str]], details: Mapping[str, Any]) -> dict[str, Any]:
        """As `OptimizerView.new_parts`."""
        forms: dict[str, Form] = dict(details.get(_FORMS, ()))
        own_paths = [path for path, form in forms.items() if form == _OWN and f"{path}.".startswith(f"{key}.")]
        stored_by_path = {f"{key}.{inner}" if inner else key: tensor for inner, tensor in stored.items()}
        made = {path: self._made_by_optimizer(path, stored_by_path) for path in own_paths}
        for path, (shape, dtype) in stored_by_path.items():
            if any(f"{path}.".startswith(f"{own_path}.") for own_path in own_paths):
                continue
            is_sharded_anew = internals.is_dtensor(self._parameter) and _PARAMETER_FORM not in details
            tensor = self._sharded_anew(path, shape, dtype) if is_sharded_anew and path != key and shape else None
            if tensor is None and path in forms:
                tensor = self._of_form(forms[path], details.get(_PARAMETER_FORM, ()), shape, getattr(torch, dtype))
            if tensor is not None:
                made[path] = tensor
        return {path.removeprefix(key).removeprefix("."): tensor for path, tensor in made.items()}

    def _optimizers_parts(self, path: str) -> Mapping[str, Any]:
        if path in self._own:
            return self._own
        if self._rehearsed is None:
            self._rehearsed = _parts(self._rehearse(self._parameter))
        return self._rehearsed

    def _made_by_optimizer(self, path: str, stored_paths: Collection[str]) -> Any:
        part = self._optimizers_parts(path).get(path)
        if part is None:
            raise InvalidValueError(
                f"its slot {path!r} is of a class that only the optimizer can make, and a trial step made none; take "
                "one step on any batch before you load, which the load will undo"
            )
        if internals.is_dtensor(part):
            is_by_shard = any(stored.startswith(f"{path}.{composites.SHARD_PREFIX}") for stored in stored_paths)
            composites.set_stored_by_shard(part, is_by_shard)
        # An optimizer may quantize only shards of some size, and this rank's may be smaller than the saved ones were.
        is_plain_shard = internals.is_dtensor(part) and not composites.is_composite(part)
        if path in stored_paths or not is_plain_shard:
            return part
        if holds_nothing_of(part):
            return Kept(part)
        whole = _parts(self._rehearse(torch.zeros(part.shape, dtype=self._parameter.dtype, device=part.device)))
        return _shard_of(whole.get(path), part)

    def _sharded_anew(self, path: str, shape: Shape, dtype: str) -> torch.Tensor | None:
        """A parameter that was saved whole does not tell how its slots are sharded now, so the optimizer has to."""
        parts = self._optimizers_parts(path)
        example = parts.get(path)
        if isinstance(example, torch.Tensor) and example.shape == shape:
            return torch.empty_like(example, dtype=getattr(torch, dtype))
        uses_dtensors = any(internals.is_dtensor(part) for inner, part in parts.items() if "." in inner)
        return self._parameter.detach().new_zeros(shape, dtype=getattr(torch, dtype)) if uses_dtensors else None

    def _of_form(self, form: Form, saved_parameter: Sequence[Any], shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        parameter = self._parameter
        if form == _COLUMN_MAJOR:
            *batch, rows, columns = shape
            return torch.empty((*batch, columns, rows), dtype=dtype, device=parameter.device).mT
        if form == _PLAIN or not internals.is_dtensor(parameter):
            return torch.empty(shape, dtype=dtype, device=parameter.device)
        if form == _LIKE_PARAMETER and parameter.shape == shape:
            return torch.empty_like(parameter.detach(), dtype=dtype)

        from torch.distributed import tensor as distributed

        mesh, _, _ = internals.sharding_of(parameter)
        dims = _on_new_mesh(form, saved_parameter, _placements_form(parameter))
        placements = [distributed.Shard(dim) if isinstance(dim, int) else distributed.Replicate() for dim in dims]
        new: torch.Tensor = distributed.zeros(shape, dtype=dtype, device_mesh=mesh, placements=placements)
        return new


def holds_nothing_of(tensor: torch.Tensor) -> bool:
    """Whether all of a DTensor's elements are on other ranks."""
    return internals.is_dtensor(tensor) and tensor.numel() > 0 and not sharding_of(tensor).boxes


def _is_ordinary(slot: Any) -> bool:
    return type(slot) is torch.Tensor and not _is_column_major(slot)


def _is_column_major(tensor: torch.Tensor) -> bool:
    """`torch.linalg` returns such matrices, and a product with one rounds differently from that with a plain copy."""
    is_matrix = tensor.layout is torch.strided and tensor.dim() > 1
    return is_matrix and not tensor.is_contiguous() and tensor.mT.is_contiguous()


def _parts(slots: Mapping[str, Any]) -> dict[str, Any]:
    """The tensors and the objects within a parameter's slots, by path."""
    return dict(nests.find(dict(slots), _is_tensor_or_object))


def _is_tensor_or_object(value: Any) -> bool:
    if isinstance(value, torch.Tensor) or hasattr(value, "_fields"):
        return True
    is_plain_with_attributes = isinstance(value, dict | list | str | Enum | PurePath | type)
    return (hasattr(value, "__dict__") or dataclasses.is_dataclass(value)) and not is_plain_with_attributes


def _shard_of(whole: Any, like: Any) -> Any:
    """This rank's rows of a composite, as a DTensor. If it cannot be cut there, `like`, which the load will refuse."""
    from torch.distributed.tensor import DTensor

    mesh, placements, _ = internals.sharding_of(like)
    box, *other_boxes = sharding_of(like).boxes
    if other_boxes or box.size[1:] != tuple(like.shape[1:]) or not composites.is_composite(whole):
        return like
    try:
        local = whole[box.offset[0] : box.end[0]]
    except (ValueError, NotImplementedError):
        return like
    return DTensor.from_local(local, mesh, placements, run_check=False, shape=like.shape, stride=like.stride())


def _form_of(tensor: Any, parameter: torch.Tensor, *, is_nested: bool) -> Form | None:
    """None if a load would make such a tensor anyway."""
    if not isinstance(tensor, torch.Tensor) or composites.is_composite(tensor):
        return _OWN
    if not internals.is_dtensor(tensor):
        # A slot in its parameter's shape may be a shard that the program has cut by hand.
        if _is_column_major(tensor) and (is_nested or tensor.shape != parameter.shape):
            return _COLUMN_MAJOR
        is_unlike_parameter = internals.is_dtensor(parameter) and tensor.dim() > 0
        return _PLAIN if is_nested or is_unlike_parameter else None
    if not internals.is_dtensor(parameter):
        return _OWN
    mesh, placements, _ = internals.sharding_of(tensor)
    parameter_mesh, parameter_placements, _ = internals.sharding_of(parameter)
    if mesh != parameter_mesh:
        return _OWN
    if tensor.shape == parameter.shape and placements == parameter_placements:
        return _LIKE_PARAMETER if is_nested else None
    return _placements_form(tensor)


def _placements_form(dtensor: torch.Tensor) -> tuple[str | int, ...]:
    """Partial values are saved reduced, so they come back replicated."""
    _, placements, _ = internals.sharding_of(dtensor)
    return tuple(_REPLICATED if internals.split_factor(each) is None else each.dim for each in placements)


def _on_new_mesh(form: Form, saved_parameter: Sequence[Any], parameter: Sequence[Any]) -> Sequence[Any]:
    """If the mesh has other axes now, each follows the old axis that did the same to the parameter."""
    if isinstance(form, str):
        return [_REPLICATED] * len(parameter)
    if tuple(saved_parameter) == tuple(parameter):
        return form
    by_parameter_placement = dict(zip(saved_parameter, form, strict=True))
    return [by_parameter_placement.get(placement, _REPLICATED) for placement in parameter]
