"""Asks a model's own initialisers what a buffer should hold. They run on stand-ins, so the model is not changed."""

from collections.abc import Sequence

import torch
from torch import nn

from hyperpar_torch.module_state import internals
from hyperpar_torch.module_state.stand_ins import StandIns, without_side_effects

_MAX_BYTES = 64 * 2**20
_OWN_INITIALIZERS = ("reset_parameters", "reset_buffers", "init_weights")


class Recomputer:
    """Recomputes the buffers of one model, whose stand-ins it makes only once."""

    def __init__(self) -> None:
        self._stand_ins = StandIns()

    def holds_initial_value(self, lineage: Sequence[nn.Module], name: str, *, is_suspect: bool) -> bool | None:
        """Whether a buffer holds what the initialisers give it; None if they do not determine it.

        Args:
            lineage: The module that has the buffer, and then each one that encloses it.
            name: The buffer's name in that module.
            is_suspect: Whether it may be blank. Then a zero does not pass for a small number.
        """
        buffer = internals.buffers(lineage[0])[name]
        is_dense = type(buffer) is torch.Tensor and buffer.layout is torch.strided and not buffer.is_nested
        if not is_dense or buffer.nbytes > _MAX_BYTES or not _has_initializer(lineage):
            return None
        try:
            # If the result depends on neither the old contents nor the seed, the initialisers set all of it.
            first = self._recomputed(lineage, name, variant=0)
            second = self._recomputed(lineage, name, variant=1)
            if first.shape != buffer.shape or not torch.equal(first, second):
                return None
            return _is_close(buffer.detach().cpu(), first.cpu().to(buffer.dtype), 1e-7 if is_suspect else 1e-4)
        except Exception:  # an initialiser is the program's code, and may need what a stand-in lacks
            return None

    def _recomputed(self, lineage: Sequence[nn.Module], name: str, variant: int) -> torch.Tensor:
        stand_in = self._stand_ins.of(lineage[0])
        buffers = internals.buffers(stand_in)
        placeholder = buffers[name]
        buffers[name] = torch.full(placeholder.shape, variant, dtype=placeholder.dtype, device="cpu")
        try:
            with without_side_effects(seed=variant):
                self._initialize(lineage)
            recomputed: torch.Tensor = buffers[name]
            return recomputed
        finally:
            buffers[name] = placeholder

    def _initialize(self, lineage: Sequence[nn.Module]) -> None:
        stand_in = self._stand_ins.of(lineage[0])
        for method_name in _own_initializers(lineage[0]):
            getattr(stand_in, method_name)()
        model = next((module for module in lineage if internals.layer_initializer(module)), None)
        initialize_layer = None if model is None else internals.layer_initializer(self._stand_ins.of(model))
        if initialize_layer is not None:
            initialize_layer(stand_in)


def _own_initializers(module: nn.Module) -> list[str]:
    """A model that initialises layer by layer has no need to go through all of them for one buffer."""
    if internals.layer_initializer(module) is not None:
        return []
    return [name for name in _OWN_INITIALIZERS if hasattr(type(module), name)]


def _has_initializer(lineage: Sequence[nn.Module]) -> bool:
    return bool(_own_initializers(lineage[0])) or any(map(internals.layer_initializer, lineage))


def _is_close(found: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    """The buffer may have been computed on another device, or have passed through a narrower dtype."""
    if found.is_floating_point() or found.is_complex():
        return torch.allclose(found, expected, rtol=1e-2, atol=tolerance)
    return torch.equal(found, expected)
