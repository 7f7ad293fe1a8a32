"""Composite tensors: subclasses that keep their data in inner tensors, as quantized weights do, and DTensors of them.

A composite is stored as its inner tensors, which a load fills in place, beside a `format` that the load compares.
"""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch.autograd.graph import increment_version
from torch.utils.weak import WeakIdKeyDictionary

from hyperpar import dtypes
from hyperpar.errors import InvalidValueError
from hyperpar.layout import Box
from hyperpar.platform import Branch, Growing, TensorView
from hyperpar.platform.encodings import Encoding, Outline
from hyperpar_torch import flattening, inner_shards, internals, tensors
from hyperpar_torch.flattening import InnerPath
from hyperpar_torch.shardings import Sharding, sharding_of

_FORMAT = "format"
_ANY_SHARDING = "as whole tensors"
SHARD_PREFIX = "shard_"
"""How the name of each local tensor begins, in a composite that is stored shard by shard."""

_stored_by_shard: Any = WeakIdKeyDictionary()


def is_composite(value: Any) -> bool:
    """Whether a value is a tensor subclass with `__tensor_flatten__`, or a DTensor whose local tensor is one."""
    return flattening.is_flattenable(_local(value)) or is_stored_by_shard(value)


def set_stored_by_shard(dtensor: torch.Tensor, is_by_shard: bool) -> None:
    """Makes a DTensor a composite that is stored shard by shard, even on a rank whose local tensor is plain."""
    _stored_by_shard[dtensor] = is_by_shard


def is_stored_by_shard(value: Any) -> bool:
    return bool(_stored_by_shard) and internals.is_dtensor(value) and _stored_by_shard.get(value, False)


def outline(composite: torch.Tensor) -> TensorView:
    """A view without data, by whose identity an optimizer's parameter is found in the state."""
    inner = flattening.inner_tensors(_local(composite))
    memory = tuple(_memory_of(tensor) for tensor in inner.values())
    dtype = dtypes.canonical(str(composite.dtype))
    if internals.is_dtensor(composite):
        sharding = sharding_of(composite)
        return Outline(sharding.shape, dtype, sharding.boxes, (memory, sharding.key))
    whole = Box.whole(composite.shape)
    return Outline(whole.size, dtype, (whole,), memory)


def expand(composite: torch.Tensor) -> Branch:
    """The inner tensors of a composite, under the names of their attributes."""
    if is_stored_by_shard(composite):
        return _expand_by_shard(composite)
    local = _local(composite)
    inner: dict[InnerPath, Any] = dict(flattening.inner_tensors(local))
    if local is composite:
        return _branch(composite, inner, flattening.settings(local))

    sharding = sharding_of(composite)
    if sharding.is_partial:
        raise InvalidValueError(
            f"a DTensor of {type(local).__name__} with a Partial placement cannot be reduced; redistribute it first"
        )
    if not sharding.boxes:
        # An empty shard cannot tell how the others are stored. Whatever data it has is common to all shards.
        return _branch(composite, {path: tensor for path, tensor in inner.items() if tensor.numel()}, None)
    _check_local_shape(local, sharding)
    holdings = inner_shards.inner_holdings(local, sharding)
    if holdings is None:
        return _expand_by_shard(composite)
    for path, holding in holdings.items():
        inner[path] = tensors.LocalView(inner[path], tensors.dense(inner[path]), holding, sharding.key)
    return _branch(composite, inner, flattening.settings(local, inner_shards.cut_dims(local, sharding)))


def _expand_by_shard(dtensor: torch.Tensor) -> Branch:
    """Stores each local tensor of a DTensor under a name of its own, so that it loads only where it is cut alike.

    The local tensor may be of any kind, and of another kind on each rank.
    """
    sharding = sharding_of(dtensor)
    if not sharding.boxes:
        return Branch({_FORMAT: Encoding(None, outline(dtensor))}, lambda _: dtensor)
    settings = {**_outer_settings(dtensor), "sharding": f"shard by shard ({sharding.description})"}
    box = sharding.boxes[0]
    shard_name = SHARD_PREFIX + "_".join(f"{start}-{end}" for start, end in zip(box.offset, box.end, strict=True))
    children = {_FORMAT: Encoding(settings, outline(dtensor)), shard_name: internals.local_tensor(dtensor)}
    return Branch(children, lambda _: dtensor)


def _branch(composite: torch.Tensor, inner: Mapping[InnerPath, Any], settings: Mapping[str, str] | None) -> Branch:
    if settings is not None:
        settings = {**_outer_settings(composite), "sharding": _ANY_SHARDING, **settings}
    local = _local(composite)
    children = {".".join(path): tensor for path, tensor in inner.items()}
    caches = _cache_names(local, inner)
    children.update({name: Growing(children.get(name)) for name in caches})
    children[_FORMAT] = Encoding(settings, outline(composite))

    def rebuild(loaded: dict[Any, Any]) -> torch.Tensor:
        for name in caches:
            cache = loaded[name]
            if isinstance(cache, torch.Tensor) and cache is not getattr(local, name):
                setattr(local, name, cache.to(local.device))
        increment_version(composite)
        return composite

    return Branch(children, rebuild)


def _outer_settings(composite: torch.Tensor) -> dict[str, str]:
    return {"shape": str(list(composite.shape)), "dtype": str(composite.dtype)}


def _cache_names(subclass: torch.Tensor, inner: Mapping[InnerPath, Any]) -> list[str]:
    """Where a running subclass may have a scalar that a fresh one lacks, as a float8 weight's precomputed scale."""
    names = []
    for name, value in vars(subclass).items():
        is_inner_scalar = (name,) in inner and not value.dim()
        if name.startswith("_") and (value is None or is_inner_scalar):
            names.append(name)
    return names


def _check_local_shape(local: torch.Tensor, sharding: Sharding) -> None:
    if local.shape != sharding.local_shape:
        raise InvalidValueError(
            f"a DTensor of shape {list(sharding.shape)} should have a shard of shape {list(sharding.local_shape)} on "
            f"this rank, found {list(local.shape)}; pass shape= and stride= to DTensor.from_local"
        )


def _local(value: Any) -> Any:
    return internals.local_tensor(value) if internals.is_dtensor(value) else value


def _memory_of(inner: torch.Tensor) -> Hashable:
    local = _local(inner)
    return outline(local).identity if flattening.is_flattenable(local) else tensors.view(local).identity
