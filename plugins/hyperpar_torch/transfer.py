"""Moves bits between tensors and NumPy arrays: a view on the host, bounded copies for a device."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from hyperpar import dtypes
from hyperpar.dtypes import Array
from hyperpar.layout import Box
from hyperpar.platform import Fill

BOUNCE_BYTES = 32 << 20
_BOUNCE_BUFFERS = 2
_WITH_STREAMS = ("cuda", "cpu")  # the CPU's streams and events do nothing, but take the same calls
_STAND_INS = {
    getattr(torch, name): torch.uint8 if info.itemsize == 1 else torch.int16
    for name, info in dtypes.DTYPES.items()
    if not info.in_numpy and hasattr(torch, name)
}


def as_array(tensor: torch.Tensor) -> Array:
    """A CPU tensor's memory; as integers, if NumPy lacks its dtype."""
    return _as_bits(tensor).numpy()


def _as_bits(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.requires_grad:
        tensor = tensor.detach()
    stand_in = _STAND_INS.get(tensor.dtype)
    return tensor if stand_in is None or tensor.is_neg() else tensor.view(stand_in)


def allocate_pinned(nbytes: int) -> Array:
    return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()


class DeviceCopier:
    """Copies on the stream that was current when it was made, whichever thread calls it later."""

    def __init__(self, device: torch.device) -> None:
        self._pinned = device.type == "cuda"
        self._module: Any = torch.get_device_module(device) if device.type in _WITH_STREAMS else None
        self._stream = self._module.current_stream(device) if self._module else None

    def download(self, part: torch.Tensor) -> Array:
        source = _as_bits(part)
        host = torch.empty(source.shape, dtype=source.dtype, device="cpu")
        with self._on_stream():
            host.copy_(source)
        return as_array(host)

    def start_download(self, part: torch.Tensor, out: Array) -> Callable[[], object]:
        source = _as_bits(part)
        host = torch.from_numpy(out.reshape(-1).view("uint8")).view(source.dtype).view(source.shape)
        with self._on_stream():
            host.copy_(source, non_blocking=self._pinned)
        if not self._pinned:
            return lambda: None
        done = self._module.Event()
        done.record(self._stream)
        wait: Callable[[], object] = done.synchronize
        return wait

    def upload(self, local: torch.Tensor, boxes: Sequence[Box], locate: Callable[[Box], Box], fill: Fill) -> None:
        """Fills one buffer while the other is on its way to the device."""
        slabs = [slab for box in boxes if box.volume for slab in box.slabs(max(1, BOUNCE_BYTES // local.itemsize))]
        if not slabs:
            return
        with torch.inference_mode(local.is_inference()), torch.no_grad(), self._on_stream():
            target, volume = _as_bits(local), max(slab.volume for slab in slabs)
            buffers = [
                torch.empty(volume, dtype=target.dtype, device="cpu", pin_memory=self._pinned)
                for _ in slabs[:_BOUNCE_BUFFERS]
            ]
            copies: dict[int, Any] = {}
            try:
                for number, slab in enumerate(slabs):
                    turn = number % len(buffers)
                    if turn in copies:
                        copies.pop(turn).synchronize()
                    staged = buffers[turn][: slab.volume].view(slab.size)
                    fill(slab, as_array(staged))
                    target[locate(slab).slices()].copy_(staged, non_blocking=self._pinned)
                    if self._module:
                        copies[turn] = self._module.Event()
                        copies[turn].record(self._stream)
            finally:
                for copy in copies.values():
                    copy.synchronize()

    def _on_stream(self) -> AbstractContextManager[object]:
        return self._module.stream(self._stream) if self._module else nullcontext()
