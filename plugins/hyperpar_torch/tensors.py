"""Views of a tensor whose memory holds some boxes of a global one. A plain tensor holds the only box."""

from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from typing import Any

import torch
from torch import nn

from hyperpar import dtypes
from hyperpar.dtypes import Array
from hyperpar.errors import InvalidValueError
from hyperpar.layout import Box, Shape
from hyperpar.platform import Fill, TensorView
from hyperpar_torch import internals
from hyperpar_torch.transfer import DeviceCopier, allocate_pinned, as_array

_ORDINARY = (torch.Tensor, nn.Parameter)


class Holding:
    """Which boxes of a global tensor a local one holds. Shared by all tensors that are laid out alike."""

    def __init__(self, shape: Shape, places: Mapping[Box, Box]) -> None:
        self.shape, self.boxes, self._places = shape, tuple(places), places
        self.only_box = self.boxes[0] if len(places) == 1 else None

    def locate(self, box: Box) -> Box:
        """Where a part of one of `boxes` lies in the local tensor."""
        if box in self._places:
            return self._places[box]
        for held, place in self._places.items():
            if held.contains(box):
                starts = zip(box.offset, held.offset, place.offset, strict=True)
                return Box(tuple(start - origin + base for start, origin, base in starts), box.size)
        raise InvalidValueError(f"this process does not hold {box}; it holds: {', '.join(map(str, self.boxes))}")


class LocalView(TensorView):
    def __init__(self, native: torch.Tensor, local: torch.Tensor, holding: Holding, layout_key: object = None) -> None:
        self._native, self._local, self._holding = native, local, holding
        self.shape, self.boxes, self.dtype = holding.shape, holding.boxes, _dtype_name(local.dtype)
        address = local.data_ptr()
        lazy_signs = (local.is_conj(), local.is_neg())
        self.on_host = local.is_cpu and lazy_signs == (False, False)
        self._copier = None if self.on_host or local.is_meta else DeviceCopier(local.device)
        if local.is_cuda:
            self.allocate_pinned = allocate_pinned
        # An empty shard has no address, but tied ones still share a storage.
        memory = address if address and not local.is_meta else (internals.storage_id(local), local.storage_offset())
        self.identity = (memory, local.get_device(), local.stride(), self.shape, self.dtype, lazy_signs, layout_key)

    def check_readable(self) -> None:
        if self._local.is_meta:
            raise InvalidValueError(
                "a meta tensor has no data; give it memory first, as with model.to_empty(device=...)"
            )
        if not self._local.untyped_storage().nbytes() and self._local.numel():
            raise InvalidValueError(
                "the tensor's memory has been freed, as FSDP does with gathered parameters; pass the model itself"
            )

    def check_loadable(self) -> None:
        self.check_readable()
        if not self._local.is_contiguous() and _may_overlap(self._local):
            raise InvalidValueError(
                f"the tensor's elements share memory (shape {list(self._local.shape)}, strides "
                f"{list(self._local.stride())}), as after expand(), so it cannot hold other values; load into a clone"
            )

    def read(self, box: Box) -> Array:
        if self._copier is not None:
            return self._copier.download(self._local.detach()[self._holding.locate(box).slices()])
        array = as_array(self._local)
        return array if box == self._holding.only_box else array[self._holding.locate(box).slices()]

    def start_copy(self, box: Box, out: Array) -> Callable[[], object]:
        if self._copier is None or not box.volume or self._local.is_neg():
            return super().start_copy(box, out)
        return self._copier.start_download(self._local.detach()[self._holding.locate(box).slices()], out)

    def load(self, fill: Fill) -> Any:
        # Autograd must notice that values it saved for a backward pass have changed, even if `fill` fails halfway.
        torch.autograd.graph.increment_version((self._native, self._local))
        if self._copier is not None:
            self._copier.upload(self._local, self.boxes, self._holding.locate, fill)
        else:
            for box in self.boxes:
                fill(box, self.read(box))
        return self._native


def view(tensor: torch.Tensor) -> LocalView:
    local = dense(tensor)
    return LocalView(tensor, local, _whole(local.shape))


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` as an ordinary one over the same memory. Refuses it if that memory does not tell the whole story."""
    if internals.is_fsdp1_parameter(tensor):
        raise InvalidValueError("a parameter that FSDP1 flattened is not supported; shard the model with fully_shard")
    if hasattr(tensor, "ds_id"):
        raise InvalidValueError(
            "a DeepSpeed ZeRO-3 parameter is not supported: its data is a placeholder, not the tensor. Describe its "
            "partition with hyperpar.Sharded, or save a gathered copy"
        )
    if type(tensor) not in _ORDINARY:
        tensor = internals.awaited(tensor)
        if nn.parameter.is_lazy(tensor):
            raise InvalidValueError("a lazy parameter has no shape yet; run the model once first")
        if internals.is_wrapper_subclass(tensor):
            raise InvalidValueError(
                f"expected a plain tensor or a DTensor, found a {type(tensor).__name__}, whose values hyperpar cannot "
                "see; convert it, or describe its shards with hyperpar.Sharded"
            )
        tensor = tensor.as_subclass(torch.Tensor)
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        kind = "quantized" if tensor.is_quantized else "nested" if tensor.is_nested else str(tensor.layout)
        raise InvalidValueError(f"expected a dense tensor, found a {kind} one; convert it, or store its dense parts")
    return tensor


@cache
def _dtype_name(dtype: torch.dtype) -> str:
    return dtypes.canonical(str(dtype))


@lru_cache(maxsize=4096)
def _whole(size: torch.Size) -> Holding:
    box = Box.whole(size)
    return Holding(box.size, {box: box})


def _may_overlap(tensor: torch.Tensor) -> bool:
    reach = 0
    for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if length > 1 and stride <= reach:
            return True
        reach += stride * (length - 1)
    return False
