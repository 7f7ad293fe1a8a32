"""Views of DTensors."""

from typing import Any

import torch

from hyperpar.dtypes import Array
from hyperpar.errors import InvalidValueError, PlatformError
from hyperpar.layout import Box, MeshLayout
from hyperpar_torch import internals
from hyperpar_torch.shardings import Sharding, sharding_of
from hyperpar_torch.tensors import LocalView, dense


class DTensorView(LocalView):
    """A DTensor whose placements are all `Shard`, strided shards or `Replicate`."""

    _holding: Sharding

    def check_readable(self) -> None:
        super().check_readable()
        expected = self._holding.local_shape
        found = self._local.shape
        if found == expected or not self._holding.is_member:
            return
        # PyTorch gives an empty shard various shapes, and any of them will do.
        is_rightly_empty = not self.boxes and not found.numel()
        if not is_rightly_empty:
            raise InvalidValueError(
                f"a DTensor of shape {list(self.shape)} with placements {self._placements()} should have a shard of "
                f"shape {list(expected)} on this rank, found {list(found)}; pass shape= and stride= to "
                "DTensor.from_local, or describe the shards with hyperpar.Sharded"
            )

    def mesh_layout(self) -> MeshLayout | None:
        return self._holding.mesh_layout

    def _placements(self) -> tuple[Any, ...]:
        _, placements, _ = internals.sharding_of(self._native)
        return placements


class PartialView(DTensorView):
    """A DTensor of which each rank holds one term. It is saved by reducing a copy of the shard, and never loaded."""

    _is_reduced = False

    def check_readable(self) -> None:
        super().check_readable()
        for placement in self._placements():
            if placement.is_partial() and not internals.is_repeatable_partial(placement):
                raise InvalidValueError(f"{placement!r} can be reduced only once; redistribute the DTensor first")

    def check_loadable(self) -> None:
        raise InvalidValueError(
            "a DTensor with a Partial placement holds unreduced terms, so it cannot be loaded into; "
            "redistribute it to Replicate or Shard first"
        )

    def prepare_read(self) -> None:
        if self.boxes and not self._is_reduced:
            self._local = self._reduced_shard()
        self._is_reduced = True

    def read(self, box: Box) -> Array:
        if not self._is_reduced:
            raise PlatformError("a DTensor with a Partial placement was read before prepare_read reduced it")
        return super().read(box)

    def _reduced_shard(self) -> torch.Tensor:
        """Only the ranks that hold terms of the same shard take part."""
        from torch.distributed.tensor import DTensor, Replicate

        mesh, placements, _ = internals.sharding_of(self._native)
        # The shard poses as a whole tensor, so that `full_tensor` reduces it but gathers nothing.
        unsharded = [placement if placement.is_partial() else Replicate() for placement in placements]
        terms = DTensor.from_local(self._local.detach().clone(), mesh, unsharded, run_check=False)
        return dense(terms.full_tensor())


def view(dtensor: torch.Tensor, data: torch.Tensor | None = None) -> DTensorView:
    """A view of this rank's shards of a DTensor. `data` holds them, if the local tensor only wraps that."""
    sharding = sharding_of(dtensor)
    local = dense(internals.local_tensor(dtensor) if data is None else data)
    view_type = PartialView if sharding.is_partial else DTensorView
    return view_type(dtensor, local, sharding, sharding.key)
